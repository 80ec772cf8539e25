import pytest
import torch

import hookline as hl
from hookline.coders import Coder
from hookline.coders.applying import as_coder
from hookline.errors import InputError
from tests.made_coders import crosscoder, latents_of, predicted, transcoder, transcoders

SITES = [f"h.{layer}.mlp{side}" for layer in range(3) for side in (":input", "")]


@pytest.mark.parametrize("cross_layer", [False, True])
def test_a_set_predicts_each_layer_from_all_that_write_to_it(cross_layer):
    coders, inputs = transcoders(SITES, 5, cross_layer), list(torch.randn(3, 2, 7, 5))
    assert (coders.sites, coders.cross_layer, len(coders)) == (SITES, cross_layer, 3)
    latents = list(map(latents_of, coders, inputs))
    expected = [(latents[n - 1], predicted(coders, inputs[:n], latents[:n])) for n in (1, 2, 3)]
    torch.testing.assert_close(coders(inputs), expected)
    with pytest.raises(InputError, match="has 3 layers"):
        coders(inputs[:2])


def test_one_site_is_decoded_as_its_part_of_the_whole():
    coder, x = transcoder(5, 3, later_widths=(4, 2)), torch.randn(2, 7, 5)
    code = coder.encode_sparse(x)
    parts = [coder.decode_sparse(code, like=x, part=part) for part in range(3)]
    torch.testing.assert_close(torch.cat(parts, -1), coder(x).decoded_activations)
    for options, message in [({"part": 3}, "no part 3"), ({"part": 0}, "has a skip")]:
        with pytest.raises(InputError, match=message):
            coder.decode_sparse(code, **options)


def test_a_set_must_be_whole():
    crossing, apart = list(transcoders(SITES, 5, True)), list(transcoders(SITES, 5))
    for layers, message in [
        ([], "one or more transcoders"),
        ([apart[0], crosscoder((5, 5))], "one or more transcoders"),
        (crossing[:2], "Give all the layers"),
        (crossing[1:], "was layer 1"),
        (crossing[2:], "was layer 2"),
        ([apart[0], apart[0]], "Two of these transcoders predict 'h.0.mlp'"),
    ]:
        with pytest.raises(InputError, match=message):
            hl.Transcoders(layers)


def test_a_crosscoder_takes_its_sites_apart_or_side_by_side():
    coder, x = crosscoder((5, 3)), torch.randn(7, 8)
    torch.testing.assert_close(coder.encode([x[:, :5], x[:, 5:].numpy()]), latents_of(coder, x))
    with pytest.raises(InputError, match=r"\[5, 3\] wide"):
        coder.encode([x[:, 5:], x[:, :5]])


def test_relative_norms_run_from_the_first_site_to_the_second():
    coder = crosscoder((1, 1))
    coder.decoder.weight[:, :5] = torch.tensor([[2.0, 0, -3, 1, 0], [0, 2, 3, 2, 0]])
    assert coder.relative_norms[:5].tolist() == [0, 1, 0.5, 0.75, 0.5]
    with pytest.raises(InputError, match="has 3"):
        _ = crosscoder((2, 2, 2)).relative_norms


def test_every_kind_loads_as_its_own_class(tmp_path):
    sources = [{"site": "a", "model": "m"}, {"site": "a", "store": 1}]
    for number, coder in enumerate(
        [transcoder(5, 3, "a", ["b"]), crosscoder((5, 3), sources), transcoders(SITES, 5, True)]
    ):
        coder.save(tmp_path / str(number))
        loaded = hl.load_coder(tmp_path / str(number))
        assert (type(loaded), repr(loaded)) == (type(coder), repr(coder))
        torch.testing.assert_close(loaded.state_dict(), coder.state_dict(), atol=0, rtol=0)
    assert type(as_coder(Coder(coder[0].config))) is hl.Transcoder

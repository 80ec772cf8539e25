"""`evaluate` and `steer` with transcoders and sets, against plain forward hooks."""

import json
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from torch.profiler import profile

import hookline as hl
from hookline.analysis.positions import MarkedPositions
from hookline.analysis.splice import splice
from hookline.coders import Provenance
from hookline.errors import InputError
from tests import tiny
from tests.made_coders import fvu, latents_of, predicted, transcoder, transcoders
from tests.models.families import build_causal

TEXTS = ["the cat sleeps", f"rain{tiny.END_OF_TEXT}falls now", "a dog barks at the horse"]
IDS = torch.tensor([[5, 6, 7, 256, 9, 10], [11, 12, 13, 14, 15, 16]])
LOSSES = ("loss_clean", "loss_spliced", "loss_ablated", "loss_mean_ablated", "kl", "top_token_kept")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.gpt2(tmp_path_factory.mktemp("model"), width=16, layers=3)


@pytest.fixture(scope="module")
def model(folder):
    return hl.load_model(folder)


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    return collected(model, tmp_path_factory.mktemp("store"))


def collected(model, out):
    options = {"sites": model.mlp_sites(), "dtype": "fp32"}
    return hl.open_store(hl.collect_from(model, TEXTS, out=out, **options))


@contextmanager
def plain_hooks(module, sites, ids, change):
    """Put `change(the MLPs' inputs so far, output)` at each written site's ordinary positions."""
    inputs, kept = [], ((ids != 256) & (torch.arange(ids.shape[1]) > 0))[..., None]
    with ExitStack() as stack:
        for reads, writes in zip(sites[::2], sites[1::2], strict=True):
            mlp, written = map(module.get_submodule, (reads.removesuffix(":input"), writes))
            stack.enter_context(mlp.register_forward_pre_hook(lambda _, x: inputs.append(x[0])))
            stack.enter_context(
                written.register_forward_hook(lambda _, __, y: change(inputs, y).where(kept, y))
            )
        yield


def replacing(layers):
    return lambda inputs, _: predicted(layers, inputs, list(map(latents_of, layers, inputs)))


@torch.no_grad()
def plain_losses(module, layers, sites, store):
    sequences = [ids.long()[None] for ids in store.sequences(np.unique(store["sequence"][:]))]

    def log_probabilities(change):
        found = []
        for ids in sequences:
            with plain_hooks(module, sites, ids, change):
                found.append(module(ids).logits[0, :-1].double().log_softmax(-1))
        return torch.cat(found)

    def mean(inputs, _):
        return store[sites[2 * len(inputs) - 1]][:].mean(0)

    changes = (lambda _, y: y, replacing(layers), lambda _, y: 0 * y, mean)
    clean, spliced, *ablated = map(log_probabilities, changes)
    following = torch.cat([ids[0, 1:] for ids in sequences])[:, None]
    losses = [-one.gather(1, following).mean() for one in (clean, spliced, *ablated)]
    kl = (clean.exp() * (clean - spliced)).sum(1).mean()
    kept = (clean.argmax(1) == spliced.argmax(1)).double().mean()
    return pytest.approx([float(one) for one in (*losses, kl, kept)], rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "qwen3", "gemma2", "gemma3_text"])
def test_losses_equal_those_of_plain_hooks(family, tmp_path):
    module = build_causal(family)
    model = hl.models.as_loaded(module, tokenizer=tiny.byte_tokenizer())
    store, sites = collected(model, tmp_path), model.mlp_sites()
    per_layer, crossing = transcoders(sites, 16), transcoders(sites, 16, cross_layer=True)
    for coder, layers, own in [
        (per_layer[1], [per_layer[1]], sites[2:4]),
        (per_layer, per_layer, sites),
        (crossing, crossing, sites),
    ]:
        result = hl.evaluate(coder, store, model=model)
        assert [getattr(result, n) for n in LOSSES] == plain_losses(module, layers, own, store)
        assert 0 < result.top_token_kept < 1


@pytest.mark.parametrize("cross_layer", [False, True])
def test_each_layer_has_its_own_figures(model, store, cross_layer):
    sites = model.mlp_sites()
    coders, rows = transcoders(sites, 16, cross_layer), {site: store[site][:] for site in sites}
    coders[1].encoder.bias[:5] = -100
    inputs = [rows[site] for site in sites[::2]]
    latents = list(map(latents_of, coders, inputs))
    expected = [
        [
            fvu(rows[site], predicted(coders, inputs[: layer + 1], latents[: layer + 1])),
            float(latents[layer].count_nonzero(1).float().mean()),
            float((latents[layer].sum(0) == 0).float().mean()),
        ]
        for layer, site in enumerate(sites[1::2])
    ]
    dead = sum(int((a.sum(0) == 0).sum()) for a in latents) / (24 + 25 + 26)
    whole = [np.mean(expected, 0)[0], np.sum(expected, 0)[1], dead]
    for data, batch_size in ((store, 7), (rows, None)):
        result = hl.evaluate(coders, data, batch_size=batch_size, loss_tokens=0)
        assert list(result.parts) == sites[1::2]
        found = [[one.fvu, one.l0, one.dead_fraction] for one in (result, *result.parts.values())]
        np.testing.assert_allclose(found, [whole, *expected], rtol=1e-5)


def test_a_transcoder_between_two_widths_takes_its_sites_by_name():
    coder, rows = transcoder(5, 3), {"in": torch.randn(40, 5), "out": torch.randn(40, 3)}
    prediction = predicted([coder], [rows["in"]], [latents_of(coder, rows["in"])])
    result = hl.evaluate(coder, rows, "in", writes="out")
    assert (result.fvu, result.parts) == (pytest.approx(fvu(rows["out"], prediction)), {})
    rows["in"][3, 0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        hl.evaluate(coder, rows, "in", writes="out")


def test_no_allocation_grows_as_rows_times_latents(monkeypatch):
    monkeypatch.setattr("hookline.coders.coder._TILE_ELEMENTS", 1 << 14)
    coder = transcoder(4, 4, "in", ["out"], latents=1024)
    rows = {"in": torch.randn(512, 4), "out": torch.randn(512, 4)}
    with profile(profile_memory=True) as profiled:
        hl.evaluate(hl.Transcoders([coder]), rows)
    largest = max(event.self_cpu_memory_usage for event in profiled.events())
    assert 0 < largest < 512 * 1024 // 2


def test_a_set_is_measured_on_the_rows_that_all_its_layers_held_out(model, store):
    coders = transcoders(model.mlp_sites(), 16)
    split = {"store_fingerprint": store.fingerprint, "holdout": 0.4, "seed": 1}
    for layer in coders:
        layer.provenance = layer.provenance.model_copy(update=split)
    result = hl.evaluate(coders, store, loss_tokens=0)
    assert (result.held_out, result.rows) == (True, len(store.split(0.4, 1)[1]))
    coders[2].provenance = coders[2].provenance.model_copy(update={"seed": 2})
    with pytest.warns(hl.HooklineWarning, match="held out different rows"):
        assert not hl.evaluate(coders, store, loss_tokens=0).held_out


@pytest.mark.parametrize("error_term", [True, False])
@pytest.mark.parametrize("cross_layer", [False, True])
@torch.no_grad()
def test_steering_a_set_equals_decoding_the_edited_latents(model, cross_layer, error_term):
    sites, module = model.mlp_sites(), model.module
    coders = transcoders(sites, 16, cross_layer)
    coders[0].encoder.bias[2] = coders[1].encoder.bias[24] = 3  # So that these fire.

    def change(inputs, y):
        latents = list(map(latents_of, coders, inputs))
        edited = [a.clone() for a in latents]
        edited[0][..., 2], edited[0][..., 7] = 0, latents[0][..., 7] + 2
        if len(inputs) > 1:
            edited[1][..., 24] = 5
        error = y - predicted(coders, inputs, latents) if error_term else 0
        return predicted(coders, inputs, edited) + error

    with plain_hooks(module, sites, IDS, change):
        expected = module(IDS).logits
    edits = {"ablate": (0, 2), "add": {(0, 7): 2}, "clamp": [([1, np.int64(24)], 5)]}
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 256}
    with hl.steer(model, coders, error_term=error_term, **edits):
        torch.testing.assert_close(module(IDS).logits, expected)
        texts = [module.generate(IDS[1:], use_cache=use, **options) for use in (True, False)]
    assert torch.equal(*texts)


@torch.no_grad()
def test_one_transcoder_is_read_at_its_input_and_written_at_its_output(model):
    sites, module, vector = model.mlp_sites()[2:4], model.module, torch.randn(16)
    coder = transcoder(16, 16)
    coder.encoder.bias[3] = 3

    def change(inputs, y):
        return y - latents_of(coder, inputs[0])[..., 3:4] * coder.decoder.weight[:, 3] + 2 * vector

    with plain_hooks(module, sites, IDS, change):
        expected = module(IDS).logits
    with hl.steer(model, coder, sites[0], writes=sites[1], ablate=3, add=[(vector, 2)]):
        torch.testing.assert_close(module(IDS).logits, expected)


@torch.no_grad()
def test_one_layer_of_a_cross_layer_set_can_be_edited_but_predicts_nothing(model, store, tmp_path):
    coders = transcoders(model.mlp_sites(), 16, cross_layer=True)
    with hl.steer(model, coders, clamp={(1, 4): 9}):
        expected = model.module(IDS).logits
    with hl.steer(model, coders[1], clamp={4: 9}):
        assert torch.equal(model.module(IDS).logits, expected)
    coders.save(tmp_path / "set")
    for layer in (coders[0], coders[2], tmp_path / "set/layer_2"):
        with pytest.raises(InputError, match="Evaluate the whole set"):
            hl.evaluate(layer, store)
        with pytest.raises(InputError, match="whole set"), hl.steer(model, layer, error_term=False):
            pass


def test_gradients_pass_through_a_spliced_set_as_through_plain_hooks(model):
    sites, module = model.mlp_sites(), model.module
    coders = transcoders(sites, 16, cross_layer=True).requires_grad_()
    positions = MarkedPositions((IDS != 256) & (torch.arange(6) > 0))
    names = {"reads": sites[::2], "writes": sites[1::2]}
    gradients = []
    for hooks in (
        plain_hooks(module, sites, IDS, replacing(coders)),
        splice(module, coders, lambda at: at.reconstruction, positions, **names),
    ):
        embedded = module.transformer.wte(IDS).detach().requires_grad_()
        with hooks:
            logit = module(inputs_embeds=embedded).logits[:, -1, 7].sum()
        gradients.append(torch.autograd.grad(logit, [embedded, *coders.parameters()]))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_mistakes_are_named_and_leave_no_hooks(model, store):
    sites = model.mlp_sites()
    coders, nameless = transcoders(sites, 16), transcoder(16, 16)
    hooks = [len(part._forward_hooks) for part in model.module.modules()]
    for arguments, options, message in [
        ((coders,), {"add": {3: 1}}, r"as in \(3, 127\)"),
        ((coders,), {"ablate": [(3, 0)]}, "no layer 3"),
        ((coders,), {"ablate": [(-1, 0)]}, "no layer -1"),
        ((coders,), {"ablate": [(0, 24)]}, "no latent 24"),
        ((coders,), {"ablate": [(0, 1)], "add": {(0, 1): 1}}, r"\(0, 1\) is edited twice"),
        ((coders,), {"ablate": torch.ones(16)}, "belongs to one site"),
        ((coders, sites[0]), {}, "its own sites"),
        (([nameless],), {}, "do not name their sites"),
        ((nameless, sites[0]), {}, "writes="),
        ((None, sites[0]), {"writes": sites[1]}, "Leave writes out"),
        ((transcoders(sites, 8),), {}, "8 wide"),
    ]:
        with pytest.raises(InputError, match=message), hl.steer(model, *arguments, **options):
            model.module(IDS)
    assert hooks == [len(part._forward_hooks) for part in model.module.modules()]
    other = {"writes": sites[3]}
    with pytest.warns(hl.HooklineWarning, match="on site"), hl.steer(model, coders[0], **other):
        pass
    with pytest.warns(hl.HooklineWarning, match="on site"):
        hl.evaluate(coders[0], store, loss_tokens=0, **other)


def test_the_commands(cli, folder, model, store, tmp_path):
    sites = model.mlp_sites()
    coders = transcoders(sites, 16, cross_layer=True)
    for layer in coders:
        layer.provenance = layer.provenance.model_copy(update={"model": str(folder)})
    coders.save(saved := tmp_path / "set")
    result = hl.evaluate(coders, store)
    assert json.loads(cli("eval", saved, store.path, "--json").out) == result.as_dict()
    lines = [line.split() for line in cli("eval", saved, store.path).out.splitlines()]
    assert ["Top", "token", "kept", f"{result.top_token_kept:.1%}"] in [line[:4] for line in lines]
    assert [line[:2] for line in lines[-3:]] == [
        [site, f"{part.fvu:.3f}"] for site, part in result.parts.items()
    ]
    assert "Only a crosscoder" in cli("eval", saved, store.path, store.path).err

    def steered(*arguments):
        return json.loads(cli("steer", *arguments, "--tokens", 6, "--json").out)

    def expected(coder, **options):
        with hl.steer(model, coder, **options):
            return model.generate("I think that", max_new_tokens=6, temperature=0.7)

    texts = steered(saved, "--add", "1/24=30")
    assert texts["plain"] != texts["steered"] == expected(coders, add={(1, 24): 30})
    assert "as in 3/127" in cli("steer", saved, "--ablate", 3).err
    coder = transcoder(16, 16)
    coder.provenance = Provenance(model=str(folder), site=sites[0])
    coder.save(tmp_path / "one")
    texts = steered(tmp_path / "one", "--add", "2=30", "--writes", sites[1])
    assert texts["plain"] != texts["steered"] == expected(coder, add={2: 30}, writes=sites[1])

import json

import pytest
import torch
import transformers

from hookline import SparseAutoencoder, SparseAutoencoderConfig, capture, save_probes
from hookline.analysis.steering import steer
from hookline.coders import Provenance
from hookline.collection import collect_from
from hookline.errors import HooklineWarning, InputError
from hookline.models import load_model
from hookline.probes import train_probe
from tests import tiny

SITE = "transformer.h.1"
IDS = torch.tensor([[5, 6, 7, 8, 9, 10], [11, 12, 13, 14, 15, 16]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.gpt2(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder).module.requires_grad_(False)


@pytest.fixture
def sae(folder):
    config = SparseAutoencoderConfig(tiny.WIDTH, 64, architecture="topk", k=24)
    sae = SparseAutoencoder(config, torch.randn(tiny.WIDTH) / 10).requires_grad_(False)
    sae.provenance = Provenance(model=str(folder), site=SITE)
    return sae


def seen(model, ids=IDS, **inputs):
    """What the block after the site is given."""
    with capture(model, ["transformer.h.2:input"]) as cache:
        model(ids, **inputs)
    return cache["transformer.h.2:input"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_error_term_alone_leaves_the_logits_exactly_as_they_were(folder, sae, dtype):
    model = load_model(folder, dtype=dtype).module
    plain = model(IDS).logits
    with steer(model, sae):
        assert torch.equal(model(IDS).logits, plain)
    with steer(model, sae, error_term=False):
        assert not torch.allclose(model(IDS).logits, plain, atol=0.01)
    assert torch.equal(model(IDS).logits, plain)
    assert sae.training


@pytest.mark.parametrize("error_term", [True, False])
def test_edits_equal_decoding_the_edited_latents(model, sae, error_term):
    x = seen(model)
    latents, decoded = sae(x)
    busiest = latents[:, 1:].sum((0, 1)).topk(3).indices
    latents[..., busiest[0]] += 2
    latents[..., busiest[1]] = 5
    latents[..., busiest[2]] = 0
    expected = sae.decode(latents) + (x - decoded if error_term else 0)
    edits = {"add": {busiest[0]: 2}, "clamp": [(int(busiest[1]), 5)], "ablate": busiest[2:]}
    with steer(model, sae, error_term=error_term, **edits):
        steered = seen(model)
    assert torch.equal(steered[:, 0], x[:, 0])
    torch.testing.assert_close(steered[:, 1:], expected[:, 1:])
    with steer(model, sae, error_term=error_term, skip_first=False, **edits):
        torch.testing.assert_close(seen(model), expected)


def test_directions_need_no_sae_and_overlapping_ones_are_held_together(model):
    x, first = seen(model)[:, 1:], torch.randn(tiny.WIDTH)
    second = first + torch.randn(tiny.WIDTH) / 2
    with steer(model, site=SITE, add=[(first.numpy(), -3)]):
        torch.testing.assert_close(seen(model)[:, 1:], x - 3 * first)
    with steer(model, site=SITE, clamp={first: 2}, ablate=second):
        steered = seen(model)[:, 1:]
    assert (steered @ first / first.dot(first) - 2).abs().max() < 1e-4
    assert (steered @ second).abs().max() < 1e-3
    others = torch.linalg.svd(torch.stack([first, second])).Vh[2:]
    assert ((steered - x) @ others.T).abs().max() < 1e-4


def test_padding_first_positions_and_special_tokens_pass_through(model, sae):
    ids = torch.tensor([[0, 0, 5, 6, 256, 7], [5, 6, 7, 8, 0, 0]])
    mask = (ids > 0).long()
    plain = seen(model, ids, attention_mask=mask)
    for skip_tokens, expected in [(None, [[3, 5], [1, 2, 3]]), ([6], [[4, 5], [2, 3]])]:
        with steer(model, sae, add={0: 1}, skip_tokens=skip_tokens):
            changed = (seen(model, ids, attention_mask=mask) != plain).any(-1)
        assert [row.nonzero().flatten().tolist() for row in changed] == expected


def generate(model, ids, **options):
    options = {"max_new_tokens": 10, "do_sample": False, "pad_token_id": 256, **options}
    return model.generate(ids, attention_mask=(ids > 0).long(), **options)


@pytest.mark.parametrize("ids", [[[5]], [[5, 6, 7]], [[0, 0, 5, 6], [7, 8, 9, 10]]])
@pytest.mark.parametrize("error_term", [True, False])
def test_generation_is_the_same_with_and_without_the_cache(model, sae, ids, error_term):
    ids = torch.tensor(ids)
    with steer(model, sae, add={1: 3}, clamp={2: 2}, ablate=[3], error_term=error_term):
        uncached = generate(model, ids, use_cache=False)
        assert torch.equal(generate(model, ids), uncached)
        assert torch.equal(generate(model, ids, cache_implementation="static"), uncached)
    assert not torch.equal(generate(model, ids), uncached)


def test_a_loop_of_ones_own_that_passes_only_the_cache(model, sae):
    with steer(model, sae, clamp={2: 4}):
        whole, cache, steps = model.transformer(IDS)[0], None, []
        for column in IDS.split(1, dim=1):
            state, cache = model.transformer(column, cache, use_cache=True).to_tuple()
            steps.append(state)
    torch.testing.assert_close(torch.cat(steps, 1), whole)


@pytest.mark.parametrize(("name", "site"), [("Llama", "model"), ("Mamba", "backbone")])
def test_other_kinds_of_cache(name, site):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(vocab_size=257, intermediate_size=32, **sizes)
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval()
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 10}
    with steer(model, site=f"{site}.layers.0", add={torch.randn(32): 0.1}):
        cached, uncached = (generate(model, IDS, use_cache=use, **options) for use in (True, False))
    torch.testing.assert_close(cached.logits, uncached.logits)


def test_rows_without_positions_are_all_edited_and_gradients_flow():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Identity())
    x, vector = torch.randn(5, 3), torch.ones(4, requires_grad=True)
    with steer(model, site="0", add={vector: 2}):
        steered = model(x)
    torch.testing.assert_close(steered, model(x) + 2)
    assert torch.autograd.grad(steered.sum(), vector)[0].tolist() == [10] * 4


def test_a_lone_position_of_an_unknown_model_is_not_skipped_silently():
    model, x = torch.nn.Sequential(torch.nn.Identity()), torch.zeros(2, 1, 3)
    edits = {"site": "0", "add": {torch.ones(3): 2}}
    with steer(model, **edits), pytest.warns(HooklineWarning, match="skip_first=False"):
        assert torch.equal(model(x), x)
    with steer(model, skip_first=False, **edits):
        assert torch.equal(model(x), x + 2)


def test_mistakes_are_named_and_leave_no_hooks(model, sae):
    hooks = [dict(part._forward_pre_hooks) for part in model.modules()]
    for arguments, options, message in [
        ((sae,), {"add": {64: 1}}, "no latent 64"),
        ((sae,), {"ablate": [1.5]}, "no latent 1.5"),
        ((sae,), {"add": {1: 1}, "ablate": 1}, "edited twice"),
        ((sae,), {"add": [1, 2]}, "maps each target"),
        ((sae,), {"clamp": {1: float("nan")}}, "NaN"),
        ((sae,), {"add": {1: 1e39}}, "overflow"),
        ((sae,), {"ablate": ["cats"]}, "is a str"),
        ((sae,), {"ablate": [torch.zeros(32)]}, "not zero"),
        ((sae,), {"ablate": [torch.ones(5)]}, "5 numbers"),
        ((sae, []), {}, "site is empty"),
        ((sae,), {"add": {1: torch.ones(2)}}, "a tensor of one number"),
        ((sae,), {"positions": []}, "positions is empty"),
        ((sae,), {"positions": [1.5]}, "whole number"),
        ((sae,), {"positions": slice(0, 4, 2)}, "has a step"),
        ((sae,), {"positions": [-7]}, "prompt of 6 token"),
        ((sae,), {"positions": [2, 6]}, "Nothing was steered at position 6"),
        ((), {}, "which site"),
        ((torch.nn.Linear(2, 2),), {}, "Expected an SAE or another coder, but got a Linear"),
        ((None, SITE), {"ablate": [1]}, "needs an SAE"),
        ((None, SITE), {"error_term": False}, "Only an SAE"),
        ((SparseAutoencoder(SparseAutoencoderConfig(8, 8)), SITE), {}, "8 wide"),
    ]:
        with pytest.raises(InputError, match=message), steer(model, *arguments, **options):
            model(IDS)
    assert hooks == [dict(part._forward_pre_hooks) for part in model.modules()]
    with pytest.warns(HooklineWarning, match="on site"), steer(model, sae, "transformer.h.0"):
        pass
    sae.provenance = Provenance(model="gpt2", site=SITE)
    with pytest.warns(HooklineWarning, match="on model"), steer(model, sae):
        pass


def test_the_command(cli, folder, sae, tmp_path):
    sae.save(tmp_path / "sae")
    command = ("steer", tmp_path / "sae", "--prompt", "[red]a\x1b", "--tokens", 12)
    same = json.loads(cli(*command, "--json").out)
    assert same["plain"] == same["steered"] != ""

    edits = ("--add", "1=-9", "--clamp", "2=9", "--ablate", 3, "--no-error-term")
    result = json.loads(cli(*command, *edits, "--json").out)
    loaded = load_model(folder)
    with steer(
        loaded.module, tmp_path / "sae", add={1: -9}, clamp={2: 9}, ablate=[3], error_term=False
    ):
        expected = loaded.generate("[red]a\x1b", max_new_tokens=12, temperature=0.7)
    assert (result["plain"], result["steered"]) == (same["plain"], expected)
    assert expected != same["plain"]

    lines = cli(*command, "--add", "1=9").out.splitlines()
    assert lines[0].split() == ["Plain", "│", "Steered", "(add", "1=9)"]
    assert lines[2].count("[red]a\\x1b") == 2
    for edit, message in [("1", "--add 12=8"), ("a=1", "not a latent"), ("64=1", "no latent 64")]:
        code, _, error = cli(*command, "--add", edit)
        assert (code, message in error) == (1, True)
    sae.provenance = Provenance()
    sae.save(tmp_path / "nameless")
    assert "--model and --site" in cli("steer", tmp_path / "nameless").err


def test_the_command_follows_a_probe(cli, folder, tmp_path):
    data = tiny.corpus(tmp_path, 20)
    store = collect_from(folder, data, out=tmp_path / "store", sites=SITE, label_column="label")
    probe = train_probe(store, SITE, target="target", method="ridge")
    probe.save(tmp_path / "probe")
    result = json.loads(cli("steer", tmp_path / "probe", "--add", "weather=9", "--json").out)
    loaded = load_model(folder)
    with steer(loaded.module, site=probe.site, add={probe.direction("weather"): 9}):
        assert result["steered"] == loaded.generate(result["prompt"], temperature=0.7)
    assert result["steered"] != result["plain"]
    folders = save_probes({SITE: probe}, tmp_path / "all")
    assert f"Choose from: {folders[SITE]}" in cli("steer", tmp_path / "all").err
    assert "'animals', 'weather'" in cli("steer", tmp_path / "probe", "--ablate", "cats").err

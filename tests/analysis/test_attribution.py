"""`attribute` against plain hooks and autograd on a tiny model, in float64."""

import json
from contextlib import ExitStack

import pytest
import torch

import hookline as hl
from hookline.analysis import attribution
from hookline.coders import Provenance
from hookline.errors import InputError
from tests import chats, made_coders, tiny
from tests.made_coders import K, latents_of, predicted

SITE, PROMPT, OTHER, YES, NO = "transformer.h.0", "a cat", "a dog", 70, 80


@pytest.fixture(scope="module")
def model():
    return hl.load_model(chats.model().double(), tokenizer=chats.tokenizer())


def made_sae(site=SITE, origin=None, **options):
    config = hl.SparseAutoencoderConfig(
        tiny.WIDTH, 24, architecture="topk", k=K, subtract_bias=False, **options
    )
    provenance = Provenance(site=site, model=origin)
    return made_coders.made(hl.SparseAutoencoder, config, provenance).double()


def made_set(model, cross_layer):
    return made_coders.transcoders(model.mlp_sites(), tiny.WIDTH, cross_layer).double()


def hooks_on(model):
    parts = model.module.modules()
    return sum(len(one._forward_hooks) + len(one._forward_pre_hooks) for one in parts)


def plain_pass(model, text, shifts=()):
    """The logit difference, and each block's and MLP's (input, output), with `shifts` added."""
    seen = {}

    def hook(name, args, output):
        value = (output[0] if isinstance(output, tuple) else output) + dict(shifts).get(name, 0)
        seen[name] = args[0][0], value[0]
        return (value, *output[1:]) if isinstance(output, tuple) else value

    with ExitStack() as stack:
        for name in (f"transformer.h.{n}{part}" for n in (0, 1) for part in ("", ".mlp")):
            stack.enter_context(
                model.module.get_submodule(name).register_forward_hook(
                    lambda _, args, output, name=name: hook(name, args, output)
                )
            )
        logits = model.module(torch.tensor([model.tokenizer.encode(text)])).logits[0, -1]
    return logits[YES] - logits[NO], seen


def plain_gradient(model, site):
    zero = torch.zeros(len(PROMPT) + 1, tiny.WIDTH, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(plain_pass(model, PROMPT, {site: zero})[0], zero)[0]


def fall(model, removed):
    """How far the target falls without `removed`, by site. The first position is left alone."""
    shifts = {site: torch.cat([0 * rows[:1], -rows[1:]]) for site, rows in removed.items()}
    return (plain_pass(model, PROMPT)[0] - plain_pass(model, PROMPT, shifts)[0]).item()


def by_place(effects):
    return {(one.site, one.position, one.latent): one.score for one in effects}


def total(why, site):
    return sum(one.score for one in [*why, *why.errors, *why.skips] if one.site == site)


def test_gradient_scores_are_activation_times_gradient_and_add_up_to_the_site(model):
    sae = made_sae()
    why = hl.attribute(model, sae, PROMPT, YES, NO)
    value, seen = plain_pass(model, PROMPT)
    x, gradient = seen[SITE][1].detach(), plain_gradient(model, SITE)
    latents = latents_of(sae, x)
    scores = latents * (gradient @ sae.decoder.weight)
    active = [(at, j) for at, j in latents.nonzero().tolist() if at]
    assert by_place(why) == pytest.approx({(SITE, at, j): scores[at, j].item() for at, j in active})
    assert why.prompts[0].value == pytest.approx(value.item())
    assert total(why, SITE) == pytest.approx(((x - sae.tied_bias) * gradient)[1:].sum().item())

    errors = ((x - sae.decode(latents)) * gradient).sum(1)[1:].abs().sum()
    assert why.error_share == pytest.approx((errors / (errors + scores[1:].abs().sum())).item())
    first = why.top(3)[0]
    assert abs(first.score) == pytest.approx(scores[1:].abs().max().item())
    assert first.activation == pytest.approx(latents[first.position, first.latent].item())
    assert first.token == PROMPT[first.position - 1]
    assert all(one.grad is None for one in model.module.parameters())


@pytest.mark.parametrize("cross_layer", [False, True])
def test_a_sets_latent_is_scored_at_every_site_that_it_writes(model, cross_layer):
    coders, mlps = made_set(model, cross_layer), model.mlp_sites()[1::2]
    seen = plain_pass(model, PROMPT)[1]
    inputs = [seen[site][0].detach() for site in mlps]
    latents = list(map(latents_of, coders, inputs))
    gradients, expected, errors = [plain_gradient(model, site) for site in mlps], {}, {}
    for layer, (site, a) in enumerate(zip(mlps, latents, strict=True)):
        later = torch.cat(gradients[layer:][: None if cross_layer else 1], 1)
        scores = a * (later @ coders[layer].decoder.weight)
        for at, j in a[1:].nonzero().tolist():
            expected[site, at + 1, (layer, j)] = scores[at + 1, j].item()
        error = seen[site][1] - predicted(coders, inputs[: layer + 1], latents[: layer + 1])
        for at in range(1, len(a)):
            errors[site, at, None] = (error[at] @ gradients[layer][at]).item()
    why = hl.attribute(model, coders, PROMPT, YES, NO)
    assert by_place(why) == pytest.approx(expected)
    assert by_place(why.errors) == pytest.approx(errors)

    exact = hl.attribute(model, coders, PROMPT, YES, NO, method="ablation")
    for one in exact.top(12):
        layer, j = one.latent
        written = torch.zeros(len(inputs[0]), coders[layer].config.output_width).double()
        written[one.position] = latents[layer][one.position, j] * coders[layer].directions[j]
        removed = dict(zip(mlps[layer:], written.split(tiny.WIDTH, 1), strict=False))
        assert one.score == pytest.approx(fall(model, removed))


@pytest.mark.parametrize("normalise", [None, "standardise"])
def test_ablation_agrees_with_steering_and_the_gradient_with_a_small_step(model, normalise):
    sae = made_sae(normalise=normalise)
    plain = plain_pass(model, "a")[0].item()
    exact = hl.attribute(model, sae, "a", YES, NO, method="ablation")
    estimates = by_place(hl.attribute(model, sae, "a", YES, NO))
    assert len(exact) == K
    for one in exact:
        with hl.steer(model, sae, ablate=[one.latent]):
            assert one.score == pytest.approx(plain - stepped(model))
        with hl.steer(model, sae, add={one.latent: 1e-6 * one.activation}):
            slope = (stepped(model) - plain) / 1e-6
        assert estimates[SITE, 1, one.latent] == pytest.approx(slope, rel=1e-3)
    x = plain_pass(model, "a")[1][SITE][1].detach()
    error = (x - sae(x).decoded_activations) * torch.tensor([[0], [1]])
    assert exact.errors[0].score == pytest.approx(
        plain - plain_pass(model, "a", {SITE: -error})[0].item()
    )


def stepped(model):
    return plain_pass(model, "a")[0].item()


def test_a_limit_ablates_the_largest_by_gradient(model):
    sae = made_sae()
    exact = by_place(hl.attribute(model, sae, PROMPT, YES, NO, method="ablation"))
    largest = by_place(hl.attribute(model, sae, PROMPT, YES, NO).top(3))
    some = hl.attribute(model, sae, PROMPT, YES, NO, method="ablation", limit=3)
    assert by_place(some) == pytest.approx({place: exact[place] for place in largest})
    assert len(some.errors) == 3


def test_integrated_scores_add_up_to_the_fall_without_the_site(model, monkeypatch):
    monkeypatch.setattr(attribution, "_TOKENS_AT_ONCE", 200)
    sae = made_sae()
    x = plain_pass(model, PROMPT)[1][SITE][1].detach()
    why = hl.attribute(model, sae, PROMPT, YES, NO, method="integrated", steps=100)
    assert total(why, SITE) == pytest.approx(fall(model, {SITE: x - sae.tied_bias}), rel=1e-3)


@pytest.mark.parametrize("normalise", [None, "rescale"])
def test_against_a_baseline_the_integrated_scores_add_up_to_the_difference(model, normalise):
    sae = made_sae(normalise=normalise)
    why = hl.attribute(model, sae, PROMPT, YES, NO, method="integrated", steps=100, baseline=OTHER)
    value, other = (plain_pass(model, text)[0].item() for text in (PROMPT, OTHER))
    assert why.prompts[0][2:] == pytest.approx((value, other))
    assert total(why, SITE) == pytest.approx(value - other, rel=1e-3)
    assert {one.position for one in why} == {3, 4, 5}
    assert f"(baseline {why.top(1)[0].baseline_activation:.3g})" in str(why)
    assert any(one.activation == 0 < one.baseline_activation for one in why)


@pytest.mark.parametrize("cross_layer", [False, True])
def test_against_a_baseline_a_sets_terms_make_up_each_sites_change(model, cross_layer):
    coders, mlps = made_set(model, cross_layer), model.mlp_sites()[1::2]
    own, other = (plain_pass(model, text)[1] for text in (PROMPT, OTHER))
    why = hl.attribute(model, coders, PROMPT, YES, NO, baseline=OTHER)
    whole = 0
    for layer, site in enumerate(mlps):
        gradient = plain_gradient(model, site)
        skip = (own[site][0] - other[site][0]) @ coders[layer].skip.weight.T
        found = sum(one.score for one in why.skips if one.site == site)
        assert found == pytest.approx((skip * gradient).sum().item())
        whole += ((own[site][1] - other[site][1]) * gradient).sum().item()
    assert sum(total(why, site) for site in mlps) == pytest.approx(whole)


def test_a_crosscoder_is_scored_at_each_of_its_sites(model):
    sites = ["transformer.h.0", "transformer.h.1"]
    cross = made_coders.crosscoder([tiny.WIDTH] * 2, [{"site": site} for site in sites]).double()
    seen = plain_pass(model, PROMPT)[1]
    latents = latents_of(cross, torch.cat([seen[site][1] for site in sites], 1))
    found = by_place(hl.attribute(model, cross, PROMPT, YES, NO))
    assert len(found) == 2 * latents[1:].count_nonzero()
    for site, directions in zip(sites, cross.split(cross.directions), strict=True):
        scores = latents * (plain_gradient(model, site) @ directions.T)
        own = {place: score for place, score in found.items() if place[0] == site}
        assert own == pytest.approx({place: scores[place[1:]].item() for place in own})


@pytest.mark.parametrize("method", attribution.METHODS)
def test_many_prompts_and_coders_give_what_each_gives_alone(model, method):
    coders = [made_sae(), made_sae(), made_set(model, cross_layer=False)]
    prompts, targets = ["cat", "a horse", "dog"], ["x", "y", "z"]
    together = hl.attribute(model, coders, prompts, targets, method=method)
    for number, coder in enumerate(coders):
        for place, (prompt, target) in enumerate(zip(prompts, targets, strict=True)):
            own = (one for one in together.top(None, prompt=place) if one.coder == number)
            alone = hl.attribute(model, coder, prompt, target, method=method)
            assert by_place(own) == pytest.approx(by_place(alone))
    first = together.by_latent(1)[0]
    own = [one for one in together if (one.coder, one.latent) == (first.coder, first.latent)]
    assert first.score == pytest.approx(sum(one.score for one in own) / 3)
    assert first.prompts == len({one.prompt for one in own})
    assert "Mean score" in str(together)
    assert json.loads(json.dumps(together.as_dict(2)))["effects"][1]["score"] == (
        together.top()[1].score
    )


def test_a_function_sees_every_position_and_the_default_is_the_likeliest_token(model):
    sae = made_sae()
    ids = model.tokenizer.encode(PROMPT)
    early = hl.attribute(model, sae, ids, lambda logits: logits[0, 2, YES])
    shorter = by_place(hl.attribute(model, sae, ids[:3], YES))
    assert by_place(one for one in early if one.score) == pytest.approx(shorter)
    likeliest = model.module(torch.tensor([ids])).logits[0, -1].argmax()
    assert hl.attribute(model, sae, PROMPT).top() == hl.attribute(model, sae, ids, likeliest).top()


def test_a_frozen_model_in_training_mode_is_scored_without_gradients_on(model):
    sae, frozen = made_sae(), chats.model().double().requires_grad_(False).train()
    with torch.inference_mode():
        why = hl.attribute(frozen, sae, PROMPT, YES, tokenizer=model.tokenizer)
    assert why.top() == hl.attribute(model, sae, PROMPT, YES).top()
    assert frozen.training


@pytest.mark.filterwarnings("ignore:The prompt has . special")
def test_special_tokens_are_left_out_but_a_conversations_markers_are_not(model):
    sae = made_sae()
    assert {one.position for one in hl.attribute(model, sae, "a<end>b").errors} == {1, 3}
    why = hl.attribute(model, sae, chats.chat("hi"))
    assert {one.position for one in why.errors} == set(range(1, len(why.prompts[0].tokens)))


def test_a_baseline_that_differs_where_nothing_is_scored_warns(model):
    with pytest.warns(hl.HooklineWarning, match="position 0, which is left out"):
        hl.attribute(model, made_sae(), [1, 2, 3], baseline=[4, 2, 5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "no"}, r"'no' is 2 tokens: 'n' \(77\), 'o' \(78\)"),
        ({"target": ""}, "Give a token's text or its id"),
        ({"target": 260}, "only 260 tokens"),
        ({"target": "a", "versus": "a"}, "the same token"),
        ({"target": ["a", "b"]}, "lists 2 tokens for 1 prompt"),
        ({"target": torch.sum, "versus": "a"}, "versus needs a token"),
        ({"target": lambda logits: logits[0, -1]}, r"shape \(260,\)"),
        ({"target": lambda logits: logits.detach().sum()}, "no gradient"),
        ({"target": lambda logits: logits.sum() / 0}, "NaN or infinite"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": [{"role": "user", "content": ""}]}, "prompt is empty"),
        ({"prompt": ["a", ""]}, "Prompt 1: The prompt is empty"),
        ({"prompt": "<end>"}, "no token for a coder to read"),
        ({"prompt": "a" * 256}, "257 tokens do not fit the 256 positions"),
        ({"prompt": [1, 300]}, "token id 300"),
        ({"prompt": [1.5, 2]}, "Give one text"),
        ({"baseline": "cat"}, "it has 4 tokens.*the prompt 6"),
        ({"prompt": "a\udcff"}, "prompt is not valid Unicode"),
        ({"target": "\udcff"}, "target is not valid Unicode"),
        ({"prompt": "a<end>", "baseline": "<end>a"}, "Every position is left out"),
        ({"baseline": PROMPT}, "same tokens"),
        ({"baseline": [OTHER, OTHER]}, "lists 2 prompts for 1"),
        ({"method": "exact"}, "Choose from: 'gradient'"),
        ({"steps": 5}, "steps is for method='integrated'"),
        ({"method": "ablation", "limit": 0}, "Give 1 or more"),
        ({"site": f"{SITE}.mlp.c_fc"}, "32 wide, but the site's are 128"),
    ],
)
@pytest.mark.filterwarnings("ignore:This SAE was trained on site")
@pytest.mark.filterwarnings("ignore:The prompt has . special")
def test_bad_input_is_named_and_leaves_no_hook(model, options, message):
    with pytest.raises(InputError, match=message):
        hl.attribute(model, made_sae(), **{"prompt": PROMPT, **options})
    assert hooks_on(model) == 0


@pytest.mark.parametrize("method", ["integrated", "ablation"])
def test_an_interrupted_run_leaves_the_model_as_it_was(model, method):
    calls = []

    def target(logits):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return logits[0, -1, YES]

    with pytest.raises(KeyboardInterrupt):
        hl.attribute(model, made_sae(), PROMPT, target, method=method)
    assert hooks_on(model) == 0
    assert not any("forward" in vars(part) for part in model.module.modules())


def test_a_coder_of_another_model_is_refused_unless_that_is_meant(tmp_path):
    model = hl.load_model(tiny.gpt2(tmp_path))
    with pytest.raises(InputError, match=r"trained on owner/other.*other_model=True"):
        hl.attribute(model, made_sae(origin="owner/other"), PROMPT)
    with pytest.warns(hl.HooklineWarning, match="trained on model 'owner/other'"):
        assert len(hl.attribute(model, made_sae(origin="owner/other"), PROMPT, other_model=True))
    sae = made_sae()
    sae.provenance = Provenance(model=model.name, site=SITE, revision="earlier")
    with pytest.warns(hl.HooklineWarning, match="revision earlier"):
        hl.attribute(model, sae, PROMPT)


@pytest.mark.parametrize("name", ["encoder.weight", "encoder.bias", "decoder.weight", "tied_bias"])
def test_a_coder_that_holds_nan_gives_no_scores(model, name):
    sae = made_sae()
    sae.get_parameter(name)[0] = torch.nan
    with pytest.raises(InputError, match="coder's weights are finite"):
        hl.attribute(model, sae, PROMPT)


def test_coders_whose_terms_one_pass_does_not_give_are_refused(model):
    with pytest.raises(InputError, match="one layer of a cross-layer set"):
        hl.attribute(model, made_set(model, cross_layer=True)[1], PROMPT)
    sources = [{"site": SITE, "store": number} for number in (0, 1)]
    cross = made_coders.crosscoder([tiny.WIDTH] * 2, sources)
    with pytest.raises(InputError, match="also reads another model"):
        hl.attribute(model, cross, PROMPT, site=f"0/{SITE}")

"""A graph's edges and biases, in every family, and what is refused."""

import pytest
import torch

import hookline as hl
from hookline.errors import InputError
from tests import made_coders
from tests.traced import (
    FAMILIES,
    IDS,
    LAYERS,
    WIDTH,
    Frozen,
    coders_for,
    model_of,
    state_of,
    sums_of,
)


def assert_adds_up(graph):
    torch.testing.assert_close(*sums_of(graph), atol=1e-9, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_edges_and_biases_are_those_of_another_frozen_model(family):
    model = model_of(family, "eager")
    coders = coders_for(model, cross_layer=True)
    graph, frozen = hl.trace(model, coders, IDS), Frozen(model, coders)
    targets = graph.nodes[: len(graph.weights)]
    assert graph.n_active == sum(int(one[0, 1:].count_nonzero()) for one in frozen.latents) > 50

    biases, values = frozen.values([], targets), frozen.values(graph.nodes, targets)
    torch.testing.assert_close(graph.weights.sum(1) + biases, values, atol=1e-9, rtol=0)
    assert [node.bias for node in targets] == pytest.approx(biases.tolist(), abs=1e-9)
    assert_adds_up(graph)
    for kind in ("token", "feature", "error"):
        place = graph.places(kind)[2]
        moved = frozen.values([graph.nodes[place]], targets) - biases
        assert moved.abs().max() > 1e-3
        torch.testing.assert_close(graph.weights[:, place], moved, atol=1e-9, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_is_of_the_real_model_with_its_default_attention(family):
    model = model_of(family)
    coders = coders_for(model)
    graph = hl.trace(model, coders, IDS)
    assert_adds_up(graph)
    with hl.capture(model, coders.sites) as seen, torch.no_grad():
        probabilities = model(torch.tensor([IDS])).logits[0, -1].softmax(0)
    for node in graph.nodes[: len(graph.weights)]:
        if node.kind == "logit":
            assert node.probability == pytest.approx(float(probabilities[node.number]), abs=1e-5)
        else:
            coder = coders[node.layer]
            pre = coder.encoder(seen[coder.reads[0]])[0, node.position, node.number]
            assert (node.value, node.activation) == pytest.approx([float(pre)] * 2, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "norm", "kind", "writes"),
    [
        ("gemma2", "pre_feedforward_layernorm", "rms", "post_feedforward_layernorm"),
        ("gemma2", "pre_feedforward_layernorm", None, "mlp"),
        ("neox", "post_attention_layernorm", "layer", "mlp"),
    ],
)
def test_published_transcoders_read_before_the_norm(family, norm, kind, writes):
    model = model_of(family)
    sites = hl.load_model(model).mlp_sites()[::2]
    options = {"input_norm": kind, "architecture": "jumprelu", "k": None}
    layers = [
        made_coders.transcoder(WIDTH, WIDTH, f"{at}{norm}:input", [at + writes], **options)
        for at in (site.removesuffix("mlp:input") for site in sites)
    ]
    graph = hl.trace(model, layers, IDS)
    assert_adds_up(graph)
    # A threshold leaves each position with its own number of features.
    features = [graph.nodes[place] for place in graph.places("feature")]
    assert len({node.id for node in features}) == len(features) > 50
    assert all(node.activation == pytest.approx(node.value) for node in features)
    assert layers[0].tied_bias.dtype == torch.float32


def test_a_smaller_graph_is_part_of_the_whole_and_scores_lower():
    model = model_of("neox")
    coders = coders_for(model)
    whole, part = hl.trace(model, coders, IDS), hl.trace(model, coders, IDS, max_features=10)
    assert (len(part.places("feature")), part.n_active) == (10, len(whole.places("feature")))
    assert_adds_up(part)
    ids = [node.id for node in whole.nodes]
    places = [ids.index(node.id) for node in part.nodes]
    torch.testing.assert_close(part.weights, whole.weights[places[: len(part.weights)]][:, places])
    assert part.replacement < whole.replacement
    assert part.completeness < whole.completeness
    assert int(whole.influence[: len(whole.weights)].argmax()) in places


def test_later_rounds_follow_the_features_that_were_visited(monkeypatch):
    model = model_of("gpt2")
    coders = coders_for(model)
    at_once = hl.trace(model, coders, IDS, max_features=30)
    monkeypatch.setattr("hookline.analysis.graphs.tracing._ROUND", 4)
    in_rounds = hl.trace(model, coders, IDS, max_features=30, batch_size=3)
    assert_adds_up(in_rounds)
    assert in_rounds.replacement > at_once.replacement


def test_logits_are_the_likeliest_or_the_target():
    model = model_of("llama")
    model.lm_head.weight.data *= 5
    coders = coders_for(model)
    logits = [node for node in hl.trace(model, coders, IDS).nodes if node.kind == "logit"]
    shares = [node.probability for node in logits]
    assert shares == sorted(shares, reverse=True)
    assert sum(shares[:-1]) < 0.95 <= sum(shares)
    graph = hl.trace(model, coders, IDS, target=7)
    assert (graph.places("logit"), graph.nodes[0].number) == ([0], 7)


def test_special_tokens_have_no_features_or_errors():
    model = model_of("llama")
    graph = hl.trace(model, coders_for(model), [0, 4, 1, 8])
    assert {node.position for node in graph.nodes if node.kind in ("feature", "error")} == {1, 3}
    assert_adds_up(graph)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_any_precision_and_mode_leaves_the_model_as_it_was(dtype, mode):
    model = model_of("gpt2").to(dtype).train()
    coders, before = coders_for(model), state_of(model)
    with mode():
        graph = hl.trace(model, coders, IDS)
        graph.validate(2)
    torch.testing.assert_close(*sums_of(graph), atol=100 * torch.finfo(dtype).eps, rtol=0)
    assert state_of(model) == before


def bend_attention(model):
    projection = model.model.layers[1].self_attn.o_proj
    projection.forward = lambda x: torch.nn.Linear.forward(projection, x).tanh()


def hide_a_norms_divisor(model):
    model.model.norm.forward = lambda x: x / x.norm(dim=-1, keepdim=True).detach()


def scale_by_a_square(model):
    model.model.layers[0].input_layernorm.forward = lambda x: x * x.square().mean(-1, True)


@pytest.mark.parametrize("change", [bend_attention, hide_a_norms_divisor, scale_by_a_square])
def test_a_model_that_cannot_be_frozen_is_refused_whatever_its_name(change):
    model = model_of("llama")
    change(model)
    coders, before = coders_for(model), state_of(model)
    with pytest.raises(InputError, match=r"cannot be frozen.*add up to"):
        hl.trace(model, coders, IDS)
    assert state_of(model) == before


def test_rounding_that_spoils_the_sums_is_named():
    model = model_of("gpt2", tie_word_embeddings=False)
    # As in pythia-70m, all logits share a large offset, which leaves few bits for the rest.
    model.transformer.ln_f.bias.data += 200
    model.lm_head.weight.data -= model.lm_head.weight.data.mean(1, keepdim=True) - 1
    coders = coders_for(model)
    assert_adds_up(hl.trace(model, coders, IDS))
    with pytest.raises(InputError, match=r"In torch\.bfloat16.*float32"):
        hl.trace(model.bfloat16(), coders, IDS)


def test_a_family_that_is_not_listed_is_traced_if_it_freezes():
    sites = [f"model.layers.{at}.mlp{end}" for at in range(LAYERS) for end in (":input", "")]
    coders = made_coders.transcoders(sites, WIDTH)
    assert_adds_up(hl.trace(model_of("olmo2", num_key_value_heads=2), coders, IDS))
    with pytest.raises(InputError, match="cannot be frozen"):
        hl.trace(model_of("olmo", num_key_value_heads=2, clip_qkv=0.5), coders, IDS)


def test_bad_input_is_refused():
    model = model_of("gpt2")
    coders, before = coders_for(model), state_of(model)
    narrow = made_coders.transcoders(coders.sites, WIDTH // 2)
    for given, prompt, options, message in [
        ([coders[0], coders[2]], IDS, {}, "no transcoder for layer 1 of the 3"),
        ([coders[0], coders[1]], IDS, {}, "no transcoder for layer 2 of the 3"),
        ([coders[1], coders[0], coders[2]], IDS, {}, "in the model's order"),
        (coders[0], IDS, {}, "this is one transcoder"),
        (narrow, IDS, {}, "8 wide"),
        (coders, [], {}, "prompt is empty"),
        (coders, IDS * 3, {}, "16 positions"),
        (coders, IDS, {"max_tokens": 6}, "7 tokens, and the limit for a graph is 6"),
        (coders, IDS, {"max_features": 0}, "max_features is 0"),
        (coders, IDS, {"target": 40}, "token id 40"),
    ]:
        with pytest.raises(InputError, match=message):
            hl.trace(model, given, prompt, **options)
        assert state_of(model) == before


def test_a_coder_of_another_model_is_refused_unless_that_is_meant():
    model = model_of("gpt2")
    coders, model.name_or_path = coders_for(model), "someone/tuned"
    for layer in coders:
        layer.provenance = layer.provenance.model_copy(update={"model": "someone/base"})
    with pytest.raises(InputError, match="trained on someone/base"):
        hl.trace(model, coders, IDS)
    with pytest.warns(hl.HooklineWarning, match="trained on"):
        assert_adds_up(hl.trace(model, coders, IDS, other_model=True))

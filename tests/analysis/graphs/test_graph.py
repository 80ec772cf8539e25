"""Influence, scores, pruning and predictions, on graphs small enough to work out on paper."""

import math

import pytest
import torch
from scipy import stats

import hookline as hl
from hookline.analysis.graphs.graph import Graph, Node
from hookline.analysis.graphs.validating import predict
from hookline.errors import InputError, StateError
from tests.traced import IDS, coders_for, model_of

LOGIT, EARLY, LATE, WEAK, ERROR, TOKEN = range(6)


def small(unvisited=0.0):
    """token -> early -> late -> logit, with an error into the late one and a weak one beside."""
    nodes = [
        Node("logit", 2, 1, 7, probability=0.5, unvisited_size=unvisited),
        Node("feature", 0, 1, 0, activation=2.0),
        Node("feature", 1, 1, 0, activation=4.0),
        Node("feature", 1, 1, 1, activation=1.0),
        Node("error", 0, 1),
        Node("token", -1, 1, 3),
    ]
    weights = torch.zeros(4, 6)
    weights[LOGIT, LATE], weights[LOGIT, WEAK] = 9, -1
    weights[LATE, EARLY], weights[LATE, ERROR] = 3, -1
    weights[WEAK, EARLY], weights[EARLY, TOKEN] = 5, 2
    return Graph("ab", ["a", "b"], 2, nodes, weights, 3)


def test_influence_and_scores():
    graph = small()
    assert graph.influence.tolist() == pytest.approx([0, 0.3875, 0.45, 0.05, 0.1125, 0.3875])
    assert graph.top(2) == [LATE, EARLY]
    assert graph.cumulative_influence[LATE] == pytest.approx(0.45 / 1.3875)
    assert graph.replacement == pytest.approx(0.775)
    assert graph.completeness == pytest.approx(1 - 0.1125 / 1.8875)


def test_unvisited_features_score_as_an_error_node_would():
    with_error = small()
    with_error.weights[LOGIT, ERROR] = 10
    graph = small(unvisited=10)
    assert graph.replacement == pytest.approx(0.775 / 2) == with_error.replacement
    assert graph.completeness == pytest.approx(with_error.completeness)


def test_pruning_keeps_the_fewest_and_drops_what_is_cut_off():
    graph = small()
    nodes, edges = graph.prune(0.8)
    assert nodes == [LOGIT, EARLY, LATE, TOKEN]
    assert edges == [(LATE, LOGIT, 9), (TOKEN, EARLY, 2), (EARLY, LATE, 3)]
    assert (graph.prune(1, 1).nodes, len(graph.prune(1, 1).edges)) == (list(range(6)), 6)
    assert graph.prune(1, 0.9).nodes == [LOGIT, EARLY, LATE, ERROR, TOKEN]
    # The late feature alone has this share, and nothing that is left leads to it.
    assert graph.prune(0.3) == ([LOGIT, TOKEN], [])


@pytest.mark.parametrize("share", [0, 1.5, math.nan, "0.8"])
def test_a_threshold_is_a_share(share):
    with pytest.raises(InputError, match="above 0 and at most 1"):
        small().prune(share)


def test_a_prediction_follows_every_path_and_stops_a_feature_at_zero():
    assert predict(small(), [LATE, WEAK, EARLY], [1] * 4).tolist() == [9, -1, 9 * 3 / 4 - 1]


def test_gated_transcoders_predict_as_the_relu_ones_that_compute_the_same():
    model, gated, plain = model_of("llama"), [], []
    for coder in coders_for(model):
        weights = coder.state_dict()
        scale = torch.rand_like(coder.encoder.bias) * 3 + 0.2
        encoder, bias = scale[:, None] * coder.encoder.weight, scale * coder.encoder.bias
        gates = {"magnitude_log_scale": scale.log(), "magnitude_bias": bias}
        scaled = {"encoder.weight": encoder, "encoder.bias": bias}
        for made, architecture, own in [(gated, "gated", gates), (plain, "relu", scaled)]:
            config = coder.config.model_copy(update={"architecture": architecture, "k": None})
            made.append(type(coder).from_weights(config, weights | own, coder.provenance))

    def predictions(coders):
        graph = hl.trace(model, hl.Transcoders(coders), IDS[:3])
        ablations = graph.validate(graph.n_active).ablations
        return {graph.nodes[one.node].id: one.predicted for one in ablations}

    assert predictions(gated) == pytest.approx(predictions(plain))


@pytest.mark.parametrize("cross_layer", [False, True])
def test_validation_measures_the_real_model(cross_layer):
    model = model_of("gemma2")
    coders = coders_for(model, cross_layer)
    graph = hl.trace(model, coders, IDS)
    found, token = graph.validate(6), graph.nodes[0].number
    assert found is graph.validation
    assert [one.node for one in found.ablations] == graph.top(6)

    def run(edits):
        with hl.edit(model, edits), hl.capture(model, "lm_head") as seen, torch.no_grad():
            probabilities = model(torch.tensor([IDS])).logits[0, -1].softmax(0)
        logits = seen["lm_head"][0, -1]
        return float(logits[token] - logits.mean()), float(probabilities[token])

    for one in found.ablations:
        node = graph.nodes[one.node]
        coder, here = coders[node.layer], torch.eye(len(IDS))[node.position, :, None]
        parts = (node.activation * coder.directions[node.number]).chunk(len(coder.writes))
        pairs = zip(coder.writes, parts, strict=True)
        logit, probability = run({site: lambda y, w=here * part: y - w for site, part in pairs})
        expected = (run({})[0] - logit, probability)
        assert (one.measured, one.probability) == pytest.approx(expected, abs=1e-5)
    _, predicted, measured, _ = zip(*found.ablations, strict=True)
    assert found.pearson == pytest.approx(stats.pearsonr(predicted, measured)[0])
    assert found.spearman == pytest.approx(stats.spearmanr(predicted, measured)[0])
    assert found.same_sign == sum(one.predicted * one.measured > 0 for one in found.ablations) / 6
    assert math.isnan(graph.validate(1).pearson)


def test_a_changed_model_or_a_graph_without_features_is_not_validated():
    model = model_of("llama")
    coders = coders_for(model)
    graph = hl.trace(model, coders, IDS)
    model.lm_head.weight.data *= 2
    with pytest.raises(StateError, match="has changed"):
        graph.validate()
    for layer in coders:
        layer.encoder.bias -= 100
    graph = hl.trace(model, coders, IDS)
    assert graph.n_active == 0 < graph.replacement
    with pytest.raises(InputError, match="No feature is active"):
        graph.validate()

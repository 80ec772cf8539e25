"""Ablating a graph's features in the real model, beside what the graph predicts for that."""

import math

import torch
from torch import Tensor

from hookline._console import progress
from hookline.analysis.attaching import latent_number
from hookline.analysis.graphs.graph import Ablation, Graph, Node, Validation
from hookline.analysis.graphs.replacement import Pass, Subject
from hookline.analysis.splice import Splice
from hookline.errors import InputError, StateError
from hookline.models import LoadedModel


@torch.no_grad()
def validate(graph: Graph, subject: Subject, n: int) -> Validation:
    """Set each of the `n` most influential features to zero, at its own position."""
    if not (features := graph.top(n)):
        raise InputError("No feature is active on this prompt, so there is none to ablate.")
    model, logit, clean = subject.model, graph.nodes[0], Pass(subject)
    clean.run()
    before = float(clean.centred_logits[logit.number])
    if abs(before - logit.value) > _rounding(model) * float(clean.centred_logits.abs().max()):
        raise StateError(
            f"{model.name} has changed since this graph was traced: the logit was "
            f"{logit.value:.4g} and is {before:.4g}. Trace the prompt again."
        )
    slopes = [_slope(node, subject) for node in graph.nodes[: len(graph.weights)]]
    predictions, ablations = predict(graph, features, slopes).tolist(), []
    with progress("Ablating features", len(features)) as advance:
        for place, predicted in zip(features, predictions, strict=True):
            after = _without(graph.nodes[place], subject)
            measured = before - float(after.centred_logits[logit.number])
            probability = float(after.probabilities[logit.number])
            ablations.append(Ablation(place, predicted, measured, probability))
            advance(1)
    effects = torch.tensor([(one.predicted, one.measured) for one in ablations]).double().T
    same_sign = float((effects[0].sign() == effects[1].sign()).double().mean())
    return Validation(ablations, _correlation(effects), _correlation(_ranks(effects)), same_sign)


def predict(graph: Graph, features: list[int], slopes: list[float]) -> Tensor:
    """The fall in the first logit if each of `features` alone were zero.

    Each later feature of the graph moves by its slope times the change in its pre-activation,
    until it reaches zero. `slopes` has one for each target.
    """
    count = len(graph.weights)
    weights = graph.weights[:, :count].double()
    weights = weights * weights.new_tensor(slopes)[:, None]
    activations = torch.tensor([node.activation for node in graph.nodes[:count]]).double()
    layers = torch.tensor([node.layer for node in graph.nodes[:count]])
    # For each ablation, the share of its activation that each feature loses.
    lost = weights.new_zeros(count, len(features))
    lost[features, range(len(features))] = 1
    for layer in range(graph.n_layers):
        own = layers == layer
        lost[own] += (weights[own] @ lost / activations[own, None]).clamp(max=1)
    return weights[0] @ lost


def _slope(node: Node, subject: Subject) -> float:
    """How fast a target rises with its `value`. Only a gated feature has a scale of its own."""
    if node.kind != "feature" or subject.coders[node.layer].config.architecture != "gated":
        return 1.0
    return float(subject.coders[node.layer].get_parameter("magnitude_log_scale")[node.number].exp())


def _without(feature: Node, subject: Subject) -> Pass:
    latent = latent_number(subject.coders, (feature.layer, feature.number))

    def rewrite(at: Splice) -> Tensor:
        if not at.is_written_by(latent):
            return at.outputs
        return at.shifted([latent], -at.activations([latent]), error_term=True)

    ablated = Pass(subject)
    with subject.spliced(rewrite, torch.arange(len(subject.prompt)) == feature.position):
        ablated.run()
    return ablated


def _rounding(model: LoadedModel) -> float:
    """Even in float64 the real model computes some of its norms in float32."""
    return max(torch.finfo(one).eps for one in (model.dtype, torch.float32)) ** 0.5


def _ranks(rows: Tensor) -> Tensor:
    """Up to a scale and a shift. Values that tie share their mean rank."""
    return (rows[..., None] - rows[..., None, :]).sign().sum(-1)


def _correlation(pair: Tensor) -> float:
    return float(pair.corrcoef()[0, 1]) if pair.shape[1] > 1 else math.nan

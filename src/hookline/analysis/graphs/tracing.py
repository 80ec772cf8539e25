"""Building a prompt's graph: the logits first, and then the features that matter most to them."""

import re
from functools import partial

import torch
from torch import Tensor

from hookline._console import first_few, progress
from hookline.analysis.attaching import Attachment, attach
from hookline.analysis.graphs.edges import Measured, Sources, Tracer
from hookline.analysis.graphs.graph import Graph, Node
from hookline.analysis.graphs.influence import influence_of, shares_of
from hookline.analysis.graphs.replacement import RealPass, Subject
from hookline.analysis.prompts import token_text
from hookline.analysis.splice import check_sites
from hookline.coders import Transcoders
from hookline.errors import InputError
from hookline.hooks.paths import named_submodules
from hookline.models import LoadedModel

LOGITS_SHARE, MOST_LOGITS = 0.95, 10
# Influence is estimated again after each round of this many features.
_ROUND = 128


def sites_in(model: LoadedModel, coders: Transcoders) -> Attachment:
    """The set's sites. It must have one transcoder for each of the model's blocks."""
    sites = attach(model, coders)
    for name, site in check_sites(model.module, sites.written).items():
        # An edit here would be taken for the transcoder's error, and its feature would still act.
        if site.module._forward_hooks:
            raise InputError(
                f"{name!r} has a hook, such as that of a steer, edit or capture block, and tracing "
                "replaces this site's values. Trace outside the block, or remove the hook."
            )
    found = [re.match(r"(.+?)\.(\d+)\.", site) for site in sites.written]
    stacks = {one[1] for one in found if one}
    if all(found) and len(stacks) == 1:
        stack, layers = stacks.pop(), [int(one[2]) for one in found if one]
        count = len(list(named_submodules(model.module)[stack].children()))
        if missing := [layer for layer in range(count) if layer not in layers]:
            raise InputError(
                f"This set has no transcoder for layer {first_few(missing, 8)} of the {count} in "
                f"{model.name}, and a graph needs one for every MLP. Train a whole set with "
                "`hookline run --transcoders`, or load all of its layers."
            )
        if layers != list(range(count)):
            raise InputError(
                f"These transcoders are for the layers {first_few(layers, 12)}. Give one for each "
                "layer, in the model's order."
            )
    return sites


def build_graph(
    subject: Subject,
    target: int | None,
    max_features: int,
    batch_size: int,
) -> Graph:
    model, coders, _, prompt = subject
    with torch.enable_grad(), torch.autocast(model.device.type, enabled=False):
        real = RealPass(subject)
        if not real.logits.isfinite().all():
            raise InputError(f"{model.name} gives logits that are not finite. Run it in float32.")
        with torch.no_grad():
            sources = Sources(real)
        tracer = Tracer(real, sources, batch_size)
        with torch.no_grad():
            logits = tracer.measure(_logit_nodes(real, target))
            chosen, features = _explore(tracer, sources, logits, max_features)

    edges = torch.cat([logits.edges, features.edges])
    unvisited = torch.arange(len(sources.nodes)) < sources.n_features
    unvisited[chosen] = False
    rest = edges[:, unvisited]
    sums = zip(rest.sum(1).tolist(), rest.abs_().sum(1).tolist(), strict=True)
    targets = [
        node._replace(unvisited=total, unvisited_size=size)
        for node, (total, size) in zip(logits.nodes + features.nodes, sums, strict=True)
    ]
    from_logits = edges.new_zeros(len(edges), len(logits.nodes))
    return Graph(
        prompt=prompt.text,
        tokens=prompt.tokens,
        n_layers=len(coders),
        nodes=targets + sources.nodes[sources.n_features :],
        weights=torch.cat([from_logits, edges[:, chosen], edges[:, sources.n_features :]], 1),
        n_active=sources.n_features,
        model=model.name,
        cross_layer=coders.cross_layer,
    )


def _logit_nodes(real: RealPass, target: int | None) -> list[Node]:
    """The target, or else the fewest likeliest tokens that have most of the probability."""
    if target is not None:
        ids = [target]
    else:
        likeliest = real.probabilities.topk(min(MOST_LOGITS, len(real.probabilities)))
        count = int((likeliest.values.cumsum(0) < LOGITS_SHARE).sum()) + 1
        ids = likeliest.indices[:count].tolist()
    logit = partial(Node, "logit", len(real.coders), len(real.prompt) - 1)
    return [
        logit(id, token_text(real.model, id), probability=float(real.probabilities[id]))
        for id in ids
    ]


def _explore(
    tracer: Tracer, sources: Sources, logits: Measured, most: int
) -> tuple[Tensor, Measured]:
    """Up to `most` features in the order of `sources`, and their places there.

    Each round takes those with the most influence through the ones that were visited before.
    """
    total, count = sources.n_features, min(most, sources.n_features)
    probabilities = torch.tensor([node.probability for node in logits.nodes], dtype=torch.float64)
    direct = (probabilities / probabilities.sum() @ shares_of(logits.edges))[:total].float()
    chosen, nodes = torch.empty(count, dtype=torch.int64), []
    edges, shares = logits.edges.new_empty(count, len(sources.nodes)), torch.empty(count, total)
    with progress("Tracing features", count) as advance:
        for done in range(0, count, _ROUND):
            influence = direct + influence_of(shares[:done], direct, chosen[:done])
            influence[chosen[:done]] = -1
            new = slice(done, min(done + _ROUND, count))
            chosen[new] = influence.topk(new.stop - done).indices.sort().values
            visited, edges[new] = tracer.measure([sources.nodes[at] for at in chosen[new].tolist()])
            shares[new] = shares_of(edges[new])[:, :total]
            nodes += visited
            advance(len(visited))
    chosen, order = chosen.sort()
    return chosen, Measured([nodes[at] for at in order.tolist()], edges[order])

"""The slider's stops. Each is a result of `Graph.prune`, so the page prunes nothing itself."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from hookline.analysis.graphs.graph import NODE_THRESHOLD, Graph
from hookline.errors import InputError

MOST_NODES = 2000
"""Features and errors on a page, which holds every edge between them."""
_FEATURES_AT_FIRST = 25
_FEATURES_AT_STOPS = (3, 6, 10, 14, 19, 25, 32, 42, 55, 75, 100, 150, 250, 400, 650, 1000)


class Pruning(NamedTuple):
    places: list[int]
    """The nodes that the page holds, in the graph's order."""
    targets: list[int]
    """Those of them that have inputs, which come first."""
    thresholds: list[float]
    first: int
    """The stop at which the page opens."""
    node_stops: ndarray
    """(places,): bit i is set if the node is left at stop i."""
    edge_stops: ndarray
    """(targets, places): the same for edges."""


def prune_at_stops(graph: Graph, start: float | None, edge_threshold: float) -> Pruning:
    held, highest = _held(graph)
    if start is not None and highest < start <= 1:
        raise InputError(
            f"A page holds {MOST_NODES:,} features and errors, and node_threshold={start} keeps "
            f"more. Choose at most {highest}."
        )
    shares = graph.cumulative_influence[graph.places("feature")].sort().values.tolist()
    # Thresholds are rounded, so that a reader can pass the one on the page to `prune`.
    by_count = {n: round(shares[n - 1], 3) for n in _FEATURES_AT_STOPS if n <= len(shares)}
    if start is None:
        start = min(by_count.get(_FEATURES_AT_FIRST, 1.0), highest)
    others = {*by_count.values(), NODE_THRESHOLD, highest}
    thresholds = sorted({start, *(share for share in others if 0 < share <= highest)})

    places = held.nonzero().flatten().tolist()
    targets = [place for place in places if place < len(graph.weights)]
    on_page = held.cumsum(0).numpy() - 1
    node_stops = np.zeros(len(places), np.int32)
    edge_stops = np.zeros((len(targets), len(places)), np.int32)
    for stop, threshold in enumerate(thresholds):
        nodes, edges = graph.prune(threshold, edge_threshold)
        node_stops[on_page[nodes]] |= 1 << stop
        rows, columns = [edge.target for edge in edges], [edge.source for edge in edges]
        edge_stops[on_page[rows], on_page[columns]] |= 1 << stop
    return Pruning(places, targets, thresholds, thresholds.index(start), node_stops, edge_stops)


def _held(graph: Graph) -> tuple[torch.Tensor, float]:
    """A mask of the nodes on the page, and the highest threshold that keeps no others."""
    held = torch.ones(len(graph.nodes), dtype=torch.bool)
    prunable = torch.tensor(graph.places("feature") + graph.places("error"), dtype=torch.long)
    weakest = prunable[graph.influence[prunable].argsort(descending=True, stable=True)[MOST_NODES:]]
    held[weakest] = False
    if not graph.influence[weakest].any():
        return held, 1.0
    # Pruning keeps nodes that tie, so the threshold stays below all that tie with a missing one.
    stronger = graph.influence[graph.influence > graph.influence[weakest[0]]]
    return held, math.floor(1000 * stronger.sum() / graph.influence.sum()) / 1000

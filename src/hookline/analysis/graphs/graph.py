"""An attribution graph as plain data (Ameisen et al. 2025, "Circuit Tracing")."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from hookline._arguments import check_choice, whole_number
from hookline.analysis.graphs.influence import influence_of, shares_of
from hookline.defaults import EDGE_THRESHOLD, NODE_THRESHOLD
from hookline.errors import InputError

Kind = Literal["logit", "feature", "error", "token"]


class Node(NamedTuple):
    """A next token, a latent at one position, what an MLP's transcoder misses there, or a token."""

    kind: Kind
    layer: int
    """-1 for a token, and the number of layers for a logit."""
    position: int
    number: int = -1
    """A feature's latent within its layer, or the id of a token or a logit."""
    label: str = ""
    """A feature's label if it has one, or the text of a token or a logit."""
    activation: float = 0.0
    """A feature's value."""
    probability: float = 0.0
    """A logit's, in the real model."""
    value: float = 0.0
    """A feature's pre-activation, or a logit less the mean logit, before any soft cap."""
    bias: float = 0.0
    """What `value` would be with no source at all."""
    unvisited: float = 0.0
    """The sum of its edges from active features that are not in the graph."""
    unvisited_size: float = 0.0
    """The sum of those edges' absolute values."""

    @property
    def id(self) -> str:
        """Unique in a graph. It is also the node's `node_id` in circuit-tracer's JSON."""
        # circuit-tracer's own id for an error can be that of a feature in layer 0.
        parts = {
            "logit": (self.layer + 1, self.number),
            "feature": (self.layer, self.number),
            "error": ("err", self.layer),
            "token": ("E", self.number),
        }[self.kind]
        return f"{parts[0]}_{parts[1]}_{self.position}"


class Edge(NamedTuple):
    """What one node adds to another's `value`. Both are places in `Graph.nodes`."""

    source: int
    target: int
    weight: float


class Pruned(NamedTuple):
    """What is left of a graph: places in `Graph.nodes`, in rising order, and their edges."""

    nodes: list[int]
    edges: list[Edge]


class Ablation(NamedTuple):
    """One feature set to zero. The effects are falls in the first logit node's `value`."""

    node: int
    """Its place in `Graph.nodes`."""
    predicted: float
    """By the graph: along every path, with attention and norms frozen."""
    measured: float
    """In the real model."""
    probability: float
    """Of the first logit's token, in the real model without the feature."""


@dataclass(frozen=True)
class Validation:
    """The most influential features, each ablated in the real model."""

    ablations: list[Ablation]
    """The most influential first."""
    pearson: float
    """The correlation of predicted with measured effects. NaN where there is none."""
    spearman: float
    """The same for their ranks."""
    same_sign: float
    """The share of the ablations whose effect has the predicted sign."""


@dataclass(eq=False, repr=False)
class Graph:
    """The direct effects between the nodes of one prompt.

    `nodes` has the logits (the likeliest or the chosen one first), the features, the errors and
    the tokens, in that order. Only the first two kinds are targets of edges, so `weights` is
    (targets, nodes), and `weights[t, s]` is what node s adds to the `value` of node t. For each
    target, its row, its `bias` and its `unvisited` add up to its `value`.
    """

    prompt: str
    tokens: list[str]
    n_layers: int
    nodes: list[Node]
    weights: Tensor
    n_active: int
    """How many features are active on the prompt, those that are not in the graph included."""
    model: str = ""
    cross_layer: bool = False
    validation: Validation | None = field(default=None, kw_only=True)

    def places(self, kind: Kind) -> list[int]:
        """Where the nodes of one kind are in `nodes`."""
        check_choice("kind", kind, get_args(Kind))
        return [place for place, node in enumerate(self.nodes) if node.kind == kind]

    def top(self, n: int = 10) -> list[int]:
        """The places of the `n` most influential features, the strongest first."""
        influence = self.influence.tolist()
        ordered = sorted(self.places("feature"), key=influence.__getitem__, reverse=True)
        return ordered[: whole_number("n", n)]

    @cached_property
    def influence(self) -> Tensor:
        """(nodes,): the strength of all paths from each node to the logits. 0 for a logit."""
        return influence_of(self._shares, self._probabilities)

    @cached_property
    def cumulative_influence(self) -> Tensor:
        """(nodes,): the share of all influence in each node and the stronger ones, up to 1."""
        strengths, order = self.influence.sort(descending=True, stable=True)
        running = strengths.cumsum(0)
        return torch.empty_like(running).index_copy(0, order, running / running[-1]).nan_to_num(1)

    @property
    def replacement(self) -> float:
        """The share of the logits' influence that starts at tokens, and not at errors."""
        tokens = float(self.influence[self.places("token")].sum())
        total = tokens + float(self._importance[: len(self.weights)] @ self._error_shares)
        return tokens / total if total else math.nan

    @property
    def completeness(self) -> float:
        """The share of the nodes' inputs that is not error, weighted by their influence."""
        targets = self._importance[: len(self.weights)]
        # Features that are not in the graph weigh in as error nodes do, which have no inputs.
        total = self._importance.sum() + targets @ self._unvisited_shares
        return float(1 - targets @ self._error_shares / total)

    def prune(
        self, node_threshold: float = NODE_THRESHOLD, edge_threshold: float = EDGE_THRESHOLD
    ) -> Pruned:
        """The fewest nodes, and then edges, that hold these shares of the influence.

        Tokens and logits always stay. Features and errors that lead nowhere are then dropped,
        and so are features that nothing leads to.
        """
        check_thresholds(node_threshold=node_threshold, edge_threshold=edge_threshold)
        count = len(self.weights)
        fixed, is_feature = self._are("token", "logit"), self._are("feature")
        kept = _strongest(self.influence, node_threshold) | fixed
        shares = shares_of(self.weights * kept * kept[:count, None])
        importance = influence_of(shares, self._probabilities) + self._probabilities
        edges = _strongest(shares * importance[:count, None], edge_threshold)
        while True:
            has_input = torch.zeros_like(kept)
            has_input[:count] = edges.any(1)
            left = fixed | (kept & edges.any(0) & (has_input | ~is_feature))
            if torch.equal(left, kept):
                break
            kept, edges = left, edges & left & left[:count, None]
        targets, sources = edges.nonzero().T.tolist()
        weights = self.weights[edges].tolist()
        return Pruned(kept.nonzero().flatten().tolist(), list(map(Edge, sources, targets, weights)))

    def _are(self, *kinds: Kind) -> Tensor:
        return torch.tensor([node.kind in kinds for node in self.nodes])

    @cached_property
    def _probabilities(self) -> Tensor:
        return torch.tensor([node.probability for node in self.nodes], dtype=torch.float64)

    @property
    def _importance(self) -> Tensor:
        return self.influence + self._probabilities

    @cached_property
    def _unvisited_sizes(self) -> Tensor:
        targets = self.nodes[: len(self.weights)]
        return torch.tensor([node.unvisited_size for node in targets], dtype=torch.float64)

    @property
    def _shares(self) -> Tensor:
        return shares_of(self.weights, self._unvisited_sizes)

    @cached_property
    def _unvisited_shares(self) -> Tensor:
        sizes = self._unvisited_sizes
        return (sizes / (sizes + self.weights.abs().sum(1, dtype=sizes.dtype))).nan_to_num(0)

    @cached_property
    def _error_shares(self) -> Tensor:
        """(targets,): how much of each one's input is from errors or unvisited features."""
        return self._shares[:, self.places("error")].sum(1) + self._unvisited_shares


def check_thresholds(**shares: float) -> None:
    for name, share in shares.items():
        if not (isinstance(share, Real) and 0 < share <= 1):
            raise InputError(
                f"{name} is {share!r:.60}. Give a share of the influence, above 0 and at most 1."
            )


def _strongest(scores: Tensor, share: float) -> Tensor:
    """A mask of the fewest scores that hold this share of their sum, and any that tie with them."""
    ordered = scores[scores > 0].sort(descending=True).values
    if share == 1 or not len(ordered):
        return scores > 0
    running = ordered.cumsum(0)
    return scores >= ordered[torch.searchsorted(running, share * running[-1])]

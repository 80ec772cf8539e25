"""A prompt's sources, and the edges from all of them to any target."""

from typing import NamedTuple

import torch
from torch import Tensor

from hookline.analysis.graphs.graph import Node
from hookline.analysis.graphs.replacement import EmptyPass, RealPass
from hookline.coders.config import spans
from hookline.errors import InputError
from hookline.models import inputs, placement
from hookline.models.freezing import cannot_freeze


class _Writes(NamedTuple):
    """What the sources write at one site, with the same number of slots at each position."""

    vectors: Tensor
    """(positions, slots, width)"""
    sources: Tensor
    """(positions, slots). An unused slot has a vector of zeros."""


class Sources:
    """Every active feature, then every error, then every token, and what each of them writes."""

    def __init__(self, real: RealPass) -> None:
        self.nodes: list[Node] = []
        prompt, like = real.prompt, real.coders[0].tied_bias
        kept = prompt.kept.to(like.device)
        positions = kept.nonzero().flatten()
        numbers = [self._add_features(real, layer, positions) for layer in range(len(real.coders))]
        self.n_features = len(self.nodes)
        mlps = []
        for layer, at in enumerate(real.splices):
            errors = self._add([Node("error", layer, one) for one in positions.tolist()])
            vectors, sources = [at.error.to(like)[:, None]], [errors.to(kept.device)[:, None]]
            for reading, part in at.writers:
                coder, code = reading.block.coder, reading.code
                directions = coder.directions[:, spans(coder.config.output_widths)[part]]
                vectors.append(directions[code.indices] * code.values[..., None])
                sources.append(numbers[layer - part])
            mlps.append(_Writes(*(_spread(torch.cat(one, 1), kept) for one in (vectors, sources))))
        pairs = enumerate(zip(prompt.ids.tolist(), prompt.tokens, strict=True))
        tokens = self._add([Node("token", -1, position, *pair) for position, pair in pairs])
        embeddings = real.written[0][0, :, None].to(like)
        self._writes = [_Writes(embeddings, tokens.to(kept.device)[:, None]), *mlps]

    def edges(self, gradients: tuple[Tensor, ...]) -> Tensor:
        """(targets, sources), from the targets' gradients at the embeddings and the first MLPs."""
        like = self._writes[0].vectors
        edges = like.new_zeros(len(self.nodes), len(gradients[0]))
        for (vectors, sources), gradient in zip(self._writes, gradients, strict=False):
            products = vectors @ gradient.to(like).permute(1, 2, 0)
            edges.index_add_(0, sources.flatten(), products.flatten(0, 1))
        return edges.T.cpu()

    def _add(self, nodes: list[Node]) -> Tensor:
        self.nodes += nodes
        return torch.arange(len(self.nodes) - len(nodes), len(self.nodes))

    def _add_features(self, real: RealPass, layer: int, positions: Tensor) -> Tensor:
        """Returns the source in each slot of the layer's code."""
        labels = dict(real.coders[layer].labels)
        code = next(reading.code for reading, part in real.splices[layer].writers if part == 0)
        active = code.values != 0
        columns = (positions[active.nonzero()[:, 0]], code.indices[active], code.values[active])
        nodes = [
            Node("feature", layer, position, latent, labels.get(latent, ""), activation)
            for position, latent, activation in zip(*(one.tolist() for one in columns), strict=True)
        ]
        added = self._add(nodes).to(active.device)
        return torch.zeros_like(code.indices, dtype=added.dtype).masked_scatter(active, added)


def _spread(rows: Tensor, kept: Tensor) -> Tensor:
    """Rows for the kept positions, with zeros for the others."""
    return rows.new_zeros(len(kept), *rows.shape[1:]).index_put((kept,), rows)


class Measured(NamedTuple):
    """Targets, with their `value` and `bias` filled in, and their edges (targets, sources)."""

    nodes: list[Node]
    edges: Tensor


class Tracer:
    """Finds the edges into `batch_size` targets with each backward pass."""

    def __init__(self, real: RealPass, sources: Sources, batch_size: int) -> None:
        self._real, self._sources = real, sources
        self._empty = EmptyPass(real, batch_size)

    def measure(self, targets: list[Node]) -> Measured:
        """Targets that are sorted by layer cost least, since a pass starts at its highest one."""
        size = self._empty.copies
        parts = [self._batch(targets[at : at + size]) for at in range(0, len(targets), size)]
        nodes = [node for part in parts for node in part.nodes]
        return Measured(nodes, torch.cat([part.edges for part in parts]))

    def _batch(self, targets: list[Node]) -> Measured:
        empty, layers = self._empty, sorted({node.layer for node in targets})
        values, biases = torch.empty(2, len(targets), dtype=torch.float64)
        outputs, seeds = [], []
        for layer in layers:
            copies = [copy for copy, node in enumerate(targets) if node.layer == layer]
            positions = [targets[copy].position for copy in copies]
            numbers = [targets[copy].number for copy in copies]
            output, vectors, values[copies], biases[copies] = self._read(layer, positions, numbers)
            seed = torch.zeros_like(output)
            seed[copies, positions] = vectors.to(seed)
            outputs.append(output)
            seeds.append(seed)
        written = empty.written[: layers[-1] + 1]
        gradients = torch.autograd.grad(
            outputs, written, seeds, retain_graph=True, materialize_grads=True
        )
        edges = self._sources.edges(gradients)[: len(targets)]
        self._check_sums(edges, values, biases)
        rows = zip(targets, values.tolist(), biases.tolist(), strict=True)
        return Measured(
            [node._replace(value=value, bias=bias) for node, value, bias in rows], edges
        )

    def _read(
        self, layer: int, positions: list[int], numbers: list[int]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What these targets read, the vectors that they read it with, their values and biases."""
        real, empty = self._real, self._empty
        if layer == len(real.coders):
            head = placement.real(real.model.module, inputs.head_of(real.model).weight)
            vectors = head[numbers] - head.mean(0)
            return empty.final, vectors, real.centred_logits[numbers], empty.centred_logits[numbers]
        weight, bias = (one[numbers] for one in real.coders[layer].encoder.parameters())
        values, biases = (
            ((one.read[layer][0, positions].to(weight) * weight).sum(1) + bias).cpu().double()
            for one in (real, empty)
        )
        return empty.read[layer], weight, values, biases

    def _check_sums(self, edges: Tensor, values: Tensor, biases: Tensor) -> None:
        """Edges and biases are found with no source present, and values with all of them.

        So the sums agree only if the frozen model is affine between the two.
        """
        model = self._real.model
        sums = edges.sum(1).double() + biases
        sizes = edges.abs().sum(1) + biases.abs()
        coarsest = max(torch.finfo(one).eps for one in (model.dtype, edges.dtype))
        if len(wrong := (~((sums - values).abs() <= coarsest**0.5 * sizes)).nonzero()):
            found, expected = float(sums[wrong[0]]), float(values[wrong[0]])
            evidence = f"a node's edges and bias add up to {found:.6g}, not to its {expected:.6g}"
            if coarsest > torch.finfo(torch.float32).eps:
                raise InputError(
                    f"In {model.dtype}, {evidence}, so the graph of {model.name} would be wrong. "
                    "Rounding may be the cause. Run the model in float32 (--model-dtype fp32)."
                )
            raise cannot_freeze(model.name, evidence)

"""A site as a sum of terms, each of which an attribution moves to its baseline and scores."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from hookline.analysis.prompt_passes import Layer
from hookline.analysis.splice import Reading

ERROR, SKIP = -1, -2
"""In the place of a latent's number, for the terms that are not latents."""
_NUMBERS_AT_ONCE = 1 << 18


class Terms:
    """One layer's terms, each less its baseline, at the positions that `kept` marks.

    First come the active latents, then each position's error term. Against a contrasting prompt
    each position's skip follows, if the coder has one. The bias never moves, so it is no term.
    """

    def __init__(self, layer: Layer, baseline: Layer | None, kept: Tensor) -> None:
        self.layer, self._baseline, self._kept = layer, baseline, kept
        self._like = like = layer.at.outputs
        readings = [one.reading for one in (layer, baseline) if one is not None]
        rows, latents, values = _active(readings, like)
        amounts = values[0] * layer.reading.scale.to(like)[rows, 0]
        if baseline is not None:
            amounts -= values[1] * baseline.reading.scale.to(like)[rows, 0]
        moves = amounts != 0
        self._rows, self._amounts, latents = rows[moves], amounts[moves], latents[moves]
        self._used, self._places = latents.unique(return_inverse=True)
        self._latents, self._values = latents + layer.reading.block.latents.start, values[:, moves]
        error = layer.at.error if baseline is None else layer.at.error - baseline.at.error
        self._others = {ERROR: error}

    def add_skip(self, layers: Sequence["Terms"]) -> None:
        """What the reconstruction changes by beside the latents, of which `layers` has all."""
        at, config = self.layer.at, self.layer.reading.block.coder.config
        if self._baseline is None or not (config.has_skip or config.normalise):
            return
        writers = [one for one in layers if one.layer.coder == self.layer.coder]
        latents = sum(one._written(at.site) for one in writers if at.site in one.layer.writes)
        self._others[SKIP] = at.reconstruction - self._baseline.at.reconstruction - latents

    @cached_property
    def places(self) -> Tensor:
        """(terms, 2): each one's prompt and position."""
        every = torch.arange(len(self._like)).repeat(len(self._others))
        return self._kept.nonzero()[torch.cat([self._rows.cpu(), every])]

    @cached_property
    def latents(self) -> Tensor:
        """(terms,): each one's number in its coder, or `ERROR` or `SKIP`."""
        others = torch.tensor(list(self._others)).repeat_interleave(len(self._like))
        return torch.cat([self._latents.cpu(), others])

    @property
    def activations(self) -> Tensor:
        """(2, terms): each latent's in the prompt and in the baseline. Other terms have zeros."""
        others = len(self._others) * len(self._like)
        return torch.nn.functional.pad(self._values.cpu(), (0, others))

    def scores(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """(terms,): each one's product with the gradients (rows, width) where it is written."""
        scores = torch.zeros_like(self._amounts)
        for site in self.layer.writes:
            gradient = gradients[site].to(self._like)
            for some, directions in self._directions(site):
                scores[some] += torch.linalg.vecdot(directions, gradient[self._rows[some]])
        own = gradients[self.layer.at.site].to(self._like)
        others = [torch.linalg.vecdot(vectors, own) for vectors in self._others.values()]
        return torch.cat([scores * self._amounts, *others]).cpu()

    def total(self) -> dict[str, Tensor]:
        """By site, the sum of all the terms: (prompts, positions, width)."""
        totals = {}
        for site in self.layer.writes:
            rows = self._written(site)
            if site == self.layer.at.site:
                rows = sum(self._others.values(), rows)
            totals[site] = rows.new_zeros(*self._kept.shape, rows.shape[1])
            totals[site][self._kept] = rows
        return totals

    def each(self, terms: Tensor) -> dict[str, Tensor]:
        """By site, each of `terms` alone in a copy of its prompt: (terms, positions, width)."""
        count, is_latent = len(self._amounts), terms < len(self._amounts)
        positions, copies = self.places[terms, 1], torch.arange(len(terms))
        latents, shifts = self._used[self._places[terms[is_latent]]], {}
        for site, part in self.layer.writes.items():
            directions = self.layer.reading.directions(latents, part).to(self._like)
            vectors = directions.new_zeros(len(terms), directions.shape[1])
            vectors[is_latent] = self._amounts[terms[is_latent], None] * directions
            if site == self.layer.at.site:
                others = torch.cat(list(self._others.values()))
                vectors[~is_latent] = others[terms[~is_latent] - count]
            shifts[site] = vectors.new_zeros(len(terms), self._kept.shape[1], vectors.shape[1])
            shifts[site][copies, positions] = vectors
        return shifts

    def _written(self, site: str) -> Tensor:
        """(rows, width): what the latents together add to `site`."""
        part, config = self.layer.writes[site], self.layer.reading.block.coder.config
        rows = self._like.new_zeros(len(self._like), config.output_widths[part])
        for some, directions in self._directions(site):
            rows.index_add_(0, self._rows[some], self._amounts[some, None] * directions)
        return rows

    def _directions(self, site: str) -> Iterator[tuple[slice, Tensor]]:
        """The direction of each active latent, a few at a time."""
        table = self.layer.reading.directions(self._used, self.layer.writes[site])
        table = table.to(self._like).contiguous()
        size = max(_NUMBERS_AT_ONCE // table.shape[1], 1)
        for start in range(0, len(self._places), size):
            some = slice(start, start + size)
            yield some, table.index_select(0, self._places[some])


def _active(readings: Sequence[Reading], like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows and latents that are active in either of two readings, and (2, n) their values."""
    total, keys, values = readings[0].code.n_latents, [], []
    for reading in readings:
        rows, slots = reading.code.values.nonzero(as_tuple=True)
        keys.append((rows * total + reading.code.indices[rows, slots]).to(like.device))
        values.append(reading.code.values[rows, slots].to(like))
    distinct, places = torch.cat(keys).unique(return_inverse=True)
    table = like.new_zeros(2, len(distinct))
    for line, where, own in zip(table, places.split(list(map(len, keys))), values, strict=False):
        line[where] = own
    return distinct // total, distinct % total, table

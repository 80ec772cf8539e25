"""`splice`: the one way in which a coder enters a model's forward pass."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hookline.analysis.positions import Positions, marks
from hookline.coders import Coder, Transcoders
from hookline.coders.config import spans
from hookline.coders.kinds import blocks_of
from hookline.coders.normalising import row_units
from hookline.errors import InputError
from hookline.hooks import edit
from hookline.hooks.modes import evaluating
from hookline.hooks.sites import Site, find_each, short_name
from hookline.kernels import Code
from hookline.store.aligned import joined

Sites = Sequence[str | None]
"""A name for each of a coder's sites, or each layer of a set. None leaves that one out."""


class Block(NamedTuple):
    """A coder, or one layer of a set, and where it is attached."""

    coder: Coder
    latents: range
    """Their numbers in the set."""
    reads: Sites
    writes: Sites


class Reading:
    """What one block has read in one pass. Its code is computed when it is first used."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.rows: dict[int, Tensor] = {}
        self.written: set[int] = set()

    @property
    def finished(self) -> bool:
        sites = (*self.block.reads, *self.block.writes)
        return len(self.rows) + len(self.written) == sum(site is not None for site in sites)

    @cached_property
    def inputs(self) -> Tensor:
        """(n, ..., input width)"""
        coder, _, reads, writes = self.block
        if missing := [site for place, site in enumerate(reads) if place not in self.rows]:
            raise InputError(
                f"The site {writes[min(self.written)]!r} ran before {missing[0]!r}, which the "
                f"{coder.config.kind} reads, so its latents are not known there. Write to a site "
                "that comes later in the pass."
            )
        return joined([self.rows[place] for place in range(len(reads))])

    @cached_property
    def code(self) -> Code:
        """In the block's own numbers, from 0."""
        coder = self.block.coder
        return coder.encode_sparse(self.inputs.to(coder.directions.device))

    @cached_property
    def scale(self) -> Tensor:
        """(n, ..., 1): the size of a direction in each row. It is 1 unless the coder normalises."""
        return row_units(self.inputs, self.block.coder.config.normalise)[1]

    def directions(self, latents: Tensor | list[int], part: int) -> Tensor:
        """(len(latents), width): what they write to the block's `part`-th site, in its numbers."""
        coder = self.block.coder
        span = spans(coder.config.output_widths)[part]
        own = torch.as_tensor(latents, device=coder.directions.device)
        return coder.decoder.weight[span].index_select(1, own).T

    def activations(self, latents: Sequence[int]) -> Tensor:
        """(n, len(latents)), for latents in the set's numbers."""
        indices, values = self.code.indices, self.code.values
        own = indices.new_tensor(latents) - self.block.latents.start
        wanted, order = own.unique(return_inverse=True)
        # Each wanted latent gets a column, and all the others share one that is then dropped.
        columns = indices.new_full((self.code.n_latents,), len(wanted))
        columns[wanted] = torch.arange(len(wanted), device=indices.device)
        found = values.new_zeros(*values.shape[:-1], len(wanted) + 1)
        return found.scatter_add(-1, columns[indices], values)[..., order]


class Splice:
    """A coder's view of one site that it writes, in one pass, at the n positions it may change.

    `outputs` (n, ..., width) is what the model computed there, in float32 at least, and `where`
    marks the positions. `writers` has the reading of each block that writes here, with which of
    its sites this is. In a cross-layer set those are this layer and all the earlier ones.
    Latents have the set's numbers. Everything is computed when first used, and carries gradients.
    """

    def __init__(
        self, site: str, outputs: Tensor, where: Tensor, writers: Sequence[tuple[Reading, int]]
    ) -> None:
        self.site, self.outputs, self.where, self.writers = site, outputs, where, writers

    @cached_property
    def reconstruction(self) -> Tensor:
        # Only this site is decoded. All that a cross-layer set writes grows as its depth squared.
        first, *others = (
            one.block.coder.decode_sparse(one.code, like=one.inputs, part=part).to(self.outputs)
            for one, part in self.writers
        )
        return sum(others, first)

    @property
    def error(self) -> Tensor:
        """The error term: what the reconstruction misses of the outputs."""
        return self.outputs - self.reconstruction

    def is_written_by(self, latent: int) -> bool:
        return any(latent in reading.block.latents for reading, _ in self.writers)

    def activations(self, latents: Sequence[int]) -> Tensor:
        """(n, len(latents)): the values of these latents, which write here."""
        found = self.outputs.new_zeros(*self.outputs.shape[:-1], len(latents))
        for reading, _, places in self._by_writer(latents):
            found[..., places] = reading.activations([latents[at] for at in places]).to(found)
        return found

    def shifted(self, latents: Sequence[int], amounts: Tensor, *, error_term: bool) -> Tensor:
        """The site's rows once `latents` have each risen by `amounts` (n, len(latents))."""
        # The outputs are the reconstruction plus the error term, without the rounding of that sum.
        rows = self.outputs if error_term else self.reconstruction
        for reading, part, places in self._by_writer(latents):
            own = [latents[at] - reading.block.latents.start for at in places]
            shift = amounts[..., places] @ reading.directions(own, part).to(rows)
            # Other coders' latents can be shifted before their inputs are known.
            if reading.block.coder.config.normalise:
                shift = shift * reading.scale
            rows = rows + shift
        return rows

    def _by_writer(self, latents: Sequence[int]) -> Iterator[tuple[Reading, int, list[int]]]:
        """Each writer that has some of `latents`, with their places in that list."""
        assert all(map(self.is_written_by, latents))
        for reading, part in self.writers:
            if places := [at for at, one in enumerate(latents) if one in reading.block.latents]:
                yield reading, part, places


@contextmanager
def splice(
    model: nn.Module,
    coder: Coder | Transcoders | None,
    rewrite: Callable[[Splice], Tensor],
    positions: Positions,
    *,
    reads: str | Sites = (),
    writes: str | Sites = (),
) -> Iterator[None]:
    """Within the block, each pass of `model` goes on from `rewrite(splice)` at each of `writes`.

    The coder's inputs are the sites `reads`, which are also the default for `writes`. Only
    `positions` are rewritten, and all others pass through untouched. A rewrite that uses no code
    needs no coder.
    """
    reads, writes = ([one] if isinstance(one, str) else one for one in (reads, writes or reads))
    hooks = _Hooks(list(_blocks(coder, reads, writes)), rewrite, positions)
    written = {short_name(name): name for name in writes if name is not None}
    names = {short_name(name): name for name in reads if name is not None} | written
    sites = check_sites(model, names.values())
    edits = {
        name: partial(hooks.visit, sites[name], name, key in written) for key, name in names.items()
    }
    with ExitStack() as stack:
        if coder is not None:
            # In training mode BatchTopK would let one position's latents depend on the others.
            stack.enter_context(evaluating(coder))
        stack.enter_context(positions.watch())
        stack.enter_context(edit(model, edits))
        yield


def check_one_site(model: nn.Module, site: str) -> Site:
    return check_sites(model, [site])[site]


def check_sites(model: nn.Module, names: Collection[str]) -> dict[str, Site]:
    """The one site that each name stands for."""
    found = dict(zip(names, find_each(model, names), strict=True))
    for name, sites in found.items():
        if len(sites) > 1:
            raise InputError(
                f"{name!r} matches {len(sites)} sites. Name one, such as {sites[0].name!r}."
            )
    return {name: sites[0] for name, sites in found.items()}


def _blocks(coder: Coder | Transcoders | None, reads: Sites, writes: Sites) -> Iterator[Block]:
    first = 0
    for layer, one in enumerate([] if coder is None else blocks_of(coder)):
        config = one.config
        latents = range(first, first := first + config.n_learned_features)
        own_reads = reads[layer : layer + len(config.input_widths)]
        yield Block(one, latents, own_reads, writes[layer : layer + len(config.output_widths)])


class _Hooks:
    """Carries each block's reading from the sites that it reads to those that it writes.

    A reading ends when the pass has been to all its sites. If a pass stops short, the next one
    comes to a site for the second time, and that starts a new reading.
    """

    def __init__(
        self, blocks: list[Block], rewrite: Callable[[Splice], Tensor], positions: Positions
    ) -> None:
        self._readings = list(map(Reading, blocks))
        self._rewrite, self._positions = rewrite, positions

    def visit(self, site: Site, name: str, is_written: bool, value: Tensor) -> Tensor:
        where = marks(self._positions, site, value)
        rows = _widened(value[where])
        readers = self._at(name, lambda block: block.reads)
        if is_written:
            writers = self._at(name, lambda block: block.writes)
            for number in readers.keys() & writers.keys():
                self._read(number, readers.pop(number), rows)
            at = Splice(name, rows, where, [self._write(*one, rows) for one in writers.items()])
            new = self._rewrite(at).to(value)
            if not new.isfinite().all() and rows.isfinite().all():
                raise InputError(
                    f"The new activations at {name!r} overflow {value.dtype}. Steer by smaller "
                    "amounts, or run the model in float32."
                )
            value, rows = value.index_put((where,), new), _widened(new)
        # A block that only reads this site sees what the model goes on with.
        for number, place in readers.items():
            self._read(number, place, rows)
        self._readings = [Reading(one.block) if one.finished else one for one in self._readings]
        return value

    def _at(self, name: str, sites_of: Callable[[Block], Sites]) -> dict[int, int]:
        """By block, the place of `name` among its sites."""
        return {
            number: place
            for number, reading in enumerate(self._readings)
            for place, site in enumerate(sites_of(reading.block))
            if site is not None and short_name(site) == short_name(name)
        }

    def _read(self, number: int, place: int, rows: Tensor) -> None:
        reading = self._current(number, repeated=place in self._readings[number].rows)
        _check_width(reading.block.coder, "takes", place, rows)
        reading.rows[place] = rows

    def _write(self, number: int, part: int, rows: Tensor) -> tuple[Reading, int]:
        reading = self._current(number, repeated=part in self._readings[number].written)
        coder, _, reads, writes = reading.block
        _check_width(coder, "gives", part, rows)
        for place, read in reading.rows.items():
            if len(read) != len(rows):
                raise InputError(
                    f"This pass has {len(read)} rows at {reads[place]!r} and {len(rows)} at "
                    f"{writes[part]!r}. Choose sites that both have one row for each token."
                )
        reading.written.add(part)
        return reading, part

    def _current(self, number: int, *, repeated: bool) -> Reading:
        if repeated:
            self._readings[number] = Reading(self._readings[number].block)
        return self._readings[number]


def _check_width(coder: Coder, verb: str, place: int, rows: Tensor) -> None:
    config = coder.config
    width = (config.input_widths if verb == "takes" else config.output_widths)[place]
    if rows.shape[-1] != width:
        raise InputError(
            f"This {config.kind} {verb} activations {width} wide, but the site's are "
            f"{rows.shape[-1]} wide. Use it on the model and site that it was trained on."
        )


def _widened(rows: Tensor) -> Tensor:
    return rows.to(torch.promote_types(rows.dtype, torch.float32))

"""Training's rows from a running model, shuffled one buffer at a time."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookline._sealed import json_checksum
from hookline.coders import Provenance
from hookline.coders.config import Source
from hookline.coders.fitting import spelt_as_in
from hookline.collection.comparing import Sketch
from hookline.collection.live import Buffer, Stream
from hookline.data.windows import Place
from hookline.errors import HooklineWarning, InputError
from hookline.feed.links import link_to
from hookline.feed.permutation import Indices, Permutation, derive_key
from hookline.parallel import Communicator
from hookline.store.aligned import joined
from hookline.training.rows import (
    Batches,
    Ending,
    InStream,
    Pair,
    Position,
    Site,
    count_steps,
    in_drawn_order,
)
from hookline.training.settings import Recipe

# If the data ends a little early, the learning rate falls to zero over this share of the run.
_COOLING = 0.2


class Column(NamedTuple):
    stream: Stream
    site: str


class StreamRows:
    """Sites of one stream or, for a crosscoder, of several that read the same tokens.

    The rows are taken in the data's order, a buffer at a time, and each buffer is shuffled and used
    up before the next is filled. So to resume, only the current buffer is computed again.
    """

    def __init__(
        self,
        reads: Sequence[Column],
        writes: Sequence[Column] = (),
        *,
        rows: int | None = None,
        seed: int = 0,
    ) -> None:
        self._reads, self._writes, self._seed = list(reads), list(writes), seed
        self._streams = list({id(one.stream): one.stream for one in (*reads, *writes)}.values())
        self._stream = first = self._streams[0]
        self._length, self.total = min(len(first), rows or len(first)), len(first)
        self.origin: object = first
        self.keeps_rows = self._length <= first.buffer
        self.reads, self.writes = (
            [Site(site, tuple(stream._no_rows[site].shape[1:])) for stream, site in side]
            for side in (reads, writes)
        )
        for other in self._streams[1:]:
            if _layout(other) != _layout(first):
                raise InputError(
                    f"{first} and {other} do not have the same tokens in the same buffers. Give "
                    "both the same data, tokenizer and options, with tokens= and buffer=."
                )

    def __len__(self) -> int:
        return self._length

    def steps_for(self, rows: int, batch_size: int) -> int:
        """A buffer ends with a short batch, unless the batch size divides it."""
        buffer, windows = self._stream.buffer, self._stream._windows
        if batch_size > buffer:
            raise InputError(
                f"A buffer of {buffer:,} rows cannot fill a batch of {batch_size:,}. Give a larger "
                "buffer (--buffer): to mix well, it should hold many batches."
            )
        if not windows.rereads and windows.rows_kept < len(self) < rows:
            raise InputError(
                f"{rows:,} rows are more than one pass, and a generator can be read only once. "
                "Leave rows out, or give a list, a Dataset or files."
            )
        epochs, rest = divmod(rows, len(self))
        in_an_epoch = count_steps(len(self), buffer, batch_size)
        return epochs * in_an_epoch + count_steps(rest, buffer, batch_size)

    def identity(self) -> dict[str, Any]:
        origins = {(one.model.name, one.model.revision) for one in self._streams}
        model, revision = origins.pop() if len(origins) == 1 else (None, None)
        sites: dict[str, Any] = {
            "site": self.reads[0].name,
            "writes": [s.name for s in self.writes],
        }
        if len(self._reads) > 1 and not self._writes:
            sites = {"sources": list(map(self._source, self._reads))}
        held_out = ",".join(filter(None, (one._held_out_fingerprint() for one in self._streams)))
        streams = tuple(one._identity() for one in self._streams)
        return {
            "provenance": Provenance(
                model=model,
                revision=revision,
                store_fingerprint=held_out or None,
                holdout=1 if held_out else 0,
                seed=self._seed,
                **sites,
            ),
            "stored_dtype": self._stream._dtype or "the model's",
            "writes": self.writes[0].name if self.writes else None,
            "order": "buffered",
            "stream": streams[0],
            "rows_checksum": json_checksum(streams[1:]),
        }

    def _source(self, column: Column) -> Source:
        model, number = column.stream.model, self._streams.index(column.stream)
        return Source(site=column.site, model=model.name, revision=model.revision, store=number)

    def buffers(self) -> dict[object, int]:
        return {stream: stream._share_bytes() for stream in self._streams}

    def verify(self) -> None:
        """Nothing is stored that could be damaged."""

    def sketches(self) -> tuple[Sketch, ...]:
        return tuple(stream._sketch() for stream in self._streams)

    def sample(
        self, count: int, seed: int, layer: int = 0, comm: Communicator | None = None
    ) -> Pair:
        """From the first buffer, which training then uses. Without `comm`, the first few rows."""
        sides = [[self._reads[layer]], [self._writes[layer]]] if self._writes else [self._reads]
        if comm is None:
            first = {id(stream): stream._first_rows() for stream in self._streams}
            parts = [[first[id(stream)][site][:count] for stream, site in side] for side in sides]
        else:
            buffers = self._fill(self._start())
            size = int(buffers[0].starts[-1])
            chosen = Permutation(size, derive_key(seed, "sample"))(np.arange(min(count, size)))
            own, lengths = _own(buffers[0], np.sort(chosen), comm)
            parts = [
                [
                    in_drawn_order(rows, lengths, chosen, comm)
                    for rows in self._pick(buffers, side, own)
                ]
                for side in sides
            ]
        rows = [joined([part.cpu() for part in side]) for side in parts]
        return Pair(rows[0], rows[-1])

    def _start(self) -> InStream:
        return InStream(places=[Place()] * len(self._streams), length=len(self))

    def _fill(self, at: InStream) -> list[Buffer]:
        first_row, rows = at.first_row, min(self._stream.buffer, at.length - at.first_row)
        buffers = [
            stream._fill(Place.from_json(place), first_row, rows, at.checksum)
            for stream, place in zip(self._streams, at.places, strict=True)
        ]
        if len({buffer.checksum for buffer in buffers}) > 1:
            raise InputError(
                f"From row {first_row:,} on, the streams do not have the same tokens. Give them "
                "the same data and tokenizer."
            )
        return buffers

    def _pick(self, buffers: list[Buffer], columns: list[Column], own: Indices) -> Iterator[Tensor]:
        for stream, site in columns:
            rows = buffers[self._streams.index(stream)].rows[site]
            yield rows.index_select(0, link_to(rows.device).send_indices(own))

    def batches(
        self, recipe: Recipe, after: Position, device: torch.device, room: int, comm: Communicator
    ) -> Batches:
        at = after.stream or self._start()
        step, rows, ending = after.step, after.rows, after.ending
        last = after.last_step(recipe)
        try:
            while step < last:
                buffers = self._fill(at)
                size = int(buffers[0].starts[-1])
                if size < min(self._stream.buffer, at.length - at.first_row):
                    at = at.model_copy(update={"length": at.first_row + size})
                    ending = ending or self._end_early(recipe, step, at.length, comm)
                    last = ending.last if ending else last
                key = derive_key(recipe.seed, "buffer", at.epoch, at.first_row)
                order = Permutation(size, key)(np.arange(size))
                for start in range(at.used, size, recipe.batch_size)[: last - step]:
                    chosen = order[start : start + recipe.batch_size]
                    chosen = chosen if at.length < len(self) else chosen[: recipe.rows - rows]
                    own, lengths = _own(buffers[0], np.sort(chosen), comm)
                    sides = [
                        joined([part.to(device) for part in self._pick(buffers, side, own)]).float()
                        for side in (self._reads, self._writes)
                        if side
                    ]
                    step, rows = step + 1, rows + len(chosen)
                    used = {"used": start + len(chosen), "checksum": buffers[0].checksum}
                    place = {"stream": at.model_copy(update=used), "ending": ending}
                    position = Position.model_construct(None, step=step, rows=rows, **place)
                    yield Pair(sides[0], sides[-1]), lengths, position
                at = self._following(at, buffers)
            for stream in self._streams:
                stream._windows.corpus.cutter.warn()
        finally:
            for stream in self._streams:
                stream._empty()

    def _following(self, at: InStream, buffers: list[Buffer]) -> InStream:
        if (first_row := at.first_row + int(buffers[0].starts[-1])) < at.length:
            places = [buffer.following for buffer in buffers]
            return InStream(places=places, length=at.length, epoch=at.epoch, first_row=first_row)
        windows = self._stream._windows
        length = at.length if windows.rereads else min(at.length, windows.rows_kept)
        return InStream(places=[Place()] * len(buffers), length=length, epoch=at.epoch + 1)

    def _end_early(
        self, recipe: Recipe, step: int, found: int, comm: Communicator
    ) -> Ending | None:
        """How the run goes on from `step`, unless the planned schedule ends as soon."""
        rest = -(-(found % self._stream.buffer) // recipe.batch_size)
        in_proportion = max(rest, math.ceil(recipe.steps * found / len(self)))
        # The start of a far longer schedule has taught the coder little, and a second pass fits.
        anew = 2 * found <= len(self) and (self._stream._windows.rereads or step == 0)
        last = max(step + rest, math.ceil(step / (1 - _COOLING)), in_proportion)
        last = min(recipe.steps, step + in_proportion if anew else last)
        if comm.get_rank() == 0:
            how = "Training goes on with a new schedule for those, which ends"
            warnings.warn(
                f"The data ends after {found:,} of the {len(self):,} tokens asked for. "
                f"{how if anew else 'The learning rate falls to zero'} at step {last:,} of the "
                f"{recipe.steps:,} planned, and the data is read again from its start as far as "
                f"that takes. A run that is planned with tokens={found} (--tokens) may do better.",
                HooklineWarning,
                stacklevel=2,
            )
        return Ending(step, last, anew) if anew or last < recipe.steps else None


def _layout(stream: Stream) -> tuple[Any, ...]:
    return len(stream), stream.buffer, stream._batch_tokens, stream._windows.checksum


def _own(buffer: Buffer, rising: Indices, comm: Communicator) -> tuple[Indices, list[int]]:
    """Those of the buffer's rows that this rank holds, and how many each rank holds."""
    cuts, rank = np.searchsorted(rising, buffer.starts), comm.get_rank()
    return rising[cuts[rank] : cuts[rank + 1]] - buffer.starts[rank], np.diff(cuts).tolist()


def column_of(stream: Stream, site: Any) -> Column:
    """None is the stream's only site."""
    name = stream.sites[0] if site is None and len(stream.sites) == 1 else site
    if not isinstance(name, str) or (name := spelt_as_in(stream.sites, name)) not in stream.sites:
        problem = f"has {len(stream.sites)} sites" if site is None else f"has no site {site!r}"
        raise InputError(f"The stream {problem}. Choose from: {', '.join(stream.sites)}.")
    return Column(stream, name)


def columns_in(sources: Any) -> list[Column]:
    """A crosscoder's sites, if it is given (stream, site) pairs or whole streams."""
    given = list(sources) if isinstance(sources, list | tuple) else [sources]
    pairs = [
        one if isinstance(one, list | tuple) and len(one) == 2 else (one, None) for one in given
    ]
    streams = [isinstance(stream, Stream) for stream, _ in pairs]
    if not any(streams):
        return []
    if not all(streams):
        raise InputError("A crosscoder cannot read streams beside stored rows. Give only one kind.")
    columns = [column_of(s, one) for s, site in pairs for one in ([site] if site else s.sites)]
    if len(set(columns)) < len(columns):
        raise InputError("A site is given twice. Give different sites or streams.")
    return columns

"""A corpus as a few held-out documents, and then windows of an exact number of rows."""

import dataclasses
from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from hookline._console import progress, say
from hookline.data.bookmarks import Bookmark
from hookline.data.corpus import Corpus, Entry, Progress
from hookline.data.grouping import group
from hookline.data.sequences import Sequence
from hookline.data.text import READ_AHEAD_TOKENS
from hookline.defaults import EVALUATION_ROWS
from hookline.errors import InputError
from hookline.models.batch import Batch

# A report needs about this many rows to show examples of most latents.
_ROWS_FOR_A_REPORT = 50_000


class Place(NamedTuple):
    """A row of the corpus: `used` rows of the sequence that follows `after` come before it."""

    after: Progress | None = None
    used: int = 0

    @classmethod
    def from_json(cls, saved: Any) -> "Place":
        if saved[0] is None:
            return cls(None, saved[1])
        sequences, rows, marks = saved[0]
        marks = tuple(mark and Bookmark(*mark) for mark in marks)
        return cls(Progress(sequences, tuple(rows), marks), saved[1])


class Window(NamedTuple):
    """Batches of sequences, with the number of rows that each gives."""

    batches: list[list[Sequence]]
    rows: list[int]
    parts: dict[int, slice]
    """By its number, the rows of a sequence that has others in the window before or after."""
    checksum: str
    """Of the tokens, however they are batched."""
    following: Place


class Windows:
    """Only the corpus's start is kept. Making one is collective, and so is `take`.

    `rows` is how many there are to train on: `tokens`, or fewer if the data is seen to end sooner.
    """

    def __init__(
        self, corpus: Corpus, tokens: int | None, held_out: int | None, *, rereads: bool
    ) -> None:
        self.corpus, self.rereads = corpus, rereads
        self._reader: Generator[Entry, None, None] | None = corpus.read()
        wanted = _suited_held_out(tokens) if held_out is None else held_out
        with corpus.sharing.together():
            head, self._is_all = self._read_ahead(tokens, wanted)
            found = _rows_in(head)
            corpus.check_rows(len(head), found)
            self._last = self._end_of_head = head[-1]
            if held_out is None and self._is_all:
                wanted = min(wanted, max(found - (tokens or found), -(-found // 20)))
            self.held_out, self._head = _hold_out(head, wanted)
            self.rows_kept = _rows_in(self._head)
            if not self.rows_kept:
                raise InputError(
                    f"{corpus.description} has only {found:,} rows, and none is left beside the "
                    f"{wanted:,} to hold out. Give more data, or a smaller held_out (--held-out)."
                )
            self.rows = min(tokens or found, self.rows_kept) if self._is_all else tokens or 0
            self.rows = self.rows or self._count()
        self.context = corpus.cutter.context
        self.checksum = _checksum(entry.sequence for entry in head)

    def _read_ahead(self, tokens: int | None, held_out: int) -> tuple[list[Entry], bool]:
        """The first sequences, and whether they are all that there are."""
        wanted = max(READ_AHEAD_TOKENS, 3 * held_out)
        wanted = min(wanted, (tokens or wanted) + 3 * held_out)
        head, rows = [], 0
        with progress("Reading tokens", None) as advance:
            for entry in self._reader or ():
                head.append(entry)
                self.corpus.note_roles(entry.sequence)
                advance(entry.rows)
                if (rows := rows + entry.rows) >= wanted:
                    return head, False
        return head, True

    def _count(self) -> int:
        if not self.rereads:
            raise InputError(
                "Training needs to know its length beforehand, and a generator cannot be counted "
                "without using it up. Give tokens=."
            )
        rows = 0
        with progress("Counting tokens", None) as advance:
            for entry in self._entries(None):
                rows += entry.rows
                advance(entry.rows)
        return rows

    def take(self, place: Place, rows: int, batch_tokens: int) -> Window:
        """The next `rows` rows from `place`, or as many as the data has."""
        sequences, counts, parts = [], {}, {}
        with self.corpus.sharing.together():
            for sequence, available, after in self._entries(place.after):
                own = slice(place.used, min(available, place.used + rows))
                if count := own.stop - own.start:
                    sequences.append(sequence)
                    counts[sequence.number] = count
                if count < available:
                    parts[sequence.number] = own
                place = Place(after) if own.stop == available else Place(place.after, own.stop)
                if not (rows := rows - count):
                    break
        padded = self.corpus.model.takes_padding
        batches = list(group(sequences, None, batch_tokens, padded=padded))
        sizes = [sum(counts[one.number] for one in batch) for batch in batches]
        return Window(batches, sizes, parts, _checksum(sequences), place)

    def batch(self, window: Window, number: int) -> Batch:
        batch = self.corpus.batch(sequences := window.batches[number])
        assert batch.mask is not None
        outside = torch.zeros_like(batch.mask)
        for row, sequence in enumerate(sequences):
            if part := window.parts.get(sequence.number):
                outside[row, np.delete(np.flatnonzero(self.corpus.kept(sequence)), part)] = True
        return dataclasses.replace(batch, exclude={**batch.exclude, "other_window": outside})

    def _entries(self, after: Progress | None) -> Iterator[Entry]:
        """Those to train on. The corpus is opened again only if it is not already at the place."""
        number = after.sequences if after else 0
        first = bisect_left(self._head, number, key=lambda entry: entry.sequence.number)
        yield from self._head[first:]
        if self._is_all:
            return
        if after is None or number < self._end_of_head.after.sequences:
            after = self._end_of_head.after
        if self._last.sequence.number == after.sequences:
            after = self._last.after
            yield self._last
        reader, reached = self._reader, self._last.after.sequences
        if reader is None or reached > after.sequences:
            if not self.rereads:
                raise InputError(
                    "This stream's data is a generator, which has been read already. Make a new "
                    "stream, or give a list, a Dataset or files."
                )
            reader = self.corpus.read(after)
        elif reached < after.sequences and self.rereads:
            reader = self.corpus.read(after)
        # A reader that has failed would look like the end of the data.
        self._reader = None
        for entry in reader:
            if entry.sequence.number >= after.sequences:
                self._reader, self._last = reader, entry
                yield entry
                self._reader = None


def _suited_held_out(tokens: int | None) -> int:
    if tokens is None:
        return EVALUATION_ROWS
    return min(EVALUATION_ROWS, max(tokens // 20, min(tokens // 4, _ROWS_FOR_A_REPORT), 1))


def _hold_out(head: list[Entry], wanted: int) -> tuple[list[Entry], list[Entry]]:
    """The first `wanted` rows with the rest of their documents, and the others."""
    count = int(np.searchsorted(np.cumsum([entry.rows for entry in head]), wanted)) + bool(wanted)
    begun = {int(entry.sequence.documents[-1]) for entry in head[:count]}
    rest: dict[bool, list[Entry]] = {True: [], False: []}
    for entry in head[count:]:
        rest[int(entry.sequence.documents[0]) in begun].append(entry)
    if _rows_in(rest[True]) > wanted or (rest[True] and not rest[False]):
        say("A document is longer than the rows to hold out, so the split cuts through it.")
        return head[:count], head[count:]
    return head[:count] + rest[True], rest[False]


def _rows_in(entries: list[Entry]) -> int:
    return sum(entry.rows for entry in entries)


def _checksum(sequences: Iterable[Sequence]) -> str:
    digest = xxhash.xxh3_64()
    for sequence in sequences:
        digest.update(len(sequence.ids).to_bytes(4, "little") + sequence.ids.tobytes())
    return digest.hexdigest()

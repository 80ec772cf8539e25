"""Cutting documents into sequences, and grouping sequences of like length into batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

# Sequences are sorted by length within windows of at most this many tokens, or sequences.
_WINDOW_TOKENS = 1 << 19
_WINDOW_SEQUENCES = 1 << 14
# A batch closes when padding exceeds this share of its token budget. Beyond that, the padding costs
# more time than another call of the model would.
_PADDING_SHARE = 1 / 32


class Sequence(NamedTuple):
    number: int
    document: int
    label: str | None
    ids: Ids


@dataclass(frozen=True)
class Framing:
    """How tokens become a sequence, and which of its positions are kept."""

    context: int
    prefix: list[int]
    suffix: list[int]
    special: NDArray[np.bool_]  # By token id.
    keep_first: bool
    keep_special: bool

    @property
    def room(self) -> int:
        """How many of a document's tokens fit in one sequence."""
        return self.context - len(self.prefix) - len(self.suffix)

    def cut(self, pieces: Iterable[list[int]]) -> Iterator[Ids]:
        """One document's sequences, from its ids in pieces of any size."""
        rest: list[int] = []
        for piece in pieces:
            rest += piece
            full = len(rest) - len(rest) % self.room
            for start in range(0, full, self.room):
                yield self._wrap(rest[start : start + self.room])
            del rest[:full]
        if rest:
            yield self._wrap(rest)

    def _wrap(self, body: list[int]) -> Ids:
        return np.array(self.prefix + body + self.suffix, dtype=np.int32)

    def exclude(self, ids: NDArray[np.integer]) -> dict[str, NDArray[np.bool_]]:
        """Reason -> the positions of `ids` (..., T) that it leaves out."""
        first = np.zeros(ids.shape, dtype=bool)
        first[..., 0] = not self.keep_first
        reasons = {} if self.keep_first else {"first_position": first}
        return reasons if self.keep_special else {**reasons, "special": self.special[ids] & ~first}

    def kept(self, ids: Ids) -> NDArray[np.bool_]:
        kept = np.ones(len(ids), dtype=bool)
        for excluded in self.exclude(ids).values():
            kept &= ~excluded
        return kept

    def shorten(self, ids: Ids, rows: int) -> Ids:
        """Truncate a sequence to `rows` kept positions, keeping its closing special tokens."""
        kept = self.kept(ids)
        body_end = len(ids) - len(self.suffix)
        before_suffix = rows - int(kept[body_end:].sum())
        positions = np.flatnonzero(kept)
        if before_suffix < 1:
            return ids[: positions[rows - 1] + 1]
        return np.concatenate([ids[: positions[before_suffix - 1] + 1], ids[body_end:]])


def group(
    sequences: Iterable[Sequence], batch_size: int | None, batch_tokens: int
) -> Iterator[list[Sequence]]:
    """Batches of `batch_size` sequences or, without one, of up to `batch_tokens` positions."""
    for window in _windows(sequences, batch_size or 1):
        window.sort(key=lambda sequence: -len(sequence.ids))
        if batch_size:
            yield from (window[at : at + batch_size] for at in range(0, len(window), batch_size))
        else:
            yield from _fill(window, batch_tokens)


def _windows(sequences: Iterable[Sequence], multiple: int) -> Iterator[list[Sequence]]:
    window: list[Sequence] = []
    tokens = 0
    for sequence in sequences:
        window.append(sequence)
        tokens += len(sequence.ids)
        full = tokens >= _WINDOW_TOKENS or len(window) >= _WINDOW_SEQUENCES
        if full and len(window) % multiple == 0:
            yield window
            window, tokens = [], 0
    if window:
        yield window


def _fill(longest_first: list[Sequence], budget: int) -> Iterator[list[Sequence]]:
    batch, padding = longest_first[:1], 0
    for sequence in longest_first[1:]:
        width = len(batch[0].ids)
        padding += width - len(sequence.ids)
        if (len(batch) + 1) * width > budget or padding > budget * _PADDING_SHARE:
            yield batch
            batch, padding = [], 0
        batch.append(sequence)
    yield batch

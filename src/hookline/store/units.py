"""A run of files, read as one array of equal units: blocks of rows, or their checksums."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np


def spans(starts: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
    """Cut rows `start` to `stop` by shard: (shard, rows within it, rows within the range)."""
    first = int(np.searchsorted(starts, start, side="right")) - 1
    for shard in range(first, int(np.searchsorted(starts, stop))):
        base = int(starts[shard])
        low, high = max(start, base), min(stop, int(starts[shard + 1]))
        if low < high:
            yield shard, slice(low - base, high - base), slice(low - start, high - start)


class Run(NamedTuple):
    """One read: `size` bytes of a shard's file, which fill `units` units once padded with zeros."""

    shard: int
    offset: int
    size: int
    units: int
    places: slice | np.ndarray  # where in the result its units go
    chosen: np.ndarray | None  # which of its units those are, unless it is each one once


class UnitFiles(ABC):
    """File `shard` is `path(shard)` and has `sizes[shard]` bytes. Zeros fill up its last unit.

    Nothing here looks at a checksum: `CheckedRows` does.
    """

    # Units this close are read together with what lies between them, up to a bounded length.
    gap_bytes: int
    run_bytes: int
    # How much of a long range to ask for in one call.
    piece_bytes: int
    # How many files are worth reading at the same time.
    at_once: int

    def __init__(self, path: Callable[[int], Path], sizes: np.ndarray, unit_bytes: int) -> None:
        self.path, self.sizes, self.unit_bytes = path, sizes, unit_bytes
        self.starts = np.concatenate([[0], np.cumsum(-(-sizes // unit_bytes))])

    @abstractmethod
    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` (n, unit_bytes) with the units at `indices`."""

    def gather(self, indices: np.ndarray, out: np.ndarray) -> None:
        """As `read`, for units that are scattered and likely to be in the page cache."""
        self.read(indices, out)

    def shards_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts[1:], indices, side="right")

    def runs(self, indices: np.ndarray) -> Sequence[Run]:
        """The reads that cover `indices`, in the files' order."""
        unit, rising = self.unit_bytes, None
        if ((steps := np.diff(indices)) < 0).any():
            rising = np.argsort(indices)
            indices = indices[rising]
            steps = np.diff(indices)
        shards = self.shards_of(indices)
        begins = np.append(True, (steps > self.gap_bytes // unit + 1) | (shards[1:] != shards[:-1]))
        parts = (indices - np.maximum.accumulate(indices * begins)) * unit // self.run_bytes
        begins[1:] |= parts[1:] != parts[:-1]
        firsts = np.flatnonzero(begins)
        ends, shards = np.append(firsts[1:], len(indices)), shards[firsts]
        units = indices[ends - 1] + 1 - indices[firsts]
        offsets = (indices[firsts] - self.starts[shards]) * unit
        sizes = np.minimum(units * unit, self.sizes[shards] - offsets)
        jumps = np.append(0, np.cumsum(steps != 1))
        table = [shards, offsets, sizes, units, firsts, ends, jumps[firsts] != jumps[ends - 1]]
        return [
            Run(
                shard,
                offset,
                size,
                count,
                slice(first, end) if rising is None else rising[first:end],
                indices[first:end] - indices[first] if has_jumps else None,
            )
            for shard, offset, size, count, first, end, has_jumps in np.stack(table, 1).tolist()
        ]

    @contextmanager
    def filling(self, run: Run, out: np.ndarray) -> Iterator[memoryview]:
        """Yield the buffer to read `run` into, and then see that its units are in `out`."""
        in_place = run.chosen is None and isinstance(run.places, slice)
        found = out[run.places] if in_place else np.empty((run.units, self.unit_bytes), np.uint8)
        found.reshape(-1)[run.size :] = 0
        yield found.reshape(-1)[: run.size].data
        if run.chosen is not None and isinstance(run.places, slice):
            found.take(run.chosen, 0, out[run.places], "clip")  # "raise" would make another copy.
        elif not in_place:
            out[run.places] = found if run.chosen is None else found[run.chosen]

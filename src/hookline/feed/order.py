"""The order of an epoch: a bijection from places in the epoch to positions among the rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hookline.feed.permutation import Indices, Permutation, derive_key, scramble

Order = Callable[[Indices], Indices]


@dataclass(frozen=True)
class Strategy:
    """What fixes the order, besides the seed, the epoch and the sizes."""

    order: Literal["sequential", "exact", "blocked"]
    block_rows: int = 0
    window_steps: int = 0

    def order_of(self, rows: int, batch: int, seed: int, epoch: int) -> Order:
        key = derive_key(seed, epoch)
        if self.order == "blocked":
            return BlockedOrder(rows, batch, self.block_rows, self.window_steps, key)
        return Permutation(rows, key) if self.order == "exact" else np.asarray


class Window:
    """A stretch of the stream of blocks, dealt out over consecutive steps.

    The stretch is cut into one strip for each slot of the global batch, and each slot goes through
    its strip in an order of its own. So a batch takes as few rows from one block as it can, and a
    rank needs only the strips of its own slots, at any number of ranks.
    """

    def __init__(self, steps: range, batch: int, spare: int, key: int) -> None:
        self.steps = steps  # those with a full batch
        self._spare = spare  # rows of the epoch's short last batch, if that follows these steps
        self._first = steps.start * batch
        self._key = key
        self._shuffle = Permutation(len(steps), key)

    def strip_start(self, slots: Indices | int) -> Indices:
        return self._first + slots * len(self.steps) + np.minimum(slots, self._spare)

    def locate(self, steps: Indices, slots: Indices) -> Indices:
        """Where in the stream each (step, slot) finds its row."""
        length = len(self.steps)
        noise = scramble(slots, self._key)
        turns = steps - self.steps.start
        full = turns < length
        turns[full] = self._shuffle((turns[full] + (noise[full] >> 31)) % length)
        return self.strip_start(slots) + (turns + (noise >> 1)) % (length + (slots < self._spare))


class BlockedOrder:
    """Blocks of neighbouring rows are permuted into a stream, which is read window by window."""

    def __init__(self, rows: int, batch: int, block_rows: int, window_steps: int, key: int) -> None:
        self._rows, self._batch, self.block_rows, self._key = rows, batch, block_rows, key
        self._blocks = Permutation(rows // block_rows, derive_key(key, "blocks"))
        self._full_steps = rows // batch
        self._windows = max(1, -(-self._full_steps // window_steps))
        self.longest_window = -(-self._full_steps // self._windows)

    def source_blocks(self, blocks: Indices) -> Indices:
        """Which block of the rows stands at each of these blocks of the stream."""
        whole = blocks < self._rows // self.block_rows  # a short last block stays last
        found = blocks.copy()
        found[whole] = self._blocks(blocks[whole])
        return found

    def positions(self, source_blocks: Indices, offsets: Indices) -> Indices:
        # The rotation moves the blocks' edges, and the one short block, from epoch to epoch.
        return (source_blocks * self.block_rows + offsets + self._key % self._rows) % self._rows

    def window_at(self, step: int) -> Window:
        """Windows are of equal length, since a short last one would mix poorly."""
        count, steps = self._windows, self._full_steps
        number = min(((step + 1) * count - 1) // max(steps, 1), count - 1)
        span = range(number * steps // count, (number + 1) * steps // count)
        spare = self._rows % self._batch if number == count - 1 else 0
        return Window(span, self._batch, spare, derive_key(self._key, "window", number))

    def windows_from(self, step: int) -> Iterator[Window]:
        while step < self._full_steps:
            yield (window := self.window_at(step))
            step = window.steps.stop

    def __call__(self, places: Indices) -> Indices:
        steps, slots = np.divmod(places, self._batch)
        found = np.empty_like(places)
        left = np.ones(len(places), dtype=bool)
        while left.any():
            window = self.window_at(int(steps[left].min()))
            is_last = window.steps.stop == self._full_steps
            inside = left & (is_last | (steps < window.steps.stop))
            found[inside] = window.locate(steps[inside], slots[inside])
            left &= ~inside
        blocks, offsets = np.divmod(found, self.block_rows)
        return self.positions(self.source_blocks(blocks), offsets)

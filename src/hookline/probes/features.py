"""A split's rows as blocks of standardised features, kept in memory as far as a budget goes."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hookline.errors import InputError
from hookline.store import Column
from hookline.store.aligned import SideBySide, joined
from hookline.store.column import gather_raw

# Each pass multiplies a block twice, for the scores and for the gradient. A block of this size is
# still in the processor's cache the second time.
_VALUES_PER_BLOCK = 1 << 21


class Reader:
    """Reads rows, given by their numbers in rising order, as a new float32 tensor (n, width)."""

    def __init__(
        self,
        columns: Sequence[Column],
        device: torch.device,
        encode: Callable[[Tensor], Tensor] | None = None,
        widest: int = 1,
    ) -> None:
        """A row is that of `columns`, side by side.

        `widest` sizes the blocks: the most values per row that `encode` or the caller makes.
        """
        self._columns, self.device, self._encode = columns, device, encode
        self.name = " + ".join(column.name for column in columns)
        lone = len(columns) == 1
        self.shape = tuple((columns[0] if lone else SideBySide(columns)).shape[1:])
        self.block_rows = max(16, _VALUES_PER_BLOCK // max(math.prod(self.shape), widest))

    def __call__(self, rows: np.ndarray) -> Tensor:
        far_apart = rows[-1] - rows[0] >= 2 * len(rows)
        found = joined([c.decode(gather_raw(c, rows, mapped=far_apart)) for c in self._columns])
        features = found.reshape(len(rows), -1).to(self.device, torch.float32)
        return features if self._encode is None else self._encode(features).float()

    def places(self, count: int) -> list[slice]:
        """Slices that cut `count` rows into blocks."""
        return [slice(at, at + self.block_rows) for at in range(0, count, self.block_rows)]


class Features:
    """Yields each block of features, with the slice of the split's rows that it covers.

    Blocks are cached up to `budget` bytes and read again beyond it, with the same results.
    """

    def __init__(
        self, read: Reader, rows: np.ndarray, budget: int, like: "Features | None" = None
    ) -> None:
        """Standardised by the rows' own mean and deviation, or by those of `like`."""
        self._read, self._rows, self._budget = read, rows, budget
        self.places = read.places(len(rows))
        self._cached: list[Tensor] = []
        self.cached_bytes, self.device = 0, read.device
        self.centre: Tensor
        self.scale: Tensor
        self.centre, self.scale = self._measure() if like is None else (like.centre, like.scale)
        self.width = len(self.centre)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        for number, place in enumerate(self.places):
            if number < len(self._cached):
                yield place, self._cached[number]
            else:
                block = self._standardise(self._read(self._rows[place]))
                yield place, self._keep(number, self._checked(block))

    def sample(self, count: int) -> Tensor:
        """About `count` rows, spread evenly."""
        rows = self._rows[:: max(1, len(self) // count)]
        blocks = [self._read(rows[place]) for place in self._read.places(len(rows))]
        return self._standardise(torch.cat(blocks))

    def _standardise(self, block: Tensor) -> Tensor:
        return block.sub_(self.centre).mul_(self.scale)

    def _keep(self, number: int, block: Tensor) -> Tensor:
        if number == len(self._cached) and self.cached_bytes + block.nbytes <= self._budget:
            self._cached.append(block)
            self.cached_bytes += block.nbytes
        return block

    def _measure(self) -> tuple[Tensor, Tensor]:
        """Each feature's mean, and 1 over its standard deviation, or 0 if it is constant."""
        # Summing offsets from a typical value keeps a large mean from swamping the variance in
        # float32, and gives exactly 0 for a constant. That value is the median of a few rows, found
        # by sorting because `median` raises on a GPU in deterministic mode.
        few = self._read(self._rows[:15]).sort(0).values
        typical = few[(len(few) - 1) // 2]
        total, squares = torch.zeros(2, len(typical), dtype=torch.float64)
        for number, place in enumerate(self.places):
            offsets = self._keep(number, self._read(self._rows[place])) - typical
            total += offsets.sum(0).cpu()
            squares += offsets.square_().sum(0).cpu()
        shift = total / len(self)
        variance = self._checked(squares / len(self) - shift**2)
        self.centre = typical + shift.to(typical)
        self.scale = torch.where(variance > 0, variance.rsqrt(), 0).to(typical)
        for block in self._cached:
            self._standardise(block)
        return self.centre, self.scale

    def _checked(self, values: Tensor) -> Tensor:
        if not values.sum().isfinite():
            raise InputError(
                f"{self._read.name!r} holds NaN, infinity or values too large to square. "
                "Collect it again, or leave those rows out with subset=."
            )
        return values

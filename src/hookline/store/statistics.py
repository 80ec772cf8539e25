"""Figures about a column that are taken batch by batch and add up exactly."""

import math
from collections import Counter
from itertools import zip_longest
from typing import Annotated

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

BINS_PER_OCTAVE = 32
_SMALLEST_NORM = 2.0**-64
_POSITIONS_TRACKED = 8192


class Statistics(BaseModel):
    """Of the values before they were encoded. A channel is an index on a row's last axis."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    count: PositiveInt
    mean: list[float]
    variance: list[float]
    largest_value: float
    largest_norm: float
    # Bin b counts the rows whose norm has floor(32 * log2(norm)) == b.
    norm_histogram: dict[Annotated[str, Field(pattern=r"^-?\d{1,5}$")], PositiveInt] = Field(
        min_length=1
    )
    rows_by_position: list[int]
    norm_sum_by_position: list[float]
    squared_error: float

    @classmethod
    def of(
        cls, rows: torch.Tensor, stored: torch.Tensor, positions: torch.Tensor | None
    ) -> "Statistics":
        """`rows` is (n, ...) with n > 0, and `stored` is what reading them back will give."""
        largest = max(abs(float(bound)) for bound in torch.aminmax(rows))
        # float32 takes a third of the time, where its squares neither overflow nor vanish.
        narrow = rows.dtype != torch.float64 and 1e-6 < largest < 1e12
        exact = rows.reshape(len(rows), -1).to(torch.float32 if narrow else torch.float64)
        channels = exact.reshape(-1, rows.shape[-1] if rows.ndim > 1 else 1)
        mean = channels.mean(0)
        norms = _norms(exact)
        bins = np.floor(np.log2(np.maximum(norms, _SMALLEST_NORM)) * BINS_PER_OCTAVE).astype(int)
        where = np.zeros(0, int) if positions is None else positions.cpu().numpy()
        tracked = np.flatnonzero((where >= 0) & (where < _POSITIONS_TRACKED))
        errors = 0 if stored is rows else _norms(stored.reshape_as(exact) - exact)
        return cls.model_construct(
            count=len(channels),
            mean=mean.tolist(),
            variance=(channels - mean).square_().mean(0).tolist(),
            largest_value=largest,
            largest_norm=float(norms.max()),
            norm_histogram={str(b): count for b, count in Counter(bins.tolist()).items()},
            rows_by_position=np.bincount(where[tracked]).tolist(),
            norm_sum_by_position=np.bincount(where[tracked], norms[tracked]).tolist(),
            squared_error=float(np.square(errors).sum()),
        )

    def __add__(self, other: "Statistics") -> "Statistics":
        count = self.count + other.count
        share = other.count / count
        shift = np.subtract(other.mean, self.mean)
        within = np.multiply(self.variance, 1 - share) + np.multiply(other.variance, share)
        return Statistics.model_construct(
            count=count,
            mean=(self.mean + shift * share).tolist(),
            variance=(within + shift**2 * share * (1 - share)).tolist(),
            largest_value=max(self.largest_value, other.largest_value),
            largest_norm=max(self.largest_norm, other.largest_norm),
            norm_histogram=dict(Counter(self.norm_histogram) + Counter(other.norm_histogram)),
            rows_by_position=_add(self.rows_by_position, other.rows_by_position),
            norm_sum_by_position=_add(self.norm_sum_by_position, other.norm_sum_by_position),
            squared_error=self.squared_error + other.squared_error,
        )

    @property
    def added_fvu(self) -> float:
        """The error that storage added, as a fraction of the column's variance."""
        total = self.count * sum(self.variance)
        return self.squared_error / total if total else 0.0

    @property
    def median_norm(self) -> float:
        """Of the rows that are not all zeros, within about 1%: the middle of the median bin."""
        filled = sorted((int(b), n) for b, n in self.norm_histogram.items())
        zeros = math.log2(_SMALLEST_NORM) * BINS_PER_OCTAVE
        bins, counts = zip(*[(b, n) for b, n in filled if b > zeros] or filled, strict=True)
        middle = np.searchsorted(np.cumsum(counts), sum(counts) / 2)
        return float(2 ** ((bins[middle] + 0.5) / BINS_PER_OCTAVE))

    def rows_above(self, norm: float) -> tuple[float, int]:
        """The histogram's first edge at or above `norm`, and the exact count of rows from there."""
        edge = math.ceil(math.log2(norm) * BINS_PER_OCTAVE)
        count = sum(n for b, n in self.norm_histogram.items() if int(b) >= edge)
        return 2 ** (edge / BINS_PER_OCTAVE), count


def _norms(rows: torch.Tensor) -> np.ndarray:
    return torch.linalg.vector_norm(rows, dim=1).cpu().double().numpy()


def _add(first: list, second: list) -> list:
    return [a + b for a, b in zip_longest(first, second, fillvalue=0)]

"""A tensor's shape, and which rank owns which rows. Plain arithmetic, the same on every rank."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from hookline.errors import InputError

DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


@dataclass(frozen=True)
class Layout:
    """Rank r owns rows `bounds[r]` to `bounds[r + 1]`. Strides and the offset count elements."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    bounds: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(
        cls,
        sizes: Iterable[int],
        dtype: torch.dtype,
        strides: Iterable[int] | None,
        partition: Iterable[int] | None,
        ranks: int,
    ) -> "Layout":
        shape = integers(sizes, "sizes")
        if len(shape) not in (1, 2) or shape[0] < 0 or min(shape[1:], default=1) < 1:
            raise InputError(
                f"sizes is {list(shape)}. Give [rows] or [rows, width], with no fewer than 0 rows "
                "and a width of at least 1."
            )
        check_dtype(dtype)
        dense = (*shape[1:], 1)
        steps = dense if strides is None else integers(strides, "strides")
        if len(steps) != len(shape) or steps[-1] != 1 or steps[0] < dense[0]:
            raise InputError(
                f"strides {list(steps)} do not fit sizes {list(shape)}. Strides count elements: "
                "the last is 1, and a row's is at least its width."
            )
        return cls(shape, dtype, steps, _bounds(shape[0], partition, ranks))

    @property
    def row_bytes(self) -> int:
        """Without padding, as in a file."""
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def rows_of(self, rank: int) -> range:
        return range(self.bounds[rank], self.bounds[rank + 1])

    def window(self, starts: Iterable[int], ends: Iterable[int]) -> tuple[slice, ...]:
        """One slice per dimension, with -1 resolved."""
        starts, ends = integers(starts, "starts"), integers(ends, "ends")
        if not len(starts) == len(ends) == len(self.shape):
            raise InputError(
                f"starts is {list(starts)} and ends is {list(ends)}. Give one number per dimension "
                f"in each, for a tensor of shape {self.shape}."
            )
        window = tuple(
            slice(0 if start == -1 else start, size if end == -1 else end)
            for start, end, size in zip(starts, ends, self.shape, strict=True)
        )
        for part, size in zip(window, self.shape, strict=True):
            if not 0 <= part.start < part.stop <= size:
                raise InputError(
                    f"The range from {list(starts)} to {list(ends)} is empty or leaves a tensor of "
                    f"shape {self.shape}. Keep 0 <= start < end <= size, or pass -1 for an edge."
                )
        return window

    def cut(self, window: tuple[slice, ...]) -> "Layout":
        """The layout of a sub-tensor. Its rows stay with the ranks that own them."""
        shape = tuple(part.stop - part.start for part in window)
        skipped = sum(part.start * step for part, step in zip(window, self.strides, strict=True))
        bounds = tuple(min(max(bound - window[0].start, 0), shape[0]) for bound in self.bounds)
        return replace(self, shape=shape, bounds=bounds, offset=self.offset + skipped)


def check_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in DTYPES:
        raise InputError(
            f"A WholeMemoryTensor does not hold {dtype!r}. "
            f"Choose from {', '.join(map(str, DTYPES))}."
        )


def integers(values: Iterable[int], name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InputError(f"{name} is {values!r}. Give a list of integers.") from None


def _bounds(rows: int, partition: Iterable[int] | None, ranks: int) -> tuple[int, ...]:
    if partition is None:
        share = -(-rows // ranks)
        return tuple(min(rank * share, rows) for rank in range(ranks + 1))
    counts = integers(partition, "tensor_entry_partition")
    if len(counts) != ranks or min(counts) < 1 or sum(counts) != rows:
        raise InputError(
            f"tensor_entry_partition is {list(counts)}. Give {ranks} positive row counts, one per "
            f"rank, that sum to {rows}."
        )
    return tuple(accumulate(counts, initial=0))

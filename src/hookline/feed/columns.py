"""One output of a loader: a column of one or more stores, or a tensor in memory."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch

from hookline.errors import InputError
from hookline.feed.permutation import Indices
from hookline.memory import WholeMemoryTensor
from hookline.store import Column

# Rows this close are read in one call with what lies between them, up to a bounded span.
_GAP_BYTES = 32 << 10
_SPAN_BYTES = 1 << 20


class StoredColumn:
    """The same column of several stores, end to end."""

    def __init__(self, parts: Sequence[Column], dtype: torch.dtype | None) -> None:
        self.parts = list(parts)
        self.row_bytes = max(part.row_bytes for part in parts)
        self.row_shape = tuple(parts[0].shape[1:])
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self._dtype = dtype
        self._decoded_dtype = output_dtype(parts[0].dtype, dtype)

    @property
    def decoded_bytes(self) -> int:
        """What decoding one row allocates: nothing, where it is a view of the stored bytes."""
        size = math.prod(self.row_shape) * self._decoded_dtype.itemsize
        return 0 if len(self.parts) == 1 and size == self.row_bytes else size

    def __len__(self) -> int:
        return int(self._starts[-1])

    def gather(self, rows: Indices) -> torch.Tensor:
        if len(self.parts) == 1:
            return self.decode(self.parts[0].gather_raw(rows), lambda: rows)
        return self._interleave(rows, lambda part, start, where: part.gather(rows[where] - start))

    def decode(self, raw: torch.Tensor, rows: Callable[[], Indices]) -> torch.Tensor:
        """Values from `raw` (n, row_bytes). Which `rows` they are matters only among stores."""
        if len(self.parts) == 1:
            return cast(self.parts[0].decode(raw), self._dtype, self.parts[0].name)
        return self._interleave(
            rows(), lambda part, _, where: part.decode(raw[where, : part.row_bytes].contiguous())
        )

    def _interleave(
        self, rows: Indices, fetch: Callable[[Column, int, Indices], torch.Tensor]
    ) -> torch.Tensor:
        batch = torch.empty((len(rows), *self.row_shape), dtype=self._decoded_dtype, device="cpu")
        owners = self._owners(rows)
        for owner in np.unique(owners):
            part, where = self.parts[owner], np.flatnonzero(owners == owner)
            values = cast(fetch(part, self._starts[owner], where), self._dtype, part.name)
            batch[where] = values
        return batch

    def _owners(self, rows: Indices) -> Indices:
        return np.searchsorted(self._starts, rows, side="right") - 1

    def read(self, rows: Indices) -> torch.Tensor:
        """As `gather`, without mapping the files: for rows that mostly follow one another."""
        raw = torch.empty((len(rows), self.row_bytes), dtype=torch.uint8, device="cpu")
        self.read_into(rows, raw)
        return self.decode(raw, lambda: rows)

    def read_into(self, rows: Indices, raw: torch.Tensor) -> None:
        if not len(rows):
            return
        owners = self._owners(rows)
        gaps = np.diff(rows) - 1
        breaks = (gaps < 0) | (gaps * self.row_bytes > _GAP_BYTES) | (np.diff(owners) != 0)
        breaks |= (gaps > 0) & (np.diff(rows * self.row_bytes // _SPAN_BYTES) != 0)
        local = rows - self._starts[owners]
        for first, last in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(rows)]):
            part = self.parts[owners[first]]
            start, stop = int(local[first]), int(local[last - 1]) + 1
            if stop - start == last - first and part.row_bytes == self.row_bytes:
                part.read_raw(start, stop, out=raw[first:last])
            else:
                span = part.read_raw(start, stop)
                raw[first:last, : part.row_bytes] = span[local[first:last] - start]


class ResidentColumn:
    """Rows that are in memory. With `stored`, they are that column's rows as its shards hold them."""

    def __init__(
        self,
        name: str,
        tensor: torch.Tensor | WholeMemoryTensor,
        dtype: torch.dtype | None,
        stored: Column | None = None,
    ) -> None:
        self._name, self._tensor, self._dtype, self._stored = name, tensor, dtype, stored
        if not tensor.dim():
            raise InputError(f"{name!r} is a scalar, and a Loader needs an axis of rows.")
        row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
        if stored is not None and (len(self), row_bytes) != (stored.shape[0], stored.row_bytes):
            raise InputError(
                f"The tensor given for {name!r} has {len(self):,} rows of {row_bytes:,} bytes, and "
                f"the store has {stored.shape[0]:,} of {stored.row_bytes:,}. "
                f"Make it with store[{name!r}].to_whole_memory(...)."
            )
        self._row_bytes = row_bytes

    def __len__(self) -> int:
        return self._tensor.shape[0]

    @property
    def is_collective(self) -> bool:
        tensor = self._tensor
        return isinstance(tensor, WholeMemoryTensor) and tensor.memory_type == "distributed"

    def gather(self, rows: Indices) -> torch.Tensor:
        indices = torch.from_numpy(rows)
        if isinstance(self._tensor, WholeMemoryTensor):
            values = self._tensor.gather(indices)
        else:
            values = self._tensor.detach().index_select(0, indices.to(self._tensor.device))
        if self._stored is not None:
            raw = values.flatten().view(torch.uint8).view(len(rows), self._row_bytes)
            values = self._stored.decode(raw)
        return cast(values, self._dtype, self._name)


def output_dtype(stored: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """Ids and labels keep their type."""
    return wanted if wanted is not None and stored.is_floating_point else stored


def cast(values: torch.Tensor, wanted: torch.dtype | None, name: str) -> torch.Tensor:
    dtype = output_dtype(values.dtype, wanted)
    if dtype == values.dtype:
        return values
    result = values.to(dtype)
    may_overflow = result.numel() and torch.finfo(dtype).max < torch.finfo(values.dtype).max
    if may_overflow and not torch.stack(result.aminmax()).isfinite().all():
        lost = values[result.isinf() & values.isfinite()]
        if len(lost):
            raise InputError(
                f"Column {name!r} holds {float(lost[0]):.3g}, beyond the range of {dtype}. "
                "Give the Loader a dtype of wider range (torch.bfloat16 has nearly that of "
                "torch.float32), or none."
            )
    return result

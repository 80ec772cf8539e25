"""One output of a loader: a column of one or more stores, or a tensor in memory."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from hookline._tensors import first_lost
from hookline.errors import InputError
from hookline.feed.buffers import Buffers
from hookline.feed.permutation import Indices
from hookline.memory import WholeMemoryTensor
from hookline.store import Column
from hookline.store.column import gather_raw


class StoredColumn:
    """The same column of several stores, end to end."""

    def __init__(self, parts: Sequence[Column], dtype: torch.dtype | None) -> None:
        self._parts = list(parts)
        self._starts = np.cumsum([0, *map(len, parts)])
        self._dtype = output_dtype(parts[0].dtype, dtype)
        self._buffers = Buffers()
        self.row_bytes = max(part.row_bytes for part in parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def decoded_bytes(self) -> int:
        """What decoding one row allocates: nothing, where it is a view of the stored bytes."""
        first = self._parts[0]
        values = first.shape[1:].numel()
        unpacked = max(values * part.dtype.itemsize for part in self._parts)
        in_place = unpacked == self.row_bytes and len(self._parts) == 1
        converted = self._dtype != first.dtype or len(self._parts) > 1
        return (0 if in_place else unpacked) + (values * self._dtype.itemsize if converted else 0)

    def gather(self, rows: Indices, mapped: bool = True) -> torch.Tensor:
        raw = self._buffers.empty((len(rows), self.row_bytes))
        self.read_into(rows, raw, mapped)
        return self._decode(raw, lambda: rows)

    def pick(
        self, held: torch.Tensor, indices: Indices, rows: Callable[[], Indices]
    ) -> torch.Tensor:
        """Values from the bytes that `read_into` left in `held`. `rows` tells their row numbers."""
        raw = self._buffers.empty((len(indices), self.row_bytes))
        return self._decode(torch.index_select(held, 0, torch.from_numpy(indices), out=raw), rows)

    def read_into(self, rows: Indices, raw: torch.Tensor, mapped: bool) -> None:
        """Fill `raw` (n, row_bytes). A store of a narrower dtype leaves each row's end unused."""
        if len(self._parts) == 1:
            gather_raw(self._parts[0], rows, raw, mapped=mapped)
            return
        for part, start, where in self._by_store(rows):
            found = gather_raw(part, rows[where] - start, mapped=mapped)
            raw.numpy()[where, : part.row_bytes] = found.numpy()

    def _decode(self, raw: torch.Tensor, rows: Callable[[], Indices]) -> torch.Tensor:
        first = self._parts[0]
        if len(self._parts) == 1:
            return cast(first.decode(raw), self._dtype, first.name, self._buffers)
        batch = self._buffers.empty((len(raw), *first.shape[1:]), self._dtype)
        for part, _, where in self._by_store(rows()):
            values = part.decode(torch.from_numpy(raw.numpy()[where, : part.row_bytes]))
            batch.index_copy_(0, torch.from_numpy(where), cast(values, self._dtype, part.name))
        return batch

    def _by_store(self, rows: Indices) -> Iterator[tuple[Column, int, Indices]]:
        """Each store's column, its first row, and where among `rows` its own are."""
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for owner in np.unique(owners):
            yield self._parts[owner], self._starts[owner], np.flatnonzero(owners == owner)


class ResidentColumn:
    """Rows that are in memory. With `stored`, they are that column's, as its shards hold them."""

    def __init__(
        self,
        name: str,
        tensor: object,
        dtype: torch.dtype | None,
        stored: Column | None = None,
    ) -> None:
        if not isinstance(tensor, torch.Tensor | WholeMemoryTensor):
            raise InputError(
                f"No tensor was given for the column {name!r}. Give a torch.Tensor or a "
                "WholeMemoryTensor for it, or a dict with one for each column."
            )
        self._name, self._tensor, self._dtype, self._stored = name, tensor, dtype, stored
        if not tensor.dim():
            raise InputError(f"{name!r} is a scalar, and a Loader needs an axis of rows.")
        row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
        if stored is not None and (
            (len(self), row_bytes) != (len(stored), stored.row_bytes)
            or tensor.dtype not in (stored.dtype, torch.uint8)
        ):
            raise InputError(
                f"The tensor given for {name!r} is {tensor.dtype} of shape {tuple(tensor.shape)}, "
                f"and the store holds {stored.stored_dtype} of shape {tuple(stored.shape)}. "
                f"Make it with store[{name!r}].to_whole_memory(...)."
            )
        self._row_bytes = row_bytes

    def __len__(self) -> int:
        return self._tensor.shape[0]

    @property
    def is_collective(self) -> bool:
        tensor = self._tensor
        return isinstance(tensor, WholeMemoryTensor) and tensor.memory_type == "distributed"

    def gather(self, rows: Indices, mapped: bool = True) -> torch.Tensor:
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


def cast(
    values: torch.Tensor, wanted: torch.dtype | None, name: str, buffers: Buffers | None = None
) -> torch.Tensor:
    dtype = output_dtype(values.dtype, wanted)
    if dtype == values.dtype:
        return values
    result = (
        values.to(dtype) if buffers is None else buffers.empty(values.shape, dtype).copy_(values)
    )
    if (lost := first_lost(values, result)) is not None:
        raise InputError(
            f"Column {name!r} holds {lost:.3g}, beyond the range of {dtype}. Give the Loader a "
            "dtype of wider range (torch.bfloat16 has nearly that of torch.float32), or none."
        )
    return result

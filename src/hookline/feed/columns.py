"""One output of a loader: a column of one or more stores, or a tensor in memory."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from hookline._tensors import as_bytes, first_lost
from hookline.errors import InputError
from hookline.feed.buffers import Buffers
from hookline.feed.permutation import Indices
from hookline.memory import WholeMemoryTensor
from hookline.store import Column
from hookline.store.column import gather_raw


class StoredColumn:
    """The same column of several stores, end to end."""

    is_on_host = True

    def __init__(self, parts: Sequence[Column], dtype: torch.dtype | None) -> None:
        self.parts = list(parts)
        self._starts = np.cumsum([0, *map(len, parts)])
        self.name, self.row_shape = parts[0].name, tuple(parts[0].shape[1:])
        self.sources = {part.dtype for part in parts}  # The dtypes before conversion.
        self.dtype = output_dtype(parts[0].dtype, dtype)
        self._buffers = Buffers()
        self.row_bytes = max(part.row_bytes for part in parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def decoded_bytes(self) -> int:
        """What decoding one row allocates: nothing, where it is a view of the stored bytes."""
        first = self.parts[0]
        values = first.shape[1:].numel()
        unpacked = max(values * part.dtype.itemsize for part in self.parts)
        in_place = unpacked == self.row_bytes and len(self.parts) == 1
        converted = self.dtype != first.dtype or len(self.parts) > 1
        return (0 if in_place else unpacked) + (values * self.dtype.itemsize if converted else 0)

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
        if len(self.parts) == 1:
            gather_raw(self.parts[0], rows, raw, mapped=mapped)
            return
        for owner, where in self.by_store(rows):
            part = self.parts[owner]
            found = gather_raw(part, rows[where] - self._starts[owner], mapped=mapped)
            raw.numpy()[where, : part.row_bytes] = found.numpy()

    def _decode(self, raw: torch.Tensor, rows: Callable[[], Indices]) -> torch.Tensor:
        first = self.parts[0]
        if len(self.parts) == 1:
            return cast(first.decode(raw), self.dtype, first.name, self._buffers)
        batch = self._buffers.empty((len(raw), *first.shape[1:]), self.dtype)
        for owner, where in self.by_store(rows()):
            part = self.parts[owner]
            values = part.decode(torch.from_numpy(raw.numpy()[where, : part.row_bytes]))
            batch.index_copy_(0, torch.from_numpy(where), cast(values, self.dtype, part.name))
        return batch

    def by_store(self, rows: Indices) -> Iterator[tuple[int, Indices]]:
        """Each store's number, and where among `rows` its own are."""
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for owner in np.unique(owners):
            yield owner, np.flatnonzero(owners == owner)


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
        self.name, self._tensor = name, tensor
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
        self.parts = [] if stored is None else [stored]
        decoded = tensor if stored is None else stored
        self.row_bytes, self.row_shape = row_bytes, tuple(decoded.shape[1:])
        self.sources = {decoded.dtype}
        self.dtype = output_dtype(decoded.dtype, dtype)
        # A WholeMemoryTensor hands its rows to the host, wherever it keeps them.
        self.is_on_host = isinstance(tensor, WholeMemoryTensor) or tensor.is_cpu

    def __len__(self) -> int:
        return self._tensor.shape[0]

    @property
    def is_collective(self) -> bool:
        tensor = self._tensor
        return isinstance(tensor, WholeMemoryTensor) and tensor.memory_type == "distributed"

    def gather(self, rows: Indices, mapped: bool = True) -> torch.Tensor:
        indices = torch.from_numpy(rows)
        if self.parts:
            return cast(self.parts[0].decode(self.select_bytes(indices)), self.dtype, self.name)
        return cast(self._select(indices), self.dtype, self.name)

    def read_into(self, rows: Indices, raw: torch.Tensor, mapped: bool) -> None:
        """Fill `raw` (n, row_bytes), on the host."""
        indices, tensor = torch.from_numpy(rows), self._tensor
        if isinstance(tensor, WholeMemoryTensor):
            raw.copy_(self.select_bytes(indices))
        elif raw.numel():
            out = raw.view(tensor.dtype).view(len(rows), *tensor.shape[1:])
            torch.index_select(tensor.detach(), 0, indices, out=out)

    def select_bytes(self, indices: torch.Tensor) -> torch.Tensor:
        return as_bytes(self._select(indices)).view(len(indices), self.row_bytes)

    def _select(self, indices: torch.Tensor) -> torch.Tensor:
        if isinstance(self._tensor, WholeMemoryTensor):
            return self._tensor.gather(indices)
        return self._tensor.detach().index_select(0, indices.to(self._tensor.device))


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

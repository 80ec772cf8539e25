"""`Column`: one array of a store."""

import math
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch

from hookline._tensors import as_bytes
from hookline.errors import InputError
from hookline.store.codecs import Codec
from hookline.store.manifest import ColumnSpec
from hookline.store.statistics import Statistics
from hookline.store.watch import Watch

if TYPE_CHECKING:
    from hookline.memory import WholeMemoryTensor
    from hookline.parallel import Communicator

Indices = torch.Tensor | np.ndarray | Sequence[int]
_LOADED_AT_ONCE = 128 << 20


class RawRows(Protocol):
    """Where a column's bytes come from. `out` is (n, row_bytes), and rows are in range."""

    is_remote: bool

    @property
    def files(self) -> list[Path]: ...

    def read(self, start: int, stop: int, out: torch.Tensor) -> None: ...

    def gather(self, indices: np.ndarray, out: torch.Tensor, mapped: bool) -> None: ...


class Column:
    """Indexes like a tensor, along its rows. What it returns is a copy, and yours to change."""

    def __init__(
        self, spec: ColumnSpec, raw: RawRows, rows: int, statistics: Statistics | None, watch: Watch
    ) -> None:
        self._raw, self._codec, self._watch = raw, Codec(spec), watch
        self.name, self.row_bytes = spec.name, spec.row_bytes
        self.statistics = statistics
        self.shape = torch.Size([rows, *spec.shape])
        self.dtype, self.stored_dtype = self._codec.dtype, spec.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Column({self.name!r}, shape={tuple(self.shape)}, dtype={self.stored_dtype})"

    @property
    def files(self) -> list[Path]:
        return self._raw.files

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, tuple):
            return self._pick(*index)
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step == 1:
                return self._read(start, max(start, stop))
            return self.gather(np.arange(start, stop, step))
        if isinstance(index, int | np.integer) or getattr(index, "ndim", None) == 0:
            return self.gather([operator.index(index)])[0]
        return self.gather(index)

    def _read(self, start: int, stop: int) -> torch.Tensor:
        raw = torch.empty(stop - start, self.row_bytes, dtype=torch.uint8)
        if start < stop:
            with self._watch:
                self._raw.read(start, stop, raw)
        return self.decode(raw)

    def _pick(self, first: Any, *rest: Any) -> torch.Tensor:
        if first is Ellipsis:
            return self[:][first, *rest]
        rows = self[first]
        if rows.ndim < len(self.shape):
            return rows[rest]
        # A list of rows pairs up with any list after it, as in a tensor.
        return rows[slice(None) if isinstance(first, slice) else torch.arange(len(rows)), *rest]

    def gather(self, indices: Indices) -> torch.Tensor:
        """The rows at `indices`, in that order. Negative ones count from the end."""
        return self.decode(gather_raw(self, indices))

    def decode(self, raw: torch.Tensor) -> torch.Tensor:
        """Rows from (n, row_bytes) bytes, as the shards hold them."""
        return self._codec.decode(raw)

    def to_whole_memory(
        self, comm: "Communicator", memory_type: str, location: str = "cpu"
    ) -> "WholeMemoryTensor":
        """Load the column straight from its shards, over all of `comm`'s ranks. Collective.

        Rows are flattened. An int8 column arrives as its bytes: `decode` turns those into rows.
        """
        from hookline.memory import create_wholememory_tensor

        if any(file.suffix != ".bin" for file in self.files):
            raise InputError(
                f"{self.files[0].parent} is a folder of .pt files, which are not raw shards. "
                "Make a store of it first, with `hookline convert`."
            )
        sizes, dtype = [len(self), math.prod(self.shape[1:])][: len(self.shape)], self.dtype
        if self._codec.spec.calibration is not None or dtype == torch.bool:
            sizes, dtype = [len(self), self.row_bytes], torch.uint8
        tensor = create_wholememory_tensor(comm, memory_type, location, sizes, dtype)
        comm.check_same([file.name for file in self.files], "files")
        with comm.agree(), self._watch:
            mine, first = tensor.get_local_tensor()
            for part in mine.split(-(-_LOADED_AT_ONCE // self.row_bytes)) if len(mine) else ():
                staged = part if part.is_cpu else torch.empty_like(part, device="cpu")
                self._raw.read(first, first + len(part), as_bytes(staged).view(len(part), -1))
                part.copy_(staged)
                first += len(part)
        return tensor


def is_remote(column: Column) -> bool:
    """Whether the rows are in a bucket, where each read is a request."""
    return column._raw.is_remote


def codec_on(column: Column, device: torch.device) -> Codec:
    """Decodes the column's bytes on `device`, where `Column.decode` would wait for a copy."""
    return Codec(column._codec.spec, device)


def gather_raw(
    column: Column, indices: Indices, out: torch.Tensor | None = None, *, mapped: bool = True
) -> torch.Tensor:
    """The rows' bytes, (n, row_bytes). `mapped=False` suits runs of rows that are not in memory."""
    rows = row_numbers(indices, len(column))
    shape = (len(rows), column.row_bytes)
    if out is None:
        out = torch.empty(shape, dtype=torch.uint8)
    elif out.shape != shape or out.dtype != torch.uint8 or not out.is_contiguous():
        raise InputError(f"out must be a contiguous uint8 tensor of shape {shape}.")
    if len(rows):
        with column._watch:
            column._raw.gather(rows, out, mapped)
    return out


def row_numbers(indices: Indices, length: int) -> np.ndarray:
    """Integer indices, or a mask over all rows, as int64 row numbers that are within range."""
    rows = indices.cpu().numpy() if isinstance(indices, torch.Tensor) else np.asarray(indices)
    if rows.dtype == bool and rows.shape == (length,):
        return np.flatnonzero(rows)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise InputError(
            f"Rows are chosen by a list of integers or a mask of {length:,} booleans, but these "
            f"have dtype {rows.dtype} and shape {rows.shape}."
        )
    lowest, highest = (int(rows.min()), int(rows.max())) if rows.size else (0, -1)
    if lowest < -length or highest >= length:
        culprit = highest if highest >= length else lowest
        raise IndexError(f"Row {culprit} is out of range: there are {length:,} rows.")
    rows = rows.astype(np.int64, copy=False)
    return np.where(rows < 0, rows + length, rows) if lowest < 0 else rows

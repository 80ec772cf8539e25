"""How rows reach their device: decoded on the host, sent there as bytes, or kept there."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hookline._console import format_bytes, progress
from hookline._tensors import as_bytes
from hookline.errors import InputError
from hookline.feed.columns import ResidentColumn, StoredColumn, cast
from hookline.feed.links import link_to
from hookline.feed.permutation import Indices
from hookline.feed.table import Table
from hookline.feed.threads import batch_threads, map_ahead, thread_pool
from hookline.memory import available_memory
from hookline.store.codecs import Codec
from hookline.store.column import codec_on

BatchColumns = dict[str, Tensor]
RowNumbers = Callable[[], Indices]  # They take time to work out, and most batches need none.

_LOADED_AT_ONCE = 32 << 20


class Delivery(Protocol):
    """Makes jobs for reading threads, and batches of their results, in the consumer's thread."""

    def gather(self, rows: Indices, mapped: bool) -> Callable[[], Any]:
        """A job that reads these rows of the table."""

    def pick(self, window: BatchColumns, indices: Indices, rows: RowNumbers) -> Callable[[], Any]:
        """A job that takes rows from `window`, each column's bytes that were read earlier."""

    def deliver(self, result: Any, /) -> BatchColumns: ...


class HostDelivery:
    """Reading threads decode the rows, and the finished batch is copied to any `device`."""

    def __init__(self, table: Table, device: torch.device | None) -> None:
        self._table, self._device = table, device

    def gather(self, rows: Indices, mapped: bool) -> Callable[[], BatchColumns]:
        return lambda: {name: c.gather(rows, mapped) for name, c in self._table.columns.items()}

    def pick(
        self, window: BatchColumns, indices: Indices, rows: RowNumbers
    ) -> Callable[[], BatchColumns]:
        columns = self._table.stored
        return lambda: {name: c.pick(window[name], indices, rows) for name, c in columns.items()}

    def deliver(self, batch: BatchColumns) -> BatchColumns:
        if self._device is None:
            return batch
        return {name: values.to(self._device) for name, values in batch.items()}


class Parcel(NamedTuple):
    """A batch on its way: (n, row_bytes) bytes of each column that is not on a device already."""

    raw: BatchColumns
    rows: RowNumbers


class DeviceDelivery:
    """Reading threads only copy stored bytes, and the device decodes them.

    Those threads make no CUDA call, which would spoil a CUDA graph that the consumer is capturing.
    That is why a job gets its pinned buffers before it starts.
    """

    def __init__(self, table: Table, device: torch.device) -> None:
        self._table, self._device = table, device
        self._packings = {name: _Packing(c, device) for name, c in table.columns.items()}
        self._sent = {name: p for name, p in self._packings.items() if p.column.is_on_host}

    def _buffers(self, count: int) -> BatchColumns:
        link = link_to(self._device)
        return {n: link.buffer((count, p.row_bytes), torch.uint8) for n, p in self._sent.items()}

    def gather(self, rows: Indices, mapped: bool) -> Callable[[], Parcel]:
        parcel = Parcel(self._buffers(len(rows)), lambda: rows)

        def job() -> Parcel:
            for name, packing in self._sent.items():
                packing.gather(rows, parcel.raw[name], mapped)
            return parcel

        return job

    def pick(
        self, window: BatchColumns, indices: Indices, rows: RowNumbers
    ) -> Callable[[], Parcel]:
        parcel = Parcel(self._buffers(len(indices)), rows)

        def job() -> Parcel:
            for name, packing in self._sent.items():
                packing.pick(window[name], indices, rows, parcel.raw[name])
            return parcel

        return job

    def deliver(self, parcel: Parcel) -> BatchColumns:
        link = link_to(self._device)
        return self.unpack({name: link.send(raw) for name, raw in parcel.raw.items()}, parcel.rows)

    def unpack(self, raw: Mapping[str, Tensor], rows: RowNumbers) -> BatchColumns:
        rows = cache(rows)
        return {name: p.unpack(raw.get(name), rows) for name, p in self._packings.items()}


class KeptRows:
    """The table's chosen rows in a device's memory, as bytes. Only indices travel."""

    def __init__(self, table: Table, device: torch.device) -> None:
        if table.is_collective:
            raise InputError(
                "A 'distributed' tensor is spread over the ranks, so it cannot be kept on each "
                "one's device. Give the Loader its store, with memory='device'."
            )
        if (needed := bytes_to_keep(table)) > (free := available_memory(device)):
            raise InputError(
                f"Keeping these rows on {device} needs {format_bytes(needed)}, and "
                f"{format_bytes(free)} is free. Leave out memory='device', or choose a subset."
            )
        self._table, self._device = table, device
        self._delivery = DeviceDelivery(table, device)
        self._words = {
            name: _empty_rows(len(table.rows), _packed_bytes(column), device)
            for name, column in table.columns.items()
            if column.is_on_host
        }
        if needed:
            self._load(max(1, _LOADED_AT_ONCE * len(table.rows) // needed))

    def _load(self, at_once: int) -> None:
        rows = self._table.rows
        starts = range(0, len(rows), at_once)
        pieces = (rows.take(np.arange(start, min(start + at_once, len(rows)))) for start in starts)
        jobs = (self._delivery.gather(piece, mapped=False) for piece in pieces)
        with (
            thread_pool(batch_threads()) as pool,
            progress(f"Loading rows onto {self._device}", len(rows)) as advance,
        ):
            for start, parcel in zip(starts, map_ahead(pool, operator.call, jobs), strict=True):
                for name, raw in parcel.raw.items():
                    self._words[name].view(torch.uint8)[start : start + at_once].copy_(raw)
                advance(len(parcel.rows()))

    def batch(self, positions: Indices) -> BatchColumns:
        """The rows at these positions among the chosen ones."""
        raw = {}
        if self._words:
            indices = link_to(self._device).send_indices(positions)
            raw = {n: w.index_select(0, indices).view(torch.uint8) for n, w in self._words.items()}
        return self._delivery.unpack(raw, partial(self._table.rows.take, positions))


def bytes_to_keep(table: Table) -> int:
    return len(table.rows) * sum(_packed_bytes(c) for c in table.columns.values() if c.is_on_host)


def _empty_rows(count: int, row_bytes: int, device: torch.device) -> Tensor:
    """In the widest integers that divide a row, since a GPU gathers one element per thread."""
    dtype = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[math.gcd(row_bytes, 8)]
    return torch.empty(count, row_bytes // dtype.itemsize, dtype=dtype, device=device)


def _converted_on_host(column: StoredColumn | ResidentColumn) -> bool:
    """Whether a value could overflow the dtype asked for. Only the host can tell without a wait."""
    if not (column.is_on_host and column.dtype.is_floating_point):
        return False
    return any(torch.finfo(source).max > torch.finfo(column.dtype).max for source in column.sources)


def _packed_bytes(column: StoredColumn | ResidentColumn) -> int:
    if _converted_on_host(column):
        return math.prod(column.row_shape) * column.dtype.itemsize
    return column.row_bytes


class _Packing:
    """How one column's rows become the bytes that travel, and those bytes values on the device."""

    def __init__(self, column: StoredColumn | ResidentColumn, device: torch.device) -> None:
        self.column, self._device = column, device
        self.row_bytes = _packed_bytes(column)
        self._converted = _converted_on_host(column)
        # One for each store. None are needed where the bytes are plain values of one dtype.
        self._codecs: list[Codec] = []
        quantised = any(
            p.dtype.is_floating_point and p.stored_dtype == "int8" for p in column.parts
        )
        if not self._converted and (quantised or len(column.sources) > 1):
            self._codecs = [codec_on(part, device) for part in column.parts]

    def gather(self, rows: Indices, out: Tensor, mapped: bool) -> None:
        if self._converted:
            out.copy_(as_bytes(self.column.gather(rows, mapped)).view(out.shape))
        else:
            self.column.read_into(rows, out, mapped)

    def pick(self, window: Tensor, indices: Indices, rows: RowNumbers, out: Tensor) -> None:
        assert isinstance(self.column, StoredColumn)
        if self._converted:
            out.copy_(as_bytes(self.column.pick(window, indices, rows)).view(out.shape))
        else:
            torch.index_select(window, 0, torch.from_numpy(indices), out=out)

    def unpack(self, raw: Tensor | None, rows: RowNumbers) -> Tensor:
        """The batch from its bytes on the device, or with None from a tensor that lives on one."""
        column, link = self.column, link_to(self._device)
        if raw is None:
            assert isinstance(column, ResidentColumn)
            raw = column.select_bytes(link.send_indices(rows())).to(self._device)
        shape = (len(raw), *column.row_shape)
        if not raw.numel():
            return torch.empty(shape, dtype=column.dtype, device=self._device)
        if len(self._codecs) > 1:
            assert isinstance(column, StoredColumn)
            batch = torch.empty(shape, dtype=column.dtype, device=self._device)
            for owner, found in column.by_store(rows()):
                codec, where = self._codecs[owner], link.send_indices(found)
                values = codec.decode(raw[:, : codec.spec.row_bytes].index_select(0, where))
                batch.index_copy_(0, where, values.to(column.dtype))
            return batch
        if self._codecs:
            values = self._codecs[0].decode(raw)
        else:
            (packed,) = {column.dtype} if self._converted else column.sources
            values = raw.view(packed).view(shape)
        return cast(values, column.dtype, column.name)

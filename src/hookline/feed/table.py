"""Whatever a Loader was given, checked and seen as aligned columns over one run of rows."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from hookline._arguments import as_list
from hookline._files import PathLike
from hookline._sealed import json_checksum
from hookline.errors import InputError
from hookline.feed.columns import ResidentColumn, StoredColumn, output_dtype
from hookline.memory import WholeMemoryTensor
from hookline.store import Column, Rows, Store, as_store
from hookline.store.column import is_remote
from hookline.store.rows import as_rows

Resident = torch.Tensor | WholeMemoryTensor
Data = Store | PathLike | Sequence[Store | PathLike] | Resident | Mapping[str, Resident | Column]
Names = str | Sequence[str] | None

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Table:
    def __init__(
        self,
        data: Data,
        names: Names,
        subset: Any,
        dtype: torch.dtype | None,
        memory: Resident | Mapping[str, Resident] | None,
    ) -> None:
        if dtype is not None and dtype not in _FLOATS:
            raise InputError(f"dtype is {dtype!r}. Give one of {_FLOATS}, or None.")
        if not isinstance(names, Collection | None):
            raise InputError(
                f"columns is {names!r}. Give a name or a list of names, and the size of a batch "
                "as batch_size=."
            )
        if names is not None and not isinstance(names, str) and not len(names):
            raise InputError("The list of columns is empty. Name at least one.")
        self.columns: Mapping[str, StoredColumn | ResidentColumn]
        self.fingerprint: str | None = None
        self.as_dict = not isinstance(names, str | None)
        if isinstance(data, Resident | Mapping):
            if memory is not None:
                raise InputError("memory= goes with a store. Give the store first, or drop it.")
            self.as_dict |= names is None and isinstance(data, Mapping)
            self.columns = _given_columns(data, names, dtype)
        else:
            stores = _open(data)
            self.fingerprint = json_checksum([store.fingerprint for store in stores])
            wanted = as_list(stores[0].choose_site(None) if names is None else names)
            self.columns = {name: _stored_column(stores, name, dtype) for name in wanted}
            if isinstance(subset, list) and any(isinstance(part, Rows) for part in subset):
                subset = _end_to_end(subset, stores)
            if memory is not None:
                self.columns = {**self.columns, **_loaded_columns(stores, wanted, memory, dtype)}
        total = len(next(iter(self.columns.values())))
        self.rows = as_rows(range(total) if subset is None else subset, total)

    @property
    def stored(self) -> dict[str, StoredColumn]:
        return {name: c for name, c in self.columns.items() if isinstance(c, StoredColumn)}

    @property
    def is_resident(self) -> bool:
        return len(self.stored) < len(self.columns)

    @property
    def is_remote(self) -> bool:
        """Whether any rows are in a bucket."""
        return any(is_remote(part) for column in self.stored.values() for part in column.parts)

    @property
    def stored_row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.stored.values())

    @property
    def is_collective(self) -> bool:
        """Whether every rank must take part in each gather."""
        return any(isinstance(c, ResidentColumn) and c.is_collective for c in self.columns.values())

    @cached_property
    def subset_fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(np.stack([self.rows.starts, self.rows.stops]).tobytes())


def _open(data: Store | PathLike | Sequence[Store | PathLike]) -> list[Store]:
    given: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if not given or not all(isinstance(one, Store | str | os.PathLike) for one in given):
        raise InputError(
            f"A Loader cannot read this {type(data).__name__}. Give it a store or its path, a list "
            "of those, a tensor, a WholeMemoryTensor, or a dict of tensors."
        )
    return [as_store(one) for one in given]


def _end_to_end(subsets: list[Any], stores: list[Store]) -> Rows:
    if len(subsets) != len(stores):
        raise InputError(
            f"There are {len(subsets)} subsets for {len(stores)} store(s). Give one for each."
        )
    parts = [as_rows(subset, len(store)) for subset, store in zip(subsets, stores, strict=True)]
    placed = list(zip(parts, np.cumsum([0, *map(len, stores[:-1])]), strict=True))
    return Rows(
        np.concatenate([part.starts + first for part, first in placed]),
        np.concatenate([part.stops + first for part, first in placed]),
    )


def _stored_column(stores: list[Store], name: str, dtype: torch.dtype | None) -> StoredColumn:
    parts = [store[name] for store in stores]
    first = parts[0]
    for store, part in zip(stores, parts, strict=True):
        where = f"in {stores[0].path} and in {store.path}"
        if part.shape[1:] != first.shape[1:]:
            raise InputError(
                f"Rows of {name!r} have the shapes {tuple(first.shape[1:])} and "
                f"{tuple(part.shape[1:])} {where}. Use each store on its own."
            )
        if output_dtype(part.dtype, dtype) != output_dtype(first.dtype, dtype):
            raise InputError(
                f"Column {name!r} is {first.dtype} and {part.dtype} {where}. Give the Loader a "
                "dtype= for floating columns, or each store a Loader of its own."
            )
        if name == "target" and store.labels != stores[0].labels:
            raise InputError(
                f"The ids in 'target' stand for different labels {where}. "
                "Collect the data into one store, or give each store a Loader of its own."
            )
    return StoredColumn(parts, dtype)


def _given_columns(
    data: Resident | Mapping[str, Resident | Column], names: Names, dtype: torch.dtype | None
) -> dict[str, StoredColumn | ResidentColumn]:
    if not isinstance(data, Mapping):
        data = {"data" if names is None else as_list(names)[0]: data}
    wanted = list(data) if names is None else as_list(names)
    columns = {
        name: StoredColumn([given], dtype)
        if isinstance(given := data.get(name), Column)
        else ResidentColumn(name, given, dtype)
        for name in wanted
    }
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise InputError(f"The tensors have {lengths} rows. Give one or more, of equal length.")
    return columns


def _loaded_columns(
    stores: list[Store],
    names: list[str],
    memory: Resident | Mapping[str, Resident],
    dtype: torch.dtype | None,
) -> dict[str, ResidentColumn]:
    if len(stores) > 1:
        raise InputError("memory= goes with one store, and several were given. Drop it.")
    if not isinstance(memory, Mapping):
        if len(names) > 1:
            raise InputError(f"Say which of {names} is in memory: memory={{name: tensor}}.")
        memory = {names[0]: memory}
    if unknown := set(memory) - set(names):
        raise InputError(
            f"memory= holds {unknown.pop()!r}, which is not among the columns {names}."
        )
    return {name: ResidentColumn(name, memory[name], dtype, stores[0][name]) for name in memory}

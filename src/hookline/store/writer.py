"""`StoreWriter`: a store from tensors that come from anywhere."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch

from hookline._arguments import optional_whole_number
from hookline._files import PathLike, as_path
from hookline.errors import DamagedFileError, InputError, StateError
from hookline.store import draft
from hookline.store.codecs import CALIBRATION_ROWS, DTypeLike, plan_columns, storage_dtype
from hookline.store.manifest import BOOKKEEPING, ColumnSpec, Manifest
from hookline.store.shard import Piece, ShardWriter
from hookline.store.trees import digest


class StoreWriter:
    """Appends rows to a new store, which is finished when the `with` block ends without error.

    Columns keep their dtype. `dtype` ("fp16", "bf16", "fp32" or "int8") converts the
    floating-point sites: every column but `document`, `sequence`, `position`, `token` and `target`.
    `labels` names the ids in `target`. With `resume=True` an unfinished store is continued, and
    `rows` says how many rows it has already. `overwrite=True` replaces a store at `path`, once
    the first rows arrive.
    """

    def __init__(
        self,
        path: PathLike,
        dtype: DTypeLike = None,
        *,
        shard_rows: int | None = None,
        labels: Sequence[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        if resume and overwrite:
            raise InputError("resume keeps a store's rows, and overwrite removes them. Give one.")
        shard_rows = optional_whole_number("shard_rows", shard_rows)
        self.path = as_path(path)
        self.rows = 0
        self._dtype, self._shard_rows = storage_dtype(dtype), shard_rows
        self._labels = None if labels is None else [str(label) for label in labels]
        self._pieces = self._written = 0
        self._kinds: dict[str, tuple[torch.dtype, torch.Size]] = {}
        self._waiting: list[dict[str, torch.Tensor]] = []
        self._shards: ShardWriter | None = None
        self._closed = False
        self._writing = ExitStack()
        with ExitStack() as stack:
            if manifest := stack.enter_context(draft.hold(self.path, overwrite=overwrite)):
                self._reopen(manifest, resume)
            self._lock = stack.pop_all()

    def _reopen(self, manifest: Manifest, resume: bool) -> None:
        if manifest.complete:
            raise InputError(
                f"{self.path} holds a finished store, which is never changed. Choose a new folder, "
                "or replace it with overwrite=True."
            )
        records, damaged = draft.intact_records(self.path, manifest)
        if not records and not damaged:
            return
        if not resume or manifest.provenance.model:
            raise InputError(
                f"{self.path} holds an unfinished store. Continue it the way it was begun (for a "
                "StoreWriter, with resume=True), choose a new folder, or give overwrite=True."
            )
        if damaged or sum(r.shard.stop - r.shard.start for r in records) != records[-1].shard.stop:
            raise DamagedFileError(
                f"Some shards of {self.path} are damaged or missing, so it cannot be continued. "
                "`hookline verify` names them. Restore them, or write a new store."
            )
        draft.begin(self.path, manifest, records)
        self.rows = self._written = sum(record.shard.rows for record in records)
        self._pieces = records[-1].shard.stop
        self._open(manifest.columns)

    def _open(self, columns: list[ColumnSpec]) -> ShardWriter:
        self._columns = columns
        self._shards = self._writing.enter_context(
            ShardWriter(self.path, columns, self._shard_rows)
        )
        return self._shards

    def append(self, columns: Mapping[str, Any]) -> None:
        """Add rows: each column is (n, ...), with the same n. A refused batch adds nothing."""
        if self._closed:
            raise StateError(f"The writer of {self.path} is closed. Write to a new store.")
        batch = _as_tensors(columns)
        kinds = {name: (rows.dtype, rows.shape[1:]) for name, rows in batch.items()}
        if self._kinds and kinds != self._kinds:
            raise InputError(
                f"The store's columns are {_describe(self._kinds)}, but this batch's are "
                f"{_describe(kinds)}. Every batch needs the same columns, dtypes and row shapes."
            )
        if not (count := len(next(iter(batch.values())))):
            return
        if self._shards is None and self._dtype == "int8":
            self._plan(batch)  # Refuses now what it would refuse later.
            self._waiting.append({name: rows.detach().clone() for name, rows in batch.items()})
            if self.rows + count >= CALIBRATION_ROWS:
                self._flush()
        else:
            if self._written and not self._kinds:
                self._check_resumed(batch)
            self._put(batch)
        self._kinds = kinds
        self.rows += count

    def _plan(self, batch: dict[str, torch.Tensor]) -> list[ColumnSpec]:
        return plan_columns(batch, set(batch) - set(BOOKKEEPING), self._dtype)

    def _check_resumed(self, batch: dict[str, torch.Tensor]) -> None:
        stored, given = ({c.name: c.dtype for c in cs} for cs in (self._columns, self._plan(batch)))
        if stored != given:
            raise InputError(
                f"{self.path} stores {stored}, but this batch would be stored as {given}. "
                "Continue it with the columns and dtypes that it was begun with."
            )

    def _flush(self) -> None:
        if waiting := self._waiting:
            self._waiting = []
            self._put({name: torch.cat([batch[name] for batch in waiting]) for name in waiting[0]})

    def _put(self, batch: dict[str, torch.Tensor]) -> None:
        shards = self._shards
        # Until a batch has been accepted, the next one may still have other columns.
        if shards is None or not self._written:
            self._writing.close()
            manifest = Manifest(columns=self._plan(batch))
            draft.begin(self.path, manifest)
            shards = self._open(manifest.columns)
        count, size = len(next(iter(batch.values()))), shards.shard_rows
        cuts = [0, *range(size - self._written % size, count, size), count]
        pieces = []
        for number, (start, stop) in enumerate(pairwise(cuts), self._pieces):
            part = {name: rows[start:stop] for name, rows in batch.items()}
            pieces.append(Piece(number, digest(part, number), part))
        shards.put(*pieces)
        self._pieces += len(pieces)
        self._written += count

    def close(self) -> None:
        """Finish the store."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._closed:
            return
        self._closed = True
        with self._lock:
            with self._writing:
                self._flush()
            if error is None and not self.rows:
                raise InputError(f"No rows were appended to {self.path}. A store needs some.")
            if error is None:
                draft.finish(self.path, labels=self._labels)


def _as_tensors(columns: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    if not hasattr(columns, "items") or not all(isinstance(n, str) for n, _ in columns.items()):
        raise InputError('append takes a dict from column names to tensors, such as {"x": rows}.')
    batch = {}
    for name, rows in columns.items():
        try:
            batch[name] = _as_tensor(rows)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{name!r} is not an array of numbers ({error}). Store labels as integer ids, and "
                "give their names as labels=."
            ) from error
    counts = {name: len(rows) if rows.ndim else None for name, rows in batch.items()}
    if len(set(counts.values())) != 1 or None in counts.values():
        raise InputError(
            f"Every column needs the same number of rows on its first axis, but they have {counts}."
        )
    return batch


def _as_tensor(rows: Any) -> torch.Tensor:
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], torch.Tensor):
        return torch.stack(list(rows))
    return rows if isinstance(rows, torch.Tensor) else torch.tensor(np.array(rows))


def _describe(kinds: Mapping[str, tuple[torch.dtype, torch.Size]]) -> str:
    return ", ".join(f"{name!r} ({dtype}, {list(shape)})" for name, (dtype, shape) in kinds.items())

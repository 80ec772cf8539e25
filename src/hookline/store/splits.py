"""Dividing a store's rows so that no document is on two sides."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Protocol

import numpy as np

from hookline._console import say
from hookline.errors import InputError
from hookline.store.column import Column
from hookline.store.rows import Rows, as_rows

_ROWS_AT_ONCE = 1 << 20
# Without documents, rows are dealt out in at most this many blocks.
_MOST_BLOCKS = 1 << 18


class NamedColumns(Protocol):
    """What a split needs of a `Store`."""

    path: Path

    def __len__(self) -> int: ...

    def __contains__(self, name: object) -> bool: ...

    def __getitem__(self, name: str) -> Column: ...

    def _saved_document_runs(self) -> np.ndarray | None: ...


def index_documents(store: NamedColumns) -> tuple[int | None, bytes | None]:
    """The number of documents, and their runs of rows as a file if that is the shorter to read."""
    if not _groups(store, "document"):
        return None, None
    runs = np.stack(_runs(store["document"])).astype("<i8")
    is_shorter = runs.nbytes < store["document"].nbytes
    return len(np.unique(runs[1])), runs.tobytes() if is_shorter else None


def partition(store: NamedColumns, fractions: Sequence[float], seed: int) -> list[Rows]:
    are_shares = all(isinstance(one, Real) and float(one) >= 0 for one in fractions)
    if not (are_shares and abs(sum(fractions) - 1) <= 1e-6 and fractions[0] > 0):
        raise InputError(
            f"Cannot divide a store into the fractions {list(fractions)}. They must add up to 1, "
            "none may be negative, and the first must be above 0."
        )
    if fractions[0] == 1:
        return [
            as_rows(range(len(store) if i == 0 else 0), len(store)) for i in range(len(fractions))
        ]
    starts, ids = _units(store, needed=sum(map(bool, fractions)))
    stops = np.append(starts[1:], len(store))
    units, unit_of_run = np.unique(ids, return_inverse=True)
    sizes = np.bincount(unit_of_run, stops - starts)
    order = np.argsort(_scramble(units, seed), kind="stable")
    part_of_unit = np.zeros(len(units), int)
    for part, fraction in enumerate(fractions[1:], 1):
        if fraction:
            free = order[part_of_unit[order] == 0]
            spare = len(free) - np.count_nonzero(fractions[part:])
            part_of_unit[_choose(free, sizes, fraction * len(store))[:spare]] = part
    part_of_run = part_of_unit[unit_of_run]
    return [Rows(starts[part_of_run == p], stops[part_of_run == p]) for p in range(len(fractions))]


def _choose(free: np.ndarray, sizes: np.ndarray, wanted: float) -> np.ndarray:
    """Units from the front of `free` with about `wanted` rows. Oversized ones are a last resort."""
    oversized = free[sizes[free] > wanted]
    ranked = np.concatenate([free[sizes[free] <= wanted], oversized[np.argsort(sizes[oversized])]])
    miss = np.abs(np.log(np.cumsum(sizes[ranked]) / wanted))
    return ranked[: int(np.argmin(miss)) + 1]


def _units(store: NamedColumns, needed: int) -> tuple[np.ndarray, np.ndarray]:
    """Runs of rows that belong together: where each starts, and the id of what it belongs to."""
    for name in ("document", "sequence"):
        if _groups(store, name):
            saved = store._saved_document_runs() if name == "document" else None
            starts, ids = _runs(store[name]) if saved is None else saved
            if (found := len(np.unique(ids))) >= needed:
                return starts, ids
            say(f"The store has only {found} {name}(s), so the split cuts through them.")
    if len(store) < needed:
        raise InputError(
            f"{store.path} has {len(store)} row(s), too few to divide in {needed}. Collect more."
        )
    starts = np.arange(0, len(store), -(-len(store) // _MOST_BLOCKS))
    return starts, starts


def _groups(store: NamedColumns, name: str) -> bool:
    return name in store and len(store[name].shape) == 1 and len(store) > 0


def _runs(column: Column) -> tuple[np.ndarray, np.ndarray]:
    starts, ids = [], []
    for start in range(0, len(column), _ROWS_AT_ONCE):
        values = column[start : start + _ROWS_AT_ONCE].long().numpy()
        changes = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
        starts.append(start + changes)
        ids.append(values[changes])
    return np.concatenate(starts), np.concatenate(ids)


def _scramble(ids: np.ndarray, seed: int) -> np.ndarray:
    return mix_bits(ids.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64))


def mix_bits(x: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing. Saved SAEs and loader states rely on it, so it must never change."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))

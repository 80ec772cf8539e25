"""The records of data in memory: lists, generators, arrays, data frames and data sets."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from hookline._console import first_few, say
from hookline.data.bookmarks import Cursor
from hookline.data.cells import IDS, is_list, kind_of, plain
from hookline.data.columns import Columns
from hookline.data.places import is_data_file
from hookline.data.records import Record
from hookline.data.shapes import records_of_dict, records_of_list
from hookline.errors import InputError

_ROWS_AT_ONCE = 1024


def describe_memory(data: Any) -> str:
    name = "array" if isinstance(data, np.ndarray) else type(data).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name} in memory"


def read_memory(data: Any, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """The records of `data`, numbered from 0 as Python numbers them."""
    name = type(data).__name__
    if not (isinstance(data, Iterable) or _is_indexed(data)) or isinstance(data, bytes | bytearray):
        raise InputError(
            "data must be a path, a glob, a hub name, or texts, conversations or token ids in "
            f"memory, not {data!r:.60}."
        )
    if isinstance(data, set | frozenset):
        raise InputError("A set's order differs from run to run. Pass sorted(data).")
    if _is(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        data = choose_split(data, f"The {name}", "Pass one, as in data[{!r}].")
    if isinstance(data, Mapping):
        return _numbered(records_of_dict(data, columns, f"the {name}"), name)
    if _is(data, "pandas", "DataFrame"):
        return _numbered(_frame_rows(data), name)
    if _is(data, "pandas", "Series"):
        data = data.astype(object).where(data.notna(), None)
    if isinstance(data := plain(data), np.ndarray):
        if data.dtype.kind not in "iu" or data.ndim > 2:
            raise InputError(
                f"Token ids must be integers, flat or rows by context, and this {name} holds "
                f"floats or booleans, or has more axes: its shape is {data.shape}. For batches of "
                "another kind, use hookline.collect."
            )
        rows = (row for _, row in items_from(np.atleast_2d(data), cursor))
        return _numbered(rows, name, cursor.record)
    records = _numbered(_unbatched(items_from(data, cursor), columns, name), name, cursor.record)
    return records if cursor.record else records_of_list(records, columns)


def items_from(data: Any, cursor: Cursor) -> Iterator[tuple[int, Any]]:
    """The items with their numbers, from the cursor's start if `data` can begin anywhere."""
    start = cursor.start or 0
    if _is(data, "datasets", "Dataset"):
        return cursor.numbered(data.select(range(start, len(data))) if start else data)
    if isinstance(data, list | tuple | np.ndarray) or _is_indexed(data):
        return cursor.numbered(map(data.__getitem__, range(start, len(data))))
    return enumerate(data)


def _is_indexed(data: Any) -> bool:
    """Whether it has only a length and items by number, as a PyTorch Dataset does."""
    is_sized = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return is_sized and not isinstance(data, Iterable)


def choose_split(splits: Any, what: str, remedy: str) -> Any:
    """The only split, or else `train`. `remedy` has a slot for the name of a split."""
    listed = first_few(splits, 12) or "none"
    if len(splits) != 1 and "train" not in splits:
        example = next(iter(splits), "train")
        raise InputError(f"{what} has no split 'train', only {listed}. {remedy.format(example)}")
    split = "train" if "train" in splits else next(iter(splits))
    say(f"{what} has the splits {listed}. Only {split!r} is read.")
    return splits[split]


def _is(data: Any, library: str, *classes: str) -> bool:
    """`isinstance` without an import. Nobody holds an object of a library that is not loaded."""
    module = sys.modules.get(library)
    return module is not None and isinstance(data, tuple(getattr(module, c) for c in classes))


def _numbered(items: Iterable[Any], name: str, first: int = 0) -> Iterator[Record]:
    return ((f"item {number} of the {name}", item) for number, item in enumerate(items, first))


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise InputError(f"Columns of the DataFrame share a name: {names!r:.200}. Rename them.")
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        part = frame.iloc[start : start + _ROWS_AT_ONCE]
        for row in part.astype(object).where(part.notna(), None).to_numpy():
            yield dict(zip(names, row, strict=True))


def _unbatched(items: Iterable[tuple[int, Any]], columns: Columns, name: str) -> Iterator[Any]:
    """The items, with each batch of token ids and each data frame replaced by its rows."""
    for number, item in items:
        if isinstance(item, os.PathLike) or (number == 0 and is_data_file(item)):
            raise InputError(
                f"The {name} holds the path {os.fspath(item)!r}, and only a list can name files. "
                "Pass sorted(data) to read the files, or {'text': data} if these are the texts."
            )
        if _is(item, "pandas", "DataFrame"):
            yield from _frame_rows(item)
        elif isinstance(item, Mapping) and _is_batch(item.get("input_ids", item.get("tokens"))):
            yield from records_of_dict(item, columns, f"item {number} of the {name}")
        elif not isinstance(item, list) and _is_batch(item):
            yield from plain(item)
        else:
            yield item


def _is_batch(ids: Any) -> bool:
    # A list of tensors does not count. PyTorch's default collation makes one for each position.
    ids = plain(ids)
    if not is_list(ids) or len(ids) == 0:
        return False
    return isinstance(ids[0], list | np.ndarray) and kind_of(ids[0]) == IDS

"""Parquet and Arrow files, saved data sets and hub data sets. All need the `datasets` extra."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hookline._console import first_line
from hookline._extras import import_extra
from hookline.data.bookmarks import Cursor
from hookline.data.columns import Columns
from hookline.data.in_memory import choose_split, items_from
from hookline.data.places import hub_parts
from hookline.data.records import Record
from hookline.errors import HooklineError, InputError

_ROWS_AT_ONCE = 256


def read_parquet(path: Path, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", "datasets", "Reading Parquet")
    with (
        _failing_as(f"Cannot read {path} as Parquet", "Check that it is complete"),
        parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file,
    ):
        if (first := next(file.iter_batches(1), None)) is not None:
            needed = _needed(first, columns, path)
            groups = cursor.numbered(range(cursor.start or 0, file.num_row_groups))
            batches = (b for _, n in groups for b in file.iter_batches(_ROWS_AT_ONCE, [n], needed))
            yield from _rows(batches, needed, path, cursor.record)


def read_arrow(path: Path, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """Arrow has a format for files (Feather) and one for streams, which `datasets` writes."""
    arrow = import_extra("pyarrow", "datasets", "Reading Arrow")
    with (
        _failing_as(f"Cannot read {path} as Arrow", "Check that it is complete"),
        arrow.memory_map(str(path)) as source,
    ):
        batches: Iterator[Any]
        if source.read_at(6, 0) == b"ARROW1":
            file = arrow.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = iter(arrow.ipc.open_stream(source))
        # Batches are mapped, so passing over one reads none of its rows.
        if (first := next(filter(len, batches), None)) is not None:
            wanted = cursor.numbered(islice(chain([first], batches), cursor.start, None))
            needed = _needed(first, columns, path)
            yield from _rows((batch for _, batch in wanted), needed, path, cursor.record)


def read_saved(path: Path, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    datasets = import_extra("datasets", "datasets", "Reading a folder from save_to_disk")
    with _failing_as(f"Cannot read {path} as a saved data set", "Check that it is complete"):
        data = datasets.load_from_disk(str(path))
        if isinstance(data, datasets.DatasetDict):
            data = choose_split(data, str(path), "Give the subfolder of one, such as {!r}.")
        # A saved format can hide columns, and the others may be slow to decode, as images are.
        data = data.with_format(None)
        if len(data):
            data = data.select_columns(_needed(data.data.table, columns, path))
            yield from ((f"{path}, row {n + 1}", one) for n, one in items_from(data, cursor))


def read_hub(specification: str) -> Iterator[Record]:
    """Stream `owner/name[@revision][:config[:split]]`. The split defaults to `train`."""
    name, revision, config, split = hub_parts(specification)
    purpose = f"{specification} is not a file or folder, and reading it as a hub data set"
    datasets = import_extra("datasets", "datasets", purpose)
    with _failing_as(
        f"{specification} is not a file or folder, and streaming it as a hub data set failed",
        "Check the path or the name (owner/name[@revision][:config[:split]]) and your connection",
    ):
        records = datasets.load_dataset(
            name, config or None, split=split or "train", streaming=True, revision=revision or None
        )
        for number, record in enumerate(records, 1):
            yield f"{specification}, record {number}", record


def hub_commit(specification: str) -> str | None:
    """The commit that a hub data set's name stands for now. None if the hub does not say."""
    import huggingface_hub

    name, revision, *_ = hub_parts(specification)
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    try:
        return huggingface_hub.dataset_info(name, revision=revision or None).sha
    except Exception:  # Streaming it then meets the same problem, and reports it.
        return None


def _needed(table: Any, columns: Columns, path: Path) -> list[str]:
    [first] = table.slice(0, 1).to_pylist()
    # An empty cell could be anything, but here its column's type is known.
    flat = {field.name for field in table.schema if not field.type.num_fields}
    numbers = flat - {field.name for field in table.schema if "string" in str(field.type)}
    first = {name: v for name, v in first.items() if v is not None or name not in numbers}
    return columns.needed(table.schema.names, first, str(path))


def _rows(batches: Iterable[Any], needed: list[str], path: Path, number: int) -> Iterator[Record]:
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            for record in batch.select(needed).slice(start, _ROWS_AT_ONCE).to_pylist():
                number += 1
                yield f"{path}, row {number}", record


@contextmanager
def _failing_as(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except HooklineError:
        raise
    except Exception as error:  # These libraries have no one class for all their errors.
        raise InputError(f"{failure}: {first_line(error)}. {remedy}.") from error

"""Parquet and Arrow files, saved data sets and hub data sets. All need the `datasets` extra."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hookline._console import first_line
from hookline._extras import import_extra
from hookline.data.columns import Columns
from hookline.data.in_memory import choose_split
from hookline.data.records import Record
from hookline.errors import HooklineError, InputError

_ROWS_AT_ONCE = 256


def read_parquet(path: Path, columns: Columns) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", "datasets", "Reading Parquet")
    with (
        _failing_as(f"Cannot read {path} as Parquet", "Check that it is complete"),
        parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file,
    ):
        if (first := next(file.iter_batches(1), None)) is not None:
            needed = _needed(first, columns, path)
            yield from _rows(file.iter_batches(_ROWS_AT_ONCE, columns=needed), columns, path)


def read_arrow(path: Path, columns: Columns) -> Iterator[Record]:
    """Arrow has a format for files (Feather) and one for streams, which `datasets` writes."""
    arrow = import_extra("pyarrow", "datasets", "Reading Arrow")
    with (
        _failing_as(f"Cannot read {path} as Arrow", "Check that it is complete"),
        arrow.memory_map(str(path)) as source,
    ):
        if source.read_at(6, 0) == b"ARROW1":
            file = arrow.ipc.open_file(source)
            yield from _rows(map(file.get_batch, range(file.num_record_batches)), columns, path)
        else:
            yield from _rows(arrow.ipc.open_stream(source), columns, path)


def read_saved(path: Path, columns: Columns) -> Iterator[Record]:
    datasets = import_extra("datasets", "datasets", "Reading a folder from save_to_disk")
    with _failing_as(f"Cannot read {path} as a saved data set", "Check that it is complete"):
        data = datasets.load_from_disk(str(path))
        if isinstance(data, datasets.DatasetDict):
            data = choose_split(data, str(path), "Give the subfolder of one, such as {!r}.")
        # A saved format can hide columns, and the others may be slow to decode, as images are.
        data = data.with_format(None)
        if len(data):
            data = data.select_columns(_needed(data.data.table, columns, path))
            yield from ((f"{path}, row {n}", record) for n, record in enumerate(data, 1))


def read_hub(specification: str) -> Iterator[Record]:
    """Stream `owner/name[:config[:split]]`. The split defaults to `train`."""
    name, _, rest = specification.partition(":")
    config, _, split = rest.partition(":")
    purpose = f"{specification} is not a file or folder, and reading it as a hub data set"
    datasets = import_extra("datasets", "datasets", purpose)
    with _failing_as(
        f"{specification} is not a file or folder, and streaming it as a hub data set failed",
        "Check the path or the name (owner/name[:config[:split]]) and your connection",
    ):
        records = datasets.load_dataset(
            name, config or None, split=split or "train", streaming=True
        )
        for number, record in enumerate(records, 1):
            yield f"{specification}, record {number}", record


def _needed(table: Any, columns: Columns, path: Path) -> list[str]:
    [first] = table.slice(0, 1).to_pylist()
    # An empty cell could be anything, but here its column's type is known.
    flat = {field.name for field in table.schema if not field.type.num_fields}
    numbers = flat - {field.name for field in table.schema if "string" in str(field.type)}
    first = {name: v for name, v in first.items() if v is not None or name not in numbers}
    return columns.needed(table.schema.names, first, str(path))


def _rows(batches: Iterable[Any], columns: Columns, path: Path) -> Iterator[Record]:
    number, needed = 0, None
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            needed = needed or _needed(batch, columns, path)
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

"""Parquet files and hub data sets, which both need the `datasets` extra."""

from collections.abc import Iterator
from pathlib import Path

from hookline._console import first_line
from hookline._extras import import_extra
from hookline.data.records import Columns, Record, find_column
from hookline.errors import InputError

_ROWS_AT_ONCE = 256


def read_parquet(path: Path, columns: Columns) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", "datasets", "Reading Parquet")
    arrow = import_extra("pyarrow", "datasets", "Reading Parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            schema = file.schema_arrow
            textual = [field.name for field in schema if "string" in str(field.type)]
            wanted = [columns.choose_text(schema.names, textual, str(path))]
            if columns.label is not None:
                wanted.append(find_column(columns.label, schema.names, str(path)))
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=list(dict.fromkeys(wanted)))
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"{path}, row {number}", record
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read {path} as Parquet: {first_line(error)}. Check that it is complete."
        ) from error


def read_hub(specification: str) -> Iterator[Record]:
    """Stream `owner/name[:config[:split]]`. The split defaults to `train`."""
    name, _, rest = specification.partition(":")
    config, _, split = rest.partition(":")
    purpose = f"{specification} is not a file or folder, and reading it as a hub data set"
    datasets = import_extra("datasets", "datasets", purpose)
    try:
        records = datasets.load_dataset(
            name, config or None, split=split or "train", streaming=True
        )
        for number, record in enumerate(records, 1):
            yield f"{specification}, record {number}", record
    except Exception as error:  # datasets has no one class for all its errors.
        raise InputError(
            f"{specification} is not a file or folder, and streaming it as a hub data set failed: "
            f"{first_line(error)}. Check the path or the name (owner/name[:config[:split]]) and "
            "your connection."
        ) from error

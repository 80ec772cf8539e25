"""The documents of whatever the user gives as data, and a note of what was read."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hookline._console import first_few, say
from hookline.data.arrow import read_arrow, read_hub, read_parquet, read_saved
from hookline.data.columns import Columns
from hookline.data.decoding import read_chunks
from hookline.data.files import absolute
from hookline.data.in_memory import describe_memory, read_memory
from hookline.data.json_records import read_json
from hookline.data.places import PLAIN, SAVED, find_parts, format_of, is_hub_name, places_of
from hookline.data.records import Document, Reading, Record
from hookline.data.tables import read_table
from hookline.data.token_files import read_token_file
from hookline.errors import InputError

__all__ = ["describe", "places_of", "read_documents"]

_READERS: dict[str, Callable[[Path, Columns], Iterable[Record]]] = {
    "Arrow": read_arrow,
    "CSV": read_table,
    "JSON": read_json,
    "Parquet": read_parquet,
    "TSV": read_table,
    SAVED: read_saved,
}
_CHARACTERS_SHOWN = 60
_IDS_SHOWN = 8


class _Part(NamedTuple):
    """One file, or anything else that is read as one."""

    name: str
    format: str | None
    documents: Iterable[Document]


def describe(data: Any) -> str:
    """What a store records as its data."""
    if (places := places_of(data)) is None:
        return describe_memory(data)
    return ", ".join(p if is_hub_name(p) else str(absolute(p)) for p in places)


def read_documents(data: Any, reading: Reading) -> Generator[Document, None, None]:
    """The documents of `data`. Files are found now, but read only as the caller iterates."""
    columns = Columns(reading)
    if (places := places_of(data)) is None:
        name, documents = describe_memory(data), columns.documents(read_memory(data, columns))
        return _reported(name, [_Part(name, None, documents)], columns)
    _check_encoding(reading.encoding)
    parts = find_parts(places)
    bare = [part for part in parts if isinstance(part, Path) and format_of(part) not in _READERS]
    if bare and (reading.label_column is not None or (reading.text_column and bare == parts)):
        raise InputError(
            f"{bare[0]} is read as {format_of(bare[0])}, which has no columns. Leave out "
            "--text-column and --label-column, or give only CSV, JSON, Parquet or Arrow files."
        )
    return _reported(first_few(places, 3, str), (_read(part, columns) for part in parts), columns)


def _check_encoding(encoding: str | None) -> None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"--encoding is {encoding!r}, which Python does not know. Give a name such as utf-8, "
            "utf-16, cp1252 or shift_jis."
        ) from error


def _read(part: Path | str, columns: Columns) -> _Part:
    if isinstance(part, str):
        return _Part(part, "a hub data set", columns.documents(read_hub(part)))
    name, format, columns.chosen = str(part), format_of(part), None
    if format == PLAIN:
        return _Part(name, format, [Document(name, read_chunks(part, columns.reading.encoding))])
    if format in _READERS:
        return _Part(name, format, columns.documents(_READERS[format](part, columns)))
    return _Part(name, format, read_token_file(part, columns.reading))


def _reported(
    name: str, parts: Iterable[_Part], columns: Columns
) -> Generator[Document, None, None]:
    """Say how the data starts, once for each format and column, and at the end the count."""
    count = 0
    seen: set[tuple[str | None, str | None]] = set()
    try:
        for part in parts:
            for document in part.documents:
                if (part.format, columns.chosen) not in seen:
                    seen.add((part.format, columns.chosen))
                    document, start = _preview(document)
                    how = f" as {part.format}" if part.format else ""
                    how += "" if columns.chosen is None else f", column {columns.chosen!r}"
                    say(f"Reading {part.name}{how}. It starts: {start}")
                count += 1
                yield document
    except GeneratorExit:
        say(f"Documents read from {name} before stopping: {count:,}.")
        raise
    say(f"Documents read from {name}: {count:,}.")


def _preview(document: Document) -> tuple[Document, str]:
    """The start of a document for showing, and the document with what that took put back."""
    if document.messages is not None:
        turns = (f"{m['role']}: {m['content'][:_CHARACTERS_SHOWN]!r}" for m in document.messages)
        return document, ", ".join(islice(turns, 2)) or "an empty conversation"
    pieces: Iterator[Any] = iter(document.chunks if document.ids is None else document.ids)
    head = list(islice(pieces, 1))
    if document.ids is None:
        start = repr("".join(head)[:_CHARACTERS_SHOWN])
        return dataclasses.replace(document, chunks=chain(head, pieces)), start
    start = f"token ids {head[0][:_IDS_SHOWN].tolist() if head else []}"
    return dataclasses.replace(document, ids=chain(head, pieces)), start

"""The documents of whatever the user gives as data, and a note of what was read."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hookline._console import first_few, say
from hookline.data import prose
from hookline.data.arrow import read_arrow, read_hub, read_parquet, read_saved
from hookline.data.bookmarks import Bookmark, Cursor
from hookline.data.columns import Columns
from hookline.data.decoding import Text
from hookline.data.files import absolute
from hookline.data.in_memory import describe_memory, read_memory
from hookline.data.json_records import read_json
from hookline.data.places import PLAIN, SAVED, find_parts, format_of, is_hub_name, places_of
from hookline.data.records import Document, Reading, Record
from hookline.data.tables import read_table
from hookline.data.token_files import read_token_file
from hookline.errors import InputError

__all__ = ["describe", "places_of", "read_documents", "read_prose"]

_READERS: dict[str, Callable[[Path, Columns, Cursor], Iterable[Record]]] = {
    "Arrow": read_arrow,
    "CSV": lambda path, columns, _: read_table(path, columns),
    "JSON": read_json,
    "Parquet": read_parquet,
    "TSV": lambda path, columns, _: read_table(path, columns),
    SAVED: read_saved,
}
_CHARACTERS_SHOWN = 60
_IDS_SHOWN = 8


class _Part(NamedTuple):
    """One file, or anything else that is read as one."""

    name: str
    format: str | None
    documents: Callable[[Cursor], Iterable[Document]]


def describe(data: Any) -> str:
    """What a store records as its data."""
    if (places := places_of(data)) is None:
        return describe_memory(data)
    return ", ".join(p if is_hub_name(p) else str(absolute(p)) for p in places)


def read_documents(
    data: Any, reading: Reading, start: Bookmark | None = None
) -> Generator[Document, None, None]:
    """The documents of `data` from `start` on. Files are found now, and read as they are needed."""
    columns = Columns(reading)
    if (places := places_of(data)) is None:
        name = describe_memory(data)
        part = _Part(name, None, partial(_documents, partial(read_memory, data, columns), columns))
        return _reported(name, _marked([part], start), columns)
    _check_encoding(reading.encoding)
    parts = find_parts(places)
    bare = [part for part in parts if isinstance(part, Path) and format_of(part) not in _READERS]
    if bare and (reading.label_column is not None or (reading.text_column and bare == parts)):
        raise InputError(
            f"{bare[0]} is read as {format_of(bare[0])}, which has no columns. Leave out "
            "--text-column and --label-column, or give only CSV, JSON, Parquet or Arrow files."
        )
    documents = _marked([_part(part, columns, start) for part in parts], start)
    return _reported(first_few(places, 3, str), documents, columns)


def read_prose(start: Bookmark | None = None) -> Generator[Document, None, None]:
    part = _Part(prose.DESCRIPTION, None, lambda _: prose.python_prose())
    return (document for _, document in _marked([part], start))


def _check_encoding(encoding: str | None) -> None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"--encoding is {encoding!r}, which Python does not know. Give a name such as utf-8, "
            "utf-16, cp1252 or shift_jis."
        ) from error


def _part(part: Path | str, columns: Columns, start: Bookmark | None) -> _Part:
    if isinstance(part, str):
        return _Part(part, "a hub data set", partial(_documents, lambda _: read_hub(part), columns))
    name, format = str(part), format_of(part)

    def documents(cursor: Cursor) -> Iterable[Document]:
        columns.chosen = None
        if format in _READERS:
            return _documents(partial(_READERS[format], part, columns), columns, cursor)
        if format != PLAIN:
            return read_token_file(part, columns.reading, cursor)
        at = start.at if start and cursor.start else 0
        text = Text(part, columns.reading.encoding, cursor.start, at)
        return [Document(name, text, spot_of=lambda at: (0, text.block_before(at)))]

    return _Part(name, format, documents)


def _documents(
    read: Callable[[Cursor], Iterable[Record]], columns: Columns, cursor: Cursor
) -> Iterator[Document]:
    if cursor.start is None:
        return columns.documents(read(cursor))
    # The first record settles which column is read, wherever reading then goes on.
    return islice(columns.documents(chain(islice(read(Cursor()), 1), read(cursor))), 1, None)


def _marked(parts: list[_Part], start: Bookmark | None) -> Iterator[tuple[_Part, Document]]:
    """The documents from `start` on, each with its bookmark."""
    count = start.document if start else 0
    for number, part in islice(enumerate(parts), start.part if start else 0, None):
        cursor = Cursor.at(start.spot if start else None)
        for document in part.documents(cursor):
            mark = Bookmark(count, number, cursor.record, cursor.spot)
            cursor.record += 1
            if start and mark.record < start.record:
                continue
            if start:
                document, mark, start = _rest_of(document, start.at), start, None
            yield part, dataclasses.replace(document, mark=mark)
            count += 1
        if start:
            return  # The data has become shorter, which the caller sees from what it gets.


def _rest_of(document: Document, at: int) -> Document:
    """Without its first `at` characters or ids. A file of plain text is opened at its place."""

    def rest(pieces: Iterable[Any], left: int) -> Iterator[Any]:
        for piece in pieces:
            if left < len(piece):
                yield piece[max(left, 0) :]
            left -= len(piece)

    if document.ids is not None:
        return dataclasses.replace(document, ids=rest(document.ids, at))
    if document.spot_of is None:
        return dataclasses.replace(document, chunks=rest(document.chunks, at))
    return document


def _reported(
    name: str, documents: Iterable[tuple[_Part, Document]], columns: Columns
) -> Generator[Document, None, None]:
    """Say how the data starts, once for each format and column, and at the end the count."""
    count = 0
    seen: set[tuple[str | None, str | None]] = set()
    try:
        for part, document in documents:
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

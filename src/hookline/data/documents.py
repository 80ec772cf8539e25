"""Reading documents from files, folders, globs and hub data sets, by the file's extension."""

import os
import re
from collections.abc import Callable, Generator, Iterable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from hookline.data.arrow import read_hub, read_parquet
from hookline.data.decoding import read_chunks
from hookline.data.files import absolute, find_files
from hookline.data.json_records import read_json
from hookline.data.records import Columns, Document, Reading, Record
from hookline.data.tables import read_table
from hookline.errors import InputError

_READERS: dict[str, Callable[[Path, Columns], Iterable[Record]]] = {
    ".csv": read_table,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": read_parquet,
    ".tsv": partial(read_table, usual_delimiter="\t"),
}
_PLAIN = {".txt", ".text", ".md", ".rst"}
_COMPRESSED = {".gz", ".bz2", ".xz"}
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(:[^:/]*){0,2}")


def places_of(data: Any) -> list[str] | None:
    """The paths, globs and hub names that `data` gives, or None if it is data in memory."""
    places = list(data) if isinstance(data, list | tuple) else [data]
    if not places or not all(isinstance(place, str | os.PathLike) for place in places):
        raise InputError(
            f"data must be a path, a glob, a hub name or a list of them, not {data!r:.60}. "
            "For batches that you have made yourself, use hookline.collect."
        )
    return [os.fspath(place) for place in places]


def describe(data: Any) -> str:
    """What a store records as its data."""
    return ", ".join(p if is_hub_name(p) else str(absolute(p)) for p in places_of(data) or [])


def read_documents(data: Any, reading: Reading) -> Generator[Document, None, None]:
    """The documents of `data`. Files are found now, but read only as the caller iterates."""
    places = places_of(data) or []
    columns = Columns(reading.text_column, reading.label_column)
    parts: list[Path | str] = []
    for on_hub, members in groupby(places, key=is_hub_name):
        run = list(members)
        parts += run if on_hub else find_files(run, _is_readable, "text files")
    plain = [part for part in parts if isinstance(part, Path) and _format(part) not in _READERS]
    if plain and (columns.label is not None or (columns.text and len(plain) == len(parts))):
        raise InputError(
            f"{plain[0]} is read as plain text, which has no columns. Leave out --text-column and "
            f"--label-column, or give only files that end in {', '.join(_READERS)}."
        )
    return (document for part in parts for document in _read(part, columns))


def is_hub_name(place: str) -> bool:
    """Whether `place` has the form owner/name, and is not more likely a mistyped path.

    It is taken for a path if a folder `owner` exists here, or if it has a data file's extension.
    """
    match = _HUB_NAME.fullmatch(place)
    return bool(match and not absolute(match[1]).exists() and not _is_readable(Path(place)))


def _format(path: Path) -> str:
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return inner.suffix.lower()


def _is_readable(path: Path) -> bool:
    return _format(path) in _READERS or _format(path) in _PLAIN


def _read(part: Path | str, columns: Columns) -> Iterable[Document]:
    if isinstance(part, str):
        return columns.documents(read_hub(part))
    if reader := _READERS.get(_format(part)):
        return columns.documents(reader(part, columns))
    return [Document(str(part), read_chunks(part))]

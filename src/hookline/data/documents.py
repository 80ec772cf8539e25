"""Reading documents from files, folders, globs and hub data sets, by the file's extension."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

from hookline.data.arrow import read_hub, read_parquet
from hookline.data.decoding import read_chunks
from hookline.data.files import absolute, find_files
from hookline.data.json_records import read_json
from hookline.data.records import Columns, Document, Record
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


def read_documents(places: list[str], columns: Columns) -> Iterator[Document]:
    """The documents of all `places`. Files are found now, but read only as the caller iterates."""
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

"""JSON and JSON Lines, read one record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hookline.data.decoding import read_chunks
from hookline.data.records import RECORD_LIMIT, Columns, Record, too_large
from hookline.errors import InputError

# Byte-order marks count as blank, since concatenated files have them in the middle. So does the
# Ctrl-Z with which old editors end a file.
_BLANK = re.compile(r"[\s\ufeff\x1a]*")
_DECODER = json.JSONDecoder()


def read_json(path: Path, columns: Columns) -> Iterator[Record]:
    """The records of a JSON array or of JSON Lines, whichever the file holds despite its name."""
    stream = _Stream(path)
    if stream.peek() == "[":
        yield from _array(stream)
    elif stream.peek():
        where, first = stream.value()
        alone = not stream.peek() and isinstance(first, dict)
        for number, record in enumerate(_unwrap(first, columns) if alone else [first], 1):
            yield (where if record is first else f"{path}, record {number}"), record
        while stream.peek():
            yield stream.value()


def _array(stream: "_Stream") -> Iterator[Record]:
    stream.skip("[")
    while stream.peek() != "]":
        yield stream.value()
        if stream.peek() != "]":
            stream.skip(",")
    stream.skip("]")
    if stream.peek():
        raise InputError(
            f"{stream.where}: more follows the end of the JSON array. A file must hold one array "
            "of records, or one object per line."
        )


def _unwrap(whole: dict[str, Any], columns: Columns) -> list[Any]:
    """The records of a file that is one JSON object.

    The object may be a record itself, a table stored by columns, or a wrapper: {"data": [...]}.
    """
    texts = [value for name, value in whole.items() if columns.names_text(name)]
    if any(isinstance(text, str) for text in texts):
        return [whole]
    if texts and all(isinstance(value, list | dict) for value in whole.values()):
        table = {
            name: cells if isinstance(cells, dict) else dict(enumerate(cells))
            for name, cells in whole.items()
        }
        if all(cells.keys() == next(iter(table.values())).keys() for cells in table.values()):
            keys = next(iter(table.values()))
            return [{name: cells[key] for name, cells in table.items()} for key in keys]
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    if len(lists) == 1 and (isinstance(lists[0][0], dict) or len(whole) == 1):
        return lists[0]
    return [whole]


class _Stream:
    """Parses JSON values from a buffered window of the file's text, and counts lines."""

    def __init__(self, path: Path) -> None:
        self._path, self._chunks = path, read_chunks(path)
        self._text, self._at, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least double the window, so that a long record is parsed only a few times."""
        parts, added = [self._text[self._at :]], 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            self._move(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, expected: str) -> None:
        if (found := self.peek()) != expected:
            found = repr(found) if found else "the end of the file"
            raise self._invalid(f"expected {expected!r} and found {found}")
        self._at += 1

    def value(self) -> Record:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error on the window's last line may only mean that the window ends inside the
                # record. An error on an earlier line is in the file itself.
                cut_short = self._text.find("\n", error.pos) < 0
                line = self._line + self._text.count("\n", self._at, error.pos)
                if cut_short and len(self._text) - self._at > RECORD_LIMIT:
                    raise too_large(self.where) from error
                if not (cut_short and self._read_more()):
                    problem = error.msg.removesuffix(" at").removesuffix(" starting")
                    at = f"line {line}, " if line != self._line else ""
                    raise self._invalid(f"{problem} at {at}column {error.colno}") from error
            except (RecursionError, ValueError) as error:
                raise self._invalid(str(error)) from error
            else:
                if end - self._at > RECORD_LIMIT:
                    raise too_large(self.where)
                where = self.where
                self._move(end)
                return where, value

    def _invalid(self, problem: str) -> InputError:
        return InputError(
            f"{self.where}: this record is not valid JSON ({problem}). Mend or remove it."
        )

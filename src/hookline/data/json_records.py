"""JSON and JSON Lines, parsed one record at a time by Python's own decoder.

Libraries that stream JSON refuse the NaN that Python writes, and do not give a record's line.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hookline.data.bookmarks import Cursor
from hookline.data.columns import Columns
from hookline.data.decoding import Text
from hookline.data.places import extension
from hookline.data.records import RECORD_LIMIT, Record, too_large
from hookline.data.shapes import records_of_dict, records_of_list
from hookline.errors import InputError

# Byte-order marks count as blank, since concatenated files have them in the middle. So does the
# Ctrl-Z with which old editors end a file.
_FILLED = re.compile(r"[^\s\ufeff\x1a]")
_DECODER = json.JSONDecoder()


def read_json(path: Path, columns: Columns, cursor: Cursor) -> Iterator[Record]:
    """The records of a JSON array or of JSON Lines, whichever the file holds despite its name."""
    stream = _Stream(path, columns.reading.encoding, *cursor.start or ())
    if cursor.start is None:
        yield from _opening(stream, path, columns)
    while stream.peek():
        cursor.note(stream.place())
        yield stream.value()


def _opening(stream: "_Stream", path: Path, columns: Columns) -> Iterator[Record]:
    """The records of the file's first value, which may be the whole file."""
    if stream.peek() == "[":
        value: object = []
        for where, value in records_of_list(stream.items(), columns):
            yield where, value
        # More may follow only if the array was one record: a conversation, or token ids.
        if stream.peek() and not isinstance(value, list):
            raise stream.invalid("more follows the end of the array")
    elif stream.peek() == "{":
        where, first = stream.value()
        is_line = extension(path) != ".json"
        found = (
            [first] if stream.peek() else records_of_dict(first, columns, where, is_line=is_line)
        )
        for number, one in enumerate(found, 1):
            yield (where if one is first else f"{path}, record {number}"), one


class _Stream:
    """A window on a file's text, which moves on as values are parsed, and counts lines."""

    def __init__(
        self, path: Path, encoding: str | None, block: Any = None, at: int = 0, line: int = 1
    ) -> None:
        self._path, self._file = path, Text(path, encoding, block, at)
        self._chunks, self._before = iter(self._file), at
        self._text, self._at, self._line = "", 0, line

    def place(self) -> tuple[Any, int, int]:
        """The arguments of a stream that starts here."""
        character = self._before + self._at
        return self._file.block_before(character), character, self._line

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least double the window, so that a long record is parsed only a few times."""
        parts, added = [self._text[self._at :]], 0
        while added <= len(parts[0]) and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            added += len(chunk)
        self._before += self._at
        self._text, self._at = "".join(parts), 0
        return added > 0

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while not (found := _FILLED.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def items(self) -> Iterator[Record]:
        """The values of the array that starts here."""
        self._at += 1
        while self.peek() != "]":
            yield self.value()
            if (found := self.peek()) not in (",", "]"):
                raise self.invalid(f"expected ',' or ']' before {found or 'the end of the file'}")
            self._at += found == ","
        self._at += 1

    def value(self) -> Record:
        self.peek()
        where = f"{self._path}, line {self._line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error on the window's last line may only mean that the window ends too soon.
                line = self._line + self._text.count("\n", self._at, error.pos)
                cut_short = self._text.find("\n", error.pos) < 0
                if cut_short and len(self._text) - self._at > RECORD_LIMIT:
                    break
                if not (cut_short and self._read_more()):
                    problem = error.msg.removesuffix(" at").removesuffix(" starting")
                    found = self._text[error.pos : error.pos + 30].partition("\n")[0]
                    raise self.invalid(f"{problem} at {found!r}, on line {line}") from error
            except (RecursionError, ValueError) as error:
                raise self.invalid(str(error)) from error
            else:
                if end - self._at > RECORD_LIMIT:
                    break
                # A number at the window's end may have more digits.
                length = end - self._at
                if end < len(self._text) or not self._read_more():
                    self._move(self._at + length)
                    return where, value
        raise too_large(where)

    def invalid(self, problem: str) -> InputError:
        return InputError(
            f"{self._path}, line {self._line}: this record is not valid JSON ({problem}). "
            "Mend or remove it."
        )

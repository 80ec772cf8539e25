"""Turning records into documents: which column holds the text, and which the label."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hookline._console import first_few, say
from hookline.errors import InputError

RECORD_LIMIT = 16_000_000  # Characters.

_USUAL_TEXT_NAMES = {"body", "content", "document", "review", "sentence", "prompt", "tweet"}
_NEVER_TEXT = {"", "id", "label", "url"}

# The record's place, such as "a.csv, line 3", for messages; and its columns, or a bare string.
Record = tuple[str, Any]


@dataclass(frozen=True, eq=False)
class Document:
    """A text, a conversation or token ids: exactly one of `chunks`, `messages` and `ids`."""

    where: str
    chunks: Iterable[str] = ()  # Its text, read only when it is needed, and only once.
    label: str | None = None
    messages: list[dict[str, Any]] | None = None  # Each has a "role" and a "content", both strings.
    ids: Iterable[np.ndarray] | None = None  # One-dimensional integer pieces, read only once.


@dataclass(frozen=True)
class Reading:
    """The user's choices of how data is read, and the size of the model's vocabulary."""

    text_column: str | None = None
    label_column: str | None = None
    encoding: str | None = None
    token_dtype: str | None = None
    vocabulary: int | None = None


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: this record is longer than the limit of {RECORD_LIMIT:,} characters. Look for a "
        "quote that is never closed, split the record, or save it as a plain text file."
    )


def _folded(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def find_column(wanted: str, names: Iterable[str], where: str) -> str:
    """The column called `wanted`, or else the only one that differs just in case or spacing."""
    names = list(names)
    matches = [name for name in names if name == wanted]
    matches = matches or [name for name in names if _folded(name) == _folded(wanted)]
    if len(matches) > 1:
        raise InputError(
            f"{where}: several columns could be {wanted!r}: {_listed(matches)}. Give one's exact "
            "name with --text-column or --label-column, or rename the others."
        )
    if not matches:
        raise InputError(
            f"{where}: there is no column {wanted!r}, only {_listed(names)}. "
            "Mend the record, or choose with --text-column or --label-column."
        )
    return matches[0]


def _listed(names: list[str]) -> str:
    return first_few((name[:40] for name in names), 12) or "none"


@dataclass(frozen=True)
class Columns:
    """The text and label columns that the user named. An unnamed text column is guessed."""

    text: str | None = None
    label: str | None = None
    _noted: set[str] = field(default_factory=set, compare=False)

    def names_text(self, name: str) -> bool:
        """Whether a column of this name would be taken for the text."""
        if self.text is not None:
            return _folded(name) == _folded(self.text)
        return _folded(name) in {"text", *_USUAL_TEXT_NAMES}

    def choose_text(self, names: list[str], textual: list[str], where: str) -> str:
        """The column that holds the text. `textual` are those of `names` that hold strings."""
        if self.label is None and "label" in map(_folded, names):
            self._note("The data has a column 'label'. To store it, add --label-column label.")
        if self.text is not None or "text" in map(_folded, names):
            return find_column(self.text or "text", names, where)
        label = self.label and find_column(self.label, names, where)
        others = [name for name in names if name != label and _folded(name) not in _NEVER_TEXT]
        usual = [name for name in others if self.names_text(name)]
        candidates = usual or [name for name in others if name in textual]
        if len(candidates) != 1:
            raise InputError(
                f"{where}: there is no column 'text', and it is not clear which holds the text "
                f"among {_listed(names)}. Choose one with --text-column."
            )
        self._note(f"The text is taken from the column {candidates[0]!r}.")
        return candidates[0]

    def _note(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            say(message)

    def documents(self, records: Iterable[Record]) -> Iterator[Document]:
        """The documents of one file. Its first record settles which column is the text."""
        column = None
        for where, record in records:
            if isinstance(record, str):
                record = {column or self.text or "text": record}
            if not isinstance(record, Mapping):
                raise InputError(
                    f"{where}: a record must be an object with a text, or a string, "
                    f"and this is {record!r:.60}. Mend or remove it."
                )
            if column is None:
                textual = [name for name, value in record.items() if isinstance(value, str | None)]
                column, first = self.choose_text(list(record), textual, where), where
            if self.text is None and "text" in record and _folded(column) != "text":
                raise InputError(
                    f"{first}: this record has no column 'text', and later ones do. "
                    "Mend it, or choose a column with --text-column."
                )
            text = _text(_cell(record, column, where), column, where)
            label = None
            if self.label is not None and text.strip():
                label = _label(_cell(record, self.label, where), self.label, where)
            yield Document(where, (text,), label)


def _cell(record: Mapping[str, Any], column: str, where: str) -> Any:
    return record[column if column in record else find_column(column, record, where)]


def _text(value: Any, column: str, where: str) -> str:
    if value is None:  # How JSON and Parquet write an empty cell.
        return ""
    if not isinstance(value, str):
        raise InputError(
            f"{where}: the column {column!r} must hold text, and holds {value!r:.60}. "
            "Mend the record, or choose another column with --text-column."
        )
    if len(value) > RECORD_LIMIT:
        raise too_large(where)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where}: the text holds {value[error.start]!a}, which is half of a character "
            "(a lone surrogate). Remove it."
        ) from error
    return value


def _label(value: Any, column: str, where: str) -> str:
    """The label as a string, so that CSV, JSON and Parquet give the same labels."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
    if value is None or value != value or not str(value).strip():
        raise InputError(
            f"{where}: the label is missing from the column {column!r}. "
            "Give this record a label, or remove it."
        )
    return unicodedata.normalize("NFC", str(value).strip())

"""Turning records into documents: which column holds the document, and which the label."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from hookline._console import first_few, say
from hookline.data import cells
from hookline.data.cells import CONVERSATION, IDS, TEXT, is_empty, kind_of, plain
from hookline.data.labels import is_number
from hookline.data.records import Document, Reading, Record
from hookline.errors import InputError

# What a column is expected to hold, by its folded name.
_EXPECTED = {
    **dict.fromkeys(("messages", "conversation", "conversations"), CONVERSATION),
    **dict.fromkeys(("tokens", "inputids"), IDS),
}
_USUAL_TEXT_NAMES = {"body", "content", "document", "review", "sentence", "prompt", "tweet"}
_NEVER_TEXT = {"", "id", "label", "url", "split"}
_MASK = "attention_mask"
# Columns that belong to token ids and to a conversation, and are read with them.
_COMPANIONS = (_MASK, "system")
_LIST_AS_A_STRING = re.compile(r"""\s*\[\s*(\{\s*['"]|\d+\s*(,|\s\d|\]\s*$))""")


@lru_cache(maxsize=1024)
def _folded(name: Any) -> str:
    return "".join(str(name).casefold().replace("_", " ").replace("-", " ").split())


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
    return first_few((str(name)[:40] for name in names), 12) or "none"


class Columns:
    """Makes documents of records. `chosen` is the column in use, or None for bare values."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.chosen: str | None = None
        self._notes: set[str] = set()

    def names_document(self, name: str) -> bool:
        """Whether a column of this name would be taken for the document."""
        if self.reading.text_column is not None:
            return _folded(name) == _folded(self.reading.text_column)
        return _folded(name) in {"text", *_USUAL_TEXT_NAMES, *_EXPECTED}

    def needed(self, names: list[str], first: Mapping[str, Any], where: str) -> list[str]:
        """Those of `names` that must be read, judging by the `first` record."""
        needed = [self._choose(names, first, where), *(n for n in _COMPANIONS if n in names)]
        if self.reading.label_column is not None:
            needed.append(self.reading.label_column)
        return list(dict.fromkeys(find_column(name, names, where) for name in needed))

    def _choose(self, names: list[str], first: Mapping[str, Any], where: str) -> str:
        label = self.reading.label_column
        if label is None and "label" in map(_folded, names):
            self._note("The data has a column 'label'. A store keeps it with --label-column label.")
        if self.reading.text_column is not None:
            return find_column(self.reading.text_column, names, where)
        excluded = {*_NEVER_TEXT, _folded(label or "")}
        values = {
            name: _cell(first, name, where, strict=False)
            for name in names
            if name in first and _folded(name) not in excluded
        }
        conversations, ids = _expected(values, CONVERSATION), _expected(values, IDS)
        candidates = (
            [name for name in names if _folded(name) == "text"]
            or conversations
            or [name for name in values if _folded(name) in _USUAL_TEXT_NAMES]
            or sorted(ids, key=lambda name: _folded(name) != "tokens")[:1]
            or _unnamed(values)
            or [name for name in values if _folded(name) in _EXPECTED]  # To say what is wrong.
        )
        if candidates and _folded(candidates[0]) == "text":
            candidates = [find_column("text", names, where)]
        if len(candidates) != 1:
            raise InputError(
                f"{where}: there is no column 'text', and it is not clear which holds the text "
                f"among {_listed(names)}. Choose one with --text-column."
            )
        spoken = [name for name in values if kind_of(values[name]) == CONVERSATION]
        for other in conversations + spoken + ids:
            if other != candidates[0]:
                self._note(f"The data also has a column {other!r}. --text-column can choose it.")
        return candidates[0]

    def _note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            say(message)

    def documents(self, records: Iterable[Record]) -> Iterator[Document]:
        """The documents of one file. Its first record settles the column."""
        column = kind = self.chosen = None
        missed: set[str] = set()  # Columns that would have been chosen, had the first record any.
        for where, record in records:
            if not isinstance(record, Mapping):
                record = {column or self.reading.text_column or "text": _bare(record, where)}
            elif column is None:
                column = self.chosen = self._choose(list(record), record, where)
                first = where
                if self.reading.text_column is None and _folded(column) != "text":
                    missed = {"text", "messages", "conversations"} - record.keys()
            if late := missed & record.keys():
                raise InputError(
                    f"{first}: this record has no column {min(late)!r}, and later ones do. "
                    "Mend it, or choose a column with --text-column."
                )
            name = next(iter(record)) if column is None else column
            value = _cell(record, name, where)
            kind = kind or kind_of(value)
            if not is_empty(value) and (kind is None or kind_of(value) != kind):
                wanted = kind or _EXPECTED.get(_folded(name), "text, a conversation or token ids")
                holder = "the record" if column is None else f"the column {column!r}"
                raise InputError(
                    f"{where}: {holder} must hold {wanted}, and holds {value!r:.60}. "
                    "Mend it, or choose a column with --text-column."
                )
            yield self._document(value, kind or _EXPECTED.get(_folded(name), TEXT), record, where)

    def _document(self, value: Any, kind: str, record: Mapping[str, Any], where: str) -> Document:
        empty = is_empty(value) or (kind == TEXT and not value.strip())
        label = None
        if (column := self.reading.label_column) is not None and not empty:
            given = _cell(record, column, where, strict=False)
            if kind == kind_of(given) == IDS and len(given) == len(value):
                raise InputError(
                    f"{where}: the column {column!r} has a label for each token, and a label "
                    "column has one for each document. To store these, pass batches to "
                    'hookline.collect, with rows="tokens" and save_target=True.'
                )
            label = cells.label(given, column, where)
        if kind == CONVERSATION:
            messages = [] if empty else cells.conversation(value, record.get("system"), where)
            return Document(where, label=label, messages=messages)
        if kind == IDS:
            mask = _cell(record, _MASK, where) if _MASK in record else None
            ids = [] if empty else cells.pieces(cells.token_ids(value, mask, where))
            return Document(where, label=label, ids=ids)
        return Document(where, ("" if is_empty(value) else cells.text(value, where),), label)


def _cell(record: Mapping[str, Any], column: str, where: str, *, strict: bool = True) -> Any:
    """A column's value. A conversation or ids that are written as JSON, as in a CSV, are parsed."""
    value = plain(record[column if column in record else find_column(column, record, where)])
    if column != _MASK and _folded(column) not in _EXPECTED:
        return value
    try:
        if isinstance(value, str) and _LIST_AS_A_STRING.match(value):
            return json.loads(value)
        if isinstance(value, list) and value and str(value[0]).startswith('{"'):
            return [json.loads(item) for item in value]  # How `datasets` saves unlike messages.
    except (TypeError, ValueError, RecursionError) as error:
        if strict:
            raise InputError(
                f"{where}: the column {column!r} holds a list written as a string that is not "
                f"JSON: {value!r:.60}. Save the data as JSON Lines or Parquet."
            ) from error
    return value


def _bare(value: Any, where: str) -> Any:
    value = plain(value)
    if not is_empty(value) and kind_of(value) is None:
        raise InputError(
            f"{where}: a record must be an object with columns, a string, a list of messages or a "
            f"list of token ids, and this is {value!r:.60}. Mend or remove it."
        )
    return value


def _expected(values: dict[str, Any], kind: str) -> list[str]:
    """The columns that have a usual name for `kind`, and hold it. `tokens` may be a mere count."""
    named = (name for name in values if _EXPECTED.get(_folded(name)) == kind)
    return [name for name in named if is_empty(values[name]) or kind_of(values[name]) == kind]


def _unnamed(values: dict[str, Any]) -> list[str]:
    """The columns that could hold the document, where none has a usual name.

    A string beside a larger list or object is more likely a tag, such as the name of a source.
    """
    strings = {
        name: len(value or "")
        for name, value in values.items()
        if value is None or (isinstance(value, str) and not is_number(value.strip()))
    }
    others = [
        name
        for name, value in values.items()
        if kind_of(value) == CONVERSATION
        or (strings and not isinstance(value, str) and _bulk(value) > max(1, *strings.values()))
    ]
    return [*strings, *others]


def _bulk(value: Any) -> int:
    """How many characters and integers there are in `value`, at any depth."""
    value = plain(value)
    if isinstance(value, Mapping) or cells.is_list(value):
        return sum(map(_bulk, value.values() if isinstance(value, Mapping) else value))
    return len(value) if isinstance(value, str) else isinstance(value, int)

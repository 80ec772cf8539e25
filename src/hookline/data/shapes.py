"""Where the records are in a dict or a list, whether it comes from JSON or from memory."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from hookline.data.cells import CONVERSATION, IDS, ROLES, is_list, kind_of, plain
from hookline.data.columns import Columns
from hookline.data.records import Record
from hookline.errors import InputError

_MESSAGE_KEYS = {"role", "content", "from", "value", "name", "weight", "tool_calls"}


def records_of_list(items: Iterator[Record], columns: Columns) -> Iterator[Record]:
    """Each item is a record, unless the items are ids or messages: those make one document."""
    if (head := next(items, None)) is None:
        return
    where, first = head
    if kind_of([first]) == IDS or (_is_message(first) and columns.reading.text_column is None):
        yield where, [first, *(item for _, item in items)]
    else:
        yield from chain([head], items)


def _is_message(item: Any) -> bool:
    """Whether `item` is a message and no more. One with an id or a label is a row of a table."""
    if kind_of([item]) != CONVERSATION or not item.keys() <= _MESSAGE_KEYS:
        return False
    return str(item.get("role", item.get("from"))).casefold() in ROLES


def records_of_dict(
    whole: Mapping[str, Any], columns: Columns, where: str, *, is_line: bool = False
) -> Iterable[Any]:
    """The records of a dict, which may be one itself, wrap a list of them, or have a list a column.

    `is_line` says that it is a line of JSON Lines, and so a record unless it clearly is not.
    """
    values = {name: plain(value) for name, value in whole.items()}
    named = [value for name, value in values.items() if columns.names_document(name)]
    if any(map(kind_of, named)) or CONVERSATION in map(kind_of, values.values()):
        return [whole]
    lists = [name for name, value in values.items() if _holds_records(name, value)]
    if len(lists) == 1 and not any(map(_is_column, named)):
        others = [name for name, value in values.items() if isinstance(value, str)]
        if lists == ["data"] or not others or columns.reading.text_column is not None:
            return values[lists[0]]
        if not is_line:
            raise InputError(
                f"{where} may be one record, or the records under {lists[0]!r}. Name the column "
                f"of the text with --text-column, such as {others[0]!r} for one record."
            )
    if values and all(map(_is_column, values.values())):
        return _rows(values, where)
    return [whole]


def _holds_records(name: str, value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], Mapping) or (name == "data" and kind_of(value) != IDS)


def _is_column(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | set | frozenset)


def _rows(table: dict[str, Any], where: str) -> Iterator[dict[str, Any]]:
    # pandas writes each column as an object, whose keys are the index.
    if all(isinstance(cells, Mapping) for cells in table.values()):
        index = dict.fromkeys(key for cells in table.values() for key in cells)
        table = {name: [cells.get(key) for key in index] for name, cells in table.items()}
    sized = {name: len(cells) for name, cells in table.items() if is_list(cells)}
    if len(set(sized.values())) > 1 or any(isinstance(c, Mapping) for c in table.values()):
        raise InputError(
            f"{where}: each column must be a list with a value for every record, and their lengths "
            f"are {sized!r:.200}. Make them equal, or give only the column of the text."
        )
    return (dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True))

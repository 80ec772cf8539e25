"""Reading CSV and TSV files, with their delimiter, quoting and header row detected."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hookline._console import say
from hookline.data.decoding import read_lines
from hookline.data.labels import is_number
from hookline.data.records import RECORD_LIMIT, Columns, Record, find_column, too_large
from hookline.errors import InputError

_DELIMITERS = ",\t;|"
_SAMPLE = 1 << 20  # Characters from which the layout is worked out.
_HEADER_WITHIN = 20  # Rows.
_ROWS_SEEN = 100


class _Header(NamedTuple):
    """A row that might be the header. The first row with the highest `merit` is chosen."""

    # Best first: it does both of the following; it names a text column; the rows below fit it.
    merit: tuple[bool, ...]
    line: int
    cells: list[str]
    delimiter: str


class _Layout(NamedTuple):
    line: int  # The header's line number.
    names: list[str]
    dialect: dict[str, Any]


def read_table(path: Path, columns: Columns, usual_delimiter: str = ",") -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    lines = (line.lstrip("\ufeff\x1a") for line in read_lines(path))
    sample = _take(lines)
    if not any(line.strip(_DELIMITERS + ' "\n') for line in sample):
        return
    layout = _find_layout(path, sample, columns, usual_delimiter)
    body = _rows(path, chain(sample[layout.line - 1 :], lines), layout.dialect, layout.line)
    next(body)
    text = None
    for line, cells in body:
        where = f"{path}, line {line}"
        if len(cells) > 1 and _names(cells) == layout.names:  # A concatenated file's header.
            continue
        record = _record(cells, layout, where)
        if text is None:
            textual = [name for name, cell in record.items() if not is_number(cell.strip())]
            text = columns.choose_text(layout.names, textual, f"{path}, line {layout.line}")
            label = [find_column(columns.label, layout.names, where)] if columns.label else []
        yield where, {name: record[name] for name in [text, *label]}


def _take(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE:
            break
    return sample


def _rows(
    path: Path, lines: Iterable[str], dialect: dict[str, Any], first: int = 1
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line that it starts on."""
    reader = csv.reader(lines, **dialect)
    line = first
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path}, line {line}") from error
        raise InputError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). End it with a "
            'quote, and write a quote inside it as two: "".'
        ) from error


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _record(cells: list[str], layout: _Layout, where: str) -> dict[str, str]:
    width = len(layout.names)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise InputError(
            f"{where}: this row has {len(cells)} cells, and the header on line {layout.line} has "
            f"{width}. Put quotes around a text that holds {layout.dialect['delimiter']!r} or a "
            "line break, and remove rows that are not records."
        )
    return dict(zip(layout.names, cells, strict=False))


def _find_layout(path: Path, sample: list[str], columns: Columns, usual: str) -> _Layout:
    """Try each delimiter, and take the header that names the text and fits the rows below it."""
    stated = re.fullmatch(r'"?sep=([^"])"?\s*', sample[0])  # Excel may write this first line.
    headers: list[_Header] = []
    for delimiter in [stated[1]] if stated else dict.fromkeys(usual + _DELIMITERS):
        rows = _rows(path, sample, {"delimiter": delimiter, "skipinitialspace": True})
        headers += _headers(list(islice(rows, bool(stated), _ROWS_SEEN)), delimiter, columns)
    if not headers:
        raise InputError(f"{path} has no header row. Add one that names the column 'text'.")
    header = max(headers, key=lambda header: header.merit)
    names = _names(header.cells)
    named = columns.text is not None or any(map(columns.names_text, names))
    if not named and (len(names) == 1 or any(map(is_number, names))):
        raise InputError(
            f"{path}, line {header.line}: {header.delimiter.join(names)[:60]!r} may not be a "
            "header. If it is, choose with --text-column; if not, add one that names the "
            "column 'text'."
        )
    if header.line > 1 + bool(stated):
        say(f"{path}: the header is on line {header.line}, and the lines above it are not read.")
    if len(header.cells) == 1:  # With one column, a comma in a row is part of its text.
        dialect = {**_dialect(path, sample[header.line - 1 :], usual), "delimiter": "\x1f"}
    else:
        dialect = _dialect(path, sample[header.line - 1 :], header.delimiter)
    return _Layout(header.line, names, dialect)


def _headers(
    rows: list[tuple[int, list[str]]], delimiter: str, columns: Columns
) -> Iterator[_Header]:
    widest_above = 0
    for index, (line, cells) in enumerate(rows[:_HEADER_WITHIN]):
        names = _names(cells)
        below = [row for _, row in rows[index + 1 :]]
        fitting = sum(len(_names(row)) <= len(names) <= len(row) for row in below)
        fits = 2 * fitting >= len(below) and (bool(below) or index == 0)
        if len(names) > widest_above:
            named = any(map(columns.names_text, names))
        else:
            # A row no wider than one above it is probably data, where a cell that says "review"
            # means nothing. Only "text", or the name that the user gave, makes it a header.
            named = any(map(Columns(columns.text or "text").names_text, names))
            named = named and not any(map(is_number, names))
        yield _Header((named and fits, named, fits and len(names) > 1), line, cells, delimiter)
        widest_above = max(widest_above, len(names))


def _dialect(path: Path, sample: list[str], delimiter: str) -> dict[str, Any]:
    # A space after the delimiter belongs to the text, unless the header has one too.
    spaced = f"{delimiter} " in sample[0]
    dialect = {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}
    tabs = {line.count("\t") for line in sample if line.strip()}
    if delimiter == "\t" and len(tabs) == 1:
        # Many TSV files quote nothing, and a quote there is just a character.
        cells = (cell for line in sample for cell in line.rstrip("\n").split("\t"))
        opened = [cell for cell in cells if cell.startswith('"')]
        whole = all(re.fullmatch(r'"[^"]*(""[^"]*)*"', cell) for cell in opened)
        widths = set() if whole else _widths(path, sample, dialect)
        if tabs != {0} and widths == {count + 1 for count in tabs}:
            raise InputError(
                f"{path} can be read in two ways: a cell starts with a quote that is closed on a "
                "later line, yet every line is also a whole row. Save it as CSV or JSON Lines."
            )
        if not whole and (tabs != {0} or not widths):
            return {**dialect, "quoting": csv.QUOTE_NONE}
    return dialect


def _widths(path: Path, sample: list[str], dialect: dict[str, Any]) -> set[int]:
    """The rows' numbers of cells under `dialect`, or none if it cannot parse them."""
    try:
        return {len(cells) for _, cells in _rows(path, sample, dialect)}
    except InputError:
        return set()

"""CSV and TSV files: one record for each row under the header."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from hookline._console import say
from hookline.data.columns import Columns
from hookline.data.decoding import read_lines
from hookline.data.labels import is_number
from hookline.data.places import extension
from hookline.data.records import RECORD_LIMIT, Record, too_large
from hookline.errors import InputError

_DELIMITERS = "\t;,|"  # Where a header has several, the first of these separates its names.
_NO_DELIMITER = "\x1f"  # With one column, a comma in a row is part of its text.
_HEADER_WITHIN = 20  # Lines.
_LINES_AHEAD = 1000


class _Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]


def read_table(path: Path, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    lines = (line.lstrip("\ufeff\x1a") for line in read_lines(path, columns.reading.encoding))
    top: list[str] = []
    while batch := list(islice(lines, _HEADER_WITHIN)):
        top += batch
        if any(line.strip(_DELIMITERS + ' "\n') for line in batch):
            break
    header = _find_header(path, top, columns)
    if header is None:
        return
    width, needed = len(header.names), None
    for line, cells in _body(path, chain(top[header.line :], lines), header):
        where = f"{path}, line {line}"
        if width > 1 and _names(cells) == header.names:  # A concatenated file's header.
            continue
        if not _fits(cells, header):
            raise InputError(
                f"{where}: this row has {len(cells)} cells, and the header on line {header.line} "
                f"has {width}: it starts {cells[0][:30]!r}. Put quotes around a text that holds "
                f"{header.dialect['delimiter']!r} or a line break, and remove rows that are not "
                "records. If that line is not the header, name a column with --text-column."
            )
        record = dict(zip(header.names, cells, strict=False))
        needed = needed or columns.needed(header.names, record, f"{path}, line {header.line}")
        yield where, {name: record[name] for name in needed}


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _fits(cells: list[str], header: _Header) -> bool:
    return len(_names(cells)) <= len(header.names) <= len(cells)


def _as_header(top: list[str], index: int, delimiters: str) -> _Header:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(delimiters)
    try:
        delimiter = sniffer.sniff(top[index][:1000], delimiters).delimiter
    except csv.Error:  # The line has none of them.
        delimiter = _NO_DELIMITER
    # A space after the delimiter belongs to the text, unless the header has one too.
    spaced = f"{delimiter} " in top[index]
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
    reader = csv.reader(top[index:], **dialect)
    names = _names(next(reader))
    return _Header(index + reader.line_num, names, dialect)


def _find_header(path: Path, top: list[str], columns: Columns) -> _Header | None:
    """The first row that names the text and is under nothing but titles, or else the first."""
    stated = top and re.fullmatch(r'"?sep=([^"])"?\s*', top[0])  # Excel may write this first line.
    delimiters = stated[1] if stated else _DELIMITERS
    rows = [_as_header(top, index, delimiters) for index in range(bool(stated), len(top))]
    if not (rows := [row for row in rows if row.names]):
        return None
    named = [row for row in rows if any(map(columns.names_document, row.names))]
    if columns.reading.text_column is not None:
        found = named or rows[:1]
    else:
        found = [row for row in named if _is_under_titles(row, rows)]
        if not found and not any("text" in row.names for row in named if _has_only_words(row)):
            found = [row for row in rows if len(row.names) > 1][:1]
            found = [row for row in found if _has_only_words(row)]
    if not found:
        raise InputError(
            f"{path}, line {rows[0].line}: {top[rows[0].line - 1].strip()!r:.60} may not be a "
            "header. Name the column of the text with --text-column, or if there is no header, "
            "add one that names the column 'text'."
        )
    header = max(found, key=lambda row: len(row.names) > 1)  # A title may be the one word "Text".
    if header is not rows[0]:
        say(f"{path}: the header is on line {header.line}, and the lines above it are not read.")
    return header


def _has_only_words(row: _Header) -> bool:
    return not any(map(is_number, row.names))


def _is_under_titles(row: _Header, rows: list[_Header]) -> bool:
    """A row of words that is as wide as `row` is no title: it may be the header, and `row` data."""
    above = [other for other in rows if other.line < row.line]
    if not above or ([len(other.names) for other in above] == [1] and row.line > above[0].line + 1):
        return True
    rivals = (other for other in above if len(other.names) >= len(row.names))
    return _has_only_words(row) and not any(map(_has_only_words, rivals))


def _body(path: Path, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The rows under the header. Many TSV files quote nothing: a quote is then a character."""
    delimiter = header.dialect["delimiter"]
    if delimiter != "\t" and (delimiter, extension(path)) != (_NO_DELIMITER, ".tsv"):
        yield from _rows(path, lines, header.line + 1, header.dialect)
        return

    def are_rows(lines: Iterable[str]) -> bool:
        return all(_fits(line.split(delimiter), header) for line in lines if line.strip())

    # The two readings agree until a cell starts with a quote, so the lines from there decide.
    for first, line in enumerate(lines, header.line + 1):
        if '"' in line and re.search('(^|\t) *"', line):
            break
        yield from _rows(path, [line], first, header.dialect)
    else:
        return
    ahead = [line, *islice(lines, _LINES_AHEAD)]
    may_be_unquoted = are_rows(ahead)
    unquoted = may_be_unquoted and not _parses(ahead, header)
    dialect = {**header.dialect, "quoting": csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL}
    for number, cells in _rows(path, chain(ahead, lines), first, dialect):
        spanned = delimiter.join(cells).split("\n")
        if may_be_unquoted and len(spanned) > 1 and are_rows(spanned):
            raise InputError(
                f"{path}, line {number} can be read in two ways: a cell starts with a quote that "
                "is closed on a later line, yet every line is also a whole row. Save the file as "
                "CSV or JSON Lines."
            )
        yield number, cells


def _parses(lines: list[str], header: _Header) -> bool:
    try:
        rows = list(csv.reader(lines, **header.dialect, strict=True))
    except csv.Error:
        return False
    return all(_fits(cells, header) for cells in rows if _names(cells))


def _rows(
    path: Path, lines: Iterable[str], first: int, dialect: dict[str, Any]
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line that it starts on."""
    reader = csv.reader(lines, **dialect, strict=True)
    line = first
    try:
        for cells in reader:
            if _names(cells):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path}, line {line}") from error
        raise InputError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). End it with a "
            'quote, and write a quote inside it as two: "".'
        ) from error

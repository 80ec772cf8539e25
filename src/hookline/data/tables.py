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
    delimiter: str
    spaced: bool  # A space follows the delimiter, as one does in prose.

    @property
    def dialect(self) -> dict[str, Any]:
        # A space after the delimiter belongs to the text, unless the header has one too.
        return {"delimiter": self.delimiter, "skipinitialspace": self.spaced}


def read_table(path: Path, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    lines = (line.lstrip("\ufeff\x1a") for line in read_lines(path, columns.reading.encoding))
    top = list(islice(lines, _HEADER_WITHIN))
    while (header := _find_header(path, top, columns)) is None:  # All of them are empty.
        if not (more := list(islice(lines, len(top)))):
            return
        top += more
    width, needed = len(header.names), None
    for line, cells in _body(path, chain(top[header.line :], lines), header):
        where = f"{path}, line {line}"
        if width > 1 and _names(cells) == header.names:  # A concatenated file's header.
            continue
        if not _fits(cells, header):
            raise InputError(
                f"{where}: this row has {len(cells)} cells, and the header on line {header.line} "
                f"has {width}: it starts {cells[0][:30]!r}. Put quotes around a text that holds "
                f"{header.delimiter!r} or a line break, and remove rows that are not "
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


def _possible_headers(top: list[str]) -> Iterator[_Header]:
    """Each row that is not empty, read with its own delimiter, since a title has none."""
    stated = top and re.fullmatch(r'"?sep=([^"])"?\s*', top[0])  # Excel may write this first line.
    delimiters, index = (stated[1], 1) if stated else (_DELIMITERS, 0)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(delimiters)
    while index < len(top):
        line = "".join(top[index : index + 1 + top[index].count('"') % 2])  # A name may wrap.
        try:
            delimiter = sniffer.sniff(line[:1000], delimiters).delimiter
        except csv.Error:  # The line has none of them.
            delimiter = _NO_DELIMITER
        spaced = f"{delimiter} " in line
        reader = csv.reader(top[index:], delimiter=delimiter, skipinitialspace=spaced)
        names = _names(next(reader))
        index += reader.line_num
        if names:
            yield _Header(index, names, delimiter, spaced)


def _find_header(path: Path, top: list[str], columns: Columns) -> _Header | None:
    """The first row that names the text and is under nothing but titles, or else the first."""
    if not (rows := list(_possible_headers(top))):
        return None
    named = [row for row in rows if any(map(columns.names_document, row.names))]
    if columns.reading.text_column is not None:
        found = named or rows[:1]
    else:
        found = [row for row in named if _is_under_titles(row, rows)]
        if not found and not any(_says_text(row) and _has_only_words(row) for row in named):
            first = rows[1] if rows[2:] and _is_title(*rows[:2]) else rows[0]
            found = [first] if len(first.names) > 1 and _has_only_words(first) else []
    if not found:
        raise InputError(
            f"{path}, line {rows[0].line}: {top[rows[0].line - 1].strip()!r:.60} may not be a "
            "header. Name the column of the text with --text-column, or if there is no header, "
            "add one that names the column 'text'."
        )
    # Above a row of names, the lone word "Text" is a title.
    header = max(found, key=lambda row: len(row.names) > 1 and not row.spaced)
    if header is not rows[0]:
        say(f"{path}: the header is on line {header.line}, and the lines above it are not read.")
    return header


def _has_only_words(row: _Header) -> bool:
    return not any(map(is_number, row.names))


def _says_text(row: _Header) -> bool:
    return "text" in map(str.casefold, row.names)


def _is_title(first: _Header, second: _Header) -> bool:
    """A title is prose with a comma, or one cell with several words or an empty line under it."""
    if first.spaced and not second.spaced and first.delimiter != second.delimiter:
        return True
    return len(first.names) == 1 and (" " in first.names[0] or second.line > first.line + 1)


def _is_under_titles(row: _Header, rows: list[_Header]) -> bool:
    """A row of words that is as wide as `row` is no title: it may be the header, and `row` data."""
    above = rows[: rows.index(row)]
    if not above or (len(above) == 1 and _is_title(above[0], row)):
        return True
    rivals = [other for other in above if len(other.names) >= len(row.names)]
    if rivals and (any(map(_has_only_words, rivals)) or not _says_text(row)):
        return False
    return _has_only_words(row) and not row.spaced


def _body(path: Path, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The rows under the header. Many TSV files quote nothing: a quote is then a character."""
    delimiter = header.delimiter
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

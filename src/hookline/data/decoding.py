"""Files as streams of text, whatever their compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from hookline.data.records import RECORD_LIMIT, too_large
from hookline.errors import HooklineError, HooklineWarning, InputError

_BLOCK = 1 << 16
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
# Byte-order marks. UTF-32's are tried first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive, a workbook or a Word document",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF-": "a PDF document",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}
# Three signs that a file is not Windows-1252: a byte that this encoding leaves undefined, a symbol
# between two letters, and a run of high bytes, as Cyrillic and Greek code pages give.
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[a-z][\x82-\x84\x86-\x8c\x8e\x9f\xa3-\xa5\xb3\xb9][a-z]|[\xc0-\xff]{4}"
)


def read_chunks(path: Path) -> Iterator[str]:
    """The file's text, in pieces, with `\\n` for every line end."""
    blocks = _blocks(path)
    first = next(blocks, b"")
    encoding = _evident_encoding(path, first)
    decoder = codecs.getincrementaldecoder(encoding or "ascii")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for block in chain([first], blocks, [b""]):
        if encoding is None and not block.isascii():
            # The candidate encodings all agree on ASCII. Choosing at the first block that is not
            # ASCII saves a separate pass over the file.
            block += next(blocks, b"")
            encoding = _guess_encoding(path, block, line)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = newlines.decode(decoder.decode(block, not block), not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding or "ascii", "ignore").count("\n")
            raise _undecodable(path, line, error.encoding, error.object[error.start]) from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{path}, line {line}: there is a NUL byte, so this is binary data, a damaged "
                "file, or UTF-16 without a byte-order mark. Save it as UTF-8 text."
            )
        line += text.count("\n")
        yield text


def read_lines(path: Path) -> Iterator[str]:
    """The file's lines, with their ends."""
    rest, number = "", 1
    for chunk in read_chunks(path):
        *lines, last = chunk.split("\n")
        for line in lines:
            yield f"{rest}{line}\n"
            rest, number = "", number + 1
        rest += last
        if len(rest) > RECORD_LIMIT:
            raise too_large(f"{path}, line {number}")
    if rest:
        yield rest


def _blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            start = raw.peek(10)
            openers = [opener for magic, opener in _COMPRESSIONS.items() if re.match(magic, start)]
            with openers[0](raw) if openers else raw as file:
                while block := file.read(_BLOCK):
                    yield block
    except HooklineError:
        raise
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. "
            "Check that the file is complete and that you may read it."
        ) from error


def _evident_encoding(path: Path, start: bytes) -> str | None:
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(
                f"{path} is {what}, which cannot be read as text. "
                "Unpack it, or export it as plain text, CSV or JSON Lines."
            )
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 without a byte-order mark shows in mostly Latin text: every other byte is zero.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _guess_encoding(path: Path, block: bytes, line: int) -> str:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(block)
    except UnicodeDecodeError as error:
        at = error.start
    else:
        return "utf-8"
    line += block.count(b"\n", 0, at)
    if b"\0" in block:
        # Latin-1 decodes any byte, so the caller goes on to its clearer error about NUL bytes.
        return "latin-1"
    partly_utf8 = not block.decode("utf-8", "ignore").isascii()
    if partly_utf8 or _NOT_WESTERN.search(block):
        raise _undecodable(path, line, "utf-8", block[at])
    sample = block[max(at - 15, 0) : at + 15].decode("cp1252")
    warnings.warn(
        f"{path} is not UTF-8, and is read as Windows-1252, which gives {sample!r} at line {line}. "
        "If that is wrong, save the file as UTF-8.",
        HooklineWarning,
        stacklevel=2,
    )
    return "cp1252"


def _undecodable(path: Path, line: int, encoding: str, byte: int) -> InputError:
    name = "Windows-1252" if encoding == "charmap" else encoding.upper()
    return InputError(
        f"{path}, line {line}: the byte 0x{byte:02x} is not valid {name}, so the file is damaged "
        "or in another encoding. Save it as UTF-8, as with `iconv -f ENCODING -t UTF-8`."
    )

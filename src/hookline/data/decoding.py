"""Files as streams of text, whatever their compression, encoding and line ends."""

import codecs
import io
import re
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import fsspec.compression

from hookline._console import first_line
from hookline.data.records import RECORD_LIMIT, too_large
from hookline.errors import HooklineWarning, InputError

_BLOCK = 1 << 16
# Enough for twice the longest record, at four bytes a character.
_BLOCKS_REMEMBERED = 2048
# A file's first bytes name its compression. Its extension may not: browsers unpack and keep it.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ|\]\0\0.\0",
    "zstd": rb"\(\xb5/\xfd|P\*M\x18",
    "lz4": rb'\x04"M\x18',
}
_REMEDY = "Name its encoding with --encoding, such as cp1252, or save it as UTF-8."


class _Block(NamedTuple):
    """The start of a block of a file's bytes, with all that decoding from there takes."""

    byte: int
    character: int
    line: int
    encoding: str | None
    decoder: int = 0
    newlines: int = 0


class Text:
    """A file's text, in pieces, with `\\n` for every line end.

    It starts at the character `at`, given a `block` that `block_before` gave for that.
    """

    def __init__(self, path: Path, encoding: str | None, block: Any = None, at: int = 0) -> None:
        self._path, self._at = path, at
        self._first = _Block(0, 0, 1, encoding) if block is None else _Block(*block)
        self._blocks = deque([self._first], _BLOCKS_REMEMBERED)

    def block_before(self, character: int) -> _Block:
        """Each call must be for a later character than the one before."""
        while len(self._blocks) > 1 and self._blocks[1].character <= character:
            self._blocks.popleft()
        return self._blocks[0]

    def __iter__(self) -> Iterator[str]:
        path, (byte, character, line, encoding, *states) = self._path, self._first
        blocks = _blocks(path, byte)
        decoder = codecs.getincrementaldecoder(encoding or "ascii")()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        if byte:
            decoder.setstate((b"", states[0]))
            newlines.setstate((b"", states[1]))
        for block in chain(blocks, [b""]):
            # ASCII says nothing of the encoding, and a large file may have little else.
            if encoding is None and (
                not block.isascii() or b"\0" in block or block[:5] == b"%PDF-"
            ):
                block += next(blocks, b"")
                encoding = _detect(path, block, line)
                decoder = codecs.getincrementaldecoder(encoding)()
            with _decoding(path, encoding, line):
                text = newlines.decode(decoder.decode(block, not block), not block)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(
                    f"{path}, line {line}: there is a NUL byte, so this is binary data such as a "
                    f"workbook, a damaged file, or text in another encoding. {_REMEDY}"
                )
            text = text if byte else text.removeprefix("\ufeff")
            wanted = text[max(0, self._at - character) :]
            byte, character, line = (
                byte + len(block),
                character + len(text),
                line + text.count("\n"),
            )
            pending, state = decoder.getstate()
            self._blocks.append(
                _Block(
                    byte - len(pending), character, line, encoding, state, newlines.getstate()[1]
                )
            )
            yield wanted


@contextmanager
def _decoding(path: Path, encoding: str | None, line: int) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding or "ascii", "ignore").count("\n")
        raise InputError(
            f"{path}, line {line}: the byte 0x{error.object[error.start]:02x} is not valid "
            f"{str(encoding).upper()}, so the file is damaged or in another encoding. {_REMEDY}"
        ) from error
    except UnicodeError as error:  # As when UTF-16 is named, and has no byte-order mark.
        raise InputError(f"Cannot read {path}: {error}. {_REMEDY}") from error


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's lines, with their ends."""
    rest, number = "", 1
    for chunk in Text(path, encoding):
        *lines, last = chunk.split("\n")
        for line in lines:
            yield f"{rest}{line}\n"
            rest, number = "", number + 1
        rest += last
        if len(rest) > RECORD_LIMIT:
            raise too_large(f"{path}, line {number}")
    if rest:
        yield rest


def _blocks(path: Path, byte: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            start = raw.peek(10)
            kind = next((k for k, magic in _COMPRESSIONS.items() if re.match(magic, start)), None)
            if kind not in fsspec.compression.compr:
                raise ImportError(f"it is compressed with {kind}, whose package is not installed")
            with fsspec.compression.compr[kind](raw, mode="rb") as file:
                if byte:  # A pipe cannot seek, and a compressed file does it by reading.
                    file.seek(byte)
                while block := file.read(_BLOCK):
                    yield block
    except Exception as error:  # Each kind of compression has errors of its own.
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}. "
            "Check that the file is complete and that you may read it."
        ) from error


def _detect(path: Path, sample: bytes, line: int) -> str:
    # What is mostly UTF-8 is taken for it, so that damage is reported and not guessed around.
    valid = sample.decode("utf-8", "ignore")
    size = len(valid.encode())
    if size - len(valid) >= max(1, len(sample) - size - 3) and "\0" not in valid:
        return "utf-8"

    import chardet  # Few files get this far.

    # Lines of ASCII would outweigh the few that differ between encodings.
    telling = b"\n".join(x for x in sample.splitlines() if not x.isascii())
    evidence = sample if "\0" in valid or sample[:5] == b"%PDF-" else telling
    era = chardet.EncodingEra.MODERN_WEB
    guesses = chardet.detect_all(
        evidence, ignore_threshold=True, encoding_era=era, prefer_superset=True, compat_names=False
    )
    guess = max(guesses, key=_likelihood)
    encoding, kind = guess["encoding"], guess["mime_type"]
    if encoding is None and kind != "application/octet-stream":
        what = "a zip archive or a workbook" if kind == "application/zip" else kind
        raise InputError(
            f"{path} is not text but {what}. Unpack it, or export it as plain text, CSV or JSON."
        )
    if encoding is not None and encoding.startswith("utf"):
        return encoding
    if "\0" in valid:
        return "latin-1"  # It decodes any byte, so the caller goes on to name the NUL's line.
    if encoding is None or (encoding == "cp1252" and not valid.isascii()):
        return "utf-8"  # This fails too, and names the line.
    at = next(index for index, byte in enumerate(sample) if byte > 127)
    shown = sample[max(at - 15, 0) : at + 45].decode(encoding, "ignore")
    line += sample.count(b"\n", 0, at)
    warnings.warn(
        f"{path} is not UTF-8, and is read as {encoding.replace('cp125', 'Windows-125')}, which "
        f"gives {shown!r} at line {line}. If that is wrong, name its encoding with --encoding.",
        HooklineWarning,
        stacklevel=2,
    )
    return encoding


def _likelihood(guess: Mapping[str, Any]) -> float:
    """Windows-1252 is by far the commonest, so it wins a close call, unless as Icelandic.

    That is how Turkish looks in it.
    """
    if guess["encoding"] != "cp1252":
        return guess["confidence"]
    return guess["confidence"] + (-0.001 if guess["language"] == "is" else 0.08)

"""A list of byte strings kept on disk, so that memory does not grow with the data."""

import os
import struct
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from hookline._files import writing

_SPAN = struct.Struct("<QQ")


class Spool:
    """An append-only list in unnamed temporary files, which not even a kill leaves behind."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir())
        with writing(self._folder):
            self._content, self._spans = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        weakref.finalize(self, _close, self._content, self._spans)
        self._length = 0

    def append(self, record: bytes) -> None:
        with writing(self._folder):
            self._spans.write(_SPAN.pack(self._content.tell(), len(record)))
            self._content.write(record)
            self._spans.flush()
            self._content.flush()
        self._length += 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> bytes:
        # pread does not move the file's offset, so threads and forked workers can read at once.
        where = range(self._length)[number] * _SPAN.size
        start, size = _SPAN.unpack(os.pread(self._spans.fileno(), _SPAN.size, where))
        return os.pread(self._content.fileno(), size, start)


def _close(*files: IO[bytes]) -> None:
    for file in files:
        with suppress(OSError):  # On a full disk, `append` has raised this error already.
            file.close()

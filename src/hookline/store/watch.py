"""Noticing that the folder of an open store now holds another store."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hookline._buckets import BucketPath
from hookline.errors import DamagedFileError, InputError, StateError

Stamp = tuple[int, int] | str | None

# The records of the stores that this process is about to overwrite.
_condemned: list[Stamp] = []


def _stamp(record: Path) -> Stamp:
    if isinstance(record, BucketPath):
        return str(record)  # Asking the bucket would add a request to every read.
    try:
        status = record.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


@contextmanager
def condemned(record: Path) -> Iterator[None]:
    """Refuse to read this store meanwhile: it would be the input of the call that removes it."""
    _condemned.append(stamp := _stamp(record))
    try:
        yield
    finally:
        if stamp in _condemned:
            _condemned.remove(stamp)


def reprieve(record: Path) -> None:
    """The record in a bucket is now the new store's, which its stamp cannot show."""
    if (stamp := _stamp(record)) in _condemned:
        _condemned.remove(stamp)


class Watch:
    """Goes around each read of a store's files, which a new store would give the same names.

    A writer replaces `record` before it writes any rows, so a record that is unchanged after a read
    vouches for that read. If it has changed, `same_rows` says whether the rows are still those.
    In a bucket a read's own checksums vouch for it, and `same_rows` is asked only when they fail.
    """

    def __init__(self, record: Path, same_rows: Callable[[], bool] | None = None) -> None:
        self._record, self._same_rows = record, same_rows
        self._stamp, self._replaced = _stamp(record), False

    def __enter__(self) -> None:
        if _condemned and (stamp := _stamp(self._record)) and stamp in _condemned:
            raise InputError(
                f"{self._record.parent} is being read by the call that would overwrite it. Write "
                "to another folder."
            )

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        in_doubt = isinstance(self._record, BucketPath) and isinstance(error, DamagedFileError)
        if not self._replaced and ((stamp := _stamp(self._record)) != self._stamp or in_doubt):
            self._replaced = not (self._same_rows and self._same_rows())
            self._stamp = stamp
        if self._replaced:
            raise StateError(
                f"{self._record.parent} has been overwritten since it was opened. Open it again, "
                "and make any Loader or data set from the new store."
            ) from None

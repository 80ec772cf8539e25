"""A lease: one writer for a folder that cannot be locked, in a bucket or on a cluster's disk.

The lease is a line of text that is only ever changed by compare-and-swap. Its holder changes it
every few seconds. Another process takes it over after watching it stand still for its whole
duration, so no two clocks are ever compared.
"""

import errno
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil
import xxhash

from hookline._arguments import seconds_from_environment
from hookline._buckets import BucketPath, ObjectCell
from hookline._console import say
from hookline._fencing import fenced
from hookline._files import LEASE_NAME, LOCK_NAME, TEMPORARY_SUFFIX, writing
from hookline.errors import BucketError, StateError

_SECONDS = 30.0
_RENEWALS = 6
"""In one duration, so that a few may fail or come late."""


class Cell(Protocol):
    """Where a lease is kept."""

    def read(self) -> tuple[str, str] | None:
        """The text and its version, or None if there is none."""

    def swap(self, version: str | None, text: str) -> bool:
        """Write `text` if the cell is still at `version`. None stands for an empty cell."""

    def clear(self, version: str) -> None: ...

    def shut_out_others(self, text: str) -> None:
        """Undo what earlier holders have half done. `text` is what the cell holds."""


class _Terms(NamedTuple):
    holder: str
    renewal: int
    seconds: float
    machine: str
    process: int

    def __str__(self) -> str:
        return "_".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "_Terms | None":
        with suppress(ValueError):
            holder, renewal, seconds, machine, process = text.split("_")
            return cls(holder, int(renewal), float(seconds), machine, int(process))
        return None

    def is_known_dead(self) -> bool:
        return self.machine == _machine() and not psutil.pid_exists(self.process)


class _NameCell:
    """On a disk the text is the name of a folder's only file, since only one rename of it wins."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self) -> tuple[str, str] | None:
        # A listing may miss a name that is being changed at that moment, so it looks again.
        for _ in range(3):
            with suppress(FileNotFoundError):
                if names := [entry.name for entry in self._folder.iterdir()]:
                    return names[0], names[0]
        return None

    def swap(self, version: str | None, text: str) -> bool:
        draft = self._folder.with_name(text + TEMPORARY_SUFFIX)
        try:
            if version is None:
                draft.mkdir()
                (draft / text).touch()
                draft.rename(self._folder)  # This fails if the folder is there and has a file.
            else:
                (self._folder / version).rename(self._folder / text)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            lost = (errno.ENOTEMPTY, errno.EEXIST) if version is None else (errno.ENOENT,)
            if error.errno not in lost:
                raise
        # NFS may report a rename as failed because it was sent twice, and the first one worked.
        return (self._folder / text).exists()

    def clear(self, version: str) -> None:
        (self._folder / version).unlink()
        self._folder.rmdir()

    def shut_out_others(self, text: str) -> None:
        """A disk has no write that another process could cancel."""


def _cell_of(folder: Path) -> Cell:
    if isinstance(folder, BucketPath):
        return ObjectCell(folder.address, LOCK_NAME)
    return _NameCell(folder / LEASE_NAME)


def _machine() -> str:
    """The same for processes that see each other's ids. Where that is unknown, it is never so."""
    try:
        boot, ids = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
        return xxhash.xxh3_64_hexdigest(f"{boot.read_text()}{ids.stat().st_ino}".encode())
    except OSError:
        return uuid.uuid4().hex[:16]


def taken(folder: Path) -> StateError:
    return StateError(
        f"Another writer is using {folder}. Wait for it to finish, stop it, or choose another "
        "folder."
    )


@contextmanager
def leased(folder: Path) -> Iterator[str]:
    """Hold the lease on `folder`, and yield the name under which it is held."""
    seconds = seconds_from_environment("HOOKLINE_LEASE_SECONDS", _SECONDS)
    cell, done = _cell_of(folder), threading.Event()
    terms = _Terms(uuid.uuid4().hex, 0, seconds, _machine(), os.getpid())
    renewing = threading.Thread(
        target=_renew, args=(cell, terms, done), name="hookline-lease", daemon=True
    )
    with writing(folder):
        while not cell.swap(_wait_until_free(folder, cell), str(terms)):
            pass
    try:
        cell.shut_out_others(str(terms))
        renewing.start()
        with writing_as(folder, terms.holder):
            yield terms.holder
    finally:
        done.set()
        if renewing.is_alive():
            renewing.join()
        # A lease that cannot be given back runs out by itself.
        with suppress(BucketError, OSError):
            if version := _version_held(cell, terms.holder):
                cell.clear(version)


@contextmanager
def writing_as(folder: Path, holder: str) -> Iterator[None]:
    """Let this process write in `folder` only for as long as `holder` has the lease."""
    cell = _cell_of(folder)

    def check() -> None:
        if not _version_held(cell, holder):
            raise StateError(
                f"Another writer has taken over {folder}, because this one stood still for longer "
                "than its lease. Let that one finish. HOOKLINE_LEASE_SECONDS sets the duration."
            )

    with fenced(folder, check):
        yield


def _version_held(cell: Cell, holder: str) -> str | None:
    found = cell.read()
    return found[1] if found and found[0].startswith(holder) else None


def _wait_until_free(folder: Path, cell: Cell) -> str | None:
    """The version of a lease that has run out, or None if there is no lease."""
    if (found := cell.read()) is None:
        return None
    # What is no lease is the empty lock file of a folder that was copied from a disk.
    if (terms := _Terms.parse(found[0])) and not terms.is_known_dead():
        say(f"Waiting up to {terms.seconds:g} s to see if the last writer of {folder} is alive.")
        started = time.monotonic()
        while time.monotonic() - started < terms.seconds:
            time.sleep(min(1, terms.seconds / _RENEWALS / 2))
            if (now := cell.read()) is None:
                return None
            if now != found:
                raise taken(folder)
    return found[1]


def _renew(cell: Cell, terms: _Terms, done: threading.Event) -> None:
    while not done.wait(terms.seconds / _RENEWALS):
        terms = terms._replace(renewal=terms.renewal + 1)
        # If this keeps failing and the lease is taken, the writer's next write says so.
        with suppress(BucketError, OSError):
            if not (version := _version_held(cell, terms.holder)):
                return
            cell.swap(version, str(terms))

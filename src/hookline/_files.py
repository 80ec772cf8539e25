"""Writes that survive a crash, in folders that hold nothing of anyone else's."""

import atexit
import errno
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import cast

import psutil
import xxhash

from hookline._buckets import BucketPath, side_by_side
from hookline.errors import HooklineError, InputError, StateError, WriteError

PathLike = str | os.PathLike[str]

TEMPORARY_SUFFIX = ".hookline-tmp"
LOCK_NAME = ".hookline-lock"


def as_path(path: PathLike) -> Path:
    """A path that a user gave, with `~` expanded. For `s3://` a `BucketPath` stands in for it."""
    if isinstance(path, BucketPath):
        return cast(Path, path)
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A {type(path).__name__} is not a file name. Give a string or a path.")
    # One slash is enough, since that is what `Path` leaves of a URL's two.
    if url := re.match(r"([A-Za-z][A-Za-z0-9+]+):/+(.*)", os.fspath(path), re.DOTALL):
        if url[1].lower() != "s3":
            raise InputError(
                f"Hookline cannot open {url[1]}:// paths. Give a path on a disk, or s3://bucket/"
                "folder. AWS_ENDPOINT_URL selects any other service that speaks S3."
            )
        return cast(Path, BucketPath.parse(url[2]))
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for an unknown user)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that names the file and the remedy."""
    try:
        yield
    except HooklineError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some disk space and run the same command again."
        elif error.errno in (errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENOTEMPTY):
            culprit = error.filename2 or error.filename or path
            remedy = (
                f"A file or folder is in the way of {culprit}: move it, or choose another path."
            )
        else:
            remedy = "Make the folder writable, or choose another one."
        failure = WriteError(f"Cannot write {path}: {error.strerror or error}. {remedy}")
        failure.errno = error.errno
        raise failure from error


@cache
def _scratch(process: int) -> Path:
    """This process's folder for files on their way to or from a bucket."""
    prefix = f"hookline-{socket.gethostname()}-"
    for earlier in Path(tempfile.gettempdir()).glob(f"{prefix}*{TEMPORARY_SUFFIX}"):
        owner = earlier.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(earlier, ignore_errors=True)
    folder = tempfile.mkdtemp(TEMPORARY_SUFFIX, f"{prefix}{process}-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # A forked child inherits this function, but not the folder.
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def temporary_name(path: Path) -> Path:
    """Where `path` is written until it is whole. For an object that is on the local disk."""
    if isinstance(path, BucketPath):
        return _scratch(os.getpid()) / xxhash.xxh3_128_hexdigest(str(path).encode())
    return path.with_name(path.name + TEMPORARY_SUFFIX)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if isinstance(path, BucketPath):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(*paths: Path) -> None:
    """Give the finished temporary file of each path its real name, durably."""
    side_by_side(_upload, [path for path in paths if isinstance(path, BucketPath)], at_once=4)
    for path in paths:
        if not isinstance(path, BucketPath):
            with writing(path):
                sync(temporary_name(path))
                temporary_name(path).replace(path)
                sync(path.parent)


def _upload(path: Path) -> None:
    cast(BucketPath, path).upload(temporary_name(path))
    temporary_name(path).unlink()


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block succeeds."""
    try:
        with writing(path):
            yield temporary_name(path)
            publish(path)
    finally:
        with suppress(OSError):
            temporary_name(path).unlink()


def write_atomically(path: Path, content: bytes) -> None:
    if isinstance(path, BucketPath):
        path.write_bytes(content)
        return
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def check_folder(
    folder: Path, what: str, ours: Callable[[Path], bool] = lambda entry: False
) -> list[Path]:
    """Refuse to write `what` in a folder that holds anyone else's files, and list those of ours.

    `ours` says whether an entry of the folder may be there. Locks and unfinished writes always may.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and {what} needs a folder. Choose another path.")
    with writing(folder):
        found = sorted(folder.iterdir()) if folder.exists() else []
    entries = [e for e in found if e.name != LOCK_NAME and not e.name.endswith(TEMPORARY_SUFFIX)]
    if other := next((entry for entry in entries if not ours(entry)), None):
        raise InputError(
            f"{folder} already holds other files (such as {other.name!r}), so {what} was not "
            "written there. Choose a new or empty folder."
        )
    return entries


def claim_folder(
    folder: Path,
    what: str,
    ours: Callable[[Path], bool] = lambda entry: False,
    *,
    record: str | None = None,
    mark: str | None = None,
) -> None:
    """Create `folder` for `what`, if `check_folder` allows it.

    A folder that holds the file `record`, which the caller writes, is ours whatever else is in it.
    `mark` is the same for a caller with no such file: an empty one, which is written here.
    """
    if any(name and (folder / name).exists() for name in (record, mark)):
        return
    check_folder(folder, what, ours)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if mark:
            (folder / mark).touch()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The system releases the lock if the process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / LOCK_NAME, thread_local=False)
    with writing(folder):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise StateError(
                f"Another writer is using {folder}. Wait for it to finish, stop it, or choose "
                "another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()

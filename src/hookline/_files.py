"""Writes that survive a crash, in folders that hold nothing of anyone else's."""

import atexit
import errno
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, cast

import psutil
import xxhash

from hookline._buckets import BucketPath, side_by_side
from hookline._fencing import confirm
from hookline.errors import BucketError, HooklineError, InputError, StateError, WriteError

PathLike = str | os.PathLike[str]

TEMPORARY_SUFFIX = ".hookline-tmp"
LOCK_NAME, LEASE_NAME = ".hookline-lock", ".hookline-lease"
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
"""How a file system says that it does not have a call at all."""

T = TypeVar("T")

_scratches: dict[int, Path] = {}


def as_path(path: PathLike) -> Path:
    """A path that a user gave, with `~` expanded. For `s3://` a `BucketPath` stands in for it."""
    if isinstance(path, BucketPath):
        return cast(Path, path)
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A {type(path).__name__} is not a file name. Give a string or a path.")
    # `Path` leaves one of a URL's two slashes, or none if nothing follows them.
    if url := re.match(
        r"([A-Za-z][A-Za-z0-9+]+):(?:/+|(?<=^s3:)$)(.*)", os.fspath(path), re.DOTALL
    ):
        if url[1].lower() != "s3":
            raise InputError(
                f"Hookline cannot open {url[1]}:// paths. Give a path on a disk, or s3://bucket/"
                "folder. AWS_ENDPOINT_URL selects any other service that speaks S3."
            )
        return cast(Path, BucketPath.parse(url[2]))
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for an unknown user)


def on_disk(path: PathLike) -> Path:
    """`as_path`, for what cannot be in a bucket."""
    return Path(os.fspath(as_path(path)))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that names the file and the remedy."""
    try:
        if not isinstance(path, BucketPath):  # An upload confirms the lease for itself.
            confirm(path)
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
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            remedy = "Make the folder writable, or choose another one."
        elif error.errno in (errno.ENOENT, errno.ENAMETOOLONG, errno.ELOOP):
            remedy = "Check the path, or choose another one."
        elif error.errno in UNSUPPORTED:
            remedy = "This file system cannot do that. Choose a folder on another one."
        else:
            remedy = "Check the disk or its mount, and run the same command again."
        if isinstance(path, BucketPath):
            remedy += f" It is written in {tempfile.gettempdir()} first, which TMPDIR can change."
        failure = WriteError(f"Cannot write {path}: {error.strerror or error}. {remedy}")
        failure.errno = error.errno
        raise failure from error


def _scratch() -> Path:
    """This process's folder for files on their way to or from a bucket."""
    if (process := os.getpid()) not in _scratches:
        # Of two threads that come at once, both use the first one's.
        _scratches.setdefault(process, _new_scratch(process))
    return _scratches[process]


def _new_scratch(process: int) -> Path:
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
        return _scratch() / xxhash.xxh3_128_hexdigest(str(path).encode())
    return path.with_name(path.name + TEMPORARY_SUFFIX)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if isinstance(path, BucketPath):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some cluster file systems have nothing to flush. A flush that failed is another matter.
        if error.errno not in UNSUPPORTED and not (error.errno == errno.EBADF and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def for_each(work: Callable[[Path], T], paths: Iterable[Path]) -> list[T]:
    """`work` for each path: side by side in a bucket, where it mostly waits for replies."""
    paths = list(paths)
    if paths and isinstance(paths[0], BucketPath):
        return side_by_side(work, paths)
    return list(map(work, paths))


def move_in(finished: Path, path: Path) -> None:
    """Make the local file `finished` the file or object `path`, whole and durably."""
    with writing(path):
        if isinstance(path, BucketPath):
            path.upload(finished)
            finished.unlink()
            return
        sync(finished)
        confirm(path)  # The flush may have taken long enough for a lease to be lost.
        finished.replace(path)
        sync(path.parent)


def publish(*paths: Path) -> None:
    """Give the finished temporary file of each path its real name."""
    for_each(lambda path: move_in(temporary_name(path), path), paths)


def drop_temporary(path: Path) -> None:
    """Remove the temporary file of `path`, unless it has become another writer's."""
    with suppress(OSError, StateError), writing(path):
        temporary_name(path).unlink()


def remove_files(folder: Path, files: Iterable[Path]) -> None:
    """Remove `files`, which lie somewhere under `folder`, in no particular order."""
    if isinstance(folder, BucketPath):
        folder.remove(cast(Iterable[BucketPath], files))
        return
    for file in files:
        file.unlink(missing_ok=True)


def remove_tree(folder: Path) -> None:
    if isinstance(folder, BucketPath):
        folder.remove()
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=_scratch()) as folder:
        yield Path(folder)


@contextmanager
def local_copy(path: Path, checksum: str | None = None) -> Iterator[Path]:
    """`path` itself, or a download of the object. What is mapped from it outlives the block."""
    if not isinstance(path, BucketPath):
        yield path
        return
    with ExitStack() as stack:
        try:
            path.download(copy := stack.enter_context(scratch_folder()) / path.name, checksum)
        except OSError as error:
            if error.errno == errno.ENOENT and error.filename is None:
                raise
            # Callers take an OSError for damage to the object, which a full disk here is not.
            raise BucketError(
                f"Cannot download {path} to {tempfile.gettempdir()}: {error.strerror}. Free some "
                "space there, or set TMPDIR to another folder."
            ) from error
        yield copy


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block succeeds."""
    try:
        with writing(path):
            yield temporary_name(path)
            publish(path)
    finally:
        drop_temporary(path)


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
    entries = [e for e in found if not e.name.endswith((LOCK_NAME, LEASE_NAME, TEMPORARY_SUFFIX))]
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

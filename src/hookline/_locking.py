"""One writer for each folder: by the system's lock where there is one, and else by a lease."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from hookline._buckets import BucketPath
from hookline._files import LEASE_NAME, LOCK_NAME, UNSUPPORTED, writing
from hookline._leases import leased, taken, writing_as

# The name under which this process holds each of its leases.
_holders: dict[Path, str] = {}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. A process that dies does not keep others out for long."""
    with ExitStack() as stack:
        is_locked = not isinstance(folder, BucketPath) and _flock(folder, stack)
        # A lease beside a lock that works is from a host on which it does not.
        if not is_locked or (folder / LEASE_NAME).exists():
            _holders[folder] = stack.enter_context(leased(folder))
            stack.callback(_holders.pop, folder, None)
        yield


def _flock(folder: Path, stack: ExitStack) -> bool:
    """Lock `folder` until `stack` closes. False if its file system has no locks."""
    path = folder / LOCK_NAME
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise taken(folder) from None
            if error.errno in (errno.ENOLCK, *UNSUPPORTED):
                return False
            raise
        # Closing is not enough: a forked child, such as a loader's worker, shares the lock.
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return True
    # The last writer removed the file as it finished, so this lock would keep nobody out.
    return _flock(folder, stack)


@contextmanager
def sharing_lock(folder: Path, broadcast: Callable[[str | None], str | None]) -> Iterator[None]:
    """Tie every rank's writes to the lease that the first holds on `folder`, if any. Collective."""
    holder = broadcast(_holders.get(folder))
    with writing_as(folder, holder) if holder and folder not in _holders else nullcontext():
        yield


def folder_locked_by(file: Path) -> Path | None:
    """The folder whose lock or lease `file` is, if it is one."""
    if file.parent.name == LEASE_NAME:
        return file.parent.parent
    return file.parent if file.name == LOCK_NAME else None


def remove_lock_file(folder: Path) -> None:
    """For a folder that will not be written again. A lease is removed as it is given back."""
    if not isinstance(folder, BucketPath):
        (folder / LOCK_NAME).unlink(missing_ok=True)

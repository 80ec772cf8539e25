"""Stopping the writes of a process that has lost its lease on a folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Each folder that this process writes under a lease, and the check that raises once it is lost.
_fences: list[tuple[str, Callable[[], None]]] = []


@contextmanager
def fenced(folder: object, check: Callable[[], None]) -> Iterator[None]:
    _fences.append(fence := (f"{folder}/", check))
    try:
        yield
    finally:
        _fences.remove(fence)


def confirm(path: object) -> None:
    """Raise if `path` lies in a folder that another writer has taken over from this one."""
    for folder, check in list(_fences):
        if f"{path}/".startswith(folder):
            check()

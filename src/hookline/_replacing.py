"""`overwrite=True`: removing what Hookline wrote in a folder, and nothing else."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from hookline._buckets import BucketPath
from hookline._files import LOCK_NAME, TEMPORARY_SUFFIX, PathLike, as_path, writing
from hookline._locking import folder_locked_by, locked, remove_lock_file
from hookline.errors import InputError

Written = Callable[[Path], list[Path]]
"""Lists the files that one kind of call has written in a folder, with the record of the call last.

Names prove nothing, so it lists none unless it has read a record that is Hookline's.
"""


def check_replaceable(
    folder: Path, what: str, written: Written, inputs: Iterable[PathLike] = ()
) -> None:
    """Refuse a folder that is being written, or holds other files or one of the call's `inputs`."""
    if not folder.is_dir():
        return
    for given in inputs:
        if folder.resolve() in ((read := as_path(given).resolve()), *read.parents):
            raise InputError(
                f"This call reads {given}, which overwriting {folder} would remove. Write {what} "
                "to another folder."
            )
    with writing(folder):
        ours = set(written(folder))
        for file in list(files_under(folder)):
            if guarded := folder_locked_by(file):
                with locked(guarded):
                    continue
            if file not in ours and not _is_unfinished(file.relative_to(folder)):
                raise InputError(
                    f"{folder} holds {str(file.relative_to(folder))!r}, which Hookline did not "
                    f"write as part of {what}, so nothing was overwritten. Move that out, or "
                    "choose another folder."
                )


def discard(folder: Path, what: str, written: Written) -> None:
    """Empty `folder`, if `check_replaceable` allows it."""
    check_replaceable(folder, what, written)
    if not folder.is_dir() or not (ours := written(folder)):
        return
    with locked(folder), writing(folder):
        # The record goes last, so that the folder is still known as ours after a kill.
        for file in ours[:-1]:
            file.unlink(missing_ok=True)
        for file in list(files_under(folder)):
            if file.name == LOCK_NAME and file.parent != folder:
                remove_lock_file(file.parent)
            elif file != ours[-1] and _is_unfinished(file.relative_to(folder)):
                file.unlink()
        remove_empty_folders(folder)
        ours[-1].unlink()


def files_under(folder: Path) -> Iterator[Path]:
    """A link counts as a file and is never followed, since what it leads to is not ours."""
    if isinstance(folder, BucketPath):
        yield from cast(Iterable[Path], folder.listing())
        return
    for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
        if entry.is_dir() and not entry.is_symlink():
            yield from files_under(entry)
        else:
            yield entry


def remove_empty_folders(folder: Path) -> None:
    """All those below `folder`, which itself stays."""
    if isinstance(folder, BucketPath):
        return
    for entry in sorted(folder.rglob("*"), reverse=True):
        with suppress(OSError):
            entry.rmdir()


def _is_unfinished(inside: Path) -> bool:
    return any(part.endswith(TEMPORARY_SUFFIX) for part in inside.parts)

"""Listing the files that a path, a folder or a glob names."""

import glob
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hookline.errors import HooklineWarning, InputError

# Operating systems and Python leave these in folders. They are skipped, as hidden files are.
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


def absolute(place: str) -> Path:
    """An absolute path with links unresolved: the link's own name gives its format and label."""
    return Path(os.path.abspath(os.path.expanduser(place)))  # noqa: PTH100, PTH111


def is_glob(place: str) -> bool:
    return any(sign in place for sign in "*?[")


def is_saved_data_set(path: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`. It is listed as if one file."""
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all(os.path.isfile(path / name) for name in names) for names in marks)  # noqa: PTH113


def find_files(
    places: Iterable[str],
    readable: Callable[[Path], bool],
    what: str,
    sift: Callable[[list[Path]], tuple[list[Path], list[Path]]] | None = None,
) -> list[Path]:
    """Each file once, in a fixed order. A folder gives its `readable` files, at any depth.

    Where a file's neighbours matter, `sift` divides a folder's files into those to read and those
    to warn of.
    """
    places = list(places)
    files: list[Path] = []
    others: list[Path] = []
    for path in (path for place in places for path in _matches(place)):
        if not path.is_dir() or is_saved_data_set(path):
            files.append(path)
        elif sift:
            taken, left = sift(list(_walk(path, frozenset())))
            files += taken
            others += left
        else:
            for file in _walk(path, frozenset()):
                (files if readable(file) else others).append(file)
    if not files:
        held = f"only other files, such as {others[0].name!r}" if others else "it is empty"
        raise InputError(f"There are no {what} in {', '.join(places)}: {held}. Check --data.")
    if others := sorted(set(others) - set(files)):
        warnings.warn(
            f"Files that are not {what} by their extension were passed over: {len(others):,}, such "
            f"as {others[0]}. To read them, name them with a glob.",
            HooklineWarning,
            stacklevel=2,
        )
    return list(dict.fromkeys(files))


def _matches(place: str) -> list[Path]:
    if place and os.path.exists(absolute(place)):  # noqa: PTH110 - Path's raises on long names
        return [absolute(place)]
    if not is_glob(place):
        raise InputError(
            f"The data {place[:200]!r} was not found. Give a file, a folder or a glob on a disk, "
            "or a hub data set as owner/name. In Python, texts may be given as {'text': [...]}."
        )
    pattern = os.path.expanduser(place)  # noqa: PTH111
    if found := glob.glob(pattern, recursive=True):  # noqa: PTH207
        return sorted(map(absolute, found))
    raise InputError(
        f"No file matches {place[:200]!r}. Check the pattern and the current folder. In Python, "
        "texts may be given as {'text': [...]}."
    )


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # A link to a parent would loop for ever.
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Make it readable.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name.casefold() in _LITTER:
            continue
        if entry.is_dir() and not is_saved_data_set(entry):
            yield from _walk(entry, ancestors | {real})
        else:
            yield entry

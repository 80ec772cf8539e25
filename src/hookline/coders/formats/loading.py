"""Finding an SAE's files, and telling their format from their names."""

import difflib
from collections.abc import Iterable
from pathlib import Path, PurePath

from hookline._console import first_few
from hookline._files import PathLike, as_path
from hookline.coders.coder import Coder
from hookline.coders.formats import (
    checkpoint,
    foreign,
    gemma_scope,
    hub,
    native,
    saelens,
    sparsify,
    state_dict,
)
from hookline.coders.formats.weights import REMEDY
from hookline.errors import DamagedFileError, InputError

_READERS = {
    native.CONFIG: native.read,
    checkpoint.MANIFEST: checkpoint.read,
    saelens.WEIGHTS: saelens.read,
    sparsify.WEIGHTS: sparsify.read,
    gemma_scope.WEIGHTS: lambda folder: gemma_scope.read(folder / gemma_scope.WEIGHTS),
}
_PARTS = (*_READERS, native.WEIGHTS, foreign.CONFIG, saelens.SCALER)


def load(source: PathLike) -> Coder:
    """Read an SAE of any known format from a folder, a file or a hub name."""
    path = as_path(source)
    if not path.exists():
        name = hub.parse(source) if isinstance(source, str) else None
        if name is None:
            raise _no_such_path(path)
        path = _fetch(name)
    if path.is_dir():
        return _read_folder(path)
    if path.name in _PARTS:
        return _read_folder(path.parent)
    if path.suffix == ".npz":
        return gemma_scope.read(path)
    if path.suffix in state_dict.SUFFIXES:
        return state_dict.read(path)
    raise InputError(
        f"{path} is not an SAE's file. Give an SAE's folder, a Gemma Scope .npz file, or a state "
        f"dict ({', '.join(state_dict.SUFFIXES)})."
    )


def _read_folder(folder: Path) -> Coder:
    names = sorted(entry.name for entry in folder.iterdir())
    for name, read in _READERS.items():
        if name in names:
            return read(folder)
    if checkpoint.RUN_RECORD in names and native.WEIGHTS not in names:
        saved = checkpoint.committed(folder / "checkpoints")
        raise InputError(
            f"{folder} holds a training run but no {native.CONFIG}. Run the command that began "
            "it again, to finish it" + (f", or load the checkpoint {saved[-1]}." if saved else ".")
        )
    if "probe.json" in names:
        raise InputError(f"{folder} holds a probe, not an SAE. Give an SAE's folder.")
    if native.WEIGHTS in names:
        raise DamagedFileError(f"{folder / native.CONFIG} is missing. {REMEDY}")
    if foreign.CONFIG in names:
        raise DamagedFileError(
            f"{folder} has a {foreign.CONFIG}, but its {saelens.WEIGHTS} (SAELens) or "
            f"{sparsify.WEIGHTS} (sparsify) is missing. {REMEDY}"
        )
    dicts = [name for name in names if name.endswith(state_dict.SUFFIXES)]
    if len(dicts) == 1:
        return state_dict.read(folder / dicts[0])
    below = [*folder.glob("*/*"), *folder.glob("*/*/*"), *folder.glob("*/*/*/*")]
    raise _no_sae(str(folder), [*_holders(below), *(str(folder / name) for name in dicts)])


def _fetch(name: hub.HubName) -> Path:
    inside = name.inside
    folder = inside.parent if inside.name in _PARTS else inside
    wanted = [inside, *(folder / part for part in _PARTS), folder.parent / sparsify.RUN]
    path = hub.download(name, wanted) / inside
    if not path.is_file() and not any((path / part).exists() for part in _PARTS):
        files = [PurePath(name.repository, file) for file in hub.list_files(name)]
        asked, choices = str(PurePath(name.repository, inside)), _holders(files)
        raise _no_sae(asked, [c for c in choices if c.startswith(asked)] or choices)
    return path


def _holders(files: Iterable[PurePath]) -> list[str]:
    return sorted({str(file.parent) for file in files if file.name in _READERS})


def _no_sae(place: str, choices: list[str]) -> InputError:
    if choices:
        return InputError(f"{place} is not one SAE. Choose from: {first_few(choices, 5, str)}.")
    return InputError(
        f"{place} holds no SAE: it has none of {', '.join(_READERS)}. Give the folder that "
        "`hookline train` or another library saved."
    )


def _no_such_path(path: Path) -> InputError:
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    close = difflib.get_close_matches(path.name, siblings, n=1)
    return InputError(
        f"There is no file or folder {path}. "
        + (f"Did you mean {path.with_name(close[0])}? " if close else "")
        + "Give an SAE's folder, or a hub name such as owner/repository/subfolder."
    )

"""Finding a coder's files, and telling their format from their names."""

import difflib
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath, PurePosixPath
from typing import BinaryIO, cast, get_args

from hookline._arguments import check_choice
from hookline._console import first_few
from hookline._files import PathLike, as_path
from hookline.coders.coder import Coder
from hookline.coders.formats import (
    checkpoint,
    circuit_tracer,
    dictionary_learning,
    foreign,
    gemma_scope,
    hub,
    llama_scope,
    native,
    releases,
    runs,
    saelens,
    sets,
    sparsify,
    state_dict,
)
from hookline.coders.formats.contents import path_of, read_content
from hookline.coders.formats.files import numbered
from hookline.coders.formats.weights import REMEDY
from hookline.coders.normalising import Normalise
from hookline.errors import DamagedFileError, InputError

_READERS: dict[str, Callable[[Path], Coder | list[Coder]]] = {
    native.CONFIG: native.read,
    sets.CONFIG: sets.read,
    checkpoint.MANIFEST: checkpoint.read,
    saelens.WEIGHTS: saelens.read,
    sparsify.WEIGHTS: sparsify.read,
    gemma_scope.WEIGHTS: lambda folder: gemma_scope.read(folder / gemma_scope.WEIGHTS),
}
"""A file that shows a folder's format -> the reader of that folder."""
_PARTS = (*_READERS, *native.FILES, foreign.CONFIG, saelens.SCALER)
_SINGLE_FILES = (gemma_scope.WEIGHTS_2, dictionary_learning.WEIGHTS, llama_scope.WEIGHTS)
"""Names that a published format uses, but that a file of any other may have too."""
_MARKS = (*_READERS, *_SINGLE_FILES, circuit_tracer.CONFIG, gemma_scope.LAYER.format(0))
_GEMMA_LAYERS = numbered(gemma_scope.LAYER)
_OF_MANY = (*_GEMMA_LAYERS, *numbered(circuit_tracer.ENCODER), *numbered(circuit_tracer.DECODER))
"""Files that mean nothing without the other layers'."""


def load(
    source: PathLike | BinaryIO, normalise: str | None = None, *, one_file: bool = False
) -> Coder | list[Coder]:
    """Read a coder, or a set's layers, from a folder, a file, an open file or a hub name.

    With `one_file`, a file holds the whole SAE, even if it is named as part of a folder's.
    """
    if normalise is None:
        return _read(source, one_file)
    check_choice("normalise", normalise, ["none", *get_args(Normalise)])
    with warnings.catch_warnings(action="ignore", category=saelens.UnknownCentringWarning):
        found = _read(source, one_file)
    how = None if normalise == "none" else normalise
    if isinstance(found, Coder) and found.config.kind == "SAE":
        found.config = found.config.model_copy(update={"normalise": how})
    elif how:
        raise InputError(f"normalise is for SAEs, and {source} is not one. Leave it out.")
    return found


def _read(source: PathLike | BinaryIO, one_file: bool) -> Coder | list[Coder]:
    if hasattr(source, "read"):
        return _read_weights(cast(BinaryIO, source))
    path = as_path(source)
    if one_file and path.is_file():
        return _read_weights(path)
    if any(map(path.match, _OF_MANY)):
        raise InputError(f"{path} is one part of a coder of many layers. Give its folder.")
    if not path.exists():
        name = hub.parse(source) if isinstance(source, str) else None
        if name is None:
            raise _no_such_path(path)
        path = _fetch(name)
    if path.is_dir():
        return _read_folder(path)
    if path.name in _PARTS:
        return _read_folder(path.parent)
    if path.suffix in (".yaml", ".yml"):
        return circuit_tracer.read(path.parent, path.name)
    if path.suffix == ".npz":
        return gemma_scope.read(path)
    if path.suffix in state_dict.SUFFIXES:
        return _read_weights(path)
    raise InputError(
        f"{path} is not an SAE's file, or another coder's. Give a coder's folder, a Gemma Scope "
        f".npz file, circuit-tracer's .yaml, or a state dict ({', '.join(state_dict.SUFFIXES)})."
    )


def _folder_of(path: PurePath, parts: Iterable[str]) -> PurePath:
    """The coder's folder if `path` is one of its `parts`, and otherwise `path`."""
    return next((path.parents[part.count("/")] for part in parts if path.match(part)), path)


def _read_weights(source: Path | BinaryIO) -> Coder:
    content, path = read_content(source), path_of(source)
    if not state_dict.recognises(content):
        if config := dictionary_learning.config_of(path):
            return dictionary_learning.read(content, path, config)
        if path.name == gemma_scope.WEIGHTS_2:
            return gemma_scope.read_second(content, path)
        if path.absolute().match(llama_scope.WEIGHTS):
            return llama_scope.read(content, path)
        if circuit_tracer.is_layer(path) and "W_enc" in content:
            return circuit_tracer.read_layer(path)
        if read := releases.reader_of(content, path):
            return read(content, path)
    return state_dict.parse(content, path)


def _read_folder(folder: Path) -> Coder | list[Coder]:
    names = sorted(entry.name for entry in folder.iterdir())
    for name, read in _READERS.items():
        if name in names:
            return read(folder)
    if sets.RUNS_MARK in names:
        raise InputError(
            f"{folder} holds a set of transcoders whose training has not finished. Run the "
            "command that began it again, and it will go on. Each finished layer loads from its "
            "own folder."
        )
    if runs.layers_in(folder):
        return runs.read(folder)
    if circuit_tracer.is_in(folder):
        return circuit_tracer.read(folder)
    if any(PurePath(name).match(pattern) for name in names for pattern in _GEMMA_LAYERS):
        return gemma_scope.read_layers(folder)
    if checkpoint.RUN_RECORD in names and native.WEIGHTS not in names:
        saved = checkpoint.committed(folder / "checkpoints")
        raise InputError(
            f"{folder} holds a training run but no finished coder. Run the command that began "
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
    if (folder / llama_scope.WEIGHTS).exists() and (llama_scope.CONFIG in names or not dicts):
        return _read_weights(folder / llama_scope.WEIGHTS)
    dicts = [name for name in dicts if name in _SINGLE_FILES] or dicts
    if len(dicts) == 1:
        return _read_weights(folder / dicts[0])
    below = [*folder.glob("*/*"), *folder.glob("*/*/*"), *folder.glob("*/*/*/*")]
    raise _no_sae(str(folder), [*_holders(below), *(str(folder / name) for name in dicts)])


def _fetch(name: hub.HubName) -> Path:
    """Fetch a coder's files. If they turn out to list a set's layers, fetch those too."""
    inside = name.inside
    folder = _folder_of(inside, (*_PARTS, llama_scope.WEIGHTS, circuit_tracer.CONFIG))
    configs = [place / foreign.COMMON_CONFIG for place in (folder, *folder.parents[:2])]
    configs.append(
        (folder.parent if circuit_tracer.is_layer(folder) else folder) / circuit_tracer.CONFIG
    )
    parts = (*_PARTS, *_SINGLE_FILES, llama_scope.CONFIG)
    wanted = [inside, *(folder / part for part in parts), *configs]
    name = name._replace(inside=PurePosixPath(folder))
    root = hub.download(name, wanted, _GEMMA_LAYERS)
    here, path = root / folder, root / inside
    if not here.is_file() and (
        layers := [*sets.members(here), *runs.members(here), *circuit_tracer.members(here)]
    ):
        hub.download(name, [], layers)
    found = any((path / part).exists() for part in (*parts, *_MARKS))
    if not (found or path.is_file() or runs.layers_in(path) or circuit_tracer.is_in(path)):
        files = [PurePath(name.repository, file) for file in hub.list_files(name)]
        asked, choices = str(PurePath(name.repository, inside)), _holders(files)
        raise _no_sae(asked, [c for c in choices if c.startswith(asked)] or choices)
    return path


def _holders(files: Iterable[PurePath]) -> list[str]:
    """The folders and the single files that look like coders."""
    single = (*releases.FILES, circuit_tracer.LAYER.format(0))
    found = (file for file in files if any(map(file.match, (*_MARKS, *single))))
    return sorted({str(_folder_of(file, _MARKS)) for file in found})


def _no_sae(place: str, choices: list[str]) -> InputError:
    if choices:
        return InputError(
            f"{place} is not one SAE or other coder. Choose from: {first_few(choices, 5, str)}."
        )
    return InputError(
        f"{place} holds no SAE or other coder: it has none of {', '.join(_MARKS)}. Give the "
        "folder that `hookline train` or another library saved."
    )


def _no_such_path(path: Path) -> InputError:
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    close = difflib.get_close_matches(path.name, siblings, n=1)
    return InputError(
        f"There is no file or folder {path}. "
        + (f"Did you mean {path.with_name(close[0])}? " if close else "")
        + "Give a coder's folder, or a hub name such as owner/repository/subfolder."
    )

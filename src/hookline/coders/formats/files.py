"""Reading and writing weights: a config file and its safetensors files, replaced together."""

import os
import re
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pydantic
import safetensors.torch
from torch import Tensor

from hookline._buckets import BucketPath
from hookline._files import (
    TEMPORARY_SUFFIX,
    check_folder,
    claim_folder,
    local_copy,
    move_in,
    scratch_folder,
    sync,
    writing,
)
from hookline._sealed import file_checksum
from hookline.errors import DamagedFileError, InputError

WEIGHTS = "weights.safetensors"
"""The name is fixed, so no config can point outside its folder."""


class Seal(pydantic.BaseModel, frozen=True, extra="forbid"):
    """What a config records of its weights file."""

    bytes: int
    checksum: str

    @classmethod
    def of(cls, path: Path) -> "Seal":
        return cls(bytes=path.stat().st_size, checksum=file_checksum(path))


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> Seal:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(plain, path, metadata)
    except safetensors.SafetensorError as error:
        if found := re.search(r"(?:os error|code:) (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise
    # safetensors makes files that only their owner can read, whatever the umask. A file system
    # that refuses this gives every file the same mode anyway.
    with suppress(OSError):
        path.chmod(path.parent.stat().st_mode & 0o666)
    return Seal.of(path)


def read_tensors(path: Path, remedy: str, seal: Seal | None = None) -> dict[str, Tensor]:
    with mapped_tensors(path, remedy, seal) as tensors:
        # The tensors are mapped from the file. Copy them, so that they survive its replacement.
        return {name: tensor.clone() for name, tensor in tensors.items()}


@contextmanager
def mapped_tensors(path: Path, remedy: str, seal: Seal | None) -> Iterator[dict[str, Tensor]]:
    try:
        with local_copy(path, seal.checksum if seal else None) as local:
            size = local.stat().st_size
            if seal is not None and size != seal.bytes:
                raise DamagedFileError(
                    f"{path} has {size:,} bytes where {seal.bytes:,} were written. {remedy}"
                )
            if seal is not None and file_checksum(local) != seal.checksum:
                raise DamagedFileError(
                    f"{path} does not match its checksum: it was changed or replaced after it was "
                    f"written. {remedy}"
                )
            yield safetensors.torch.load_file(local)
    except OSError as error:
        raise DamagedFileError(
            f"Cannot read {path}: {error.strerror or error}. {remedy}"
        ) from error
    except safetensors.SafetensorError as error:
        raise DamagedFileError(f"{path} is cut short or damaged ({error}). {remedy}") from error


def check_shapes(
    tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], path: Path, remedy: str
) -> None:
    """Raise unless `tensors` has exactly these names and shapes, all in floating point."""
    problems = [f"it lacks {name}" for name in shapes if name not in tensors]
    for name, tensor in tensors.items():
        if name not in shapes:
            problems.append(f"it has a tensor {name} that Hookline has no place for")
        elif tensor.shape != shapes[name]:
            problems.append(f"{name} has shape {tuple(tensor.shape)}, not {shapes[name]}")
        elif not tensor.is_floating_point() or tensor.itemsize < 2:
            problems.append(f"{name} is {tensor.dtype}, not floating point of 16 bits or more")
    if problems:
        raise DamagedFileError(f"{path} is inconsistent: {'; '.join(problems[:3])}. {remedy}")


@contextmanager
def saving(
    folder: Path, config: str, weights: str | tuple[str, ...], what: str, *, overwrite: bool
) -> Iterator[Path]:
    """Yield a draft folder, whose files then move to `folder`, with `config` last.

    `weights` names the other file, or has patterns for a set's many. `folder` must be new, empty,
    or hold such files already. Replacing different ones needs `overwrite`.
    """
    patterns = (weights,) if isinstance(weights, str) else weights
    present, is_whole = _matching(folder, patterns), (folder / config).exists()
    # One name does not show whose folder it is: several libraries call their config cfg.json, and
    # SAEs and probes both use weights.safetensors. Weights with no other JSON beside them are ours
    # all the same, left by a crash before the config was moved in.
    is_alone = all(file.name in present for file in folder.glob("*.json"))
    ours = bool(present) and (is_whole or is_alone)
    claim_folder(folder, what, lambda entry: ours)
    present = [config, *present] if is_whole else present
    with _draft(folder) as draft:
        yield draft
        written = [*_matching(draft, patterns), config]
        surplus = [name for name in present if name not in written]
        if surplus and not is_whole:
            # Without a config, nothing shows that these files are an earlier set's.
            check_folder(folder, what)
        changed = surplus or [name for name in present if _differ(draft / name, folder / name)]
        if changed and not overwrite:
            raise InputError(
                f"{folder} already holds a different {changed[0]}, so {what} was not written "
                "there. Choose a new folder, or replace it with overwrite=True (--overwrite)."
            )
        for name in written:
            sync(draft / name)
        # Remove the old configs first, so that a crash cannot leave one beside the new weights.
        for name in present if changed else ():
            if name in surplus or not name.endswith(".safetensors"):
                (folder / name).unlink(missing_ok=True)
        for emptied in {(folder / name).parent for name in surplus}:
            with suppress(OSError):
                emptied.rmdir()
        for name in written:
            (folder / name).parent.mkdir(exist_ok=True)
            move_in(draft / name, folder / name)


def _differ(new: Path, old: Path) -> bool:
    return (checksum := file_checksum(new)) != file_checksum(old, checksum)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    """In the order of the patterns, and leaving out other processes' drafts."""
    found = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
    names = (str(file.relative_to(folder)) for file in found)
    return [name for name in names if TEMPORARY_SUFFIX not in name]


def numbered(name: str) -> tuple[str, ...]:
    """Patterns for `name` with a layer's number for its `{}`. A `*` would match far more."""
    return tuple(name.format("[0-9]" * digits) for digits in (1, 2, 3))


def layer_files(folder: Path, name: str, count: int | None = None) -> list[Path]:
    """The file of each layer from 0 on. There are `count`, or as many as the folder holds."""
    count = count or max(1, len(_matching(folder, numbered(name))))
    for path in (paths := [folder / name.format(layer) for layer in range(count)]):
        if not path.exists():
            raise DamagedFileError(
                f"{path} is missing, and a set needs every layer. Restore it from a copy, or "
                "download it again."
            )
    return paths


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    if isinstance(folder, BucketPath):
        with writing(folder), scratch_folder() as draft:
            yield draft
        return
    # Several processes may save the same weights at once, so each has a draft folder of its own.
    prefix = f"draft-{socket.gethostname()}-"
    for earlier in folder.glob(f"{prefix}*{TEMPORARY_SUFFIX}"):
        process = earlier.name.removeprefix(prefix).removesuffix(TEMPORARY_SUFFIX)
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(earlier, ignore_errors=True)
    draft = folder / f"{prefix}{os.getpid()}{TEMPORARY_SUFFIX}"
    try:
        with writing(folder):
            draft.mkdir(parents=True, exist_ok=True)
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)

"""Hookline's format for a set of transcoders: a folder for each, and a list that commits them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pydantic

from hookline._sealed import file_checksum, read_sealed, write_sealed
from hookline.coders.coder import Coder
from hookline.coders.formats import native
from hookline.coders.formats.files import numbered
from hookline.coders.formats.weights import REMEDY
from hookline.errors import DamagedFileError

CONFIG = "transcoders.json"
VERSION = 1
RUNS_MARK = ".hookline-transcoders"
"""Marks a folder in which each layer is a training run of its own."""
FILES = tuple(
    one for name in (*native.FILES, native.CONFIG) for one in numbered(f"layer_{{}}/{name}")
)


class _Manifest(pydantic.BaseModel, frozen=True, extra="forbid"):
    format: Literal["hookline-transcoders"] = "hookline-transcoders"
    version: Literal[1] = 1
    layers: list[str] = pydantic.Field(min_length=1)
    """The checksum of each layer's config file, which in turn seals its weights."""


def layer_folder(folder: Path, layer: int) -> Path:
    return folder / f"layer_{layer}"


def members(folder: Path) -> tuple[str, ...]:
    """Patterns for the files that `read` needs besides the list."""
    return FILES if (folder / CONFIG).exists() else ()


def write(layers: Sequence[Coder], folder: Path) -> None:
    for number, layer in enumerate(layers):
        layer_folder(folder, number).mkdir()
        native.write(layer, layer_folder(folder, number))
    describe(folder, len(layers))


def describe(folder: Path, n_layers: int) -> None:
    """Make a set of the layers that are in `folder`."""
    configs = [layer_folder(folder, number) / native.CONFIG for number in range(n_layers)]
    write_sealed(folder / CONFIG, _Manifest(layers=list(map(file_checksum, configs))))


def is_described(folder: Path) -> bool:
    """Whether `folder` has an intact list of layers."""
    try:
        read_sealed(folder / CONFIG, _Manifest, version=VERSION, remedy="")
    except DamagedFileError:
        return False
    return True


def sealed_layers(folder: Path, remedy: str = REMEDY) -> int:
    """How many layers the set has, once each one's config is known to be the one listed."""
    manifest = read_sealed(folder / CONFIG, _Manifest, version=VERSION, remedy=remedy)
    for number, checksum in enumerate(manifest.layers):
        native.manifest_in(own := layer_folder(folder, number), remedy)
        if file_checksum(own / native.CONFIG) != checksum:
            raise DamagedFileError(f"{own} was replaced after the set was written. {remedy}")
    return len(manifest.layers)


def read(folder: Path, remedy: str = REMEDY, *, mapped: bool = False) -> list[Coder]:
    places = [layer_folder(folder, number) for number in range(sealed_layers(folder, remedy))]
    return [native.read(own, remedy, mapped=mapped) for own in places]

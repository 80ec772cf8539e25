"""Hookline's own format: a checksummed config with provenance, and the state dict."""

from pathlib import Path
from typing import Literal

import pydantic

from hookline._sealed import read_sealed, write_sealed
from hookline.coders.coder import Coder
from hookline.coders.config import AnyConfig, CoderConfig, Provenance
from hookline.coders.formats import label_files
from hookline.coders.formats.files import WEIGHTS, Seal, mapped_tensors, write_tensors
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.errors import DamagedFileError

CONFIG = "sae.json"
VERSION = 3
FILES = (WEIGHTS, label_files.NAME)
"""Besides the config."""


class _Manifest(pydantic.BaseModel, frozen=True, extra="forbid"):
    format: Literal["hookline-sae"] = "hookline-sae"
    version: Literal[1, 2, 3]
    config: AnyConfig
    provenance: Provenance
    weights: Seal


def write(sae: Coder, folder: Path) -> None:
    seal = write_tensors(folder / WEIGHTS, sae.state_dict())
    label_files.write(sae.labels, folder, seal)
    describe(folder, sae.config, sae.provenance, seal)


def describe(folder: Path, config: CoderConfig, provenance: Provenance, weights: Seal) -> None:
    # The lowest version that can hold it, so that older releases open whatever they understand.
    version = 2 if config.normalise or provenance.pool else 1
    version = version if config.kind == "SAE" else 3
    fields = {"version": version, "config": config, "provenance": provenance, "weights": weights}
    write_sealed(folder / CONFIG, _Manifest.model_validate(fields))


def manifest_in(folder: Path, remedy: str = REMEDY) -> _Manifest:
    return read_sealed(folder / CONFIG, _Manifest, version=VERSION, remedy=remedy)


def is_described(folder: Path) -> bool:
    """Whether `folder` has an intact config of ours."""
    try:
        manifest_in(folder)
    except DamagedFileError:
        return False
    return True


def read(folder: Path, remedy: str = REMEDY, *, mapped: bool = False) -> Coder:
    """With `mapped` the weights stay in the file, and take memory only as the system's cache."""
    manifest, path = manifest_in(folder, remedy), folder / WEIGHTS
    with mapped_tensors(path, remedy, manifest.weights) as weights:
        if mapped:
            coder = Coder.from_weights(manifest.config, weights, manifest.provenance)
        else:
            copies = {name: tensor.clone() for name, tensor in weights.items()}
            coder = assemble(manifest.config, copies, path, manifest.provenance)
    label_files.read_into(coder.labels, folder, manifest.weights)
    return coder

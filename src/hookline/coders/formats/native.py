"""Hookline's own format: a checksummed config with provenance, and the state dict."""

from pathlib import Path
from typing import Literal

import pydantic

from hookline._sealed import read_sealed, write_sealed
from hookline.coders.config import Provenance, SparseAutoencoderConfig
from hookline.coders.formats.files import WEIGHTS, Seal, read_tensors, write_tensors
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.coders.model import SparseAutoencoder

CONFIG = "sae.json"
VERSION = 1


class _Manifest(pydantic.BaseModel, frozen=True, extra="forbid"):
    format: Literal["hookline-sae"] = "hookline-sae"
    version: Literal[1] = 1
    config: SparseAutoencoderConfig
    provenance: Provenance
    weights: Seal


def write(sae: SparseAutoencoder, folder: Path) -> None:
    seal = write_tensors(folder / WEIGHTS, sae.state_dict())
    manifest = _Manifest(config=sae.config, provenance=sae.provenance, weights=seal)
    write_sealed(folder / CONFIG, manifest)


def read(folder: Path, remedy: str = REMEDY) -> SparseAutoencoder:
    manifest = read_sealed(folder / CONFIG, _Manifest, version=VERSION, remedy=remedy)
    weights = read_tensors(folder / WEIGHTS, remedy, manifest.weights)
    return assemble(manifest.config, weights, folder / WEIGHTS, manifest.provenance)

"""A set of transcoders as sparsify's trainer leaves one: a folder each, listed in config.json.

SAELens has no format for a set, so its folders are listed in the same way.
"""

import glob
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from hookline.coders.coder import Coder
from hookline.coders.formats import foreign, saelens, sparsify
from hookline.coders.formats.weights import REMEDY
from hookline.errors import DamagedFileError, InputError
from hookline.hooks.sites import short_name
from hookline.models.names import hookpoint_of_site

CONFIG = foreign.COMMON_CONFIG


def files_with(weights: str) -> tuple[str, ...]:
    return f"*/{weights}", f"*/{foreign.CONFIG}"


def layers_in(folder: Path) -> list[str]:
    """The folders of the transcoders of the run in `folder`, if it is one, in the model's order."""
    run = sparsify.run_in(folder)
    if not run.has_transcoders or len(run.init_seeds) > 1:
        return []
    return sorted(run.hookpoints, key=_numbers_in)


def members(folder: Path) -> list[str]:
    """Patterns for the files that `read` needs besides the config."""
    names = (foreign.CONFIG, sparsify.WEIGHTS, saelens.WEIGHTS)
    return [f"{glob.escape(layer)}/{name}" for layer in layers_in(folder) for name in names]


def read(folder: Path) -> list[Coder]:
    layers = []
    for own in (folder / name for name in layers_in(folder)):
        if not own.is_dir():
            raise DamagedFileError(
                f"{folder / CONFIG} lists {own.name}, which is missing. {REMEDY} To use only some "
                "layers, load each one's folder."
            )
        layers.append((saelens if (own / saelens.WEIGHTS).exists() else sparsify).read(own))
        if layers[-1].config.kind != "transcoder":
            raise InputError(f"{own} is not a transcoder, so it is in no set. Load it by itself.")
    return layers


def write(write_one: Callable[[Coder, Path], None], layers: Sequence[Coder], folder: Path) -> None:
    names = [_hookpoint(layer) for layer in layers]
    numbers = [_numbers_in(name or "") for name in names]
    if None in names or len(set(names)) < len(names) or numbers != sorted(numbers):
        names = [f"layer_{number}" for number in range(len(layers))]
    for name, layer in zip(names, layers, strict=True):
        (folder / str(name)).mkdir()
        write_one(layer, folder / str(name))
    run = {"model": layers[0].provenance.model, "hookpoints": names, "sae": {"transcode": True}}
    (folder / CONFIG).write_text(json.dumps(run, indent=1))


def _numbers_in(name: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", name)))


def _hookpoint(layer: Coder) -> str | None:
    """To sparsify a folder's name is a module, whose input is read and whose output is written."""
    module = short_name(layer.writes[0] or "")
    return hookpoint_of_site(module) if layer.reads[0] == f"{module}:input" else None

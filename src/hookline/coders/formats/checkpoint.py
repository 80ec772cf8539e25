"""A training run's checkpoint: its layout, and reading it as a coder.

`checkpoint.json` seals one part for each rank. A part has that rank's share of the latents, in
training's units, under names that start with the component's number.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import pydantic
import torch
from torch import Tensor

from hookline._sealed import read_json, read_sealed
from hookline.coders.coder import Coder
from hookline.coders.config import Provenance, SparseAutoencoderConfig
from hookline.coders.formats.files import Seal, mapped_tensors
from hookline.coders.formats.weights import assemble
from hookline.errors import DamagedFileError

VERSION = 2
MANIFEST, RUN_RECORD = "checkpoint.json", "training.json"
_REMEDY = "Load the checkpoint before it, or restore this one from a copy."


class Manifest(pydantic.BaseModel, frozen=True, extra="forbid"):
    version: Literal[1, 2] = 2
    recipe_checksum: str
    position: Any
    parts: list[Seal] = pydantic.Field(min_length=1)
    # Version 1 has these only in the run's record.
    config: SparseAutoencoderConfig | None = None
    provenance: Provenance | None = None


class _Trained(pydantic.BaseModel):
    config: SparseAutoencoderConfig
    provenance: Provenance


class _Record(pydantic.BaseModel):
    recipe: _Trained


def share_of(total: int, rank: int, ranks: int) -> slice:
    return slice(total * rank // ranks, total * (rank + 1) // ranks)


def part_name(rank: int) -> str:
    return f"part-{rank}.safetensors"


def committed(folder: Path) -> list[Path]:
    """The checkpoints in a run's `checkpoints` folder, oldest first."""
    return sorted(path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))


@contextmanager
def open_part(path: Path, seal: Seal, remedy: str) -> Iterator[list[dict[str, Tensor]]]:
    """Each component's tensors, under their present names."""
    with mapped_tensors(path, remedy, seal) as part:
        components: dict[int, dict[str, Tensor]] = {}
        for name, tensor in part.items():
            component, _, name = name.partition(".")
            own = components.setdefault(int(component), {})
            # Version 1 has one set of units, for the inputs and the targets.
            for group in ("inputs", "targets", "whitening"):
                own[name.replace("scaling", group)] = tensor
        yield [components[number] for number in sorted(components)]


def folded(state: Mapping[str, Tensor], subtract_bias: bool) -> dict[str, Tensor]:
    """The state dict, for raw activations, of some latents that are in training's units."""
    scale, encoder = state["targets.scale"], state["encoder.value"]
    # The whitening is symmetric, so applying it to the encoder's rows folds it in.
    encoder = encoder.addmm(
        encoder @ state["whitening.axes"], state["whitening.shrinkage"], alpha=-1
    )
    encoder *= scale / state["inputs.scale"]
    tied_bias = state["targets.mean"] + scale * state["decoder_bias.value"]
    shift = (tied_bias if subtract_bias else 0) - state["inputs.mean"]
    weights = {
        "tied_bias": tied_bias,
        "encoder.weight": encoder,
        "encoder.bias": scale * state["bias.value"] + encoder @ shift,
        "decoder.weight": state["decoder.value"].T * state.get("lengths", 1),
    }
    if "threshold.value" in state:
        weights["threshold"] = scale * state["threshold.value"]
    return weights


def read(folder: Path) -> Coder:
    manifest = read_sealed(folder / MANIFEST, Manifest, version=VERSION, remedy=_REMEDY)
    config, provenance = manifest.config, manifest.provenance
    if config is None:
        remedy = "Load this checkpoint from inside its run's folder."
        trained = read_json(folder.resolve().parent.parent / RUN_RECORD, _Record, remedy).recipe
        config, provenance = trained.config, trained.provenance
    shares = []
    for rank, seal in enumerate(manifest.parts):
        with open_part(folder / part_name(rank), seal, _REMEDY) as components:
            try:
                shares.append([folded(state, config.subtract_bias) for state in components])
            except KeyError as missing:
                raise DamagedFileError(f"{folder} lacks {missing}. {_REMEDY}") from None
    weights = {}
    for name in shares[0][0]:
        parts = [torch.stack([component[name] for component in share]) for share in shares]
        axis = 1 if name == "encoder.weight" else -1
        whole = parts[0] if name == "tied_bias" else torch.cat(parts, axis)
        weights[name] = whole[0] if config.n_components is None else whole
    return assemble(config, weights, folder, provenance)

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

from hookline._buckets import BucketPath
from hookline._sealed import read_json, read_sealed
from hookline.coders.coder import Coder
from hookline.coders.config import AnyConfig, Provenance
from hookline.coders.formats.files import Seal, mapped_tensors
from hookline.coders.formats.weights import assemble
from hookline.errors import DamagedFileError

VERSION = 2
MANIFEST, RUN_RECORD = "checkpoint.json", "training.json"
ON_EVERY_RANK = ("tied_bias", "skip.weight")
"""The tensors of a state dict that belong to no latent."""
_REMEDY = "Load the checkpoint before it, or restore this one from a copy."


class Layer(pydantic.BaseModel, frozen=True):
    config: AnyConfig
    provenance: Provenance


class Manifest(pydantic.BaseModel, frozen=True, extra="forbid"):
    version: Literal[1, 2] = 2
    recipe_checksum: str
    position: Any
    parts: list[Seal] = pydantic.Field(min_length=1)
    # Version 1 has these only in the run's record.
    config: AnyConfig | None = None
    provenance: Provenance | None = None
    later: tuple[Layer, ...] = ()
    """A cross-layer transcoder's other layers, whose tensors are numbered as components are."""


class _Record(pydantic.BaseModel):
    recipe: Layer


def share_of(total: int, rank: int, ranks: int) -> slice:
    return slice(total * rank // ranks, total * (rank + 1) // ranks)


def part_name(rank: int) -> str:
    return f"part-{rank}.safetensors"


def committed(folder: Path) -> list[Path]:
    """The checkpoints in a run's `checkpoints` folder, oldest first."""
    found = sorted(path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    # A bucket has no drafts under other names: a checkpoint is one until it has its manifest.
    return [one for one in found if not isinstance(one, BucketPath) or (one / MANIFEST).is_file()]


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


def scales_of(state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """What training's activations are multiplied by, and each column of its decoder.

    Where the written sites have one scale, that all goes into the activations.
    """
    scale, own = state["targets.scale"], state["targets.mean"]
    columns = torch.cat([scale.expand_as(own), state.get("later_scales", own[:0])])
    return scale.mean(), columns / scale.mean()


def folded(state: Mapping[str, Tensor], subtract_bias: bool) -> dict[str, Tensor]:
    """The state dict, for raw activations, of some latents that are in training's units."""

    def reading_raw(matrix: Tensor, gain: Tensor) -> Tensor:
        # The whitening is symmetric, so applying it to the matrix's rows folds it in.
        along = matrix @ state["whitening.axes"]
        whitening = matrix.addmm(along, state["whitening.shrinkage"], alpha=-1)
        return whitening.mul_(gain / state["inputs.scale"])

    (gain, columns), weights = scales_of(state), {}
    encoder = reading_raw(state["encoder.value"], gain)
    bias = state["targets.mean"] + state["targets.scale"] * state["decoder_bias.value"]
    if "skip.value" in state:
        weights["skip.weight"] = reading_raw(state["skip.value"], gain)
        bias -= weights["skip.weight"] @ state["inputs.mean"]
    shift = (bias if subtract_bias else 0) - state["inputs.mean"]
    if "threshold.value" in state:
        weights["threshold"] = gain * state["threshold.value"]
    return weights | {
        "tied_bias": torch.nn.functional.pad(bias, (0, len(columns) - len(bias))),
        "encoder.weight": encoder,
        "encoder.bias": gain * state["bias.value"] + encoder @ shift,
        "decoder.weight": (state["decoder.value"].T * columns[:, None]).mul_(
            state.get("lengths", 1)
        ),
    }


def read(folder: Path) -> Coder | list[Coder]:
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
    if not manifest.later:
        return assemble(config, _whole(shares, config.n_components), folder, provenance)
    layers = [(config, provenance), *((one.config, one.provenance) for one in manifest.later)]
    return [
        assemble(own, _whole([share[number:][:1] for share in shares], None), folder, origin)
        for number, (own, origin) in enumerate(layers)
    ]


def _whole(shares: list[list[dict[str, Tensor]]], n_components: int | None) -> dict[str, Tensor]:
    """One state dict, from each rank's for each component."""
    weights = {}
    for name in shares[0][0]:
        parts = [torch.stack([component[name] for component in share]) for share in shares]
        axis = 1 if name == "encoder.weight" else -1
        whole = parts[0] if name in ON_EVERY_RANK else torch.cat(parts, axis)
        weights[name] = whole[0] if n_components is None else whole
    return weights

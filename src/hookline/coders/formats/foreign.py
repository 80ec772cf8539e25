"""What the readers and writers of other libraries' files share."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import torch
from torch import Tensor

from hookline._files import local_copy
from hookline.coders.coder import Coder
from hookline.coders.config import (
    CoderConfig,
    Provenance,
    SparseAutoencoderConfig,
    TranscoderConfig,
)
from hookline.coders.formats.files import check_shapes, write_tensors
from hookline.coders.formats.weights import REMEDY, shapes_of
from hookline.errors import DamagedFileError, InputError

Names = Mapping[str, str]
"""A library's name for a tensor -> ours. Its `W_enc` and `W_dec` are the transposes of ours."""

CONFIG, COMMON_CONFIG = "cfg.json", "config.json"
LINEAR = {name: name for name in ("encoder.weight", "encoder.bias", "decoder.weight")}
"""The names that two `nn.Linear` layers have, which are also ours."""
_TRANSPOSED = ("W_enc", "W_dec")
_PROVENANCE = "hookline_provenance"


def make_config(path: Path, *sizes: int | None, **options: Any) -> CoderConfig:
    kind = TranscoderConfig if "n_output_features" in options else SparseAutoencoderConfig
    try:
        return kind(*sizes, **options)
    except InputError as error:
        raise DamagedFileError(f"{path} is inconsistent. {error} {REMEDY}") from None


def unsupported(path: Path, what: str, remedy: str) -> InputError:
    return InputError(f"{path} describes {what}, which Hookline cannot represent. {remedy}")


def in_path(pattern: str, path: Path) -> re.Match[str] | None:
    """Search the absolute path, less any folder that `..` leaves.

    Links are not followed, because in the hub's cache a link leads to a file with no name.
    """
    return re.search(pattern, Path(os.path.normpath(str(path.absolute()))).as_posix())


def matrix_shape(tensors: Mapping[str, Tensor], name: str, path: Path) -> torch.Size:
    if name not in tensors or tensors[name].ndim != 2:
        raise DamagedFileError(f"{path} lacks the matrix {name}. {REMEDY}")
    return tensors[name].shape


def widened(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make the weights at least float32, in place. Arithmetic in 16 bits would round them."""
    for name, tensor in weights.items():
        weights[name] = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return weights


def fold_input_scale(weights: dict[str, Tensor], scale: float) -> None:
    """Make an SAE that was trained on `scale * x` take and give x, with the same latents."""
    widened(weights)["encoder.weight"] *= scale
    weights["decoder.weight"] /= scale
    weights["tied_bias"] /= scale


def as_ours(
    tensors: Mapping[str, Tensor],
    names: Names,
    config: CoderConfig,
    path: Path,
    transposed: Collection[str] = _TRANSPOSED,
) -> dict[str, Tensor]:
    """Check a library's tensors under its own names, then give them ours."""
    ours = shapes_of(config)
    shapes = {name: ours[names[name]][:: -1 if name in transposed else 1] for name in names}
    check_shapes(tensors, shapes, path, REMEDY)
    return {names[name]: t.mT if name in transposed else t for name, t in tensors.items()}


def as_theirs(sae: Coder, names: Names, library: str) -> dict[str, Tensor]:
    if sae.config.n_components is not None:
        raise InputError(
            f"This SAE has n_components={sae.config.n_components}, and {library}'s files hold one "
            "autoencoder with no component axis. Save it in the hookline format."
        )
    weights = sae.state_dict()
    return {
        theirs: weights[ours].mT if theirs in _TRANSPOSED else weights[ours]
        for theirs, ours in names.items()
    }


def write_pair(
    path: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any], provenance: Provenance
) -> None:
    write_weights(path, tensors, provenance)
    path.with_name(CONFIG).write_text(json.dumps(config, indent=1))


def write_weights(path: Path, tensors: Mapping[str, Tensor], provenance: Provenance) -> None:
    """Write another library's weights, with the provenance in their header.

    If the library trains them further, it writes a new header, so outdated provenance does not
    survive.
    """
    write_tensors(path, tensors, {_PROVENANCE: provenance.model_dump_json()})


def written_provenance(path: Path) -> Provenance | None:
    """What `write_weights` recorded in these weights, if it wrote them."""
    with local_copy(path) as local, safetensors.safe_open(local, "pt") as file:
        recorded = (file.metadata() or {}).get(_PROVENANCE)
    try:
        return None if recorded is None else Provenance.model_validate_json(recorded)
    except pydantic.ValidationError as error:
        raise DamagedFileError(f"{path} has a damaged header. {REMEDY}") from error

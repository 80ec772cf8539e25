"""From named tensors to a coder, with every shape checked first."""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

from hookline.coders.coder import Coder
from hookline.coders.config import CoderConfig, Provenance, shapes_of
from hookline.coders.formats.files import check_shapes
from hookline.errors import DamagedFileError, InputError

REMEDY = "Restore the files from a copy, download them again or train again."


def not_finite(weights: Mapping[str, Tensor]) -> str | None:
    """The name of a tensor that holds NaN or infinity. A threshold may be infinite."""
    for name, tensor in weights.items():
        extremes = torch.stack(tensor.detach().aminmax())  # Both are NaN if any value is.
        if (extremes.isnan() if name == "threshold" else ~extremes.isfinite()).any():
            return name
    return None


def check_finite(coder: Coder) -> None:
    """Refuse to save what could not be loaded."""
    if name := not_finite(coder.state_dict()):
        raise InputError(
            f"The {coder.config.kind}'s {name} holds NaN or infinity, so it was not saved. If it "
            "overflowed float16, use bfloat16 or float32; if training diverged, lower the learning "
            "rate."
        )


def assemble(
    config: CoderConfig,
    weights: Mapping[str, Tensor],
    path: Path,
    provenance: Provenance | None = None,
) -> Coder:
    """The coder with these weights, which have Hookline's names and came from `path`."""
    check_shapes(weights, shapes_of(config), path, REMEDY)
    if name := not_finite(weights):
        raise DamagedFileError(f"{path} holds NaN or infinity in {name}. {REMEDY}")
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in weights.values()))
    alike = {name: tensor.to(dtype) for name, tensor in weights.items()}
    return Coder.from_weights(config, alike, provenance)

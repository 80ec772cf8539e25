"""From named tensors to an autoencoder, with every shape checked first."""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

from hookline.coders.architectures import architecture_named
from hookline.coders.config import Provenance, SparseAutoencoderConfig
from hookline.coders.formats.files import check_shapes
from hookline.coders.model import SparseAutoencoder
from hookline.errors import DamagedFileError

REMEDY = "Restore the SAE from a copy, download it again or train it again."


def shapes_of(config: SparseAutoencoderConfig) -> dict[str, tuple[int, ...]]:
    components = () if config.n_components is None else (config.n_components,)
    width, latents = config.n_input_features, config.n_learned_features
    vectors = ["encoder.bias", *architecture_named(config.architecture).vector_names]
    return {
        "tied_bias": (*components, width),
        "encoder.weight": (*components, latents, width),
        "decoder.weight": (*components, width, latents),
        **dict.fromkeys(vectors, (*components, latents)),
    }


def not_finite(weights: Mapping[str, Tensor]) -> str | None:
    """The name of a tensor that holds NaN or infinity. A threshold may be infinite."""
    for name, tensor in weights.items():
        extremes = torch.stack(tensor.detach().aminmax())  # Both are NaN if any value is.
        if (extremes.isnan() if name == "threshold" else ~extremes.isfinite()).any():
            return name
    return None


def assemble(
    config: SparseAutoencoderConfig,
    weights: Mapping[str, Tensor],
    path: Path,
    provenance: Provenance | None = None,
) -> SparseAutoencoder:
    """The autoencoder with these weights, which have Hookline's names and came from `path`."""
    check_shapes(weights, shapes_of(config), path, REMEDY)
    if name := not_finite(weights):
        raise DamagedFileError(f"{path} holds NaN or infinity in {name}. {REMEDY}")
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in weights.values()))
    alike = {name: tensor.to(dtype) for name, tensor in weights.items()}
    return SparseAutoencoder.from_weights(config, alike, provenance)

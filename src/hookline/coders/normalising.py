"""Some published SAEs read each row in units of its own, which cannot be folded into weights."""

from typing import Literal

import torch
from torch import Tensor

Normalise = Literal["centre", "rescale", "standardise"]
_EPSILON = 1e-5


def normalised(x: Tensor, how: Normalise | None) -> Tensor:
    """The rows `x` (..., width) as such an SAE reads them."""
    if how is None:
        return x
    x = _widened(x)
    shift, scale = row_units(x, how)
    # OpenAI's SAEs add this when they divide, and not when they multiply back.
    return (x - shift) / (scale + _EPSILON if how == "standardise" else scale)


def row_units(x: Tensor, how: Normalise | None) -> tuple[Tensor, Tensor]:
    """Each row's shift and scale, both (..., 1). A decoded row is `shift + scale * decoded`."""
    x = _widened(x)
    zero, one = x.new_zeros(*x.shape[:-1], 1), x.new_ones(*x.shape[:-1], 1)
    if how is None:
        return zero, one
    if how == "rescale":
        size = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
        return zero, size.where(size > 0, one)
    mean = x.mean(-1, keepdim=True)
    if how == "centre":
        return mean, one
    return mean, (x - mean).norm(dim=-1, keepdim=True) / max(1, x.shape[-1] - 1) ** 0.5


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))

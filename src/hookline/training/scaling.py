"""The units that training works in, so that one recipe suits activations of any size and shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from hookline.errors import InputError
from hookline.kernels import Kernels

_MOST_AXES = 256
_RIDGE = 0.05


class Scaling(NamedTuple):
    """Targets are centred, with an average variance of 1. The encoder sees them partly whitened.

    A few directions hold most of an activation's variance. Shrinking those lets the encoder learn
    the many weak ones at the same rate, and being linear it folds into the encoder's weights.
    """

    mean: Tensor
    scale: Tensor
    axes: Tensor
    """(D, R): the directions of most variance."""
    shrinkage: Tensor
    """(R, D): the same directions, each times the share of it that is taken away."""

    @classmethod
    def fit(cls, sample: Tensor, site: str) -> "Scaling":
        mean = sample.mean(0)
        centred = sample - mean
        scale = torch.linalg.vector_norm(centred, dtype=torch.float64) / centred.numel() ** 0.5
        if not scale.isfinite():
            raise InputError(f"Column {site!r} holds NaN or infinity. Collect it again.")
        if (sample == sample[0]).all():
            raise InputError(
                f"The training rows of {site!r} are all the same, so there is nothing to learn. "
                "Choose another site, or collect more varied data."
            )
        centred /= scale.float()
        variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(sample))
        # Whitening only these does as well as whitening all, for a third of the work or less.
        n_axes = min(len(variances) // 6, _MOST_AXES)
        gains = (variances.flip(0).clamp(min=0) + _RIDGE) ** (-1 / 4)
        axes = axes.flip(1)[:, :n_axes]
        shrinkage = (1 - gains[:n_axes] / gains[n_axes])[:, None] * axes.T
        return cls(mean, scale.float(), axes.float().contiguous(), shrinkage.float().contiguous())

    def targets(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).div_(self.scale)

    def whiten(self, targets: Tensor, kernels: Kernels) -> Tensor:
        """The map is symmetric, so it also folds itself into the rows of an encoder."""
        excess = kernels.multiply(targets, self.axes, self.shrinkage)
        return torch.sub(targets, excess, out=excess)

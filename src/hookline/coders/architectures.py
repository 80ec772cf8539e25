"""How each architecture turns pre-activations into latents. `training.sparsity` trains them."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from hookline.errors import InputError

Vectors = Mapping[str, Tensor]
"""One number per latent, by name: the encoder's `bias`, and the architecture's own."""


class Architecture:
    learned: ClassVar[Mapping[str, float]] = {}
    """Vectors that gradients train, with their values in a new coder."""
    tracked: ClassVar[Mapping[str, float]] = {}
    """Vectors that training sets by other means."""
    options: ClassVar[tuple[str, ...]] = ()
    """The fields of a config that apply to it."""
    needs_k: ClassVar[bool] = False

    @property
    def vector_names(self) -> list[str]:
        return [*self.learned, *self.tracked]

    def activate(self, pre: Tensor, vectors: Vectors, k: int, learning: bool) -> Tensor:
        """Latents from pre-activations, both (..., [components,] latents).

        `learning` is true in a caller's own training loop.
        """
        raise NotImplementedError

    def constrain(self, vectors: Vectors) -> None:
        """Bring the vectors back into their range after a step."""


class Relu(Architecture):
    options = ("k", "l1_coefficient")

    def activate(self, pre: Tensor, vectors: Vectors, k: int, learning: bool) -> Tensor:
        return pre.relu()


class TopK(Architecture):
    options = ("k", "prefixes")
    needs_k = True

    def activate(self, pre: Tensor, vectors: Vectors, k: int, learning: bool) -> Tensor:
        values, latents = pre.topk(k, sorted=False)
        return torch.zeros_like(pre).scatter_(-1, latents, values.relu())


class LinearTopK(Architecture):
    """circuit-tracer's TopK, which is not trained here. With no ReLU, a latent may be negative."""

    options = ("k",)
    needs_k = True

    def activate(self, pre: Tensor, vectors: Vectors, k: int, learning: bool) -> Tensor:
        values, latents = pre.topk(k, sorted=False)
        return torch.zeros_like(pre).scatter_(-1, latents, values)


class BatchTopK(Architecture):
    """Trains on the batch's largest values. Their running cutoff then serves as a threshold."""

    tracked: ClassVar = {"threshold": 0.0}
    options = ("k", "prefixes")
    needs_k = True

    def activate(self, pre: Tensor, vectors: Vectors, k: int, learning: bool) -> Tensor:
        threshold = vectors["threshold"]
        if not learning or not pre.numel():
            return pre.relu() * (pre > threshold)
        rows = pre.detach().reshape(-1, *threshold.shape)
        largest = rows.movedim(0, -2).flatten(-2).topk(len(rows) * k, sorted=False)
        cutoff = largest.values.amin(-1, keepdim=True).relu().to(threshold.dtype)
        threshold.copy_(torch.where(threshold == 0, cutoff, threshold.lerp(cutoff, 0.05)))
        return pre.relu() * (pre >= cutoff)


class JumpRelu(Architecture):
    learned: ClassVar = {"threshold": 0.1}
    options = ("k",)

    def activate(self, pre: Tensor, vectors: Vectors, k: int, learning: bool) -> Tensor:
        threshold = vectors["threshold"]
        return pre.relu() * (_Jump.apply(pre, threshold) if learning else pre > threshold)

    def constrain(self, vectors: Vectors) -> None:
        vectors["threshold"].clamp_(min=1e-3)


def jump_slope(pre: Tensor, threshold: Tensor, bandwidth: float = 1.0) -> Tensor:
    """The straight-through estimate of the slope of `pre > threshold` (Rajamanoharan et al. 2024).

    Its width is `bandwidth` times the threshold, so it suits any scale. It is a triangle and not
    the paper's box, so that rounding cannot switch a gradient on or off.
    """
    half_width = (threshold.abs() * (bandwidth / 2)).clamp_(min=1e-6)
    return (pre - threshold).abs_().div_(-half_width).add_(1).relu_().div_(half_width)


class _Jump(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pre: Tensor, threshold: Tensor) -> Tensor:
        ctx.save_for_backward(pre, threshold)
        return (pre > threshold).to(pre.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        pre, threshold = ctx.saved_tensors
        slope = jump_slope(pre, threshold).mul_(gradient)
        return slope, -slope.sum_to_size(threshold.shape)


class Gated(Architecture):
    """For autoencoders trained elsewhere."""

    learned: ClassVar = {"magnitude_log_scale": 0.0, "magnitude_bias": 0.0}

    def activate(self, pre: Tensor, vectors: Vectors, k: int, learning: bool) -> Tensor:
        scaled = (pre - vectors["bias"]) * vectors["magnitude_log_scale"].exp()
        return (scaled + vectors["magnitude_bias"]).relu() * (pre > 0)


ARCHITECTURES: dict[str, Architecture] = {
    "relu": Relu(),
    "topk": TopK(),
    "batchtopk": BatchTopK(),
    "jumprelu": JumpRelu(),
    "gated": Gated(),
    "linear_topk": LinearTopK(),
}


def architecture_named(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise InputError(
            f"No architecture is called {name!r}. Choose from: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]

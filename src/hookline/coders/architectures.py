"""The ways to keep latents sparse. A new architecture is a class here and a line in the table.

Subclass `Selecting` to train on the sparse kernels, or `Penalised` to train by autograd.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from hookline.coders.selection import Selector
from hookline.errors import InputError
from hookline.kernels import Entries

if TYPE_CHECKING:
    from hookline.coders.config import SparseAutoencoderConfig as Config

Vectors = Mapping[str, Tensor]
"""One number per latent, by name: the encoder's `bias`, and the architecture's own.

Those of a trainable architecture are in the latents' units, and are rescaled with them.
"""


class Architecture:
    learned: ClassVar[Mapping[str, float]] = {}
    """Vectors that gradients train, with their values in a new autoencoder."""
    tracked: ClassVar[Mapping[str, float]] = {}
    """Vectors that training sets by other means."""
    options: ClassVar[tuple[str, ...]] = ()
    required: ClassVar[tuple[str, ...]] = ()

    @property
    def vector_names(self) -> list[str]:
        return [*self.learned, *self.tracked]

    def check(self, config: "Config") -> None:
        for option in ("k", "prefixes", "l1_coefficient"):
            given = getattr(config, option) not in (None, ())
            if given and option not in self.options:
                raise ValueError(f"{config.architecture} takes no {option}. Leave it out")
            if not given and option in self.required:
                raise ValueError(f"{config.architecture} needs {option}. Give it a value")

    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        """Latents from pre-activations, both (..., [components,] latents)."""
        raise NotImplementedError

    def start(self, vectors: Vectors, cutoff: float) -> None:
        """Set the vectors for training, given that k pre-activations a row exceed `cutoff`."""

    def constrain(self, vectors: Vectors) -> None:
        """Bring the vectors back into their range after a step."""


class Selecting(Architecture):
    """Keeps the largest pre-activations, unchanged."""

    options = ("k", "prefixes")
    required = ("k",)

    def select(self, selector: Selector, k: int, vectors: Vectors, rate: float) -> Entries:
        """A training batch's entries. Tracked vectors move by `rate` toward what it shows."""
        raise NotImplementedError


class Penalised(Architecture):
    """Adds a penalty to the loss, whose weight is steered until k latents a row are active."""

    options: ClassVar[tuple[str, ...]] = ("k",)
    resamples: ClassVar[bool] = False

    def penalty(self, pre: Tensor, latents: Tensor, vectors: Vectors) -> Tensor:
        """The sum over rows and latents, to be weighed against the sum of squared errors."""
        raise NotImplementedError

    def first_coefficient(self, cutoff: float) -> float:
        """The penalty's weight at which an activation of about `cutoff` just pays for itself."""
        raise NotImplementedError

    def steer(self, vectors: Vectors, excess: float) -> None:
        """Help the penalty toward k, given the log of the last batch's active latents over k."""


class Relu(Penalised):
    options = ("k", "l1_coefficient")
    resamples = True

    def check(self, config: "Config") -> None:
        super().check(config)
        if config.k is not None and config.l1_coefficient is not None:
            raise ValueError("relu takes k or l1_coefficient, not both. Leave one out")

    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        return pre.relu()

    def start(self, vectors: Vectors, cutoff: float) -> None:
        vectors["bias"].fill_(-cutoff)

    def penalty(self, pre: Tensor, latents: Tensor, vectors: Vectors) -> Tensor:
        return latents.sum()

    def first_coefficient(self, cutoff: float) -> float:
        return 2 * cutoff


class TopK(Selecting):
    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        values, latents = pre.topk(config.k or 0, sorted=False)
        return torch.zeros_like(pre).scatter_(-1, latents, values.relu())

    def select(self, selector: Selector, k: int, vectors: Vectors, rate: float) -> Entries:
        return selector.per_row(k)


class BatchTopK(Selecting):
    """Trains on the batch's largest entries; afterwards their running cutoff is a threshold."""

    tracked: ClassVar = {"threshold": 0.0}

    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        threshold = vectors["threshold"]
        if not learning or not pre.numel():
            return pre.relu() * (pre > threshold)
        # In a caller's own training loop it behaves as batch normalisation does.
        rows = pre.detach().reshape(-1, *threshold.shape)
        largest = rows.movedim(0, -2).flatten(-2).topk(len(rows) * (config.k or 0), sorted=False)
        cutoff = largest.values.amin(-1, keepdim=True).relu().to(threshold.dtype)
        threshold.copy_(torch.where(threshold == 0, cutoff, threshold.lerp(cutoff, 0.05)))
        return pre.relu() * (pre >= cutoff)

    def start(self, vectors: Vectors, cutoff: float) -> None:
        vectors["threshold"].fill_(cutoff)

    def select(self, selector: Selector, k: int, vectors: Vectors, rate: float) -> Entries:
        entries, cutoff = selector.per_batch(k)
        vectors["threshold"].mul_(1 - rate).add_(rate * cutoff)
        return entries


class JumpRelu(Penalised):
    learned: ClassVar = {"threshold": 0.1}

    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        threshold = vectors["threshold"]
        return pre.relu() * (_Jump.apply(pre, threshold) if learning else pre > threshold)

    def start(self, vectors: Vectors, cutoff: float) -> None:
        vectors["threshold"].fill_(cutoff)

    def penalty(self, pre: Tensor, latents: Tensor, vectors: Vectors) -> Tensor:
        return _Jump.apply(pre, vectors["threshold"]).sum()

    def first_coefficient(self, cutoff: float) -> float:
        return cutoff**2

    def steer(self, vectors: Vectors, excess: float) -> None:
        # The penalty can only raise thresholds, and slowly.
        vectors["threshold"].mul_(1 + 0.1 * excess)

    def constrain(self, vectors: Vectors) -> None:
        vectors["threshold"].clamp_(min=1e-3)


class _Jump(torch.autograd.Function):
    """`pre > threshold`, with the gradient of a ramp as wide as the threshold, so free of scale."""

    @staticmethod
    def forward(ctx: Any, pre: Tensor, threshold: Tensor) -> Tensor:
        ctx.save_for_backward(pre, threshold)
        return (pre > threshold).to(pre.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        pre, threshold = ctx.saved_tensors
        half_width = (threshold.abs() / 2).clamp_(min=1e-6)
        # A triangle and not a box, so that rounding cannot switch a gradient on or off.
        slope = (pre - threshold).abs_().div_(-half_width).add_(1).relu_().div_(half_width)
        slope.mul_(gradient)
        return slope, -slope.sum_to_size(threshold.shape)


class Gated(Architecture):
    """For autoencoders trained elsewhere."""

    learned: ClassVar = {"magnitude_log_scale": 0.0, "magnitude_bias": 0.0}

    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        scaled = (pre - vectors["bias"]) * vectors["magnitude_log_scale"].exp()
        return (scaled + vectors["magnitude_bias"]).relu() * (pre > 0)


ARCHITECTURES: dict[str, Architecture] = {
    "relu": Relu(),
    "topk": TopK(),
    "batchtopk": BatchTopK(),
    "jumprelu": JumpRelu(),
    "gated": Gated(),
}


def architecture_named(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise InputError(
            f"No architecture is called {name!r}. Choose from: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]

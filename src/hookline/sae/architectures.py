"""The ways to turn pre-activations into sparse latents. A new architecture is a class here."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from hookline.errors import InputError

if TYPE_CHECKING:
    from hookline.sae.config import SparseAutoencoderConfig as Config

Vectors = Mapping[str, Tensor]
"""One number per latent, by name: the encoder's `bias`, and the architecture's own."""


class Architecture:
    learned: ClassVar[Mapping[str, float]] = {}
    """Vectors that gradients train, with their starting values."""
    tracked: ClassVar[Mapping[str, float]] = {}
    """Vectors that training sets by other means."""
    options: ClassVar[frozenset[str]] = frozenset()
    required: ClassVar[frozenset[str]] = frozenset()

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
        """Latents from pre-activations, both (rows, [components,] latents)."""
        raise NotImplementedError


class Relu(Architecture):
    options = frozenset({"k", "l1_coefficient"})

    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        return pre.relu()


class TopK(Architecture):
    options = frozenset({"k", "prefixes"})
    required = frozenset({"k"})

    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        values, latents = pre.topk(config.k or 0, sorted=False)
        return torch.zeros_like(pre).scatter_(-1, latents, values.relu())


class BatchTopK(TopK):
    tracked: ClassVar = {"threshold": 0.0}

    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        return pre.relu() * (pre > vectors["threshold"])


class JumpRelu(Architecture):
    learned: ClassVar = {"threshold": 0.1}
    options = frozenset({"k"})

    def activate(self, pre: Tensor, vectors: Vectors, config: "Config", learning: bool) -> Tensor:
        return pre.relu() * (pre > vectors["threshold"])


class Gated(Architecture):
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

"""What the back ends compute, and the values that they pass around. Everything is float32."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Entries(NamedTuple):
    """The active entries of a sparse code, in any order: three tensors of one length."""

    rows: Tensor
    latents: Tensor
    values: Tensor

    @classmethod
    def where(cls, keep: Tensor, values: Tensor, latents: Tensor) -> "Entries":
        """The kept ones among candidates. All three arguments are (rows, candidates)."""
        places = keep.flatten().nonzero()[:, 0]
        return cls(places // keep.shape[1], latents.take(places), values.take(places))

    @classmethod
    def join(cls, parts: list["Entries"]) -> "Entries":
        return parts[0] if len(parts) == 1 else cls(*map(torch.cat, zip(*parts, strict=True)))


class Adam(NamedTuple):
    """Adam's settings at one step, counted from 1."""

    rate: float
    step: int
    beta1: float = 0.7
    beta2: float = 0.999
    epsilon: float = 1e-8

    def corrected(self) -> tuple[float, float]:
        """The rate and epsilon with both moments' bias corrections folded in."""
        root = (1 - self.beta2**self.step) ** 0.5
        return self.rate * root / (1 - self.beta1**self.step), self.epsilon * root


class Weight(NamedTuple):
    """A tensor under training, with Adam's two moments."""

    value: Tensor
    first: Tensor
    second: Tensor

    @classmethod
    def of(cls, value: Tensor) -> "Weight":
        return cls(value, torch.zeros_like(value), torch.zeros_like(value))

    def descend(self, gradient: Tensor, adam: Adam) -> None:
        rate, epsilon = adam.corrected()
        self.first.lerp_(gradient, 1 - adam.beta1)
        self.second.mul_(adam.beta2).addcmul_(gradient, gradient, value=1 - adam.beta2)
        self.value.addcdiv_(self.first, self.second.sqrt().add_(epsilon), value=-rate)

    def descend_on_sphere(self, gradient: Tensor, adam: Adam) -> None:
        """A step that keeps every row at unit norm. It overwrites `gradient`."""
        parallel = torch.linalg.vecdot(gradient, self.value)[:, None]
        self.descend(gradient.addcmul_(parallel, self.value, value=-1), adam)
        self.value.div_(self.value.norm(dim=1, keepdim=True))


class Kernels(Protocol):
    """With B rows, D input features and L latents; `encoder` and `decoder` are both (L, D)."""

    def taking_cores(self) -> AbstractContextManager[object]:
        """A context for a whole step, in which other libraries' threads keep out of the way."""

    def multiply(self, left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
        """`left @ middle @ right`."""

    def top_k(self, inputs: Tensor, encoder: Tensor, bias: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each row's k largest positive pre-activations and their latents, (B, k), unordered.

        A row with fewer is filled with zeros. B x L numbers are never held at once.
        """

    def decode(self, entries: Entries, decoder: Tensor, n_rows: int) -> Tensor:
        """(n_rows, D): for each row, the sum of its entries' values times their directions."""

    def update(
        self,
        entries: Entries,
        inputs: Tensor,
        errors: Tensor,
        encoder: Weight,
        decoder: Weight,
        adam: Adam,
    ) -> Tensor:
        """Take one Adam step on both matrices, and return the encoder bias's gradient (L,).

        `errors` is the loss's gradient for what `decode` gave. It may have several times B rows,
        one set for each term of the loss: an entry of row r was encoded from `inputs[r % B]`.
        """

"""What every back end computes, and the values that they pass around.

Each result has a shape that follows from the arguments' shapes alone, and no operation reads a
value back to the host, so a GPU never waits. Numbers are float32 and tensors are contiguous.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Code:
    """Each row's active latents. `indices` (int64) and `values` are both (..., slots).

    A slot whose value is zero is unused, whichever latent it names.
    """

    indices: Tensor
    values: Tensor
    n_latents: int

    def with_values(self, values: Tensor) -> "Code":
        return Code(self.indices, values, self.n_latents)

    def to_dense(self) -> Tensor:
        """The value of every latent: (..., n_latents)."""
        dense = self.values.new_zeros(*self.values.shape[:-1], self.n_latents)
        return dense.scatter_add(-1, self.indices, self.values)


class ByLatent(NamedTuple):
    """A code's used slots, listed latent by latent.

    `places[starts[j]:starts[j + 1]]` are latent j's, in rising order, each as row * slots + slot.
    `places` has room for every slot, and what lies beyond `starts[-1]` means nothing.
    """

    starts: Tensor
    places: Tensor


class Adam(NamedTuple):
    """Adam's settings at one step. `rate` and `epsilon` have the bias corrections folded in.

    Those two are scalars on the device, so that a CUDA graph of the step sees them change.
    """

    rate: Tensor
    epsilon: Tensor
    beta1: float
    beta2: float


class Weight(NamedTuple):
    """A tensor under training, with Adam's two moments."""

    value: Tensor
    first: Tensor
    second: Tensor

    @classmethod
    def of(cls, value: Tensor) -> "Weight":
        return cls(value, torch.zeros_like(value), torch.zeros_like(value))

    def descend(self, gradient: Tensor, adam: Adam) -> None:
        self.first.lerp_(gradient, 1 - adam.beta1)
        self.second.mul_(adam.beta2).addcmul_(gradient, gradient, value=1 - adam.beta2)
        divisor = self.second.sqrt().add_(adam.epsilon).div_(adam.rate)
        self.value.addcdiv_(self.first, divisor, value=-1)


class Kernels(Protocol):
    """With B rows and L latents. The encoder is (L, input width), the decoder (L, target width).

    The same arguments always give the same bits, which is what lets a run resume exactly.
    """

    name: str

    def taking_cores(self) -> AbstractContextManager[object]:
        """A context for a whole step, in which other libraries' threads keep out of the way."""

    def multiply(self, *matrices: Tensor) -> Tensor:
        """The product of two or more matrices, from the left. They need not be contiguous."""

    def select(self, inputs: Tensor, encoder: Tensor, bias: Tensor, slots: int) -> Code:
        """Each row's largest positive values of `inputs @ encoder.T + bias`, in any order.

        A row with fewer than `slots` of them has unused slots. The product is never held whole.
        The choice may be made in low precision, but the values are float32's.
        """

    def decode(self, code: Code, decoder: Tensor) -> Tensor:
        """`code.to_dense() @ decoder`."""

    def slopes(self, code: Code, errors: Tensor, decoder: Tensor) -> Tensor:
        """(B, slots): `errors[row] · decoder[latent]` in each used slot, and zero in the others.

        That is the gradient for the code's values, if `errors` is the one for what `decode` gave.
        """

    def by_latent(self, code: Code) -> ByLatent:
        """The code's used slots, in the order that `totals` and `update` take them."""

    def totals(self, slots: ByLatent, values: Tensor) -> Tensor:
        """(L,): for each latent, the sum of `values` (B, slots) over its slots."""

    def update(
        self,
        weight: Weight,
        slots: ByLatent,
        values: Tensor,
        rows: Tensor,
        adam: Adam,
        *,
        unit_norm: bool = False,
    ) -> None:
        """Take one Adam step on every row of `weight` (L, width), those of idle latents included.

        A latent's gradient is the sum, over its slots, of `values[row, slot] * rows[row]`, where
        `rows` is (B, width). With `unit_norm` the weight's rows have length 1 and keep it: the
        gradient first loses its part along the row, and the row is normalised after the step.
        """

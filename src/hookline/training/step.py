"""What the two kinds of training step share.

Ranks divide the latents between them, and each encodes the whole batch with its own. So they
exchange inputs and errors, B x D numbers each, and never a gradient, which would be L x D.

The loss is half the sum of squared errors over the batch: its gradient is then the error itself,
and Adam does not mind the scale.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hookline.coders import SparseAutoencoderConfig
from hookline.kernels import Kernels
from hookline.parallel import Communicator
from hookline.training.recipe import Recipe
from hookline.training.scaling import Scaling
from hookline.training.state import State


class Batch(NamedTuple):
    inputs: Tensor
    """(B, D): what the encoder sees, for the whole global batch."""
    targets: Tensor
    """What to reconstruct, for the rows that this rank read."""
    own: slice
    """Where those rows lie in the global batch."""

    @classmethod
    def of(cls, rows: Tensor, scaling: Scaling, kernels: Kernels, comm: Communicator) -> "Batch":
        targets = scaling.targets(rows)
        counts = comm.all_gather(torch.tensor([len(rows)])).tolist()
        first = sum(counts[: comm.get_rank()])
        inputs = comm.all_gather(scaling.whiten(targets, kernels))
        return cls(inputs, targets, slice(first, first + len(rows)))


class Outcome(NamedTuple):
    """Sums over the global batch, before the update."""

    squared_error: float
    active: int
    """Entries of this rank's latents."""


@dataclass
class Step:
    recipe: Recipe
    state: State
    kernels: Kernels
    comm: Communicator

    @property
    def config(self) -> SparseAutoencoderConfig:
        return self.recipe.config

    def __call__(self, batch: Batch, number: int) -> Outcome:
        """Take step `number`, counted from 1. Collective."""
        raise NotImplementedError

    def dead(self) -> Tensor:
        """Which of this rank's latents have been idle for too long."""
        return self.state.idle >= self.recipe.dead_after

    def total(self, count: int) -> int:
        return int(self.comm.all_reduce(torch.tensor([count])))


def squared_norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dim=-1).square().sum())

"""One autoencoder under training: a step for each of its components, and the figures they give."""

import math
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from hookline.coders import SparseAutoencoder
from hookline.coders.architectures import Selecting, architecture_named
from hookline.errors import InputError
from hookline.kernels import kernels_for
from hookline.parallel import Communicator
from hookline.store import Column, Rows
from hookline.training.dense_step import DenseStep
from hookline.training.metrics import Figures
from hookline.training.recipe import Recipe
from hookline.training.scaling import Scaling
from hookline.training.sparse_step import SparseStep
from hookline.training.state import State
from hookline.training.step import Batch, Step, squared_norm

# The scaling is fitted on this many rows. A long run draws its first directions from more.
_SAMPLE_ROWS = 16_384
# An error this many times the data's variance is not one that training comes back from.
_DIVERGED = 100


class Learner:
    """Creating one, and each of its methods, is collective."""

    def __init__(
        self, recipe: Recipe, column: Column, rows: Rows, device: torch.device, comm: Communicator
    ) -> None:
        config = recipe.config
        if config.n_learned_features < comm.get_size():
            raise InputError(
                f"{comm.get_size()} ranks cannot share {config.n_learned_features} latent(s). "
                "Use fewer ranks."
            )
        self._recipe, self._comm, self._kernels = recipe, comm, kernels_for(device)
        generator = np.random.default_rng(recipe.seed)
        wanted = min(max(recipe.rows // 8, _SAMPLE_ROWS), 4 * _SAMPLE_ROWS)
        chosen = generator.choice(len(rows), min(len(rows), wanted), replace=False)
        with comm.agree():
            sample = column.gather(rows.take(chosen))
        self._selects = isinstance(architecture_named(config.architecture), Selecting)
        self.states = [self._start(part, device) for part in self._components(sample)]
        self._steps: list[Step] = [
            (SparseStep if self._selects else DenseStep)(recipe, state, self._kernels, comm)
            for state in self.states
        ]

    def _components(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (rows,) if self._recipe.config.n_components is None else rows.unbind(1)

    def _start(self, sample: Tensor, device: torch.device) -> State:
        # Fitted once, because ranks on different processors would round differently.
        fitted: list[Tensor] = []
        with self._comm.agree():
            if self._comm.get_rank() == 0:
                rows = sample[:_SAMPLE_ROWS].to(device).float()
                fitted = [tensor.cpu() for tensor in Scaling.fit(rows, self._recipe.site)]
        scaling = Scaling(*(t.to(device) for t in self._comm.broadcast_object(fitted)))
        return State.start(self._recipe, sample, scaling, self._kernels, self._comm)

    def learn(self, rows: Tensor, step: int) -> Figures:
        """Take `step` on this rank's `rows` of the batch. The figures are the whole batch's."""
        with self._kernels.taking_cores() if self._selects else nullcontext():
            figures = [
                self._learn_component(component, part, step)
                for component, part in zip(self._steps, self._components(rows), strict=True)
            ]
        return {name: sum(f[name] for f in figures) / len(figures) for name in figures[0]}

    def _learn_component(self, component: Step, rows: Tensor, step: int) -> Figures:
        batch = Batch.of(rows, component.state.scaling, self._kernels, self._comm)
        error, active = component(batch, step)
        sums = [squared_norm(batch.targets), active, int(component.dead().sum())]
        variance, active, dead = self._comm.all_reduce(
            torch.tensor(sums, dtype=torch.float64)
        ).tolist()
        if not math.isfinite(variance):
            raise InputError(
                f"Step {step} met NaN, infinity or an enormous value in {self._recipe.site!r}. "
                "Check the store with `hookline verify` and `hookline info`."
            )
        if not error <= _DIVERGED * max(variance, batch.inputs.numel()):
            raise self._diverged(
                f"at step {step} the error is {error / (variance or 1):.3g} times the variance"
            )
        return {
            "fvu": error / (variance or batch.inputs.numel()),
            "l0": active / len(batch.inputs),
            "dead_fraction": dead / self._recipe.config.n_learned_features,
        }

    def _diverged(self, evidence: str) -> InputError:
        return InputError(
            f"Training on {self._recipe.site!r} diverged: {evidence}. Train again, in a new "
            f"folder, with a learning rate below {self._recipe.learning_rate:g}."
        )

    def export(self) -> SparseAutoencoder:
        """The finished autoencoder. No step can follow."""
        config = self._recipe.config
        for state in self.states:
            state.drop_moments()
        parts = [s.export(config.subtract_bias, self._kernels, self._comm) for s in self.states]
        weights = parts[0]
        if config.n_components is not None:
            weights = {name: torch.stack([part[name] for part in parts]) for name in weights}
        if not all(extreme.isfinite() for w in weights.values() for extreme in w.aminmax()):
            raise self._diverged("its weights are no longer finite")
        return SparseAutoencoder.from_weights(config, weights, self._recipe.provenance)

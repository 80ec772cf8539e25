"""The step of the architectures with a penalty, by autograd, a few rows at a time."""

import math
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from hookline.coders.architectures import Penalised, architecture_named
from hookline.training.step import Batch, Outcome, Step, squared_norm

_CHUNK_ELEMENTS = 1 << 22
_FEWEST_CHUNK_ROWS = 256
_STEERING_RATE = 0.03
_RESAMPLED_NORM = 0.2


class DenseStep(Step):
    @property
    def architecture(self) -> Penalised:
        return cast(Penalised, architecture_named(self.config.architecture))

    def __call__(self, batch: Batch, number: int) -> Outcome:
        state, adam = self.state, self.recipe.adam(number)
        trained = {name: state.vectors[name] for name in ("bias", *self.architecture.learned)}
        trained["encoder"] = state.encoder
        leaves = {name: weight.value.detach().requires_grad_() for name, weight in trained.items()}
        decoder = state.decoder.value.detach().requires_grad_()

        errors = torch.zeros_like(batch.inputs)
        errors[batch.own] = state.decoder_bias.value - batch.targets
        height = _CHUNK_ELEMENTS * self.comm.get_size() // self.config.n_learned_features
        height = max(height, _FEWEST_CHUNK_ROWS)
        chunks = zip(batch.inputs.split(height), errors.split(height), strict=True)
        counts = sum(self._backward(*chunk, leaves, decoder) for chunk in chunks)
        counts = cast(Tensor, counts)
        state.idle.add_(len(errors)).masked_fill_(counts > 0, 0)

        for name, weight in trained.items():
            weight.descend(cast(Tensor, leaves[name].grad), adam)
        state.decoder.descend_on_sphere(cast(Tensor, decoder.grad), adam)
        state.decoder_bias.descend(errors.sum(0), adam)
        self.architecture.constrain(state.vector_values())

        active = int(counts.sum())
        self._steer(self.total(active), len(errors))
        if self.architecture.resamples and self.recipe.resamples_at(number):
            self._resample(batch, errors, number)
        return Outcome(squared_norm(errors), active)

    @torch.enable_grad()
    def _backward(
        self, inputs: Tensor, errors: Tensor, leaves: dict[str, Tensor], decoder: Tensor
    ) -> Tensor:
        """Complete `errors`, add to the leaves' gradients, and count each latent's active rows."""
        vectors = self.state.vector_values() | leaves
        pre = linear(inputs, vectors.pop("encoder"), vectors["bias"])
        latents = self.architecture.activate(pre, vectors, self.config, learning=True)
        decoded = latents @ decoder
        self.comm.all_reduce(errors.add_(decoded.detach()))
        penalty = self.architecture.penalty(pre, latents, vectors)
        torch.autograd.backward([decoded, penalty * self._coefficient() / 2], [errors, None])
        return latents.count_nonzero(0)

    def _coefficient(self) -> float:
        if self.config.l1_coefficient is not None:
            # It is given against the mean squared error, and the loss here has the sum.
            return self.config.l1_coefficient * self.config.n_input_features
        return math.exp(self.state.log_coefficient.sum())

    def _steer(self, active: int, n_rows: int) -> None:
        """Raise the penalty while too many latents are active, and lower it while too few are."""
        excess = max(-1.0, min(1.0, math.log(max(active, 1) / (n_rows * self.recipe.k))))
        # The proportional part damps the swings that the accumulated one would cause alone.
        self.state.log_coefficient[0] += _STEERING_RATE * excess
        self.state.log_coefficient[1] = excess
        self.architecture.steer(self.state.vector_values(), excess)

    def _resample(self, batch: Batch, errors: Tensor, number: int) -> None:
        """Point dead latents at rows drawn in proportion to their squared loss."""
        state, comm = self.state, self.comm
        is_dead = comm.all_gather(self.dead())
        # Two latents that started from one row would never part, so the rest wait their turn.
        dead = is_dead.nonzero()[: len(errors), 0]
        if not len(dead):
            return
        losses = errors.square().mean(1).double().cpu()
        generator = torch.Generator().manual_seed(self.recipe.seed + number)
        drawn = torch.multinomial(losses.square() + 1e-30, len(dead), generator=generator)
        directions = normalize(comm.all_gather(batch.targets)[drawn])
        norms = comm.all_gather(state.encoder.value.norm(dim=1))
        live_norm = norms.mean() if is_dead.all() else norms[~is_dead].mean()

        mine = (dead >= state.share.start) & (dead < state.share.stop) & directions.any(1)
        dead, directions = dead[mine] - state.share.start, directions[mine]
        for tensor in state.per_latent().values():
            tensor[dead] = 0
        state.decoder.value[dead] = directions
        state.encoder.value[dead] = _RESAMPLED_NORM * live_norm * directions

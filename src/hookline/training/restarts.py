"""Restarting useless latents on what the others fail to reconstruct."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hookline.kernels import Kernels
from hookline.parallel import Communicator
from hookline.training.settings import Recipe
from hookline.training.state import State


@dataclass
class Restarts:
    """Like the step, this is collective, has fixed shapes and reads nothing back."""

    recipe: Recipe
    state: State
    kernels: Kernels
    comm: Communicator

    def observe(self, inputs: Tensor, errors: Tensor, losses: Tensor) -> None:
        """Keep the batch's worst rows."""
        worst = losses.topk(min(4, len(losses))).indices
        newest = torch.cat([inputs[worst], -errors[worst]], 1)
        self.state.misses.copy_(torch.cat([newest, self.state.misses[: -len(worst)]]))

    def after(self, step: int) -> None:
        recipe, state, tuning = self.recipe, self.state, self.recipe.tuning
        wanted = recipe.start_from is None if tuning.restarts is None else tuning.restarts
        if not wanted or step % tuning.restart_every or step > tuning.restart_until * recipe.steps:
            return
        inputs, missed = state.misses.tensor_split([state.encoder.value.shape[1]], dim=1)
        dead = state.idle >= recipe.dead_after
        # Dead latents take the kept rows in turn, counted over all ranks.
        turn = (self.comm.all_gather(dead).cumsum(0)[state.share] - 1).clamp(min=0)
        row = turn.clamp(max=len(missed) - 1)
        chosen = dead & (turn < len(missed)) & missed.any(1)[row]
        norm = self.comm.all_gather(state.encoder.value.norm(dim=1)).mean()
        fresh: dict[str, Tensor] = {
            "encoder.value": 0.2 * norm * normalize(inputs)[row],
            "decoder.value": normalize(missed)[row],
            "lengths": torch.ones_like(norm),
        }
        for name, tensor in state.per_latent().items():
            if name != "threshold.value":
                mask = chosen[:, None] if tensor.ndim == 2 else chosen
                tensor.copy_(torch.where(mask, fresh.get(name, tensor.new_zeros(())), tensor))

"""Restarting the least useful latents on features that the others miss.

Gradients alone leave rare features without a latent, while other latents die or copy a common
feature. So a run keeps the residuals of its worst rows, looks for directions that recur in them,
and swaps a latent for such a candidate if that is expected to lower the squared error.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from hookline.coders.formats.checkpoint import share_of
from hookline.kernels import Code, Kernels
from hookline.parallel import Communicator
from hookline.training.settings import Recipe
from hookline.training.state import State


class Candidates(NamedTuple):
    """Directions for new latents, the best first."""

    encoder: Tensor
    decoder: Tensor
    gain: Tensor
    """The squared error that each would have saved in a step."""


@dataclass
class Restarts:
    """Like the step, this is collective, has fixed shapes and reads nothing back."""

    recipe: Recipe
    state: State
    kernels: Kernels
    comm: Communicator

    def keep_misses(self, inputs: Tensor, errors: Tensor, weights: Tensor) -> None:
        """Keep the residuals of the batch's worst rows, in place of the oldest step's."""
        misses = self.state.misses[:, : len(errors)]
        worst = (errors.norm(dim=1).square() * weights).topk(misses.shape[1]).indices
        rows = errors[worst] * -weights[worst, None].sqrt()
        if self.recipe.writes is not None:
            rows = torch.cat([rows, inputs[worst]], 1)
        misses.index_copy_(0, self.state.steps_seen[None] % len(misses), rows[None])

    def track_usage(self, squares: Tensor) -> None:
        """Average each latent's sum of squared activations over the last steps."""
        state = self.state
        span = state.steps_seen.add_(1).clamp(max=self.recipe.tuning.usage_span * len(state.misses))
        state.usage.lerp_(squares * state.lengths.square(), 1 / span)

    def after(self, step: int, schedule: Recipe | None = None) -> None:
        """If a round is due, pair the best candidates with the latents of least worth."""
        if not (schedule or self.recipe).restarts_after(step):
            return
        state, candidates = self.state, self._candidates()
        count = len(candidates.gain)
        worth = self._worth(count)
        order = self._of_all_ranks(worth).argsort(stable=True)
        # This rank's worst latents, and their places among all: the nth worst meets the nth best.
        places, latents = order.argsort()[state.share].topk(min(count, len(worth)), largest=False)
        encoder, decoder, gain = (part[places.clamp(max=count - 1)] for part in candidates)
        # A run that resumes from version 1 has no record of usage at first.
        swaps = (places < count) & (gain > worth[latents]) & (state.steps_seen >= len(state.misses))

        def typical(values: Tensor) -> Tensor:
            """The median of the better half of the latents, since the others may all be dead."""
            return self._of_all_ranks(values)[order[len(order) // 2 :]].median()

        fresh = {
            "encoder.value": encoder * typical(state.encoder.value.norm(dim=1)),
            # A cross-layer latent begins by writing only to its own layer.
            "decoder.value": pad(decoder, (0, state.decoder.value.shape[1] - decoder.shape[1])),
            "usage": gain,
        }
        for name, tensor in state.per_latent().items():
            rows = tensor.view(len(tensor), -1)
            if name == "idle" or name.endswith(".first"):
                fresh[name] = tensor.new_zeros(1)
            elif name not in fresh:
                # Second moments too: from zero, Adam's first steps would be far too long.
                fresh[name] = typical(rows.mean(1))[None]
            new = fresh[name].view(len(fresh[name]), -1)
            rows[latents] = torch.where(swaps[:, None], new, rows[latents])

    def _candidates(self) -> Candidates:
        """Means of like residuals among half of those kept, scored on the other half.

        Any residual explains itself, so only rows that had no part in a candidate can show
        whether it is a feature.
        """
        tuning, misses = self.recipe.tuning, self.state.misses
        width = self.recipe.own_width
        fitted, held_out = misses.flatten(0, 1).tensor_split(2)
        residuals = fitted[:, :width].contiguous()
        seeds = normalize(residuals[:: tuning.restart_stride])
        members, chance = self._neighbours(seeds, residuals)
        means = self.kernels.decode(members.with_values((members.values - chance).relu()), fitted)
        decoder = normalize(means[:, :width]).contiguous()
        if self.recipe.writes is None:
            encoder = normalize(self.state.whitening.apply(decoder, self.kernels))
        else:
            encoder = normalize(means[:, width:])

        found, chance = self._neighbours(decoder, held_out[:, :width].contiguous())
        gain = (found.values.square() - chance.square()).relu().sum(1) / (len(misses) / 2)
        gain, order = gain.sort(descending=True, stable=True)
        # Many seeds lead to one feature, and only the best of them may have it.
        repeats = ((decoder[order] @ decoder[order].T).tril(-1) > tuning.restart_likeness).any(1)
        gain, kept = gain.masked_fill(repeats, 0).sort(descending=True, stable=True)
        return Candidates(encoder[order[kept]], decoder[order[kept]], gain)

    def _neighbours(self, directions: Tensor, residuals: Tensor) -> tuple[Code, Tensor]:
        """The residuals that reach furthest along each direction, and how far chance takes one."""
        count = min(self.recipe.tuning.restart_neighbours, len(residuals))
        code = self.kernels.select(directions, residuals, torch.zeros_like(residuals[:, 0]), count)
        return code, code.values.amin(1).median()

    def _worth(self, count: int) -> Tensor:
        """The error that each latent saves in a step, less what a busier one could take over.

        It is common features that attract copies, so only the `count` busiest are compared.
        """
        state, decoder = self.state, self.state.decoder.value
        order = self._of_all_ranks(state.usage).argsort(descending=True, stable=True)
        local = order[:count] - state.share.start
        is_mine = (local >= 0) & (local < len(decoder))
        busiest = self.comm.all_reduce(decoder[local.clamp(0, len(decoder) - 1)] * is_mine[:, None])
        # Two are asked for, since a busy latent's nearest is itself.
        nearest = self.kernels.select(decoder, busiest, torch.zeros_like(busiest[:, 0]), 2)
        is_busier = nearest.indices < order.argsort()[state.share, None]
        return state.usage * (1 - (nearest.values * is_busier).amax(1).square()).relu()

    def _of_all_ranks(self, values: Tensor) -> Tensor:
        total, ranks = self.recipe.config.n_learned_features, self.comm.get_size()
        shares = [share_of(total, rank, ranks) for rank in range(ranks)]
        return self.comm.all_gather(values, [share.stop - share.start for share in shares])

"""One training step, for every architecture: encode, select, decode, loss, update.

Every shape is fixed and the host reads nothing back, so a GPU never waits.

Ranks divide the latents between them, and each encodes the whole batch with its own. So they
exchange inputs and errors, and never the gradient of a matrix.

The loss is half the sum of squared errors over the batch. Its gradient is then the error itself,
and Adam does not mind the scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hookline.kernels import Adam, Code, Kernels
from hookline.parallel import Communicator
from hookline.training.restarts import Restarts
from hookline.training.rows import Pair
from hookline.training.settings import Recipe
from hookline.training.sparsity import SPARSITIES, among_ranks
from hookline.training.state import State


class Sums(NamedTuple):
    """What a step measured before its update. Adding up the ranks' gives the whole batch's."""

    squared_error: Tensor
    variance: Tensor
    active: Tensor
    dead: Tensor
    full_rows: Tensor
    """The rows that had an active latent in every slot, and so may have wanted more."""


class Step:
    """Call `schedule`, and then the step itself. The step is collective."""

    def __init__(self, recipe: Recipe, state: State, kernels: Kernels, comm: Communicator) -> None:
        self.recipe, self.state, self.kernels, self.comm = recipe, state, kernels, comm
        self.sparsity = SPARSITIES[recipe.config.architecture](recipe, state)
        self.restarts = Restarts(recipe, state, kernels, comm)
        self.adam = Adam(
            state.lengths.new_ones(()), state.lengths.new_ones(()), *recipe.tuning.betas
        )
        self._prefix_ends = state.idle.new_tensor(recipe.prefixes) - state.share.start

    def schedule(self, number: int) -> None:
        """Set Adam for step `number`, counted from 1."""
        root = (1 - self.adam.beta2**number) ** 0.5
        rate = self.recipe.rate_at(number) * root / (1 - self.adam.beta1**number)
        self.adam.rate.fill_(min(rate, torch.finfo(torch.float32).max))
        self.adam.epsilon.fill_(self.recipe.tuning.epsilon * root)

    def __call__(self, rows: Pair, rows_by_rank: list[int]) -> Sums:
        """Learn from a batch, of which `rows` are this rank's."""
        state, kernels, sparsity, comm = self.state, self.kernels, self.sparsity, self.comm
        first = sum(rows_by_rank[: comm.get_rank()])
        own = slice(first, first + len(rows.inputs))
        inputs, targets, weights = self._in_training_units(rows, rows_by_rank)

        # Encode and select. `pre` and `values` are (rows, slots).
        selected = self._largest(inputs, sparsity.selection_bias(), self.recipe.slots)
        pre, values = sparsity.activate(*selected)
        active = values > 0
        # Each slot serves one term of the loss: its latent's Matryoshka group, or AuxK.
        terms = torch.bucketize(pre.indices, self._prefix_ends, right=True)
        if self.recipe.auxiliary_k:
            pre, values, active, terms = self._with_auxk(inputs, pre, active, terms)

        # Decode each term's part. `errors` is (terms, rows, width).
        lengths = state.lengths[pre.indices]
        code = self._by_term(pre.with_values(values * lengths), terms)
        errors = kernels.decode(code, state.decoder.value).unflatten(0, (-1, len(inputs)))
        errors[0, own].add_(state.decoder_bias.value).sub_(targets)
        comm.all_reduce(errors)

        # Loss. Each group adds to those before it, and the last sum is the whole code's error.
        n_groups = len(self.recipe.prefixes) + 1
        for group in range(1, n_groups):
            errors[group] += errors[group - 1]
        losses = errors[n_groups - 1].norm(dim=1).square() * weights
        self.restarts.keep_misses(inputs, errors[n_groups - 1], losses, weights)
        gradients = self._into_gradients(errors, n_groups).mul_(weights[:, None]).flatten(0, 1)

        # Backward, through the decoder and the activation.
        reached = self._by_term(pre, terms)
        slopes = kernels.slopes(reached, gradients, state.decoder.value)
        slopes = slopes.unflatten(0, (-1, len(inputs))).sum(0) * lengths
        by_slot = sparsity.backward(pre, slopes, weights[:, None])

        # Update.
        adam, slots = self.adam, kernels.by_latent(pre)
        term_slots = slots if reached is pre else kernels.by_latent(reached)
        if not self.recipe.tuning.freeze_decoder:
            kernels.update(state.decoder, term_slots, code.values, gradients, adam, unit_norm=True)
        kernels.update(state.encoder, slots, by_slot["bias"], inputs, adam)
        state.decoder_bias.descend(gradients[: len(inputs)].sum(0), adam)
        for name, gradient in by_slot.items():
            faster = adam._replace(rate=adam.rate * self.recipe.bias_gain)
            state.vectors[name].descend(kernels.totals(slots, gradient), faster)

        squares = kernels.totals(slots, values.square() * active * weights[:, None])
        state.idle.add_(len(inputs)).masked_fill_(squares > 0, 0)
        self.restarts.track_usage(squares)
        l0 = comm.all_reduce(active.sum(1, dtype=torch.float32))
        sparsity.steer(l0.mean())
        return Sums(
            squared_error=losses[own].sum(),
            variance=(targets.norm(dim=1).square() * weights[own]).sum(),
            active=l0[own].sum(),
            dead=self._dead().sum(dtype=torch.float32),
            full_rows=(l0[own] >= self.recipe.slots).sum(dtype=torch.float32),
        )

    def _in_training_units(self, rows: Pair, rows_by_rank: list[int]) -> tuple[Tensor, ...]:
        """The whole batch's inputs, this rank's targets, and every row's weight in the loss."""
        state = self.state
        inputs = targets = state.inputs.scaled(rows.inputs)
        weights = state.inputs.weights(inputs)
        if self.recipe.writes is not None:
            targets = state.targets.scaled(rows.targets)
            weights = weights.minimum(state.targets.weights(targets))
        inputs = self.comm.all_gather(state.whitening.apply(inputs, self.kernels), rows_by_rank)
        return inputs, targets, self.comm.all_gather(weights, rows_by_rank)

    def _largest(self, inputs: Tensor, bias: Tensor, slots: int) -> tuple[Code, Tensor]:
        own = self.kernels.select(inputs, self.state.encoder.value, bias, slots)
        return among_ranks(own, self.comm)

    def _dead(self) -> Tensor:
        return self.state.idle >= self.recipe.dead_after

    def _with_auxk(
        self, inputs: Tensor, pre: Code, active: Tensor, terms: Tensor
    ) -> tuple[Code, Tensor, Tensor, Tensor]:
        """AuxK (Gao et al. 2024): in more slots, a row's largest dead latents predict its error."""
        bias = self.state.vectors["bias"].value.masked_fill(~self._dead(), -torch.inf)
        dead, _ = self._largest(inputs, bias, self.recipe.auxiliary_k)
        values = torch.cat([pre.values, dead.values], 1)
        more = (0, self.recipe.auxiliary_k)
        return (
            Code(torch.cat([pre.indices, dead.indices], 1), values, pre.n_latents),
            values,
            torch.nn.functional.pad(active, more),
            torch.nn.functional.pad(terms, more, value=len(self.recipe.prefixes) + 1),
        )

    def _by_term(self, code: Code, terms: Tensor) -> Code:
        """A copy of the code for each term, one below another, with only that term's slots used."""
        n_terms = len(self.recipe.prefixes) + 1 + bool(self.recipe.auxiliary_k)
        if n_terms == 1:
            return code
        values = torch.cat([code.values * (terms == term) for term in range(n_terms)])
        return Code(code.indices.repeat(n_terms, 1), values, code.n_latents)

    def _into_gradients(self, errors: Tensor, n_groups: int) -> Tensor:
        """Turn each term's error into the loss's gradient for that term's part, in place."""
        groups, auxk = errors[:n_groups], errors[n_groups:]
        auxk.add_(groups[-1]).mul_(self.recipe.tuning.auxiliary_weight)
        # Matryoshka's loss is the mean over the prefixes, and a group is in all the later ones too.
        for group in reversed(range(n_groups - 1)):
            groups[group] += groups[group + 1]
        if n_groups > 1:
            groups /= n_groups
        return errors

"""One training step, for every kind and architecture: encode, select, decode, loss, update.

Every shape is fixed and the host reads nothing back, so a GPU never waits.

Ranks divide the latents between them, and each encodes the whole batch with its own. So they
exchange inputs and errors, and never the gradient of a matrix.

The loss is half the sum of squared errors over the batch. Its gradient is then the error itself,
and Adam does not mind the scale.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hookline.coders.config import spans
from hookline.kernels import Adam, Code, Kernels
from hookline.parallel import Communicator
from hookline.store.aligned import joined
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


class Selection(NamedTuple):
    """One block's latents on a batch. Each of these is (rows, slots), but for `code`."""

    pre: Code
    """The pre-activations that get a gradient."""
    values: Tensor
    active: Tensor
    terms: Tensor
    """Each slot serves one term of the loss: its latent's Matryoshka group, or AuxK."""
    lengths: Tensor
    code: Code
    """What is decoded: a copy of the values for each term, one below another."""


class Step:
    """Call `schedule`, and then the step itself. The step is collective.

    A coder is one `Block` of latents. A cross-layer transcoder has one for each layer, which
    reads that layer's input and writes to that layer and all later ones.
    """

    def __init__(
        self, recipe: Recipe, states: Sequence[State], kernels: Kernels, comm: Communicator
    ) -> None:
        self.recipe, self.kernels, self.comm = recipe, kernels, comm
        layers = recipe.layers()
        reads = spans(tuple(layer.config.n_input_features for layer in layers))
        writes = spans(tuple(layer.own_width for layer in layers))
        self.blocks = [
            Block(*own, kernels, comm) for own in zip(layers, states, reads, writes, strict=True)
        ]
        one = states[0].lengths.new_ones(())
        self.adam = Adam(one, one.clone(), *recipe.tuning.betas)

    def schedule(self, number: int, rate: float | None = None) -> None:
        """Set Adam for step `number`, counted from 1. `rate` defaults to the recipe's."""
        root = (1 - self.adam.beta2**number) ** 0.5
        rate = (rate or self.recipe.rate_at(number)) * root / (1 - self.adam.beta1**number)
        self.adam.rate.fill_(min(rate, torch.finfo(torch.float32).max))
        self.adam.epsilon.fill_(self.recipe.tuning.epsilon * root)

    def __call__(self, rows: Pair, rows_by_rank: list[int]) -> Sums:
        """Learn from a batch, of which `rows` are this rank's."""
        comm, blocks = self.comm, self.blocks
        first = sum(rows_by_rank[: comm.get_rank()])
        own = slice(first, first + len(rows.inputs))
        inputs, targets, weights = self._in_training_units(rows, rows_by_rank)

        # Encode and select.
        chosen = [block.select(x) for block, x in zip(blocks, inputs, strict=True)]

        # Decode each term's part. `errors` is (terms, rows, width).
        parts = map(Block.decode, blocks, chosen, inputs, [own] * len(blocks))
        errors = next(parts)
        for block, part in zip(blocks[1:], parts, strict=True):
            errors[..., block.writes.start :] += part
        errors[0, own].sub_(targets)
        comm.all_reduce(errors)

        # Loss. Each group adds to those before it, and the last sum is the whole code's error.
        n_groups = len(self.recipe.prefixes) + 1
        for group in range(1, n_groups):
            errors[group] += errors[group - 1]
        losses = self._weighted_squares(errors[n_groups - 1], weights)
        for block, x, weight in zip(blocks, inputs, weights, strict=True):
            block.restarts.keep_misses(x, errors[n_groups - 1, :, block.writes], weight)
        gradients = self._into_gradients(errors, n_groups)
        for block, weight in zip(blocks, weights, strict=True):
            gradients[..., block.writes].mul_(weight[:, None])

        # Backward and update.
        for block, selection, x, weight in zip(blocks, chosen, inputs, weights, strict=True):
            reached = gradients.flatten(0, 1)[:, block.writes.start :].contiguous()
            block.learn(selection, x, reached, weight, self.adam)

        # `l0` is (blocks, rows).
        l0 = comm.all_reduce(
            torch.stack([one.active.sum(1, dtype=torch.float32) for one in chosen])
        )
        for block, counts in zip(blocks, l0, strict=True):
            block.sparsity.steer(counts.mean())
        full = [counts[own] >= one.recipe.slots for one, counts in zip(blocks, l0, strict=True)]
        return Sums(
            squared_error=losses[own].sum(),
            variance=self._weighted_squares(targets, weights[:, own]).sum(),
            active=l0[:, own].sum(),
            dead=torch.stack([block.dead() for block in blocks]).float().mean(0).sum(),
            full_rows=torch.stack(full).float().mean(0).sum(),
        )

    def restart_latents(self, number: int, schedule: Recipe | None = None) -> None:
        """Call this after step `number` of `schedule`, which defaults to the recipe's own."""
        for block in self.blocks:
            block.restarts.after(number, schedule)

    def _in_training_units(
        self, rows: Pair, rows_by_rank: list[int]
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each block's inputs on all ranks, this rank's targets, and weights (blocks, rows).

        A row weighs less in a layer's loss if it is an outlier there, or at any input so far.
        """
        inputs, targets, weights = [], [], []
        by_inputs = rows.inputs.new_ones(len(rows.inputs))
        for block in self.blocks:
            state = block.state
            x = y = state.inputs.scaled(rows.inputs[:, block.reads])
            weight = by_inputs = by_inputs.minimum(state.inputs.weights(x))
            if self.recipe.writes is not None:
                y = state.targets.scaled(rows.targets[:, block.writes])
                weight = weight.minimum(state.targets.weights(y))
            whitened = state.whitening.apply(x, self.kernels)
            inputs.append(self.comm.all_gather(whitened, rows_by_rank))
            targets.append(y)
            weights.append(weight)
        by_row = self.comm.all_gather(torch.stack(weights, 1), rows_by_rank)
        return inputs, joined(targets), by_row.T.contiguous()

    def _weighted_squares(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each row's squared norm, with each layer's part at its own weight."""
        norms = torch.stack([rows[:, block.writes].norm(dim=1) for block in self.blocks])
        return (norms.square() * weights).sum(0)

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


class Block:
    """An encoder and its decoder. `reads` and `writes` are its own layer's columns of a batch."""

    def __init__(
        self,
        recipe: Recipe,
        state: State,
        reads: slice,
        writes: slice,
        kernels: Kernels,
        comm: Communicator,
    ) -> None:
        self.recipe, self.state, self.kernels, self.comm = recipe, state, kernels, comm
        self.reads, self.writes = reads, writes
        self.sparsity = SPARSITIES[recipe.config.architecture](recipe, state)
        self.restarts = Restarts(recipe, state, kernels, comm)
        self._prefix_ends = state.idle.new_tensor(recipe.prefixes) - state.share.start

    def select(self, inputs: Tensor) -> Selection:
        selected = self._largest(inputs, self.sparsity.selection_bias(), self.recipe.slots)
        pre, values = self.sparsity.activate(*selected)
        active = values > 0
        terms = torch.bucketize(pre.indices, self._prefix_ends, right=True)
        if self.recipe.auxiliary_k:
            pre, values, active, terms = self._with_auxk(inputs, pre, active, terms)
        lengths = self.state.lengths[pre.indices]
        code = self._by_term(pre.with_values(values * lengths), terms)
        return Selection(pre, values, active, terms, lengths, code)

    def decode(self, chosen: Selection, inputs: Tensor, own: slice) -> Tensor:
        """(terms, rows, width). The bias and the skip are added once, on this rank's `own` rows."""
        state = self.state
        parts = self.kernels.decode(chosen.code, state.decoder.value).unflatten(
            0, (-1, len(inputs))
        )
        mine = parts[0, own, : self.recipe.own_width].add_(state.decoder_bias.value)
        if state.skip is not None:
            mine.add_(self.kernels.multiply(inputs[own], state.skip.value.T))
        return parts

    def learn(
        self, chosen: Selection, inputs: Tensor, gradients: Tensor, weights: Tensor, adam: Adam
    ) -> None:
        """`gradients` are the loss's for what `decode` gave, one term below another."""
        state, kernels, pre = self.state, self.kernels, chosen.pre

        # Backward, through the decoder and the activation.
        reached = self._by_term(pre, chosen.terms)
        slopes = kernels.slopes(reached, gradients, state.decoder.value)
        slopes = slopes.unflatten(0, (-1, len(inputs))).sum(0) * chosen.lengths
        by_slot = self.sparsity.backward(pre, slopes, weights[:, None])

        # Update.
        slots = kernels.by_latent(pre)
        term_slots = slots if reached is pre else kernels.by_latent(reached)
        if not self.recipe.tuning.freeze_decoder:
            values = chosen.code.values
            kernels.update(state.decoder, term_slots, values, gradients, adam, unit_norm=True)
        kernels.update(state.encoder, slots, by_slot["bias"], inputs, adam)
        own_layer = gradients[: len(inputs), : self.recipe.own_width]
        state.decoder_bias.descend(own_layer.sum(0), adam)
        if state.skip is not None:
            slower = adam._replace(rate=adam.rate * self.recipe.tuning.skip_gain)
            state.skip.descend(kernels.multiply(own_layer.T, inputs), slower)
        for name, gradient in by_slot.items():
            faster = adam._replace(rate=adam.rate * self.recipe.bias_gain)
            state.vectors[name].descend(kernels.totals(slots, gradient), faster)

        squares = kernels.totals(slots, chosen.values.square() * chosen.active * weights[:, None])
        state.idle.add_(len(inputs)).masked_fill_(squares > 0, 0)
        self.restarts.track_usage(squares)

    def dead(self) -> Tensor:
        return self.state.idle >= self.recipe.dead_after

    def _largest(self, inputs: Tensor, bias: Tensor, slots: int) -> tuple[Code, Tensor]:
        own = self.kernels.select(inputs, self.state.encoder.value, bias, slots)
        return among_ranks(own, self.comm)

    def _with_auxk(
        self, inputs: Tensor, pre: Code, active: Tensor, terms: Tensor
    ) -> tuple[Code, Tensor, Tensor, Tensor]:
        """AuxK (Gao et al. 2024): in more slots, a row's largest dead latents predict its error."""
        bias = self.state.vectors["bias"].value.masked_fill(~self.dead(), -torch.inf)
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

"""The step of the architectures that select: only the encoder's product is dense."""

from typing import cast

import torch
from torch import Tensor

from hookline.coders.architectures import Selecting, architecture_named
from hookline.coders.selection import Selector
from hookline.kernels import Entries
from hookline.training.step import Batch, Outcome, Step, squared_norm

AUXILIARY_WEIGHT = 1 / 32


class SparseStep(Step):
    """The loss has a term for each Matryoshka prefix, and one in which dead latents predict what
    the whole code missed. Term t's entries are moved to rows t·B and up, so that one call decodes
    them all and one call updates on them all.
    """

    def __call__(self, batch: Batch, number: int) -> Outcome:
        state, (n_rows, width) = self.state, batch.inputs.shape
        bias = state.vectors["bias"]
        architecture = cast(Selecting, architecture_named(self.config.architecture))
        code = architecture.select(
            Selector(batch.inputs, state.encoder.value, bias.value, self.kernels, self.comm),
            self.recipe.k,
            state.vector_values(),
            self.recipe.tracking_rate(n_rows),
        )
        state.idle.add_(n_rows).index_fill_(0, code.latents, 0)

        ends = [end for end in self.config.prefixes if end < self.config.n_learned_features]
        terms = [self._by_prefix(code, ends, n_rows)]
        if (revival := self._revival(batch.inputs)) is not None:
            terms.append(revival._replace(rows=revival.rows + (len(ends) + 1) * n_rows))
        entries = Entries.join(terms)

        n_terms = len(ends) + len(terms)
        errors = self.kernels.decode(entries, state.decoder.value, n_terms * n_rows)
        errors[batch.own].add_(state.decoder_bias.value).sub_(batch.targets)
        self.comm.all_reduce(errors)
        squared_error = _into_gradients(errors.view(n_terms, n_rows, width), len(ends) + 1)

        adam = self.recipe.adam(number)
        gradient = self.kernels.update(
            entries, batch.inputs, errors, state.encoder, state.decoder, adam
        )
        bias_rate = adam.rate * self.recipe.bias_gain
        bias.descend(gradient, adam._replace(rate=bias_rate))
        # A latent that stops firing gets no gradient, and in a wide SAE a third of them would.
        bias.value.add_(state.idle >= self.recipe.quiet_after, alpha=bias_rate)
        state.decoder_bias.descend(errors[:n_rows].sum(0), adam)
        return Outcome(squared_error, len(code.values))

    def _by_prefix(self, code: Entries, ends: list[int], n_rows: int) -> Entries:
        if not ends:
            return code
        local_ends = code.latents.new_tensor(ends) - self.state.share.start
        prefix = torch.bucketize(code.latents, local_ends, right=True)
        return code._replace(rows=code.rows + prefix * n_rows)

    def _revival(self, inputs: Tensor) -> Entries | None:
        """Each row's largest entries among the dead latents, if any rank has some."""
        dead = self.dead().nonzero()[:, 0]
        k = min(self.recipe.auxiliary_k, self.total(len(dead)))
        if k == 0:
            return None
        encoder, bias = self.state.encoder.value[dead], self.state.vectors["bias"].value[dead]
        entries = Selector(inputs, encoder, bias, self.kernels, self.comm).per_row(k)
        return entries._replace(latents=dead[entries.latents])


def _into_gradients(terms: Tensor, n_prefixes: int) -> float:
    """Turn each term's part of the reconstruction into the loss's gradient for it, in place.

    The first already has the target taken off. Returns the whole code's squared error.
    """
    prefixes, auxiliary = terms[:n_prefixes], terms[n_prefixes:]
    for i in range(1, n_prefixes):
        prefixes[i] += prefixes[i - 1]
    squared_error = squared_norm(prefixes[-1])
    auxiliary.add_(prefixes[-1]).mul_(AUXILIARY_WEIGHT)
    # A latent is in its own prefix and in every longer one; the loss is their mean.
    for i in reversed(range(n_prefixes - 1)):
        prefixes[i] += prefixes[i + 1]
    if n_prefixes > 1:
        prefixes /= n_prefixes
    return squared_error

"""A language model's loss with an SAE's reconstruction in place of a site."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookline import models
from hookline._console import progress
from hookline.coders import SparseAutoencoder
from hookline.errors import InputError
from hookline.hooks import edit
from hookline.models import inputs, language
from hookline.store import Rows, Store

# The logits of a batch are this many times the vocabulary.
_TOKENS_AT_ONCE = 1024
# Storage and half-precision arithmetic stay far below this share of the rows' energy.
_LARGEST_MISMATCH = 0.01


class Losses(NamedTuple):
    """Next-token cross-entropy in nats. Ablation puts zeros where splicing puts the SAE."""

    loss_clean: float
    loss_spliced: float
    loss_ablated: float
    loss_recovered: float | None
    loss_tokens: int


def spliced_losses(
    model: "models.LoadedModel",
    sae: SparseAutoencoder,
    store: Store,
    site: str,
    rows: Rows,
    tokens: int,
) -> Losses:
    """Only positions that are among `rows` are replaced; all others pass through untouched."""
    groups = _sample_sequences(store, rows, tokens)
    totals, predicted = np.zeros(3), 0
    with progress("Measuring the loss", len(groups)) as advance:
        for group in _batches(groups):
            batch = inputs.pad(model, [sequence.tokens for sequence in group])
            assert batch.tokens is not None and batch.mask is not None  # noqa: PT018
            numbers = np.concatenate([sequence.rows for sequence in group])
            sample = torch.cat([torch.full((len(s.rows),), i) for i, s in enumerate(group)])
            where = (sample, store["position"].gather(numbers).long())
            replacements = (
                _unchanged_if_like(store[site].gather(numbers), model.name),
                lambda x: sae(x.to(sae.tied_bias.device)).decoded_activations,
                torch.zeros_like,
            )
            for kind, replace in enumerate(replacements):
                with edit(model.module, {site: _only_at(where, replace)}):
                    totals[kind] += _summed_loss(model, batch.tokens, batch.mask)
            predicted += int(batch.mask[:, 1:].sum())
            advance(len(group))
    if not predicted:
        raise InputError("The sequences have one token each, so there is nothing to predict.")
    clean, spliced, ablated = (totals / predicted).tolist()
    recovered = (ablated - spliced) / (ablated - clean) if ablated != clean else None
    return Losses(clean, spliced, ablated, recovered, predicted)


class _Sequence(NamedTuple):
    tokens: Tensor
    rows: np.ndarray


def _sample_sequences(store: Store, rows: Rows, tokens: int) -> list[_Sequence]:
    """Whole sequences in a fixed random order, until they have `tokens` rows between them."""
    reach = int(store.provenance.options["context"])
    found: dict[int, np.ndarray] = {}
    count = 0
    for place in np.random.default_rng(0).choice(len(rows), min(tokens, len(rows)), replace=False):
        # A sequence's rows lie together, so all of them are within one context of any of them.
        near = rows.take(np.arange(max(0, place - reach), min(len(rows), place + reach)))
        ids = store["sequence"].gather(near).numpy()
        number = int(ids[min(place, reach)])
        if number not in found:
            found[number] = near[ids == number]
            count += len(found[number])
        if count >= tokens:
            break
    sequences = map(_Sequence, store.sequences(found), found.values())
    return sorted(sequences, key=lambda sequence: -len(sequence.tokens))


def _batches(longest_first: list[_Sequence]) -> Iterator[list[_Sequence]]:
    start = 0
    while start < len(longest_first):
        size = max(1, _TOKENS_AT_ONCE // len(longest_first[start].tokens))
        yield longest_first[start : start + size]
        start += size


def _only_at(
    where: tuple[Tensor, Tensor], replace: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    return lambda x: x.index_put(where, replace(x[where]).to(x))


def _unchanged_if_like(stored: Tensor, model: str) -> Callable[[Tensor], Tensor]:
    def check(live: Tensor) -> Tensor:
        rows = stored.float()
        if (live.float().cpu() - rows).square().sum() > _LARGEST_MISMATCH * rows.square().sum():
            raise InputError(
                f"{model} no longer gives the activations that the store holds. Use the model "
                "that the store was collected from, or collect it again."
            )
        return live

    return check


def _summed_loss(model: "models.LoadedModel", ids: Tensor, mask: Tensor) -> float:
    logits = language.logits(model, ids, mask)
    # A sequence at a time: the log-softmax of a whole batch would double its memory.
    return sum(
        float(
            torch.nn.functional.cross_entropy(
                scores[: length - 1].float(), row[1:length].to(scores.device), reduction="sum"
            )
        )
        for scores, row, length in zip(logits, ids, mask.sum(1).tolist(), strict=True)
    )

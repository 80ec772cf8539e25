"""A language model's next-token loss, with some sites' rows kept, reconstructed or ablated."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookline import models
from hookline._console import progress
from hookline.analysis.positions import MarkedPositions
from hookline.analysis.replay import Replay
from hookline.analysis.splice import Splice, splice
from hookline.coders import Coder, Transcoders
from hookline.errors import InputError
from hookline.models import cpu, inputs, language
from hookline.parallel import Communicator, divided
from hookline.store import Rows, Store

# Two passes' logits are held at once, each of this many tokens times the vocabulary.
_TOKENS_AT_ONCE = 1024
# Rows that differ from the stored ones by more than this share of their squared norm come from
# another model. Storage and half-precision arithmetic stay far below it.
_LARGEST_MISMATCH = 0.01

_Rewrite = Callable[[Splice], Tensor]


class Losses(NamedTuple):
    """Means over the predicted tokens, in nats. `Evaluation` describes each."""

    loss_clean: float
    loss_spliced: float
    loss_ablated: float
    loss_mean_ablated: float
    kl: float
    loss_recovered: float
    loss_tokens: int
    top_token_kept: float


class Replacement(NamedTuple):
    """What stands in for some of a model's sites, all at once."""

    means: Mapping[str, Tensor]
    """For each site that is replaced, what mean ablation puts there."""
    coder: Coder | Transcoders | None = None
    reads: Sequence[str] = ()
    from_store: Callable[[np.ndarray], Tensor] | None = None
    """In place of a coder that reads the pass: the reconstruction of these rows of the store."""


def spliced_losses(
    model: "models.LoadedModel",
    replacement: Replacement,
    store: Store,
    rows: Rows,
    tokens: int,
    comm: Communicator,
) -> Losses:
    """Only the positions of `rows` are replaced. The ranks divide the batches."""
    with comm.agree(patient=True):
        # To answer this a plain module is run, which must not happen first under a splice.
        language.need_causal(model, "The loss")
        sequences = _sample_sequences(store, rows, tokens)
    replays = None

    def sums_of(group: list[_Sequence]) -> Tensor:
        nonlocal replays
        passes = _Passes(model, replacement, store, group, replays)
        sums = [*passes.summed_losses(), sum(map(len, passes.counted))]
        replays = passes.replays
        return torch.tensor(sums, dtype=torch.float64, device="cpu")

    groups, added = list(_batches(sequences)), np.zeros(7)
    with progress("Measuring the loss", len(sequences)) as advance, cpu.tuned(model.module):
        for group, sums in zip(groups, divided(comm, groups, sums_of), strict=True):
            added += sums.numpy()
            advance(len(group))
    totals, predicted = added[:-1], int(added[-1])
    if not predicted:
        raise InputError("No token follows any of the rows, so there is nothing to predict.")
    clean, spliced, ablated, mean_ablated, kl, kept = (totals / predicted).tolist()
    if ablated == clean:
        raise InputError(
            f"Zeros at {', '.join(replacement.means)} change no prediction, so the model does not "
            "go on from that value. Choose a site that it does use: for a router, its ':input'."
        )
    recovered = (ablated - spliced) / (ablated - clean)
    # Rounding can take the divergence of two equal distributions just below zero.
    return Losses(clean, spliced, ablated, mean_ablated, max(kl, 0.0), recovered, predicted, kept)


class _Passes:
    """The four passes over one batch. All but the first may replay the blocks before the sites.

    `replays` says whether this model allows that. None means that it has yet to be tried.
    """

    def __init__(
        self,
        model: "models.LoadedModel",
        replacement: Replacement,
        store: Store,
        group: list["_Sequence"],
        replays: bool | None,
    ) -> None:
        self.model, self.replacement, self.store, self.replays = model, replacement, store, replays
        batch = inputs.pad(model, [sequence.tokens for sequence in group])
        assert batch.tokens is not None and batch.mask is not None  # noqa: PT018
        self.ids, self.mask = batch.tokens, batch.mask
        kept = torch.zeros_like(batch.mask)
        for marks, sequence in zip(kept, group, strict=True):
            marks[store["position"].gather(sequence.rows).long()] = True
        self.positions = MarkedPositions(kept)
        predicting = kept if _is_masked(store) else batch.mask
        self.counted = [
            marks[: len(sequence.tokens) - 1].nonzero()[:, 0]
            for marks, sequence in zip(predicting, group, strict=True)
        ]
        """For each sequence, the positions whose prediction of the next token counts."""
        self.rows = np.concatenate([sequence.rows for sequence in group])
        self.replay = Replay(model.module)

    def summed_losses(self) -> list[float]:
        """The clean, spliced, ablated and mean-ablated losses, the KL, and the top tokens kept."""
        means = self.replacement.means
        clean = self._run(self._check_rows, self.replay.recording())
        spliced = self._edited(self._reconstruction)
        sums = [self._loss(clean), self._loss(spliced)]
        compared = self._compared(clean, spliced)
        del clean, spliced
        sums.append(self._loss(self._edited(lambda at: torch.zeros_like(at.outputs))))
        sums.append(self._loss(self._edited(lambda at: means[at.site].expand_as(at.outputs))))
        return [*sums, *compared]

    def _reconstruction(self, at: Splice) -> Tensor:
        from_store = self.replacement.from_store
        return at.reconstruction if from_store is None else from_store(self.rows)

    def _edited(self, rewrite: _Rewrite) -> Tensor:
        if self.replays is False or not self.replay.possible:
            return self._run(rewrite, nullcontext())
        if self.replays:
            return self._run(rewrite, self.replay.replaying())
        # Blocks might also communicate in a way that a replay cannot see, such as through a
        # global. So the first edited pass runs both ways, and they must agree in every bit.
        whole = self._run(rewrite, nullcontext())
        try:
            self.replays = torch.equal(whole, self._run(rewrite, self.replay.replaying()))
        except Exception:  # The whole pass has just worked, so the replay is at fault.
            self.replays = False
        return whole

    def _run(self, rewrite: _Rewrite, around: AbstractContextManager[None]) -> Tensor:
        means, coder, reads, _ = self.replacement
        module, writes = self.model.module, list(means)
        with splice(module, coder, rewrite, self.positions, reads=reads, writes=writes), around:
            return language.logits(self.model, self.ids, self.mask)

    def _check_rows(self, at: Splice) -> Tensor:
        """The clean pass's rewrite, which changes nothing."""
        self.replay.stop_recording()
        stored = self.store[at.site].gather(self.rows).to(at.outputs)
        if (at.outputs - stored).square().sum() > _LARGEST_MISMATCH * stored.square().sum():
            raise InputError(
                f"{self.model.name} no longer gives the activations that the store holds. Use the "
                "model that the store was collected from, or collect it again."
            )
        return at.outputs

    def _predictions(self, logits: Tensor) -> Iterator[Tensor]:
        """Log-probabilities a sequence at a time, since a whole batch's would double its memory."""
        for scores, places in zip(logits, self.counted, strict=True):
            # A slice copies nothing, and the positions are often all but the last.
            is_prefix = len(places) and places[-1] == len(places) - 1
            chosen = scores[: len(places)] if is_prefix else scores[places]
            yield chosen.log_softmax(-1, dtype=torch.float32)

    def _loss(self, logits: Tensor) -> float:
        parts = zip(
            self._predictions(logits), self.ids.to(logits.device), self.counted, strict=True
        )
        return -float(sum(log_p.gather(1, ids[at + 1, None]).sum() for log_p, ids, at in parts))

    def _compared(self, clean: Tensor, spliced: Tensor) -> tuple[float, float]:
        """The KL divergence, and at how many positions both have the same likeliest token."""
        divergences, kept = [], []
        for log_p, log_q in zip(self._predictions(clean), self._predictions(spliced), strict=True):
            divergences.append(_kl(log_p, log_q))
            kept.append((_likeliest(log_p) == _likeliest(log_q)).sum())
        return float(sum(divergences)), float(sum(kept))


def _is_masked(store: Store) -> bool:
    """Whether only the predictions at the rows' own positions count.

    Other speakers' tokens would dilute the figures, and so would, in a packed sequence, those of
    the documents that are not held out.
    """
    options = store.provenance.options
    has_own_mask = options.get("mask_key") not in (None, "attention_mask")
    return bool(options.get("roles") or options.get("pack") or has_own_mask)


def _likeliest(log_p: Tensor) -> Tensor:
    # On a CPU, PyTorch's argmax is not vectorised and NumPy's is.
    return torch.from_numpy(log_p.numpy().argmax(-1)) if log_p.is_cpu else log_p.argmax(-1)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = log_p.exp()
    # A token that the model rules out adds nothing, though -inf less -inf is NaN.
    return (log_p - log_q).mul_(p).masked_fill_(p == 0, 0).sum()


class _Sequence(NamedTuple):
    tokens: Tensor
    rows: np.ndarray


def _sample_sequences(store: Store, rows: Rows, tokens: int) -> list[_Sequence]:
    """Whole sequences in a fixed random order, until they have `tokens` rows between them."""
    found: dict[int, np.ndarray] = {}
    count = 0
    for place in np.random.default_rng(0).choice(len(rows), min(tokens, len(rows)), replace=False):
        number = int(store["sequence"].gather(rows.take(np.array([place]))))
        if number not in found:
            found[number] = _rows_of_sequence(store, rows, number, place)
            count += len(found[number])
        if count >= tokens:
            break
    sequences = map(_Sequence, store.sequences(found), found.values())
    return sorted(sequences, key=lambda sequence: -len(sequence.tokens))


def _rows_of_sequence(store: Store, rows: Rows, number: int, place: int) -> np.ndarray:
    """They are consecutive, so a window around `place` grows until it has more on both sides."""
    reach = 256
    while True:
        near = rows.take(np.arange(max(0, place - reach), min(len(rows), place + reach)))
        own = near[store["sequence"].gather(near).numpy() == number]
        if len(own) < reach:
            return own
        reach *= 2


def _batches(longest_first: list[_Sequence]) -> Iterator[list[_Sequence]]:
    start = 0
    while start < len(longest_first):
        size = max(1, _TOKENS_AT_ONCE // len(longest_first[start].tokens))
        yield longest_first[start : start + size]
        start += size

"""Choosing a batch's largest pre-activations, when each rank holds a slice of the latents."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hookline.kernels import Entries, Kernels
from hookline.parallel import Communicator

_DIGITS = 1 << 11


@dataclass(frozen=True)
class Selector:
    """`inputs` (B, D) is the global batch; `encoder` and `bias` are this rank's latents.

    Every method is collective, and returns the chosen entries that belong to this rank.
    """

    inputs: Tensor
    encoder: Tensor
    bias: Tensor
    kernels: Kernels
    comm: Communicator

    def per_row(self, k: int) -> Entries:
        """The k largest positive entries of each row."""
        values, latents = self.kernels.top_k(self.inputs, self.encoder, self.bias, k)
        keep = values > 0
        if self.comm.get_size() > 1:
            keep &= self._among_largest(values)
        return Entries.where(keep, values, latents)

    def per_batch(self, k: int) -> tuple[Entries, float]:
        """The B·k largest positive entries of the batch with any ties, and their cutoff.

        Each row offers 2k. A row whose every offer makes the cut may have more, and is asked again.
        """
        settled: list[Entries] = []
        rows = torch.arange(len(self.inputs), device=self.inputs.device)
        inputs, width = self.inputs, 2 * k
        while True:
            values, latents = self.kernels.top_k(inputs, self.encoder, self.bias, width)
            known = torch.cat([values.flatten(), *(part.values for part in settled)])
            cutoff = self._nth_largest(known, k * len(self.inputs))
            again = values.amin(1) > cutoff
            part = Entries.where((values >= cutoff) & ~again[:, None], values, latents)
            settled.append(part._replace(rows=rows[part.rows]))
            if not self.comm.all_reduce(again.sum()[None]):
                break
            rows, width = rows[again], 4 * width
            inputs = self.inputs[rows]
        entries = Entries.join(settled)
        keep = ((entries.values >= cutoff) & (entries.values > 0)).nonzero()[:, 0]
        return Entries(*(field[keep] for field in entries)), cutoff

    def _among_largest(self, values: Tensor) -> Tensor:
        """Which of `values` (B, k) are in their row's top k over all ranks.

        Each rank judges a share of the rows, so more ranks add neither bytes nor work.
        """
        ranks, k = self.comm.get_size(), values.shape[1]
        shares = [len(part) for part in values.tensor_split(ranks)]
        judged = shares[self.comm.get_rank()]
        offers = self.comm.all_to_all(values, shares, [judged] * ranks)
        by_row = offers.view(ranks, judged, k).transpose(0, 1).flatten(1)
        winners = by_row.topk(k, sorted=False).indices
        won = torch.zeros_like(by_row, dtype=torch.bool).scatter_(1, winners, True)
        by_rank = won.view(judged, ranks, k).transpose(0, 1).flatten(0, 1)
        return self.comm.all_to_all(by_rank, [judged] * ranks, shares)

    def _nth_largest(self, values: Tensor, n: int) -> float:
        """Over all ranks' non-negative `values`, by exchanging three small histograms.

        Such floats sort as their bits do, so the answer can be found eleven bits at a time.
        """
        bits, answer = values.abs().view(torch.int32), 0
        for shift in (22, 11, 0):
            digits = (bits >> shift) & (_DIGITS - 1)
            counts = self.comm.all_reduce(digits.bincount(minlength=_DIGITS))
            at_least = counts.flip(0).cumsum(0).flip(0)
            digit = int((at_least >= n).sum()) - 1
            n -= int(at_least[digit] - counts[digit])
            bits, answer = bits[digits == digit], answer | digit << shift
        return float(torch.tensor(answer, dtype=torch.int32).view(torch.float32))

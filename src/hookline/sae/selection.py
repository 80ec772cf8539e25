"""Choosing a batch's largest pre-activations, when each rank holds a slice of the latents."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hookline.parallel import Communicator
from hookline.sae.kernels import Entries, Kernels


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
            keep &= self._among_largest(values)[0]
        return Entries.where(keep, values, latents)

    def per_batch(self, k: int) -> tuple[Entries, Tensor]:
        """The B·k largest positive entries of the batch, and the smallest value among them."""
        count = k * len(self.inputs)
        candidates = self._candidates(k, count)
        values, order = candidates.values.topk(count, sorted=False)
        keep, cutoff = self._among_largest(values[None])
        chosen = order[keep[0] & (values > 0)]
        return Entries(*(field[chosen] for field in candidates)), cutoff[0]

    def _candidates(self, k: int, count: int) -> Entries:
        """Entries that include this rank's `count` largest, without ever holding B x L numbers.

        Each row offers 2k. A row whose every offer makes the cut may have more, and is asked again.
        """
        settled: list[Entries] = []
        rows = torch.arange(len(self.inputs), device=self.inputs.device)
        inputs, width = self.inputs, 2 * k
        while len(rows):
            values, latents = self.kernels.top_k(inputs, self.encoder, self.bias, width)
            known = torch.cat([values.flatten(), *(part.values for part in settled)])
            cutoff = known.kthvalue(len(known) - count + 1).values
            again = values.amin(1) > cutoff
            part = Entries.where((values >= cutoff) & ~again[:, None], values, latents)
            settled.append(part._replace(rows=rows[part.rows]))
            rows, width = rows[again], 4 * width
            inputs = self.inputs[rows]
        return Entries.join(settled)

    def _among_largest(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Which of `values` (rows, n) are in their row's top n over all ranks, and each n-th."""
        n = values.shape[1]
        everyone = self.comm.all_gather(values[None]).movedim(0, 1).flatten(1)
        largest, places = everyone.topk(n, sorted=False)
        keep = torch.zeros_like(everyone, dtype=torch.bool).scatter_(1, places, True)
        return keep.narrow(1, n * self.comm.get_rank(), n), largest.amin(1)

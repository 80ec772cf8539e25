"""The kernels in PyTorch's own operators, for any device."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hookline.kernels.interface import Adam, Entries, Weight

_TILE_ELEMENTS = 1 << 25


class TorchKernels:
    def taking_cores(self) -> AbstractContextManager[object]:
        return nullcontext()

    def multiply(self, left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
        return left @ middle @ right

    def top_k(self, inputs: Tensor, encoder: Tensor, bias: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values = inputs.new_zeros(len(inputs), k)
        latents = torch.zeros_like(values, dtype=torch.int64)
        found = min(k, len(encoder))
        height = max(1, _TILE_ELEMENTS // max(1, len(encoder)))
        low_precision = inputs.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=low_precision):
            for start in range(0, len(inputs), height):
                rows = slice(start, start + height)
                pre = torch.nn.functional.linear(inputs[rows], encoder, bias)
                values[rows, :found], latents[rows, :found] = pre.topk(found, sorted=False)
        return values.relu_(), latents

    def decode(self, entries: Entries, decoder: Tensor, n_rows: int) -> Tensor:
        (_, latents, values), starts = _grouped(entries, entries.rows, n_rows)
        return _weighted_sums(decoder, latents, values, starts)

    def update(
        self,
        entries: Entries,
        inputs: Tensor,
        errors: Tensor,
        encoder: Weight,
        decoder: Weight,
        adam: Adam,
    ) -> Tensor:
        (rows, _, values), starts = _grouped(entries, entries.latents, len(decoder.value))
        with torch.enable_grad():
            gradient = _weighted_sums(errors, rows, values.requires_grad_(), starts)
        # This derivative is errors[row] · decoder[latent] for each entry, without gathering either.
        (slopes,) = torch.autograd.grad(gradient, values, decoder.value)
        decoder.descend_on_sphere(gradient.detach(), adam)
        del gradient
        rows = rows % len(inputs)
        encoder.descend(_weighted_sums(inputs, rows, slopes, starts), adam)
        return _weighted_sums(inputs.new_ones(len(inputs), 1), rows, slopes, starts)[:, 0]


def _grouped(entries: Entries, keys: Tensor, n_keys: int) -> tuple[Entries, Tensor]:
    """The entries sorted by key, and where each key's run starts."""
    keys, order = keys.sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(n_keys, device=keys.device))
    return Entries(*(field[order] for field in entries)), starts


def _weighted_sums(table: Tensor, indices: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    return embedding_bag(indices, table, starts, mode="sum", per_sample_weights=weights)

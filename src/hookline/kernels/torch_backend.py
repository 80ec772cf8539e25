"""The kernels in PyTorch's own operators, for any device. The others are checked against these."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from hookline.kernels.interface import Adam, ByLatent, Code, Kernels, Weight

# Work that need not be done whole is done in tiles of about this many elements.
TILE_ELEMENTS = 1 << 25
# With this many rows, a product is limited by arithmetic and not by reading the other matrix.
_ENOUGH_ROWS = 1024

Largest = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""From scores and n, each row's n largest scores in float32, and their columns."""


class TorchKernels:
    name = "torch"

    def taking_cores(self) -> AbstractContextManager[object]:
        return nullcontext()

    def multiply(self, *matrices: Tensor) -> Tensor:
        return reduce(torch.matmul, matrices)

    def select(self, inputs: Tensor, encoder: Tensor, bias: Tensor, slots: int) -> Code:
        if inputs.is_cuda and torch.cuda.get_device_capability(inputs.device) >= (8, 0):
            return select_by_bfloat16(self, top_k, inputs, encoder, bias, slots)
        values, latents = _largest_products(top_k, inputs, encoder, bias, min(slots, len(encoder)))
        return _in_slots(Code(latents, values.relu_(), len(encoder)), slots)

    def decode(self, code: Code, decoder: Tensor) -> Tensor:
        return embedding_bag(code.indices, decoder, mode="sum", per_sample_weights=code.values)

    def slopes(self, code: Code, errors: Tensor, decoder: Tensor) -> Tensor:
        # The derivative of `decode` takes these products without gathering the decoder's rows.
        with torch.enable_grad():
            values = code.values.detach().requires_grad_()
            decoded = self.decode(code.with_values(values), decoder.detach())
        (slopes,) = torch.autograd.grad(decoded, values, errors)
        return slopes.masked_fill_(code.values == 0, 0)

    def by_latent(self, code: Code) -> ByLatent:
        # A GPU's sort makes one pass for each byte of the keys.
        dtype = torch.int16 if code.n_latents < 2**15 - 1 else torch.int32
        latents = code.indices.to(dtype).masked_fill_(code.values == 0, code.n_latents)
        latents, places = latents.flatten().sort(stable=True)
        every = torch.arange(code.n_latents + 1, device=latents.device, dtype=dtype)
        return ByLatent(torch.searchsorted(latents, every), places)

    def totals(self, slots: ByLatent, values: Tensor) -> Tensor:
        listed = values.flatten()[slots.places]
        return torch.segment_reduce(listed, "sum", offsets=slots.starts, unsafe=True)

    def update(
        self,
        weight: Weight,
        slots: ByLatent,
        values: Tensor,
        rows: Tensor,
        adam: Adam,
        *,
        unit_norm: bool = False,
    ) -> None:
        sources, listed = slots.places // values.shape[1], values.flatten()[slots.places]
        # The unused slots must go in some bag. A GPU sums each bag serially, so they get many.
        spare = torch.arange(0, values.numel(), values.shape[1], device=values.device)
        bags = torch.cat([slots.starts[:-1], spare.add_(slots.starts[-1]).clamp_(max=len(listed))])
        gradients = embedding_bag(sources, rows, bags, mode="sum", per_sample_weights=listed)
        gradients = gradients[: len(weight.value)]
        for latents in _tiles(*weight.value.shape):
            part, gradient = Weight(*(tensor[latents] for tensor in weight)), gradients[latents]
            if unit_norm:
                along = torch.linalg.vecdot(gradient, part.value)[:, None]
                gradient.addcmul_(along, part.value, value=-1)
            part.descend(gradient, adam)
            if unit_norm:
                part.value.div_(part.value.norm(dim=1, keepdim=True))


def top_k(scores: Tensor, n: int) -> tuple[Tensor, Tensor]:
    values, columns = scores.topk(n, sorted=False)
    return values.float(), columns


def select_by_bfloat16(
    kernels: Kernels, largest: Largest, inputs: Tensor, encoder: Tensor, bias: Tensor, slots: int
) -> Code:
    """`select` for a GPU: a bfloat16 product names some spare candidates, and float32 decides."""
    n_latents = len(encoder)
    n_candidates = min(n_latents, slots + max(8, slots // 8))
    rounded = inputs.bfloat16(), encoder.bfloat16(), bias.bfloat16()
    rough, candidates = _largest_products(largest, *rounded, n_candidates)
    # A candidate that is negative by more than rounding could explain is not worth computing.
    hopeless = rough <= rough.amax(1, keepdim=True).abs() / -64
    exact = kernels.slopes(Code(candidates, (~hopeless).float(), n_latents), inputs, encoder)
    exact.add_(bias[candidates]).masked_fill_(hopeless, 0).relu_()
    if n_candidates <= slots:
        return _in_slots(Code(candidates, exact, n_latents), slots)
    values, kept = largest(exact, slots)
    return Code(candidates.gather(1, kept), values, n_latents)


def _largest_products(
    largest: Largest, inputs: Tensor, encoder: Tensor, bias: Tensor, n: int
) -> tuple[Tensor, Tensor]:
    """Each row's `n` largest pre-activations, and their latents."""
    # A tile of few rows waits for the encoder to be read, so it may be as large as the encoder.
    fitting = TILE_ELEMENTS >> (len(encoder) - 1).bit_length()
    height = max(fitting, min(encoder.shape[1], _ENOUGH_ROWS))
    found = [largest(torch.addmm(bias, tile, encoder.T), n) for tile in inputs.split(height)]
    values, latents = zip(*found, strict=True)
    return torch.cat(values), torch.cat(latents)


def _in_slots(code: Code, slots: int) -> Code:
    unused = (0, slots - code.values.shape[1])
    return Code(pad(code.indices, unused), pad(code.values, unused), code.n_latents)


def _tiles(n_rows: int, width: int) -> list[slice]:
    height = max(1, TILE_ELEMENTS // max(1, width))
    return [slice(start, start + height) for start in range(0, n_rows, height)]

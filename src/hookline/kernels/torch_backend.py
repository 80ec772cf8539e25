"""The kernels in PyTorch's own operators, for any device. The others are checked against these."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from hookline.kernels.interface import Adam, ByLatent, Code, Weight

# No temporary tensor has many more elements than this.
TILE_ELEMENTS = 1 << 25


class TorchKernels:
    name = "torch"

    def taking_cores(self) -> AbstractContextManager[object]:
        return nullcontext()

    def multiply(self, left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
        return left @ middle @ right

    def select(self, inputs: Tensor, encoder: Tensor, bias: Tensor, slots: int) -> Code:
        values = inputs.new_zeros(len(inputs), slots)
        indices = torch.zeros_like(values, dtype=torch.int64)
        found = min(slots, len(encoder))
        rounds = inputs.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if rounds else inputs.dtype
        x, weight, offset = inputs.to(dtype), encoder.to(dtype), bias.to(dtype)
        for rows in _tiles(len(inputs), len(encoder)):
            pre = torch.addmm(offset, x[rows], weight.T)
            values[rows, :found], indices[rows, :found] = pre.topk(found, sorted=False)
        code = Code(indices, values.relu_(), len(encoder))
        if rounds:
            exact = self.slopes(code, inputs, encoder) + bias[indices]
            code = code.with_values(exact.relu_() * (values > 0))
        return code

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
        latents = code.indices.int().masked_fill_(code.values == 0, code.n_latents)
        latents, places = latents.flatten().sort(stable=True)
        every = torch.arange(code.n_latents + 1, device=latents.device, dtype=latents.dtype)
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
        # The last bag takes the unused slots, and is dropped.
        gradients = embedding_bag(
            sources, rows, slots.starts, mode="sum", per_sample_weights=listed
        )[:-1]
        for latents in _tiles(*weight.value.shape):
            part, gradient = Weight(*(tensor[latents] for tensor in weight)), gradients[latents]
            if unit_norm:
                along = torch.linalg.vecdot(gradient, part.value)[:, None]
                gradient.addcmul_(along, part.value, value=-1)
            part.descend(gradient, adam)
            if unit_norm:
                part.value.div_(part.value.norm(dim=1, keepdim=True))


def _tiles(n_rows: int, width: int) -> list[slice]:
    height = max(1, TILE_ELEMENTS // max(1, width))
    return [slice(start, start + height) for start in range(0, n_rows, height)]

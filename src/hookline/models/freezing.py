"""Freezing a transformer's attention patterns and its norms' divisors at those of one pass.

It intercepts PyTorch's operations and knows no module by name, so it changes nothing on the model.
Whether it caught every non-linearity of a given model is for the caller to check.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hookline.errors import InputError
from hookline.models.cpu import linear

_HELD = {
    *(torch.softmax, Tensor.softmax, functional.softmax),
    *(torch.rsqrt, Tensor.rsqrt, torch.sqrt, Tensor.sqrt),
}
_CASTS = {Tensor.float, Tensor.to, Tensor.type}


def cannot_freeze(name: str, evidence: str) -> InputError:
    return InputError(
        f"{name} cannot be frozen, so its graph would be wrong: {evidence}. Tracing needs a model "
        "that is linear apart from softmax attention (eager or sdpa), LayerNorm or RMSNorm, and "
        "MLPs that each have a transcoder, as GPT-2, GPT-NeoX, Llama, Qwen and Gemma are. Remove "
        "any hook that changes its values, or use hookline.attribute, which takes any model."
    )


class Freezer(TorchFunctionMode):
    """A context in which patterns and divisors are constants.

    The first pass, of one sequence, records them. After `rewind()`, another pass gets the same
    ones in the same order, whatever its values and for any number of copies of the sequence.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._recorded: list[Tensor] = []
        self._replaying: Iterator[Tensor] | None = None
        self._own: dict[Callable, Callable] = {
            functional.scaled_dot_product_attention: self._attention,
            functional.layer_norm: self._layer_norm,
            functional.rms_norm: self._rms_norm,
            functional.linear: _linear,
            torch.addmm: _addmm,
        }

    def rewind(self) -> None:
        self._replaying = iter(self._recorded)

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = self._own.get(func, func)(*args, **(kwargs or {}))
        if func in _HELD:
            return self._held(result)
        # transformers computes RMSNorm in float32, which would round a float64 model's values.
        is_cast = func in _CASTS and isinstance(result, Tensor) and result.requires_grad
        if is_cast and (args[0].dtype, result.dtype) == (torch.float64, torch.float32):
            return args[0].to(result.device)
        return result

    def _held(self, value: Tensor) -> Tensor:
        if self._replaying is None:
            self._recorded.append(value.detach().clone())
            return value.detach()
        held = next(self._replaying, None)
        if held is None or held.shape not in (value.shape, (1, *value.shape[1:])):
            raise cannot_freeze(self._name, "two passes over the prompt ran different operations")
        return held.expand_as(value)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **more: Any) -> Any:
        # Attending to the identity gives the pattern itself, under the model's own mask and scale.
        length = key.shape[-2]
        identity = torch.eye(length).to(value).expand(*value.shape[:-1], length)
        with torch.no_grad():
            pattern = functional.scaled_dot_product_attention(query, key, identity, *rest, **more)
        if (group := query.shape[-3] // value.shape[-3]) > 1:
            value = value.repeat_interleave(group, -3)
        return self._held(pattern).contiguous() @ value

    def _layer_norm(
        self,
        x: Tensor,
        normalized_shape: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        centred = x - x.mean(_last_axes(normalized_shape), keepdim=True)
        scaled = self._rms_norm(centred, normalized_shape, weight, eps)
        return scaled if bias is None else scaled + bias

    def _rms_norm(
        self,
        x: Tensor,
        normalized_shape: Any,
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor:
        wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        squares = wide.square().mean(_last_axes(normalized_shape), keepdim=True)
        gain = self._held((squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt())
        return x * (gain if weight is None else gain * weight.detach()).to(x.dtype)


def _last_axes(shape: Any) -> list[int]:
    return list(range(-len(shape), 0))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not input.requires_grad or weight.ndim != 2:
        return functional.linear(input, weight, bias)
    return _Linear.apply(input, weight.detach(), None if bias is None else bias.detach())


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor:
    """This is how GPT-2 spells a linear layer."""
    if scales or input.ndim != 1 or mat2.grad_fn is not None:
        return torch.addmm(input, mat1, mat2, **scales)
    return _linear(mat1, mat2.T, input)


class _Linear(torch.autograd.Function):
    """A linear layer whose backward pass leaves out the rows and columns that are all zeros.

    Those are most of them: the positions after a target's, and the queries and keys.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight, ctx.columns = weight, None
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        flat = gradient.flatten(0, -2)
        rows = torch.linalg.vector_norm(flat, dim=1).nonzero().flatten()
        used = flat.index_select(0, rows)
        columns = used.abs().sum(0).nonzero().flatten()
        # Every pass tends to have the same columns, so their weights are gathered once.
        if ctx.columns is None or not torch.equal(columns, ctx.columns):
            is_all = len(columns) == len(ctx.weight)
            ctx.columns, ctx.part = columns, ctx.weight if is_all else ctx.weight[columns]
        if ctx.part is not ctx.weight:
            used = used.index_select(1, columns)
        result = flat.new_zeros(len(flat), ctx.weight.shape[1])
        result.index_copy_(0, rows, linear(used, ctx.part.T))
        return result.unflatten(0, gradient.shape[:-1]), None, None

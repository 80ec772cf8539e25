"""Faster float32 passes on the CPU. The results differ from PyTorch's own only by rounding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hookline.hooks.handles import MethodHook

# With fewer rows or weights than these, preparing a product costs oneDNN more than it gains.
_LEAST_ROWS = 128
_LEAST_WEIGHTS = 1 << 18
# Row counts are rounded up to this many binary digits, and to a multiple of this step.
_SIZE_BITS, _LEAST_STEP = 5, 16


@contextmanager
def tuned(model: nn.Module) -> Iterator[None]:
    """Within the block, the model's linear layers and GPT-2's GELU take their fastest route.

    That applies to float32 passes on the CPU without gradients. Any other pass runs as usual,
    every hook sees the values that it would have seen, and nothing stays on the model.
    """
    from transformers.activations import NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    routes: dict[type, Callable[[Any, Tensor], Tensor]] = {NewGELUActivation: _gelu}
    if _onednn_is_faster():
        routes[nn.Linear] = lambda layer, x: linear(x, layer.weight, layer.bias)
        routes[Conv1D] = lambda layer, x: linear(x, layer.weight.T, layer.bias)
    with ExitStack() as stack:
        for layer in model.modules():
            # A subclass, or a layer whose `forward` was replaced, may compute something else.
            if type(layer) in routes and "forward" not in vars(layer):
                around = partial(_reroute, partial(routes[type(layer)], layer))
                stack.callback(MethodHook(layer, "forward", around).remove)
        yield


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`nn.functional.linear`, computed by oneDNN where that is faster."""
    large = weight.numel() >= _LEAST_WEIGHTS and x.shape[:-1].numel() >= _LEAST_ROWS
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if large and _onednn_is_faster() and torch.backends.mkldnn.enabled and _plain(*tensors):
        return _onednn_linear(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN compiles 0.6 MB of code for each shape that it meets, and keeps a thousand of them.

    Batches of text come in hundreds of sizes, so rows are padded to one of a few.
    """
    rows = x.flatten(0, -2)
    step = max(2 ** (len(rows).bit_length() - _SIZE_BITS), _LEAST_STEP)
    if spare := -len(rows) % step:
        rows = torch.cat([rows, rows.new_zeros(spare, rows.shape[1])])
    product = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    # Not a slice: autograd forbids changing in place a view that a custom function returns.
    return product.resize_(*x.shape[:-1], len(weight))


def _gelu(_: nn.Module, x: Tensor) -> Tensor:
    """transformers spells out this formula in eight operations, each a pass over memory."""
    return nn.functional.gelu(x, approximate="tanh")


def _reroute(route: Callable, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and _plain(args[0]):
        return route(args[0])
    return forward(*args, **kwargs)


def _plain(*tensors: Any) -> bool:
    """Whether these are ordinary float32 CPU tensors, with neither autograd nor autocast on."""
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")) and all(
        type(one) in (Tensor, nn.Parameter)
        and (one.is_cpu, one.dtype, one.layout) == (True, torch.float32, torch.strided)
        for one in tensors
    )


@cache
def _onednn_is_faster() -> bool:
    """PyTorch multiplies with MKL, which reaches half of oneDNN's speed on AMD's AVX-512.

    The processor decides and no timing does, so that one machine always gives the same bits.
    """
    processor = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and processor.exists()
        and "AuthenticAMD" in processor.read_text()
    )

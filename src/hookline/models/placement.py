"""Where a model's weights are. A `device_map` may spread them, or offload them to RAM or disk.

In place of an offloaded weight the model has an empty one on the `meta` device. accelerate's hook
on the module, `_hf_hook`, fetches the real one for each call.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


def device_of(model: nn.Module) -> torch.device:
    """The device on which the model's first layer runs, and so where its inputs belong."""
    for module in model.modules():
        for hook in _offloading_hooks(module):
            return torch.device(hook.execution_device)
        for parameter in module.parameters(recurse=False):
            return parameter.device
    return next((buffer.device for buffer in model.buffers()), torch.device("cpu"))


def dtype_of(model: nn.Module) -> torch.dtype:
    floats = (one.dtype for one in model.parameters() if one.is_floating_point())
    return next(floats, torch.get_default_dtype())


def offloaded(model: nn.Module) -> dict[Tensor, Callable[[], Tensor]]:
    """For each empty weight that stands for an offloaded one, a call that fetches its values."""
    found: dict[Tensor, Callable[[], Tensor]] = {}
    for module in model.modules():
        for hook in _offloading_hooks(module):
            reach = {"recurse": hook.place_submodules}
            for name, one in chain(module.named_parameters(**reach), module.named_buffers(**reach)):
                if one.is_meta:
                    found[one] = partial(_fetch, hook.weights_map, name, one.dtype)
    return found


def real(model: nn.Module, weight: Tensor) -> Tensor:
    """The values of one of the model's weights, even if it is offloaded."""
    return offloaded(model).get(weight, lambda: weight)() if weight.is_meta else weight


def _fetch(weights: Any, name: str, dtype: torch.dtype) -> Tensor:
    # On disk a weight has the checkpoint's dtype, which may not be the one that it runs in.
    return weights[name].to(dtype)


def _offloading_hooks(module: nn.Module) -> Iterator[Any]:
    attached = vars(module).get("_hf_hook")
    hooks = getattr(attached, "hooks", [attached])
    return (hook for hook in hooks if getattr(hook, "offload", False))

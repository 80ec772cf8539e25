"""`list_sites`: run a model once to see what can be hooked."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn

from hookline.hooks import values
from hookline.hooks.eager import eager
from hookline.hooks.handles import all_or_none, register_hook_to_module
from hookline.hooks.modes import evaluating
from hookline.hooks.paths import ModelLike, as_module, named_submodules
from hookline.hooks.sites import is_callable
from hookline.parallel import unwrap


class SiteInfo(NamedTuple):
    path: str
    kind: str  # the module's class
    shape: tuple[int, ...] | None  # of the main tensor of its first output, if there was one
    calls: int  # in one pass


def list_sites(model: ModelLike, /, *args: Any, **kwargs: Any) -> list[SiteInfo]:
    """Every hookable path, from one call of the model in eval mode and without gradients."""
    model = as_module(model)
    found = {
        path: module
        for path, module in named_submodules(model).items()
        if not isinstance(module, torch.jit.ScriptModule) and is_callable(module)
    }
    shapes: dict[nn.Module, list] = defaultdict(list)

    def note(module: nn.Module, args: Any, output: Any) -> None:
        route = values.main_route(output)
        tensor = None if route is None else values.fetch(output, route)
        shapes[module].append(None if tensor is None or tensor.is_nested else tuple(tensor.shape))

    hooks = (register_hook_to_module(module, note, "fwd") for module in set(found.values()))
    with all_or_none(hooks), eager(), evaluating(model), torch.no_grad():
        unwrap(model)(*args, **kwargs)
    return [
        SiteInfo(path, type(module).__name__, next(iter(shapes[module]), None), len(shapes[module]))
        for path, module in found.items()
    ]

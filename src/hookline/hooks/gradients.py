"""Read or change the gradient at a site.

PyTorch's module backward hooks forbid in-place operations beside the module and miss keyword
arguments and dict outputs. A hook on the tensor itself would also count its other users, and is
lost when a view is changed in place. So the model continues from a copy, and the copy is hooked.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hookline.errors import InputError, StateError
from hookline.hooks import values
from hookline.hooks.sites import Site

# Copied input -> (the caller's tensor, the copy's version). Shared, because contexts nest.
_originals = WeakIdKeyDictionary()


class GradientTaps:
    def __init__(self) -> None:
        self._removed = False

    def remove(self) -> None:
        """Graphs outlive the context, so their hooks are silenced, not hunted down."""
        self._removed = True

    def tap(self, site: Site, carried: Any, hook: Callable[[Tensor], Tensor | None] | None) -> Any:
        """`carried`, with the site's tensor replaced by a copy whose gradient goes to `hook`."""
        route = site.route(carried)
        tensor = values.fetch(carried, route)
        _check_differentiable(site, tensor)
        # A frozen model has gradients too, once something asks for them.
        copy = (tensor if tensor.requires_grad else tensor.detach().requires_grad_()).clone()
        if hook is not None:
            copy.register_hook(lambda grad: None if self._removed or grad is None else hook(grad))
        if site.at_input:
            _originals[copy] = (tensor, copy._version)
        return values.replace(carried, route, copy)


def write_back(module: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
    """A forward hook: if the module changed a copied input in place, its caller must see that."""
    for copy in values.tensors((args, kwargs)):
        while copy in _originals:  # several sites may have tapped the same input
            original, version = _originals.pop(copy)
            if copy._version != version:
                original.copy_(copy)
            copy = original


def _check_differentiable(site: Site, tensor: Tensor) -> None:
    if not torch.is_grad_enabled():
        raise StateError(
            f"Site {site.name!r} needs gradients, and they are off. Leave torch.no_grad() or "
            "inference_mode(); with gradient checkpointing, pass use_reentrant=False."
        )
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise InputError(f"Site {site.name!r} holds {tensor.dtype}, which has no gradient.")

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


class GradientTaps:
    def __init__(self) -> None:
        self._removed = False
        self._originals = WeakIdKeyDictionary()  # copied input -> (the caller's tensor, version)

    def __reduce__(self) -> tuple:
        return type(self), ()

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
            self._originals[copy] = (tensor, copy._version)
        return values.replace(carried, route, copy)

    def write_back(self, module: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        """If the module changed its copied input in place, its caller must see the change."""

        def restore(copy: Tensor) -> Tensor:
            original, version = self._originals.pop(copy, (None, copy._version))
            if copy._version != version:
                original.copy_(copy)
                restore(original)  # two sites may have tapped the same input
            return copy

        values.map_tensors(restore, (args, kwargs))


def _check_differentiable(site: Site, tensor: Tensor) -> None:
    if not torch.is_grad_enabled():
        raise StateError(
            f"Site {site.name!r} needs gradients, and they are off. Leave torch.no_grad() or "
            "inference_mode(); with gradient checkpointing, pass use_reentrant=False."
        )
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise InputError(f"Site {site.name!r} holds {tensor.dtype}, which has no gradient.")

"""Data-parallel wrappers that behave like the model inside them."""

import sys
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hookline.parallel.job import ensure_process_group

Model = TypeVar("Model", bound=nn.Module)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any `DataParallel`, DDP and `torch.compile` wrappers."""
    # Importing the compiler takes seconds, and nothing is compiled before it has been imported.
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    while True:
        if isinstance(module, nn.DataParallel | DistributedDataParallel):
            module = module.module
        elif compiler is not None and isinstance(module, compiler.OptimizedModule):
            module = module._orig_mod
        else:
            return module


class _LikeTheModel(nn.Module):
    """Lends a wrapper its model's attributes and its model's state-dict keys."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # `copy` and `pickle` probe for special methods, and do so before `module` is there.
            if name == "module" or name.startswith("__"):
                raise
        return getattr(self.module, name)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return unwrap(self).state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load the model's own keys, or those that a plain wrapper saved under `module.`."""
        model = unwrap(self)
        prefixed = all(key.startswith("module.") for key in state_dict)
        if prefixed and state_dict.keys().isdisjoint(model.state_dict()):
            state_dict = {key.removeprefix("module."): value for key, value in state_dict.items()}
        return model.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A larger module loads its children by their real paths, so put those back."""
        model = unwrap(self)
        path = next(name for name, module in self.named_modules() if module is model)
        for key in sorted(model.state_dict(), key=len, reverse=True):
            if prefix + key in state_dict:
                state_dict[f"{prefix}{path}.{key}"] = state_dict.pop(prefix + key)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class DataParallelWithModelAttributes(_LikeTheModel, nn.DataParallel, Generic[Model]):
    """`nn.DataParallel` whose missing attributes and methods come from the wrapped model.

    Its state dict is the model's own, with no `module.` prefix.
    """

    module: Model

    def __init__(self, module: Model, *args: Any, **kwargs: Any) -> None:
        super().__init__(module, *args, **kwargs)


class DistributedDataParallelWithModelAttributes(
    _LikeTheModel, DistributedDataParallel, Generic[Model]
):
    """The same for `DistributedDataParallel`. It joins the job itself, and also works alone.

    Only calling the wrapper synchronises gradients: a passed-through method runs on this rank.
    """

    module: Model

    def __init__(self, module: Model, *args: Any, **kwargs: Any) -> None:
        ensure_process_group()
        super().__init__(module, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        ensure_process_group()
        super().__setstate__(state)

"""Data-parallel wrappers that behave like the model inside them."""

import sys
from typing import Any, Generic, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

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


class _ModelAttributes(nn.Module):
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
        return getattr(self.module, name)


class DataParallelWithModelAttributes(_ModelAttributes, nn.DataParallel, Generic[Model]):
    """`nn.DataParallel` whose missing attributes and methods come from the wrapped model."""


class DistributedDataParallelWithModelAttributes(
    _ModelAttributes, DistributedDataParallel, Generic[Model]
):
    """DDP whose missing attributes and methods come from the wrapped model."""

"""`tdhook.hooks`."""

from hookline.hooks.callbacks import (
    CacheProxy,
    EarlyStoppingException,
    HookFactory,
    MutableWeakRef,
    TensorDictRef,
)
from hookline.hooks.handles import (
    HookDirection,
    MultiHookHandle,
    MultiHookManager,
    register_hook_to_module,
)
from hookline.hooks.paths import merge_paths, resolve_submodule_path, submodule_path_to_name

__all__ = [
    "CacheProxy",
    "EarlyStoppingException",
    "HookDirection",
    "HookFactory",
    "MultiHookHandle",
    "MultiHookManager",
    "MutableWeakRef",
    "TensorDictRef",
    "merge_paths",
    "register_hook_to_module",
    "resolve_submodule_path",
    "submodule_path_to_name",
]

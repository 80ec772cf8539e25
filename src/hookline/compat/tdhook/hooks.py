"""`tdhook.hooks`."""

from hookline.hooks.callbacks import CacheProxy, EarlyStoppingException, HookFactory
from hookline.hooks.handles import (
    HookDirection,
    MultiHookHandle,
    MultiHookManager,
    register_hook_to_module,
)
from hookline.hooks.paths import merge_paths, resolve_submodule_path

__all__ = [
    "CacheProxy",
    "EarlyStoppingException",
    "HookDirection",
    "HookFactory",
    "MultiHookHandle",
    "MultiHookManager",
    "merge_paths",
    "register_hook_to_module",
    "resolve_submodule_path",
]

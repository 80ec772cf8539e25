"""Find a submodule by path; read, edit or stop a forward or backward pass; always clean up."""

from hookline.hooks.callbacks import CacheProxy, EarlyStoppingException, HookFactory
from hookline.hooks.contexts import (
    CompositeHookingContextFactory,
    HookingContext,
    HookingContextFactory,
    HookingContextWithCache,
)
from hookline.hooks.editing import edit
from hookline.hooks.handles import MultiHookHandle, MultiHookManager, register_hook_to_module
from hookline.hooks.listing import SiteInfo, list_sites
from hookline.hooks.modules import HookedModule
from hookline.hooks.paths import resolve_submodule_path
from hookline.hooks.probing import Interceptor, ParallelModuleDict, Prober
from hookline.hooks.recording import capture
from hookline.hooks.sites import expand_sites

__all__ = [
    "CacheProxy",
    "CompositeHookingContextFactory",
    "EarlyStoppingException",
    "HookFactory",
    "HookedModule",
    "HookingContext",
    "HookingContextFactory",
    "HookingContextWithCache",
    "Interceptor",
    "MultiHookHandle",
    "MultiHookManager",
    "ParallelModuleDict",
    "Prober",
    "SiteInfo",
    "capture",
    "edit",
    "expand_sites",
    "list_sites",
    "register_hook_to_module",
    "resolve_submodule_path",
]

"""`HookedModule`, a model whose submodules are read and set by path."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partialmethod
from typing import Any, Protocol, Self

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictModuleWrapper
from torch import nn
from torch.utils.hooks import RemovableHandle

from hookline.errors import HooklineWarning, StateError
from hookline.hooks.callbacks import CacheProxy, HookFactory, Key
from hookline.hooks.eager import eager
from hookline.hooks.handles import HookDirection, direction_named, register_hook_to_module
from hookline.hooks.paths import resolve_submodule_path
from hookline.hooks.runs import HookedModuleRun
from hookline.parallel import unwrap


class OwningContext(Protocol):
    """What a `HookedModule` needs of the `HookingContext` that made it."""

    _in_context: bool
    _managed_by_context_manager: bool

    def __exit__(self, *exception: object) -> None: ...

    def disable_hooks(self) -> AbstractContextManager[None]: ...

    def disable(self) -> AbstractContextManager[nn.Module]: ...

    def _adopt(self, handle: RemovableHandle) -> None: ...


def as_td_module(module: Callable, in_keys: Any, out_keys: Any, **options: Any) -> TensorDictModule:
    """Wrap `module`. A dict `in_keys` may be `{argument: key}` or `{key: argument}`.

    tensordict has read it both ways. The first, today's, wins unless the other fits better.
    """
    if isinstance(in_keys, dict) and "out_to_in_map" not in options:
        function = unwrap(module).forward if isinstance(module, nn.Module) else module
        arguments = set(inspect.signature(function).parameters)
        left, right = arguments & set(in_keys), arguments & set(in_keys.values())
        options["out_to_in_map"] = len(left) >= len(right)
    return TensorDictModule(module, in_keys, out_keys, **options)


class HookedModule(TensorDictModuleWrapper):
    """Calls like the `TensorDictModule` inside it. Paths start at `relative_path`."""

    def __init__(
        self,
        td_module: TensorDictModuleBase,
        hooking_context: OwningContext | None = None,
        relative_path: str = "td_module",
    ) -> None:
        super().__init__(td_module)
        # The base class copies the module's forward hooks onto us, where they would fire again.
        self._forward_hooks.clear()
        self._hooking_context = hooking_context
        self._relative_path = relative_path

    @classmethod
    def from_module(
        cls,
        module: Callable,
        in_keys: list[Key] | dict[Key, str],
        out_keys: list[Key],
        *,
        hooking_context: OwningContext | None = None,
        **kwargs: Any,
    ) -> Self:
        return cls(as_td_module(module, in_keys, out_keys, **kwargs), hooking_context)

    @property
    def hooking_context(self) -> OwningContext | None:
        return self._hooking_context

    @property
    def relative_path(self) -> str:
        return self._relative_path

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._hooking_context is not None and not self._hooking_context._in_context:
            raise StateError("Contextual HookedModule must be called in context: it has ended.")
        with eager():
            return self.td_module(*args, **kwargs)

    def register_submodule_hook(
        self,
        key: str,
        hook: Callable,
        direction: HookDirection,
        prepend: bool = False,
        relative: bool = True,
    ) -> RemovableHandle:
        root = resolve_submodule_path(self, self._relative_path) if relative else self
        module = resolve_submodule_path(root, key)
        if isinstance(module, nn.ModuleList):
            message = f"You are hooking a ModuleList ({key}), which never runs. Hook its children."
            warnings.warn(message, HooklineWarning, stacklevel=2)
        handle = register_hook_to_module(module, hook, direction, prepend)
        if self._hooking_context is not None:
            self._hooking_context._adopt(handle)
        return handle

    def get(
        self,
        cache: TensorDict,
        module_key: str,
        cache_key: Key | None = None,
        callback: Callable | None = None,
        direction: HookDirection = "fwd",
        prepend: bool = False,
        relative: bool = True,
    ) -> tuple[RemovableHandle, CacheProxy]:
        """Copy the module's value into `cache` each time it runs."""
        key = cache_key or f"{module_key}_{direction_named(direction).suffix}"
        hook = HookFactory.make_caching_hook(key, cache, callback=callback, direction=direction)
        handle = self.register_submodule_hook(module_key, hook, direction, prepend, relative)
        return handle, CacheProxy(key, cache)

    def set(
        self,
        module_key: str,
        value: Any,
        callback: Callable | None = None,
        direction: HookDirection = "fwd",
        prepend: bool = False,
        relative: bool = True,
    ) -> RemovableHandle:
        """Replace the module's value each time it runs."""
        hook = HookFactory.make_setting_hook(value, callback=callback, direction=direction)
        return self.register_submodule_hook(module_key, hook, direction, prepend, relative)

    def stop(self, key: str) -> RemovableHandle:
        """Raise `EarlyStoppingException` once the module has run."""
        return self.register_submodule_hook(key, HookFactory.make_stopping_hook(key), "fwd")

    get_input = partialmethod(get, direction="fwd_pre")
    set_input = partialmethod(set, direction="fwd_pre")
    get_grad = partialmethod(get, direction="bwd")
    set_grad = partialmethod(set, direction="bwd")
    get_grad_output = partialmethod(get, direction="bwd_pre")
    set_grad_output = partialmethod(set, direction="bwd_pre")

    def run(
        self,
        data: TensorDict,
        cache: TensorDict | None = None,
        run_name: str | None = None,
        run_sep: str | None = None,
        run_cache: TensorDict | None = None,
        grad_enabled: bool = False,
        run_callback: Callable | None = None,
    ) -> HookedModuleRun:
        """A block that declares hooks; the model runs on `data` when the block ends."""
        return HookedModuleRun(
            self, data, cache, run_name, run_sep, run_cache, grad_enabled, run_callback
        )

    def disable_context_hooks(self) -> AbstractContextManager[None]:
        return self._context().disable_hooks()

    def disable_context(self) -> AbstractContextManager[nn.Module]:
        return self._context().disable()

    def restore(self) -> None:
        """End a context that was begun with `prepare(..., return_context=False)`."""
        context = self._context()
        if not context._in_context:
            raise StateError("Context is not active, so there is nothing to restore.")
        if context._managed_by_context_manager:
            raise StateError(
                "Cannot call restore() when context is managed by a context manager. "
                "Leave the `with` block instead."
            )
        context.__exit__(None, None, None)

    def _context(self) -> OwningContext:
        if self._hooking_context is None:
            raise StateError("No hooking context provided to this module. Use factory.prepare().")
        return self._hooking_context

"""A deferred run of a `HookedModule`: a block declares hooks, and the model runs at its end."""

from collections.abc import Callable
from contextlib import suppress
from functools import partialmethod
from typing import Any, Protocol, Self

import torch
from tensordict import TensorDict
from torch.utils.hooks import RemovableHandle

from hookline.errors import StateError
from hookline.hooks.callbacks import CacheProxy, EarlyStoppingException, Key
from hookline.hooks.handles import MultiHookHandle, direction_named


class Hookable(Protocol):
    """What a run needs of its `HookedModule`."""

    def get(
        self, cache: TensorDict, module_key: str, cache_key: Key | None
    ) -> tuple[RemovableHandle, CacheProxy]: ...

    def set(self, module_key: str, value: Any) -> RemovableHandle: ...

    def stop(self, key: str) -> RemovableHandle: ...


class HookedModuleRun:
    """One run of a `HookedModule`, with hooks that last only for that run."""

    def __init__(
        self,
        module: Hookable,
        data: TensorDict,
        cache: TensorDict | None = None,
        run_name: str | None = None,
        run_sep: str | None = None,
        run_cache: TensorDict | None = None,
        grad_enabled: bool = False,
        run_callback: Callable | None = None,
    ) -> None:
        self.cache = TensorDict() if run_cache is None else run_cache
        self._module, self._data, self._outer_cache = module, data, cache
        self._prefix = (run_name or "run") + (run_sep or ".")
        self._grad_enabled = grad_enabled
        self._run_callback = run_callback or (lambda module, data: module(data))
        self._handles: list[RemovableHandle] = []
        self._in_context = False

    def __enter__(self) -> Self:
        if self._in_context:
            raise StateError("Cannot enter a run twice. Start another with module.run(data).")
        self._in_context = True
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        try:
            if kind is None:
                with torch.set_grad_enabled(self._grad_enabled), suppress(EarlyStoppingException):
                    self._run_callback(self._module, self._data)
        finally:
            MultiHookHandle(self._handles).remove()
            self._handles, self._in_context = [], False

    def get(self, key: str, *, cache_key: Key | None = None, **options: Any) -> CacheProxy:
        """As `HookedModule.get`, into `self.cache`."""
        self._declare("get", options)
        return self._get(self.cache, key, cache_key, options)

    def save(self, key: str, *, cache_key: Key | None = None, **options: Any) -> CacheProxy:
        """As `get`, under the run's name, into the `cache` given to `run` if there was one."""
        self._declare("save", options)
        suffix = direction_named(options.get("direction", "fwd")).suffix
        cache = self.cache if self._outer_cache is None else self._outer_cache
        return self._get(cache, key, cache_key or f"{self._prefix}{key}_{suffix}", options)

    def set(self, key: str, value: Any, **options: Any) -> None:
        self._declare("set", options)
        self._handles.append(self._module.set(key, value, **options))

    def stop(self, key: str) -> None:
        self._declare("stop", {})
        self._handles.append(self._module.stop(key))

    get_input = partialmethod(get, direction="fwd_pre")
    set_input = partialmethod(set, direction="fwd_pre")
    save_input = partialmethod(save, direction="fwd_pre")
    get_grad = partialmethod(get, direction="bwd")
    set_grad = partialmethod(set, direction="bwd")
    save_grad = partialmethod(save, direction="bwd")
    get_grad_output = partialmethod(get, direction="bwd_pre")
    set_grad_output = partialmethod(set, direction="bwd_pre")
    save_grad_output = partialmethod(save, direction="bwd_pre")

    def _declare(self, method: str, options: dict[str, Any]) -> None:
        if not self._in_context:
            raise StateError(
                f"Not in context: call {method} inside `with module.run(data)`, or on the module."
            )
        # A backward hook could never fire without gradients.
        self._grad_enabled |= options.get("direction") in ("bwd", "bwd_pre")

    def _get(self, cache: TensorDict, key: str, name: Key | None, options: dict) -> CacheProxy:
        handle, proxy = self._module.get(cache, key, name, **options)
        self._handles.append(handle)
        return proxy

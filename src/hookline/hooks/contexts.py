"""Hooking contexts: prepare a model, hook it, and undo both whatever happens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import nn
from torch.utils.hooks import RemovableHandle

from hookline.errors import InputError, StateError
from hookline.hooks.callbacks import Key
from hookline.hooks.eager import eager
from hookline.hooks.handles import (
    MultiHookHandle,
    Removable,
    all_or_none,
    is_live,
    remove_new_on_failure,
)
from hookline.hooks.modules import HookedModule, as_td_module
from hookline.hooks.paths import ModelLike, as_module, merge_paths

InKeys = list[Key] | dict[Key, str] | None


class HookingContext:
    """Entering yields a `HookedModule`; leaving undoes each step in reverse. Reusable."""

    def __init__(
        self,
        factory: "HookingContextFactory",
        module: nn.Module,
        in_keys: InKeys = None,
        out_keys: list[Key] | None = None,
        pre_factories: "Sequence[HookingContextFactory] | None" = None,
    ) -> None:
        self._factory, self._pre_factories = factory, list(pre_factories or ())
        self._module: Any = module
        self._extra_relative_path = ""
        if not isinstance(module, TensorDictModuleBase):
            self._module = as_td_module(module, in_keys or ["input"], out_keys or ["output"])
            self._extra_relative_path = "module"
        self._in_keys, self._out_keys = self._module.in_keys, self._module.out_keys
        self._in_context = self._managed_by_context_manager = self._prepared = False
        self._hooked_module: Any = None
        self._handle: Removable | None = None
        self._adopted: list[RemovableHandle] = []
        self._undo: list[Callable] = []  # not an ExitStack: a live Interceptor has to pickle

    def __enter__(self) -> HookedModule:
        return self._enter(managed_by_context_manager=True)

    def __exit__(self, *exception: object) -> None:
        steps, self._undo = self._undo, []
        try:
            with ExitStack() as stack:
                for step in steps:
                    stack.callback(step)
        finally:
            self._in_context, self._hooked_module = False, None

    @contextmanager
    def disable_hooks(self) -> Iterator[None]:
        """Take the factory's hooks off for a block."""
        if not self._in_context:
            raise StateError("Cannot disable hooks outside of context. Enter it first.")
        was_hooked = self._handle is not None
        self._unhook()
        try:
            yield
        finally:
            if was_hooked and self._in_context:
                self._hook()

    @contextmanager
    def disable(self) -> Iterator[nn.Module]:
        """Also undo the preparation for a block, and yield the plain module."""
        if not self._in_context:
            raise StateError("Cannot disable context outside of context. Enter it first.")
        with self.disable_hooks():
            was_prepared = self._prepared
            plain = self._restore()
            while isinstance(plain, HookedModule):
                plain = plain.td_module
            try:
                yield plain.module if isinstance(plain, TensorDictModule) else plain
            finally:
                if was_prepared and self._in_context:
                    self._hooked_module.td_module = self._prepare()

    def _enter(self, managed_by_context_manager: bool = True) -> HookedModule:
        if self._in_context:
            raise StateError("Cannot enter context twice. Leave it first, or prepare another.")
        self._in_context, self._managed_by_context_manager = True, managed_by_context_manager
        try:
            # Without a `with` there may never be an end, so then only calls are made eager.
            if managed_by_context_manager:
                self._hold(eager())
            self._working = self._module
            for factory in self._pre_factories:
                context = factory.prepare(self._working, self._in_keys, self._out_keys)
                self._working = self._hold(context)
            self._undo += [self._restore, self._remove_adopted, self._unhook]
            self._hooked_module = self._factory._spawn_hooked_module(
                self._prepare(), self, self._extra_relative_path
            )
            self._hook()
        except BaseException:
            HookingContext.__exit__(self)
            raise
        return self._hooked_module

    def _hold(self, context: Any) -> Any:
        value = context.__enter__()
        self._undo.append(partial(context.__exit__, None, None, None))
        return value

    def _prepare(self) -> TensorDictModuleBase:
        prepared = self._factory._prepare_module(
            self._working, self._in_keys, self._out_keys, self._extra_relative_path
        )
        self._prepared = True
        return prepared

    def _restore(self) -> Any:
        if not self._prepared:
            return self._working
        self._prepared = False
        restored = self._factory._restore_module(
            self._working, self._in_keys, self._out_keys, self._extra_relative_path
        )
        return self._working if restored is None else restored

    def _hook(self) -> None:
        with remove_new_on_failure(self._hooked_module):
            self._handle = self._factory._hook_module(self._hooked_module) or MultiHookHandle()

    def _unhook(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.remove()

    def _adopt(self, handle: RemovableHandle) -> None:
        """Hooks added through the hooked module end with the context, if nobody removes them."""
        if self._in_context:
            self._adopted = [*filter(is_live, self._adopted), handle]

    def _remove_adopted(self) -> None:
        handles, self._adopted = self._adopted, []
        MultiHookHandle(handles).remove()


class HookingContextWithCache(HookingContext):
    """A context with a `cache` that is emptied in place on entry and kept after exit."""

    def __init__(
        self, *args: Any, cache: TensorDict | None = None, clear_cache: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._cache = TensorDict() if cache is None else cache
        self._clear_cache = clear_cache

    @property
    def cache(self) -> TensorDict:
        return self._cache

    def clear(self) -> None:
        self._cache.clear()

    def _enter(self, managed_by_context_manager: bool = True) -> HookedModule:
        if self._clear_cache and not self._in_context:
            self.clear()
        return super()._enter(managed_by_context_manager)


class HookingContextFactory:
    """Describes a way to hook any model. Subclasses override the underscored methods."""

    _hooking_context_class: type[HookingContext] = HookingContext
    _hooked_module_class: type[HookedModule] = HookedModule

    def __init__(self) -> None:
        self._hooking_context_kwargs: dict[str, Any] = {}
        self._hooked_module_kwargs: dict[str, Any] = {}

    def prepare(
        self,
        module: ModelLike,
        in_keys: InKeys = None,
        out_keys: list[Key] | None = None,
        *,
        return_context: bool = True,
    ) -> Any:
        """A context to enter, or else the live `HookedModule`, which `restore()` ends."""
        # tdhook also takes a plain function here.
        module = module if callable(module) else as_module(module)
        if isinstance(module, TensorDictModuleBase):
            _check_keys("in_keys", in_keys, module.in_keys)
            _check_keys("out_keys", out_keys, module.out_keys)
        context = self._hooking_context_class(
            self, module, in_keys, out_keys, **self._hooking_context_kwargs
        )
        return context if return_context else context._enter(managed_by_context_manager=False)

    def _prepare_module(
        self, module: Any, in_keys: list[Key], out_keys: list[Key], extra_relative_path: str
    ) -> TensorDictModuleBase:
        return module

    def _restore_module(
        self, module: Any, in_keys: list[Key], out_keys: list[Key], extra_relative_path: str
    ) -> TensorDictModuleBase:
        return module

    def _spawn_hooked_module(
        self, prep_module: Any, hooking_context: HookingContext, extra_relative_path: str
    ) -> HookedModule:
        options = dict(self._hooked_module_kwargs)
        path = merge_paths(options.pop("relative_path", "td_module"), extra_relative_path)
        return self._hooked_module_class(
            prep_module, hooking_context=hooking_context, relative_path=path, **options
        )

    def _hook_module(self, module: HookedModule) -> MultiHookHandle:
        return MultiHookHandle()


class CompositeHookingContextFactory(HookingContextFactory):
    """Prepares and hooks with each factory in order, and restores in reverse."""

    def __init__(self, *factories: HookingContextFactory) -> None:
        super().__init__()
        self._contexts = factories
        for name in ("_spawn_hooked_module", "_hooking_context_class", "_hooked_module_class"):
            if not _overrides(self, name) and any(_overrides(child, name) for child in factories):
                raise InputError(
                    f"Cannot compose factories that override {name}, since only one can apply. "
                    f"Subclass {type(self).__name__} and override {name} there."
                )

    def _prepare_module(
        self, module: Any, in_keys: list[Key], out_keys: list[Key], extra_relative_path: str
    ) -> TensorDictModuleBase:
        rest = (in_keys, out_keys, extra_relative_path)
        with ExitStack() as on_failure:
            for factory in self._contexts:
                prepared = factory._prepare_module(module, *rest)
                on_failure.callback(factory._restore_module, module, *rest)
                module = prepared
            on_failure.pop_all()
        return module

    def _restore_module(
        self, module: Any, in_keys: list[Key], out_keys: list[Key], extra_relative_path: str
    ) -> TensorDictModuleBase:
        def restore(factory: HookingContextFactory) -> None:
            nonlocal module
            module = factory._restore_module(module, in_keys, out_keys, extra_relative_path)

        with ExitStack() as stack:  # in reverse, and all of them even if one fails
            for factory in self._contexts:
                stack.callback(restore, factory)
        return module

    def _hook_module(self, module: HookedModule) -> MultiHookHandle:
        return all_or_none(child._hook_module(module) for child in self._contexts)


def _overrides(factory: HookingContextFactory, name: str) -> bool:
    return getattr(type(factory), name) is not getattr(HookingContextFactory, name)


def is_key(key: object) -> bool:
    names = key if isinstance(key, tuple) and key else (key,)
    return all(isinstance(name, str) for name in names)


def _check_keys(name: str, keys: InKeys, present: list[Key]) -> None:
    for key in keys or ():
        if not is_key(key):
            raise InputError(
                f"{name} must be unraveled (strings or tuples of strings), got {type(key)}."
            )
        if key not in present:
            raise InputError(f"Key {key} not in module.{name}, which are {present}.")

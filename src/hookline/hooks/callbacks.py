"""The hooks behind `HookedModule.get`, `set` and `stop`."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from tensordict import TensorDictBase
from torch import Tensor

from hookline.errors import InputError, StateError
from hookline.hooks import values
from hookline.hooks.handles import Direction, HookDirection, direction_named

Key = str | tuple[str, ...]
Held = TypeVar("Held")


class EarlyStoppingException(Exception):
    """Ends a forward pass on purpose."""

    def __init__(self, key: str) -> None:
        super().__init__(f"Early stopping triggered for key {key}")


class MutableWeakRef(Generic[Held]):
    """Lets hooks fill whichever cache was last `set`, without keeping that cache alive."""

    def __init__(self, referee: Held) -> None:
        self.set(referee)

    def set(self, referee: Held) -> None:
        self._referee = weakref.ref(referee)

    def resolve(self) -> Held | None:
        return self._referee()


class TensorDictRef:
    """Lets hooks fill whichever cache was last `set`."""

    def __init__(self, td: TensorDictBase | None) -> None:
        self.set(td)

    def set(self, td: TensorDictBase | None) -> None:
        self._cache = td

    def resolve(self) -> TensorDictBase | None:
        return self._cache


Cache: TypeAlias = TensorDictBase | MutableWeakRef | TensorDictRef


def _resolved(cache: Cache) -> TensorDictBase:
    found = cache.resolve() if isinstance(cache, MutableWeakRef | TensorDictRef) else cache
    if found is None:
        raise InputError(
            "Dead reference to cache. Keep the TensorDict in a variable, or set another."
        )
    return found


class CacheProxy:
    """A value that a hook will put in a cache."""

    def __init__(self, key: Key, cache: Cache) -> None:
        self._key, self._cache = key, cache

    def resolve(self) -> Any:
        """The value, or None if the hook has not fired yet."""
        return _resolved(self._cache).get(self._key, None)


class HookFactory:
    """Makes hooks for `register_hook_to_module` and `MultiHookManager`."""

    @staticmethod
    def make_caching_hook(
        key: Key,
        cache: Cache,
        *,
        callback: Callable | None = None,
        direction: HookDirection = "fwd",
    ) -> Callable:
        way = _checked(direction, callback)

        def hook(*arguments: Any) -> Any:
            given = dict(zip(way.parameters, arguments, strict=True))
            subject = given[way.subject]
            if getattr(given["module"], "_is_replica", False):
                raise StateError(
                    f"{key!r} would hold the share of just one DataParallel replica. "
                    "Use hookline.capture, which joins the shares in order."
                )
            if callback is not None:
                value = callback(**given, key=key, direction=direction)
            else:
                value = subject if way.subject == "output" else _lone_tensor(subject, given)
            if not isinstance(value, Tensor | TensorDictBase):
                raise StateError(
                    f"{type(value).__name__} values are not supported for caching {key!r}. "
                    "Pass a `callback` that returns a tensor or a TensorDict."
                )
            _resolved(cache)[key] = kept = values.snapshot(value, detach=False)
            return _through(kept, value, subject) if way.subject == "output" else None

        return hook

    @staticmethod
    def make_setting_hook(
        value: Any, *, callback: Callable | None = None, direction: HookDirection = "fwd"
    ) -> Callable:
        way = _checked(direction, callback)

        def hook(*arguments: Any) -> Any:
            given = dict(zip(way.parameters, arguments, strict=True))
            new = held = value.resolve() if isinstance(value, CacheProxy) else value
            if callback is not None:
                new = callback(**given, value=held, direction=direction)
            if new is None:
                return None
            old = given[way.subject]
            both_tensors = isinstance(new, Tensor) and isinstance(old, Tensor)
            if type(new) is not type(old) and not both_tensors:
                raise StateError(
                    f"Cannot set a value of type {type(new).__name__}: the original value was of "
                    f"type {type(old).__name__}. Inputs and gradients are tuples, as in (tensor,)."
                )
            # The model may write into what it is given, and the caller still holds the value.
            kept = set(map(id, values.tensors(held)))
            new = values.map_tensors(lambda one: one.clone() if id(one) in kept else one, new)
            if direction != "fwd_pre_kwargs" or _is_args_and_kwargs(new):
                return new
            return new, given["kwargs"]

        return hook

    @staticmethod
    def make_reading_hook(*, callback: Callable, direction: HookDirection = "fwd") -> Callable:
        way = _checked(direction, callback)

        def hook(*arguments: Any) -> None:
            callback(**dict(zip(way.parameters, arguments, strict=True)), direction=direction)

        return hook

    @staticmethod
    def make_stopping_hook(key: str) -> Callable:
        def hook(module: Any, args: Any, output: Any) -> None:
            raise EarlyStoppingException(key)

        return hook


def _checked(direction: str, callback: Callable | None) -> Direction:
    way = direction_named(direction)
    if callback is None:
        return way
    parameters = inspect.signature(callback).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if inspect.Parameter.POSITIONAL_ONLY in kinds:
        raise InputError("Callback cannot have positional-only parameters: it is given keywords.")
    missing = [name for name in way.parameters if name not in parameters]
    if missing and inspect.Parameter.VAR_KEYWORD not in kinds:
        raise InputError(f"Callback missing required parameters: {missing}. Add them or **kwargs.")
    return way


def _lone_tensor(subject: Any, given: dict[str, Any]) -> Any:
    """PyTorch wraps inputs and gradients in a tuple even when there is only one."""
    if not isinstance(subject, tuple):
        return subject
    candidates = subject or given.get("kwargs", {}).values()
    tensors = [item for item in candidates if isinstance(item, Tensor | TensorDictBase)]
    return tensors[0] if len(tensors) == 1 else subject


def _through(kept: Any, original: Any, output: Any) -> Any:
    """Continue the graph from the cached copy, so that `autograd.grad(loss, copy)` works."""
    if not (isinstance(kept, Tensor) and kept.requires_grad):
        return None
    if output is original:
        return kept.clone()
    changes = {key: kept.clone() for key, part in values.parts(output).items() if part is original}
    return values.rebuild(output, changes) if changes else None


def _is_args_and_kwargs(value: tuple) -> bool:
    return len(value) == 2 and isinstance(value[0], tuple) and isinstance(value[1], dict)

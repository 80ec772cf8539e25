"""Put hooks on modules and take them off."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, Protocol, Self

from torch import nn
from torch.utils.hooks import RemovableHandle

from hookline.errors import InputError
from hookline.hooks.paths import ModelLike, as_module, named_submodules, resolve_submodule_path
from hookline.parallel import unwrap

HookDirection = Literal["fwd", "fwd_kwargs", "fwd_pre", "fwd_pre_kwargs", "bwd", "bwd_pre"]


class Direction(NamedTuple):
    parameters: tuple[str, ...]  # what PyTorch hands to the hook
    subject: str  # the parameter that is read or replaced
    suffix: str  # of the default cache key


DIRECTIONS = {
    "fwd": Direction(("module", "args", "output"), "output", "output"),
    "fwd_kwargs": Direction(("module", "args", "kwargs", "output"), "output", "output"),
    "fwd_pre": Direction(("module", "args"), "args", "input"),
    "fwd_pre_kwargs": Direction(("module", "args", "kwargs"), "args", "input"),
    "bwd": Direction(("module", "grad_input", "grad_output"), "grad_input", "grad_input"),
    "bwd_pre": Direction(("module", "grad_output"), "grad_output", "grad_output"),
}


def direction_named(direction: str) -> Direction:
    if direction not in DIRECTIONS:
        raise InputError(f"Invalid direction: {direction!r}. Use one of {', '.join(DIRECTIONS)}.")
    return DIRECTIONS[direction]


def register_hook_to_module(
    module: nn.Module, hook: Callable, direction: HookDirection, prepend: bool = False
) -> RemovableHandle:
    """Hook one module, after checking that `hook` takes the arguments of that direction."""
    parameters = direction_named(direction).parameters
    if not isinstance(module, nn.Module):
        raise InputError(f"Only a torch.nn.Module can be hooked, not a {type(module).__name__}.")
    try:
        inspect.signature(hook).bind(*parameters)
    except TypeError as error:
        raise InputError(
            f"Hook ({direction}) must have the signature {parameters}: {error}."
        ) from None
    with_kwargs = "kwargs" in parameters
    if direction == "bwd":
        return module.register_full_backward_hook(hook, prepend=prepend)
    if direction == "bwd_pre":
        return module.register_full_backward_pre_hook(hook, prepend=prepend)
    if "output" in parameters:
        return module.register_forward_hook(hook, prepend=prepend, with_kwargs=with_kwargs)
    return module.register_forward_pre_hook(hook, prepend=prepend, with_kwargs=with_kwargs)


def is_live(handle: RemovableHandle) -> bool:
    return handle.id in (handle.hooks_dict_ref() or ())


@contextmanager
def remove_new_on_failure(root: nn.Module) -> Iterator[None]:
    """Code that fails halfway returns no handles, so find its hooks by their numbers."""
    first = RemovableHandle.next_id
    try:
        yield
    except BaseException:
        for module in root.modules():
            for name, table in vars(module).items():
                if name.startswith(("_forward_", "_backward_")) and isinstance(table, dict):
                    for key in [key for key in table if isinstance(key, int) and key >= first]:
                        del table[key]
        raise


class Removable(Protocol):
    def remove(self) -> None: ...


class MultiHookHandle:
    """Several handles as one. Leaving its `with` block removes them."""

    def __init__(self, handles: Iterable[Removable] | None = None) -> None:
        self._handles = list(handles or ())

    def remove(self) -> None:
        with ExitStack() as stack:  # in reverse, and all of them even if one fails
            for handle in self._handles:
                stack.callback(handle.remove)

    def __add__(self, other: "MultiHookHandle") -> "MultiHookHandle":
        if not isinstance(other, MultiHookHandle):
            raise TypeError(f"MultiHookHandle cannot be added to {type(other).__name__}")
        return MultiHookHandle(self._handles + other._handles)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def all_or_none(handles: Iterable[Removable]) -> MultiHookHandle:
    """Draw handles from a generator that registers hooks; if it fails, remove those so far."""
    result = MultiHookHandle()
    try:
        for handle in handles:
            result._handles.append(handle)
    except BaseException:
        result.remove()
        raise
    return result


class MethodHook:
    """Routes one method of one module through `around(method, *args, **kwargs)` until removed.

    For the two things that PyTorch's hooks cannot do: catch an exception, and see replicas.
    """

    def __init__(self, module: nn.Module, name: str, around: Callable) -> None:
        self._module, self._name, self._around = module, name, around
        self._shadowed = name in vars(module)
        self.__wrapped__ = getattr(module, name)  # `generate` inspects the signature of `forward`
        vars(module)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        self._around = _call  # someone may have wrapped us since, and then we have to stay
        attributes = vars(self._module)
        while isinstance(top := attributes.get(self._name), MethodHook) and top._around is _call:
            if top._shadowed:
                attributes[self._name] = top.__wrapped__
            else:
                del attributes[self._name]


def _call(method: Callable, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


class MultiHookManager:
    """Hooks every submodule whose path matches a regular expression from its start."""

    def __init__(
        self,
        pattern: str | None = None,
        classes_to_hook: tuple[type[nn.Module], ...] = (nn.Module,),
        classes_to_skip: tuple[type[nn.Module], ...] = (),
    ) -> None:
        self.pattern = "a^" if pattern is None else pattern  # the default matches nothing
        self._wanted, self._skipped = classes_to_hook, classes_to_skip

    def register_hook(
        self,
        module: ModelLike,
        hook_factory: Callable[[str], Callable],
        *,
        direction: HookDirection = "fwd",
        prepend: bool = False,
        relative_path: str | None = None,
    ) -> MultiHookHandle:
        """Put `hook_factory(path)` on each match under `relative_path`."""
        root = resolve_submodule_path(as_module(module), relative_path or "")
        matches: dict[nn.Module, str] = {}
        # Paths are tried without the wrappers' names, and then as `named_modules` spells them.
        for name, child in (*named_submodules(root).items(), *root.named_modules()):
            if unwrap(child) is not unwrap(root) and re.match(self.pattern, name):
                matches.setdefault(unwrap(child), name)
        return all_or_none(
            register_hook_to_module(child, hook_factory(name), direction, prepend)
            for child, name in matches.items()
            if isinstance(child, self._wanted) and not isinstance(child, self._skipped)
        )

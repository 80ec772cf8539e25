"""Find, copy and replace tensors inside tuples, dicts and dataclasses, keeping their types."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

Route = tuple[Any, ...]  # the keys that lead from a container to one of its parts

# A Hugging Face output starts with its loss whenever the call was given labels.
_MAIN_FIELDS = ("last_hidden_state", "logits")


def parts(value: Any) -> dict[Any, Any]:
    """What a container holds, by key; nothing for any other value."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def rebuild(container: Any, changes: dict[Any, Any]) -> Any:
    """A container of the same type with some parts changed. The original is left alone."""
    if isinstance(container, tuple):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return getattr(container, "_make", type(container))(items)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return type(container)({**container, **changes})  # type: ignore[call-arg]
    result = container.copy() if isinstance(container, TensorDictBase) else copy.copy(container)
    for key, part in changes.items():
        if isinstance(result, MutableMapping | list):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # the dataclass may be frozen
    return result


def key_for(container: Any, step: Any) -> Any:
    """The key that a step means: a position also works in a dict, and a name in a named tuple."""
    keys = list(parts(container))
    if step in keys:
        return step
    if step in (fields := getattr(container, "_fields", ())):
        return fields.index(step)
    if isinstance(step, str) and step.isdecimal():
        step = int(step)
    if isinstance(step, int) and -len(keys) <= step < len(keys):
        return keys[step]
    raise LookupError(f"{describe(container)} has no element {step!r}")


def main_route(value: Any) -> Route | None:
    """The way to the main tensor: the hidden state or logits if named, else the first tensor."""
    if isinstance(value, Tensor):
        return ()
    held = parts(value)
    for key in sorted(held, key=lambda key: (key not in _MAIN_FIELDS, key == "loss")):
        if (rest := main_route(held[key])) is not None:
            return (key, *rest)
    return None


def main_tensor(value: Any) -> Any:
    """The tensor that `main_route` leads to, or None."""
    route = main_route(value)
    return None if route is None else fetch(value, route)


def fetch(value: Any, route: Route) -> Any:
    for key in route:
        value = parts(value)[key]
    return value


def replace(value: Any, route: Route, new: Any) -> Any:
    if not route:
        return new
    return rebuild(value, {route[0]: replace(parts(value)[route[0]], route[1:], new)})


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for part in parts(value).values():
        yield from tensors(part)


def map_tensors(function: Callable[..., Any], value: Any, *alike: Any) -> Any:
    """Apply `function` to each tensor of `value`, with the matching tensors of `alike`."""
    if isinstance(value, Tensor):
        return function(value, *alike)
    others = [parts(other) for other in alike]
    changes = {
        key: map_tensors(function, part, *(other[key] for other in others))
        for key, part in parts(value).items()
    }
    return rebuild(value, changes) if changes else value


def snapshot(value: Any, *, detach: bool = True) -> Any:
    """A copy that no later in-place operation can reach."""

    def clone(tensor: Tensor) -> Tensor:
        dense = tensor.layout == torch.strided and not tensor.is_nested
        layout = torch.contiguous_format if dense else torch.preserve_format
        return (tensor.detach() if detach else tensor).clone(memory_format=layout)

    return map_tensors(clone, value)


def join(shares: Sequence[Any], dim: int) -> Any:
    """The shares of a batch as one value on the first's device, as `DataParallel` gathers them."""

    def concatenate(first: Tensor, *rest: Tensor) -> Tensor:
        pieces = [first, *(tensor.to(first.device) for tensor in rest)]
        return torch.cat(pieces, dim) if first.ndim else torch.stack(pieces)

    return map_tensors(concatenate, *shares)


def describe(value: Any) -> str:
    keys = getattr(value, "_fields", None) or parts(value)
    if isinstance(value, Tensor):
        return "a single tensor"
    return f"a {type(value).__name__}" + (f" (elements: {listed(keys)})" if keys else "")


def listed(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names))

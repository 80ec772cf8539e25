"""Paths such as `layers[-1].heads['a']`: parsed into steps and followed, never evaluated."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from torch import nn

from hookline.errors import InputError
from hookline.parallel import unwrap


class Name(str):
    """A step written `.name` or `<name>`, where a plain `str` step is a key written `['key']`."""


Step = Name | str | int | slice


class HoldsModule(Protocol):
    """What `load_model` returns, as far as hooks need to know."""

    @property
    def module(self) -> Any: ...


ModelLike = nn.Module | HoldsModule

_NUMBER = r"\s*(?:[-+]?[0-9]{1,18}\s*)?"
_STEP = re.compile(
    rf"""\.+
    | (?P<name>[^.\[\]<>()'"]+)
    | <(?P<odd>[^<>]+)>
    | \[\s*(?P<quote>['"])(?P<key>(?:(?!(?P=quote)).)*)(?P=quote)\s*\]
    | \[\s*(?P<index>[-+]?[0-9]{{1,18}})\s*\]
    | \[(?P<slice>{_NUMBER}:{_NUMBER}(?::{_NUMBER})?)\]""",
    re.VERBOSE | re.DOTALL,
)


def parse_path(path: str) -> list[Step]:
    if not isinstance(path, str):
        raise InputError(f"A path is a string such as 'layers.0', not {type(path).__name__}.")
    steps: list[Step] = []
    position = 0
    while position < len(path):
        match = _STEP.match(path, position)
        if match is None:
            raise _invalid(path, _syntax_problem(path[position:]))
        position = match.end()
        if name := match["name"] or match["odd"]:
            if re.fullmatch("__.+__", name):
                raise _invalid(path, f"{name} belongs to Python, not to the model.")
            steps.append(Name(name))
        elif match["quote"]:
            steps.append(match["key"])
        elif match["index"]:
            steps.append(int(match["index"]))
        elif match["slice"]:
            steps.append(slice(*(int(n) if n.strip() else None for n in match["slice"].split(":"))))
    return steps


def _syntax_problem(rest: str) -> str:
    if rest[0] == "(":
        return "paths are never evaluated, so they cannot call anything."
    problem = "missing closing '>'" if rest[0] == "<" else f"cannot read {rest!r}"
    return f"{problem}. Write a.b, layers.0, layers[-1], layers[1:3], d['key'] or <odd/name>."


def _invalid(path: str, problem: str) -> InputError:
    return InputError(f"Invalid submodule path {path!r}: {problem}")


def as_module(model: ModelLike) -> nn.Module:
    """`model` if it is a module, or else the module in it, as in what `load_model` returns."""
    module = model if isinstance(model, nn.Module) else getattr(model, "module", None)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"The model must be a torch.nn.Module or what load_model returns, not "
            f"{type(model).__name__}."
        )
    return module


def resolve_submodule_path(root: Any, path: str) -> Any:
    """What `path` names under `root`, looking through parallel and compiled wrappers."""
    found = root
    for step in parse_path(path):
        try:
            found = _follow(found, step)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            known = named_submodules(root) if isinstance(root, nn.Module) else ()
            problem = f"{type(found).__name__} has no {step!r}. {suggest(path, known)}"
            raise _invalid(path, problem.strip()) from error
    return found


def _follow(parent: Any, step: Step) -> Any:
    if not isinstance(step, Name):
        return (unwrap(parent) if isinstance(parent, nn.Module) else parent)[step]  # type: ignore[index]
    if isinstance(parent, list | tuple) and step.isdecimal():
        return parent[int(step)]
    if not isinstance(parent, nn.Module):
        return getattr(parent, step)
    # A child of a ModuleDict may share its name with a method, such as `keys`.
    for layer in wrapper_chain(parent):
        if (child := getattr(layer, "_modules", {}).get(step)) is not None:
            return child
    return getattr(parent if hasattr(parent, step) else unwrap(parent), step)


def wrapper_chain(module: nn.Module) -> Iterator[nn.Module]:
    """`module`, each wrapper inside it, and last the module that they wrap."""
    core = unwrap(module)
    while module is not core:
        yield module
        module = next(child for child in module.children() if unwrap(child) is core)
    yield core


def named_submodules(root: nn.Module) -> dict[str, nn.Module]:
    """Every path under `root` as if nothing were wrapped; a shared module is under each name."""

    def walk(module: nn.Module, prefix: str, above: tuple) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module._modules.items():
            if child is None or (child := unwrap(child)) in above:
                continue
            yield prefix + name, child
            yield from walk(child, f"{prefix}{name}.", (*above, child))

    return dict(walk(unwrap(root), "", (unwrap(root),)))


def suggest(path: str, known: Iterable[str]) -> str:
    """A sentence naming the known paths closest to a wrong one."""
    known = list(known)
    # A forgotten or surplus prefix is the usual slip, and edit distance misses it.
    endings = [name for name in known if name.endswith(f".{path}") or path.endswith(f".{name}")]
    closest = endings[:3] + difflib.get_close_matches(path, known, n=4, cutoff=0.3)
    names = list(dict.fromkeys(closest))[:4] or known[:4]
    return f"The closest paths are {', '.join(map(repr, names))}." if names else ""


def submodule_path_to_name(path: str) -> str:
    """`layers[0]['a']` as `named_modules` spells it, `layers.0.a`; any other path as it is.

    A slice or a negative index has no such name.
    """
    try:
        steps = parse_path(path)
    except InputError:
        return path
    if any(isinstance(step, slice) or (isinstance(step, int) and step < 0) for step in steps):
        return path
    return merge_paths(*map(str, steps))


def merge_paths(*paths: str) -> str:
    return ".".join(filter(None, paths))

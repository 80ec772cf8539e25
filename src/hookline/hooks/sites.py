"""The site language: `path[:side[element]][@call]`, with globs in the path."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from hookline._arguments import as_list
from hookline.errors import InputError
from hookline.hooks import values
from hookline.hooks.paths import (
    ModelLike,
    Step,
    as_module,
    named_submodules,
    parse_path,
    resolve_submodule_path,
    suggest,
)
from hookline.parallel import unwrap

_SITE = re.compile(
    r"(?P<path>.*?)"
    r"(?::(?P<side>input|output|grad_input|grad_output)(?P<element>[.\[].*?)?)?"
    r"(?:@(?P<call>[0-9]{1,9}|all))?",
    re.DOTALL,
)
# Where a PeftModel keeps the model that it adapts.
PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True, eq=False)
class Site:
    name: str  # as typed, with globs expanded
    module: nn.Module
    side: str = "output"
    element: tuple[Step, ...] = ()
    call: int | None = None
    every_call: bool = False

    @property
    def at_input(self) -> bool:
        return self.side.endswith("input")

    @property
    def is_gradient(self) -> bool:
        return self.side.startswith("grad")

    def route(self, carried: Any, *, whole: bool = False) -> values.Route:
        """Where this site is in what a hook is handed: the output, or `(args, kwargs)`."""
        try:
            route, steps = self._argument(*carried) if self.at_input else ((), self.element)
            for step in steps:
                route += (values.key_for(values.fetch(carried, route), step),)
        except LookupError as error:
            raise InputError(f"Site {self.name!r} cannot be read: {error.args[0]}.") from None
        if whole:
            return route
        value = values.fetch(carried, route)
        if (rest := values.main_route(value)) is None:
            raise InputError(
                f"Site {self.name!r} holds no tensor: it is {values.describe(value)}. "
                "Choose another element or module."
            )
        return route + rest

    def _argument(self, args: tuple, kwargs: dict) -> tuple[values.Route, tuple[Step, ...]]:
        """The route to the chosen argument, whether it came by position or by keyword."""
        positional, named = self._parameters
        routes: dict[Any, values.Route] = {
            positional[index] if index < len(positional) else index: (0, index)
            for index in range(len(args))
        }
        routes |= {name: (1, name) for name in (*named, *kwargs) if name in kwargs}
        if not self.element:
            for route in routes.values():
                if values.main_route(values.fetch((args, kwargs), route)) is not None:
                    return route, ()
            raise LookupError("the module was called with no tensor")
        step = self.element[0]
        if isinstance(step, int) and 0 <= step < len(positional):
            step = positional[step]
        elif isinstance(step, int) and -len(routes) <= step < len(routes):
            step = list(routes)[step]
        if step not in routes:
            raise LookupError(f"the module was called with {values.listed(routes)}, not {step!r}")
        return routes[step], self.element[1:]

    @cached_property
    def _parameters(self) -> tuple[list[str], list[str]]:
        """The names of `forward`'s positional parameters, and of all its parameters."""
        try:
            found = inspect.signature(self.module.forward).parameters
        except ValueError:  # a builtin has no signature
            return [], []
        return [n for n, p in found.items() if p.kind <= p.POSITIONAL_OR_KEYWORD], list(found)


def short_name(site: str) -> str:
    """A site is its module's output by default, so it has two names. This is the shorter."""
    return site.removesuffix(":output")


def expand_sites(model: ModelLike, patterns: str | Iterable[str]) -> list[str]:
    """The sites that `patterns` name, checked against `model`, with globs expanded, once each."""
    return [site.name for site in find_sites(model, patterns)]


def find_sites(model: ModelLike, patterns: str | Iterable[str]) -> list[Site]:
    found = find_each(model, as_list(patterns))
    return list({site.name: site for sites in found for site in sites}.values())


def find_each(model: ModelLike, patterns: Iterable[str]) -> list[list[Site]]:
    """The sites of each pattern, from one walk over the model."""
    model = as_module(model)
    known = named_submodules(model)
    return [_expand(model, known, one) for one in patterns]


def _expand(model: nn.Module, known: dict[str, nn.Module], pattern: str) -> list[Site]:
    if not isinstance(pattern, str):
        raise InputError(f"A site is a string such as 'layers.0', not {type(pattern).__name__}.")
    if pattern in known:  # whatever characters its name has
        return [Site(pattern, _hookable(pattern, known[pattern]))]
    match = _SITE.fullmatch(pattern)
    assert match  # every group is optional
    path, call = match["path"], match["call"] or ""
    element = tuple(parse_path(match["element"] or ""))
    if any(isinstance(step, slice) for step in element):
        raise InputError(f"Site {pattern!r} slices an element. Choose one, as in ':output[0]'.")
    return [
        Site(
            name + pattern[len(path) :],
            _hookable(name, module),
            match["side"] or "output",
            element,
            int(call) if call.isdecimal() else None,
            every_call=call == "all",
        )
        for name, module in _modules_in_either_spelling(model, known, path).items()
    ]


def _modules_in_either_spelling(
    model: nn.Module, known: dict[str, nn.Module], path: str
) -> dict[str, nn.Module]:
    """A model with an adapter has the sites that it had without, and those of its PeftModel."""
    try:
        return _modules_at(model, known, path)
    except InputError:
        if not hasattr(adapted := unwrap(model), "peft_config"):
            raise
    adapted = getattr(adapted, "get_base_model", lambda: adapted)()
    prefix = PEFT_PREFIX if path.startswith(PEFT_PREFIX) else ""
    found = _modules_at(adapted, named_submodules(adapted), path.removeprefix(prefix))
    return {prefix + name: module for name, module in found.items()}


def _modules_at(model: nn.Module, known: dict[str, nn.Module], path: str) -> dict[str, nn.Module]:
    if path in known:
        return {path: known[path]}
    if re.search("[:@]", re.sub(r"\[.*?\]|<.*?>", "", path)):
        raise InputError(
            f"Cannot read the site {path!r}. After the path may come :input, :output, :grad_input "
            "or :grad_output, then an element such as [1] or .logits, then a call such as @0."
        )
    if "*" in path or "?" in path:
        glob = _compile_glob(path)
        found = {n: m for n, m in known.items() if glob.fullmatch(f"{n}.") and is_callable(m)}
        if not found:
            raise InputError(
                f"No module matches {path!r} (* stays within one name, ** spans any number). "
                f"{suggest(path, known)}"
            )
        return found
    module = resolve_submodule_path(model, path)
    if not isinstance(module, nn.Module) or unwrap(module) not in (unwrap(model), *known.values()):
        raise InputError(
            f"{path!r} is not one of the model's modules, so it cannot be a site. "
            f"{suggest(path, known)}"
        )
    return {path: unwrap(module)}


def _compile_glob(glob: str) -> re.Pattern[str]:
    """A pattern for paths that are written with a dot after every name."""
    names = re.sub(r"\[([0-9]+|\*)\]", r".\1", glob).strip(".").split(".")
    escaped = (re.escape(re.sub(r"\*+", "*", name)) for name in names)
    single = (name.replace(r"\*", "[^.]*").replace(r"\?", "[^.]") + r"\." for name in escaped)
    pairs = zip(names, single, strict=True)
    return re.compile("".join(r"(?:[^.]+\.)*" if name == "**" else one for name, one in pairs))


def is_callable(module: nn.Module) -> bool:
    """False for a container such as `ModuleList`, which has no `forward`."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _hookable(path: str, module: nn.Module) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            f"{path!r} is TorchScript, which runs no hooks. Use the model as it was before "
            "torch.jit.script or torch.jit.trace."
        )
    if not is_callable(module):
        raise InputError(
            f"{path!r} is a {type(module).__name__}, which holds modules but never runs. "
            f"Choose one of its children, or all of them with '{path}.*'."
        )
    return module

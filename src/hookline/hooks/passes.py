"""Follow a model's passes: which call of which site is running, and in which replica."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from hookline.errors import InputError, StateError
from hookline.hooks.eager import eager
from hookline.hooks.gradients import GradientTaps, write_back
from hookline.hooks.handles import (
    MethodHook,
    MultiHookHandle,
    Removable,
    all_or_none,
    register_hook_to_module,
)
from hookline.hooks.paths import ModelLike, as_module, wrapper_chain
from hookline.hooks.sites import Site, find_sites


class Share(NamedTuple):
    """The part of a batch that a module is running on: all of it, unless it is a replica."""

    position: int = 0
    total: int = 1
    dim: int = 0
    thread: int | None = None  # the one that called the DataParallel


WHOLE = Share()


@dataclass(eq=False)
class Pass:
    """One call of the model. Calls that bypass it, such as `model.forward(x)`, share a pass."""

    depth: int = 0  # how many of the model and its wrappers are running; 0 when bypassed
    frame: FrameType | None = None  # of the outermost of them, while it runs
    catching: bool = False  # whether a cut would be caught
    calls: Counter[tuple[str, int]] = field(default_factory=Counter)  # by site and replica
    kept: dict[str, dict[Share, Any]] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        shares = self.kept.get(name)
        return shares is not None and any(share.total == len(shares) for share in shares)


class SiteHooks:
    """Hooks the sites of one model and hands each chosen call to `_visit`."""

    def __init__(self, model: ModelLike, patterns: Any) -> None:
        self.model, self.sites = as_module(model), find_sites(model, patterns)
        self._handles: MultiHookHandle | None = None
        self.latest: Pass | None = None
        self.reached: set[str] = set()
        self._open: dict[int, Pass] = {}  # by thread
        self._taps = GradientTaps()
        self._graph_task = torch._C._current_graph_task_id()
        self._live = True
        self._ran = False

    def __getstate__(self) -> dict[str, Any]:
        """A model copied inside the block copies its hooks, and nothing would ever remove those."""
        return {"_live": False, "_open": {}, "latest": None}

    @property
    def is_hooked(self) -> bool:
        return self._handles is not None

    def hook(self) -> None:
        self._handles = all_or_none(self._register())

    def unhook(self) -> None:
        handles, self._handles = self._handles, None
        if handles is not None:
            handles.remove()

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Hook the model for a block. If it ends well, check that every site was reached."""
        with eager():
            try:
                self.hook()
                yield
            finally:
                self.unhook()
        self._check_reached()

    def remove(self) -> None:
        self._taps.remove()
        while self._open:
            self._open.popitem()[1].frame = None

    def _check_reached(self) -> None:
        """Once the model has run, refuse to let a site go by that never did anything."""
        for site in self.sites:
            if self._ran and site.name not in self.reached:
                raise InputError(self.absence(site, self.latest))

    def absence(self, site: Site, current: Pass | None) -> str:
        if current is None:
            return f"Site {site.name!r} has not run. Call the model inside the `with` block."
        calls = current.calls[site.name, 0]
        if site.is_gradient and calls > (site.call or 0):
            return (
                f"No gradient reached site {site.name!r}. Call backward() inside the `with` "
                "block, on a result that depends on the site."
            )
        if calls:
            return (
                f"Site {site.name!r} is missing: its module ran {calls} time(s) in the pass, and "
                "calls count from @0."
            )
        if not current.depth:
            return (
                f"Site {site.name!r} did not run when part of the model was called directly. "
                "Call the whole model, as model(x), or leave the site out."
            )
        return (
            f"Site {site.name!r} did not run in the pass: the model skipped that module, or used "
            "its weights without calling it. list_sites(model, ...) shows what runs."
        )

    def _visit(self, site: Site, carried: Any, current: Pass | None, share: Share) -> Any:
        """Act on an output or `(args, kwargs)`, and return its replacement or None.

        `current` is None when a checkpointed module is being run again for the backward pass.
        """
        raise NotImplementedError

    def _allows_repeats(self, current: Pass) -> bool:
        return False

    def _starting(self) -> None:
        """The model is about to be called."""

    def _finished(self, current: Pass) -> None:
        """The model returned."""

    def _register(self) -> Iterator[Removable]:
        yield self
        for site in self.sites:
            if site.at_input:
                hook = partial(self._on_input, site)
                yield register_hook_to_module(site.module, hook, "fwd_pre_kwargs")
            else:
                yield register_hook_to_module(site.module, partial(self._on_output, site), "fwd")
                _let_transformers_record_last(site.module)
            if site.side == "grad_input":
                yield register_hook_to_module(site.module, write_back, "fwd_kwargs", prepend=True)
        for layer in wrapper_chain(self.model):
            yield register_hook_to_module(layer, self._on_call, "fwd_pre", prepend=True)
            yield register_hook_to_module(layer, self._on_return, "fwd")
            yield layer.register_forward_hook(self._on_leave, always_call=True)
        for layer in self.model.modules():
            # Without devices the wrapper only calls its module, and has no `dim`.
            if isinstance(layer, nn.DataParallel) and layer.device_ids:
                yield MethodHook(layer, "replicate", partial(_label_replicas, layer.dim))

    def _recomputing(self) -> bool:
        return torch._C._current_graph_task_id() != self._graph_task

    def _own_pass(self, module: nn.Module) -> Pass | None:
        """The pass that this thread is in. A replica is only a part of its wrapper's pass."""
        return None if "_is_replica" in vars(module) else self._open.get(threading.get_ident())

    def _on_call(self, module: nn.Module, args: Any) -> None:
        if not self._live or _share(module) is not WHOLE or self._recomputing():
            return
        current = self._own_pass(module)
        # Ctrl-C skips even the hooks that are always called, and so leaves its pass open.
        if current is not None and _is_running(current.frame):
            current.depth += 1
        else:
            self._starting()
            self.latest = self._open[threading.get_ident()] = Pass(1, sys._getframe(1))

    def _on_return(self, module: nn.Module, args: Any, output: Any) -> None:
        if (current := self._own_pass(module)) is not None and current.depth == 1:
            self._finished(current)
            self._ran = True

    def _on_leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if (current := self._own_pass(module)) is None:
            return
        if current.depth == 1:
            self._open.pop(threading.get_ident()).frame = None
        else:
            current.depth -= 1

    def _on_input(self, site: Site, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        return self._fire(site, module, (args, kwargs))

    def _on_output(self, site: Site, module: nn.Module, args: tuple, output: Any) -> Any:
        return self._fire(site, module, output)

    def _fire(self, site: Site, module: nn.Module, carried: Any) -> Any:
        if not self._live:
            return None
        share = _share(module)
        if self._recomputing():
            return self._visit(site, carried, None, share)
        current = self._open.get(share.thread or threading.get_ident()) or self._bypassing()
        call = current.calls[site.name, share.position]
        current.calls[site.name, share.position] += 1
        if site.call is None and call and not (site.every_call or self._allows_repeats(current)):
            raise InputError(_ran_twice(site, current))
        return self._visit(site, carried, current, share) if site.call in (None, call) else None

    def _bypassing(self) -> Pass:
        if self.latest is None or self.latest.depth:
            self.latest, self._ran = Pass(), True
        return self.latest


def _let_transformers_record_last(module: nn.Module) -> None:
    """`output_hidden_states=True` leaves hooks on a model, which would run before an edit."""
    hooks = module._forward_hooks
    for key, hook in list(hooks.items()):
        if getattr(hook, "__name__", None) == "output_capturing_hook":
            hooks[key] = hooks.pop(key)


def _is_running(frame: FrameType | None) -> bool:
    caller: FrameType | None = sys._getframe()
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is not None


def _ran_twice(site: Site, current: Pass) -> str:
    problem = (
        f"Site {site.name!r} ran more than once in one pass. Choose a call: "
        f"'{site.name}@0' is the first and '{site.name}@1' the second."
    )
    if current.depth:
        return problem
    return (
        f"{problem} If these were separate passes, call the hooked model itself, as model(x): "
        "calls of its forward method or of a submodule cannot be told apart."
    )


def _label_replicas(dim: int, replicate: Callable, *args: Any, **kwargs: Any) -> Any:
    """Replicas share the original's hooks and finish in any order, so each gets its place."""
    replicas = replicate(*args, **kwargs)
    for position, replica in enumerate(replicas):
        share = Share(position, len(replicas), dim, threading.get_ident())
        for module in replica.modules():
            vars(module)["_hookline_share"] = share
    return replicas


def _share(module: nn.Module) -> Share:
    attributes = vars(module)
    if "_is_replica" in attributes and "_hookline_share" not in attributes:
        raise StateError(
            "The model is running in replicas whose order is unknown. Hook the DataParallel "
            "wrapper, not the model inside it: the paths stay the same."
        )
    return attributes.get("_hookline_share", WHOLE)

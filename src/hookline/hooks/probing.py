"""Models that carry their hooks with them: `Interceptor` and `Prober`."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import nn

from hookline.errors import HooklineWarning, InputError
from hookline.hooks.eager import eager
from hookline.hooks.passes import Pass
from hookline.hooks.paths import ModelLike, as_module
from hookline.hooks.recording import Recorder
from hookline.hooks.sites import expand_sites


class _LatestOutputs(Recorder):
    """Keeps whole outputs, and minds neither a site that runs again nor one that is skipped."""

    def __init__(self, model: nn.Module, paths: Iterable[str], detach: bool) -> None:
        super().__init__(model, paths, whole=True)
        self._detach = detach

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "latest": None, "_open": {}}  # a copied Interceptor goes on working

    def _allows_repeats(self, current: Pass) -> bool:
        return True

    def _finished(self, current: Pass) -> None:
        pass

    def _satisfied(self, current: Pass) -> bool:
        return False  # the latest output is only known at the end


class Interceptor(nn.Module):
    """Calls like `module`, and keeps a copy of the latest output at each path in `outputs`.

    Attributes that it lacks are the model's, to read and to assign, and so are state-dict keys.
    """

    _module: nn.Module
    _recorder: _LatestOutputs

    def __init__(
        self, module: ModelLike, intercept_paths: Iterable[str], detach: bool = True
    ) -> None:
        super().__init__()
        module = as_module(module)
        recorder = _LatestOutputs(module, intercept_paths, detach)
        self.add_module("_module", module)
        recorder.hook()
        vars(self).update(_recorder=recorder, training=module.training)
        self.register_state_dict_post_hook(_drop_prefix)
        self.register_load_state_dict_pre_hook(_add_prefix)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._recorder.is_hooked:
            message = "Model was reduced. Not intercepting results: call the model itself."
            warnings.warn(message, HooklineWarning, stacklevel=2)
        with eager():
            return self._module(*args, **kwargs)

    @property
    def outputs(self) -> dict[str, Any] | None:
        """Path -> output, with tuples as lists; None where the latest call skipped the path."""
        return self._intercepted() if self._recorder.is_hooked else None

    def interceptor_clear(self) -> None:
        self._recorder.latest = None

    def reduce(self) -> nn.Module:
        """Take the hooks off and return the model."""
        self._recorder.unhook()
        self.interceptor_clear()
        return self._module

    def _intercepted(self) -> dict[str, Any]:
        found = {site.name: self._recorder.read(site.name) for site in self._recorder.sites}
        return {path: list(one) if isinstance(one, tuple) else one for path, one in found.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.reduce()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # `copy` and `pickle` probe for special methods, and do so before `_module` is there.
            if name == "_module" or name.startswith("__"):
                raise
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name in vars(self) or name in self._modules or hasattr(type(self), name)
        if ours or "_module" not in self._modules:
            super().__setattr__(name, value)
        else:
            setattr(self._module, name, value)


def _drop_prefix(wrapper: nn.Module, state: dict, prefix: str, metadata: dict) -> None:
    for entries in (state, getattr(state, "_metadata", {})):
        for key in [key for key in entries if key.startswith(prefix)]:
            entries[prefix + key[len(prefix) :].removeprefix("_module.")] = entries.pop(key)


def _add_prefix(wrapper: nn.Module, state: dict, prefix: str, *rest: Any) -> None:
    own = tuple(f"{prefix}{name}." for name in wrapper._modules)
    for key in [key for key in state if key.startswith(prefix) and not key.startswith(own)]:
        state[f"{prefix}_module.{key[len(prefix) :]}"] = state.pop(key)


class Prober(Interceptor):
    """Feeds the detached output at each path to a probe; None stands for the identity.

    A call returns `(result, {path: probe output})`, or the result alone.
    """

    _probes: nn.ModuleDict
    _names: dict[str, str]  # path -> the name of its probe in `_probes`
    _probe_outputs: dict[str, Any] | None

    def __init__(
        self,
        module: ModelLike,
        probes: Mapping[str, nn.Module | None],
        return_in_forward: bool = True,
    ) -> None:
        # A module's name cannot hold a dot, so the probe of `h.2` is the child `h/2`.
        children = nn.ModuleDict()
        names: dict[str, str] = {}
        for pattern, probe in probes.items():
            name = pattern.replace(".", "/") or "/"
            if not isinstance(probe, nn.Module | None):
                raise InputError(f"The probe of {pattern!r} must be a torch.nn.Module or None.")
            children._modules[name] = nn.Identity() if probe is None else probe
            for path in expand_sites(module, pattern):
                if names.setdefault(path, name) != name:
                    raise InputError(f"{path!r} has two probes. Join them in a ParallelModuleDict.")
        super().__init__(module, list(names))
        self._modules["_probes"] = children
        vars(self).update(_names=names, _return_in_forward=return_in_forward, _probe_outputs=None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.probes_clear()
        result = super().forward(*args, **kwargs)
        if self._recorder.is_hooked:
            self._probe_outputs = self._run_probes()
        return (result, self._probe_outputs) if self._return_in_forward else result

    @property
    def outputs(self) -> dict[str, Any] | None:
        """Path -> its probe's output in the latest call."""
        return self._probe_outputs

    def probes_clear(self) -> None:
        self._probe_outputs = None

    def _run_probes(self) -> dict[str, Any]:
        found, recorder = self._intercepted(), self._recorder
        for site in recorder.sites:
            if found[site.name] is None:
                raise InputError(recorder.absence(site, recorder.latest))
        self.interceptor_clear()
        return {path: self._probes[self._names[path]](value) for path, value in found.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_probe_outputs": None}


class ParallelModuleDict(nn.ModuleDict):
    """Applies each child to the same arguments, and returns their results by name."""

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: child(*args, **kwargs) for name, child in self.items()}

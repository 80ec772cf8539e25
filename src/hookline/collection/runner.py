"""Passes of a model, cut short after the last site."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from hookline._console import say
from hookline.errors import HooklineError, InputError
from hookline.hooks import capture
from hookline.hooks.modes import evaluating
from hookline.hooks.sites import Site, find_sites
from hookline.hooks.values import map_tensors
from hookline.models import Batch
from hookline.parallel import unwrap
from hookline.store.trees import digest


class Result(NamedTuple):
    sites: dict[Site, Any]
    prediction: Any


class Runner:
    """Runs batches inside `with runner.hooked():`.

    The first pass runs to the end, since nothing less shows that a site runs only once. `example`
    is a small batch to spend on that.
    """

    def __init__(
        self,
        model: nn.Module,
        sites: Sequence[str],
        *,
        predict: bool = False,
        whole: bool = False,
        example: Batch | None = None,
    ) -> None:
        # DDP's forward pass talks to the other ranks, which are each on a batch of their own.
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        self.model, self.sites = model, list(sites)
        self._found = find_sites(model, self.sites)
        if gradients := [site.name for site in self._found if site.is_gradient]:
            raise InputError(
                f"Site {gradients[0]!r} is a gradient, and collection has no loss to take one of. "
                "Call backward() under hookline.capture, and write the rows with a StoreWriter."
            )
        self._predict, self._whole, self._example = predict, whole, example
        # A language model's key-value cache is never used again, and could not be stored.
        caches = "use_cache" in inspect.signature(unwrap(model).forward).parameters
        self._defaults = {"use_cache": False} if caches and predict else {}
        self._hooks = ExitStack()
        self._tried = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with evaluating(self.model), _padded_attention(), self._hooks:
            self._capture({site: site for site in self.sites})
            yield

    def _capture(self, keys: Mapping[str, str]) -> None:
        context = capture(self.model, keys.values(), stop=not self._predict, whole=self._whole)
        self._keys, self._cache = keys, self._hooks.enter_context(context)

    def run(self, batch: Batch) -> Result:
        if not self._tried:
            self._tried = True
            result = self._first_pass(self._example or batch)
            if self._example is None:
                return result
        return self._pass(batch)

    def _first_pass(self, batch: Batch) -> Result:
        try:
            return self._pass(batch)
        except Exception as error:
            if (
                isinstance(error, HooklineError)
                or self._predict
                or len(self._cache) < len(self.sites)
            ):
                raise
            # Such as an encoder-decoder that was given only its encoder's input.
            say(f"The model fails after the last site ({error}), so it is only run that far.")
        self._hooks.close()
        self._capture({s: s if re.search(r"@\d+$", s) else f"{s}@0" for s in self.sites})
        return self._pass(batch)

    def _pass(self, batch: Batch) -> Result:
        anchor = next(chain(self.model.parameters(), self.model.buffers()), None)
        device = None if anchor is None else anchor.device
        args, kwargs = map_tensors(lambda t: t.to(device, copy=True), (batch.args, batch.kwargs))
        with torch.no_grad():
            prediction = self.model(*args, **(self._defaults | kwargs))
        return Result({s: self._cache[self._keys[s.name]] for s in self._found}, prediction)


@contextmanager
def _padded_attention() -> Iterator[None]:
    """nn.TransformerEncoder's fast path hands its layers nested tensors, which have no rows."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def weights_fingerprint(model: nn.Module, floats_as: torch.dtype | None = None) -> str:
    """A hash of the model's modules, with their settings and weights, whatever wraps it.

    Weights are hashed in the dtype `floats_as` where it holds them exactly, and else in their own.
    """
    parts = [
        (_settings(module), [*module.parameters(recurse=False), *_saved_buffers(module)])
        for module in unwrap(model).modules()
    ]
    return f"{digest(parts, floats_as=floats_as):016x}"


def _settings(module: nn.Module) -> str:
    """Such as a stride or a slope, without the addresses and devices that differ between runs."""
    shown = re.sub(r"0x[0-9a-f]+| \(cuda:\d+\)|cuda(:\d+)?|cpu", "", module.extra_repr())
    return f"{type(module).__name__}({shown})"


def _saved_buffers(module: nn.Module) -> list[torch.Tensor]:
    """Other buffers are caches, which running the model may change."""
    caches = module._non_persistent_buffers_set
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name not in caches]

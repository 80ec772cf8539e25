"""Passes of a model, cut short after the last site."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from hookline._console import say
from hookline.collection.axes import is_merged
from hookline.errors import HooklineError, InputError
from hookline.hooks import capture
from hookline.hooks.modes import evaluating
from hookline.hooks.sites import Site, find_sites
from hookline.hooks.values import map_tensors
from hookline.models import Batch, placement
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
        self._tried = self._order_checked = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with evaluating(self.model), _padded_attention(), self._hooks:
            self._capture({site: site for site in self.sites})
            yield

    def _capture(self, keys: Mapping[str, str]) -> None:
        context = capture(self.model, keys.values(), stop=not self._predict, whole=self._whole)
        self._keys, self._cache = keys, self._hooks.enter_context(context)

    def run(self, batch: Batch) -> Result:
        result = self._run(batch)
        if not self._order_checked and len(batch.documents) > 1:
            merged = {site: one for site, one in result.sites.items() if is_merged(one, batch)}
            if merged and not self._whole:
                self._check_order(batch, merged)
        return result

    def _check_order(self, batch: Batch, merged: dict[Site, torch.Tensor]) -> None:
        """A shape cannot show that rows come sample by sample. Moving the samples round does."""
        count = len(batch.documents)
        given = (batch.args, batch.kwargs)
        args, kwargs = map_tensors(lambda t: t.roll(1, 0) if t.shape[:1] == (count,) else t, given)
        moved = self._pass(replace(batch, args=args, kwargs=kwargs)).sites
        for site, value in merged.items():
            expected = value.roll(len(value) // count, 0).float()
            close = (moved[site] - expected).norm(dim=1) <= 0.1 * expected.norm(dim=1)
            # Rounding can send a few tokens to other experts, and padding may hold NaN.
            if (close | expected.isnan().any(1)).float().mean() < 0.9:
                raise InputError(
                    f"Site {site.name!r} has shape {tuple(value.shape)}, a row for each position, "
                    "but not one sample's rows after another's, so they cannot be matched with "
                    "the samples. Choose a site that has the samples on an axis of their own."
                )
        self._order_checked = True

    def _run(self, batch: Batch) -> Result:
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
        device = None if anchor is None else placement.device_of(self.model)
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
    elsewhere = placement.offloaded(model)
    parts = [
        (_settings(module), [elsewhere.get(weight, weight) for weight in _weights(module)])
        for module in unwrap(model).modules()
    ]
    return f"{digest(parts, floats_as=floats_as):016x}"


def _settings(module: nn.Module) -> str:
    """Such as a stride or a slope, without the addresses and devices that differ between runs."""
    shown = re.sub(r"0x[0-9a-f]+| \(cuda:\d+\)|cuda(:\d+)?|cpu", "", module.extra_repr())
    return f"{type(module).__name__}({shown})"


def _weights(module: nn.Module) -> list[torch.Tensor]:
    """Its own parameters and saved buffers. Other buffers are caches, which a pass may change."""
    caches = module._non_persistent_buffers_set
    saved = (buffer for name, buffer in module.named_buffers(recurse=False) if name not in caches)
    return [*module.parameters(recurse=False), *saved]

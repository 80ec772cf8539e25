"""Which positions of a pass a splice may change: the kind that its coder was trained on."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hookline.errors import HooklineWarning, InputError
from hookline.hooks import register_hook_to_module
from hookline.hooks.sites import find_sites
from hookline.models.passes import cached_tokens, configured_special_ids, token_reader
from hookline.parallel import unwrap


class Positions(Protocol):
    def watch(self) -> AbstractContextManager[None]:
        """A context around the passes, for any hooks that `chosen` relies on."""

    def chosen(self, x: Tensor) -> Tensor:
        """A mask over the leading axes of `x`, a site's value in the current pass."""


class MarkedPositions:
    """Those that `mask` (batch, positions) marks, such as the ones that have rows in a store."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def watch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def chosen(self, x: Tensor) -> Tensor:
        mask = self.mask.flatten() if x.ndim == 2 else self.mask
        if x.shape[: mask.ndim] != mask.shape:
            raise InputError(
                f"The site has shape {tuple(x.shape)} for tokens of shape "
                f"{tuple(self.mask.shape)}. Choose a site that has one row for each token."
            )
        return mask.to(x.device)


class OrdinaryPositions:
    """Those that collection keeps by default: not the first, special tokens or padding.

    They are worked out from the model's inputs, since with a cache a pass begins mid-sequence.
    """

    def __init__(
        self, model: nn.Module, site: str, skip_first: bool, skip_tokens: Iterable[int] | None
    ) -> None:
        self.reader = token_reader(unwrap(model), find_sites(model, site)[0].module)
        self.skip_first = skip_first
        self.skip_tokens = (
            configured_special_ids(model) if skip_tokens is None else list(skip_tokens)
        )
        self.inputs: dict[str, Tensor] = {}
        self.seen = 0

    @contextmanager
    def watch(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.reader is not None:
                stack.enter_context(
                    register_hook_to_module(self.reader, self._note, "fwd_pre_kwargs")
                )
            yield

    def _note(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        names = inspect.signature(module.forward).parameters
        inputs = dict(zip(names, args, strict=False), **kwargs)
        self.inputs = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        # Count now: by the time the site runs, earlier layers have added this pass to the cache.
        self.seen = cached_tokens(inputs)

    def chosen(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            tokens = self.inputs.get("input_ids", self.inputs.get("inputs_embeds"))
            if tokens is not None and tokens.ndim > 1 and len(x) == tokens.shape[:2].numel():
                # Some layers, such as OPT's MLP, merge the batch and position axes.
                return self.chosen(x.unflatten(0, tokens.shape[:2])).flatten()
            return x.new_ones(len(x), dtype=torch.bool)
        if x.ndim != 3:
            raise InputError(
                f"The site has shape {tuple(x.shape)}. Steer one of shape (batch, width) or "
                "(batch, positions, width)."
            )
        if self.skip_first and self.reader is None and x.shape[1] == 1:
            warnings.warn(
                "A pass of one position was taken for a sequence's first, and was not steered, "
                "since this model does not tell where a pass begins. If it generates with a "
                "cache, pass skip_first=False.",
                HooklineWarning,
                stacklevel=2,
            )
        chosen = self._places(x) >= int(self.skip_first)
        if (ids := self._by_position("input_ids", x)) is not None:
            chosen = chosen & ~torch.isin(ids[:, -x.shape[1] :], ids.new_tensor(self.skip_tokens))
        return chosen.expand(x.shape[:2])

    def _places(self, x: Tensor) -> Tensor:
        """Each position's place in its sequence; -1 for padding."""
        length = x.shape[1]
        if (mask := self._by_position("attention_mask", x)) is not None:
            return torch.where(mask.bool(), mask.cumsum(1) - 1, -1)[:, -length:]
        if (places := self._by_position("position_ids", x)) is not None:
            return places[:, -length:]
        return torch.arange(self.seen, self.seen + length, device=x.device)

    def _by_position(self, name: str, x: Tensor) -> Tensor | None:
        """The model's input of this name, if it is (batch, positions) and covers the site's."""
        value = self.inputs.get(name)
        if value is None or value.ndim != 2 or value.shape[1] < x.shape[1]:
            return None
        return value.to(x.device)

"""Which positions of a pass a splice may change: the kind that its coder was trained on."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor, nn

from hookline.errors import HooklineWarning, InputError
from hookline.hooks import register_hook_to_module
from hookline.hooks.sites import Site, find_sites
from hookline.models.passes import (
    active_stream,
    cached_tokens,
    configured_special_ids,
    is_routed,
    token_readers,
)
from hookline.parallel import unwrap


class Positions(Protocol):
    def watch(self) -> AbstractContextManager[None]:
        """A context around the passes, for any hooks that `chosen` relies on."""

    def chosen(self, x: Tensor) -> Tensor:
        """A mask over the leading axes of `x`, a site's value in the current pass."""


def marks(positions: Positions, site: Site, x: Tensor) -> Tensor:
    """The chosen positions in `x`, the value at `site`, in the way that collection reads it."""
    if x.ndim != 4 or (stream := active_stream(site)) is None:
        return positions.chosen(x)
    chosen = x.new_zeros(x.shape[:3], dtype=torch.bool)
    chosen[stream] = positions.chosen(x[stream])
    return chosen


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
        self.site = find_sites(model, site)[0]
        readers = token_readers(unwrap(model), self.site.module)
        self.readers = readers or []
        self._watched = [unwrap(model)] if readers == [] else self.readers
        self.skip_first = skip_first
        self.skip_tokens = (
            configured_special_ids(model) if skip_tokens is None else list(skip_tokens)
        )
        self.inputs: dict[str, Tensor] = {}
        self.seen, self.is_recurrent = 0, False
        self._noted_by: nn.Module | None = None

    @contextmanager
    def watch(self) -> Iterator[None]:
        with ExitStack() as stack:
            for reader in self._watched:
                stack.enter_context(register_hook_to_module(reader, self._note, "fwd_pre_kwargs"))
            yield

    def _note(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        names = inspect.signature(module.forward).parameters
        inputs = dict(zip(names, args, strict=False), **kwargs)
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        if not self.readers:
            # A plain module may call its token ids anything.
            first = next(iter(tensors.values()), None)
            self.inputs = tensors | {"input_ids": first} if _could_be_ids(first) else {}
            return
        if "input_ids" not in tensors and self._was_handed_down(module, tensors):
            # A model that also takes images embeds the tokens itself, and gives its language model
            # neither their ids nor, in some families, the mask as it came.
            tensors |= {name: value for name, value in self.inputs.items() if value.ndim == 2}
        self.inputs, self._noted_by = tensors, module
        # Count now: by the time the site runs, earlier layers have added this pass to the cache.
        self.seen = cached_tokens(inputs)
        self.is_recurrent = inputs.get("cache_params") is not None

    def _was_handed_down(self, module: nn.Module, tensors: dict[str, Tensor]) -> bool:
        """Whether the module was given the embeddings of the ids that were noted last."""
        outer = self.readers[: self.readers.index(module)]
        ids, embedded = self.inputs.get("input_ids"), tensors.get("inputs_embeds")
        if self._noted_by not in outer or ids is None or embedded is None:
            return False
        # The ids that an encoder-decoder is given are not its decoder's.
        names = (inspect.signature(one.forward).parameters for one in outer)
        return ids.shape == embedded.shape[:2] and not any("decoder_input_ids" in n for n in names)

    def chosen(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return self._chosen_rows(x)
        if x.ndim != 3:
            raise InputError(
                f"The site has shape {tuple(x.shape)}. Steer one of shape (batch, width) or "
                "(batch, positions, width)."
            )
        if self.skip_first and not self.readers and x.shape[1] == 1:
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

    def _chosen_rows(self, x: Tensor) -> Tensor:
        """`x` (n, width) has a row for each sample, for each token, or for some of the tokens."""
        tokens = self.inputs.get("input_ids", self.inputs.get("inputs_embeds"))
        if tokens is not None and tokens.ndim > 1:
            if is_routed(self.site):
                if self.skip_first or self.skip_tokens:
                    warnings.warn(
                        f"{self.site.name!r} is inside an expert, whose rows cannot be matched "
                        "with tokens, so first and special tokens are steered too. If that is "
                        "meant, pass skip_first=False and skip_tokens=[].",
                        HooklineWarning,
                        stacklevel=2,
                    )
            elif len(x) == tokens.shape[:2].numel() and (self.readers or tokens.shape[1] > 1):
                # Routers, and OPT's MLP, merge the batch and position axes.
                return self.chosen(x.unflatten(0, tokens.shape[:2])).flatten()
        return self._all_rows(x)

    def _all_rows(self, x: Tensor) -> Tensor:
        """The choice among rows that are not known to be tokens."""
        return x.new_ones(len(x), dtype=torch.bool)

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


def _could_be_ids(value: Tensor | None) -> TypeGuard[Tensor]:
    return value is not None and value.ndim == 2 and value.dtype in (torch.int32, torch.int64)

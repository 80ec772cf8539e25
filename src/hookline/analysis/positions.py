"""Which positions of a pass steering may edit: not the first, special tokens or padding."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookline.errors import HooklineWarning, InputError
from hookline.hooks import register_hook_to_module
from hookline.hooks.sites import find_sites
from hookline.parallel import unwrap


class Positions:
    """Tells which positions of a pass to edit, though a cache hides where the pass begins."""

    def __init__(
        self, model: nn.Module, site: str, skip_first: bool, skip_tokens: Iterable[int] | None
    ) -> None:
        self.reader = _reader(unwrap(model), find_sites(model, site)[0].module)
        self.skip_first = skip_first
        self.skip_tokens = _special_tokens(model) if skip_tokens is None else list(skip_tokens)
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
        # Read now: by the time of the site, earlier layers have added this pass to the cache.
        self.seen = _cached_tokens(inputs)

    def chosen(self, x: Tensor) -> Tensor:
        """A mask over all axes of `x` but the last."""
        if x.ndim == 2:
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


def _reader(model: nn.Module, site: nn.Module) -> nn.Module | None:
    """The innermost module around the site that is given the tokens."""
    around = [part for part in model.modules() if any(inner is site for inner in part.modules())]
    readers = [part for part in around if "input_ids" in inspect.signature(part.forward).parameters]
    return readers[-1] if readers else None


def _cached_tokens(inputs: dict[str, Any]) -> int:
    if (places := inputs.get("cache_position")) is not None:
        return int(places[0])
    if (cache := inputs.get("cache_params")) is not None:  # A recurrent state has no length.
        return int(cache.has_previous_state())
    cache = inputs.get("past_key_values")
    return 0 if cache is None else int(cache.get_seq_length())


def _special_tokens(model: nn.Module) -> list[int]:
    config = getattr(unwrap(model), "config", None)
    roles = (getattr(config, f"{role}_token_id", None) for role in ("bos", "eos", "pad"))
    return [id for ids in roles if ids is not None for id in torch.tensor(ids).flatten().tolist()]

"""Positions that a caller names, followed through padding, a cache and `generate`."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookline._arguments import as_list, whole_number
from hookline.analysis.positions import OrdinaryPositions
from hookline.errors import HooklineWarning, InputError
from hookline.hooks.handles import MethodHook
from hookline.parallel import unwrap

Named = int | slice | Iterable[int | slice]


class PromptPositions(OrdinaryPositions):
    """They count a sequence's own tokens from 0, and if negative, back from its prompt's end.

    A number names its position whatever stands there. A slice keeps to the ordinary positions.
    The prompt is what `generate` was given, or else the latest pass that continued no cache.
    """

    def __init__(
        self,
        model: nn.Module,
        site: str,
        skip_first: bool,
        skip_tokens: Iterable[int] | None,
        named: Named,
    ) -> None:
        super().__init__(model, site, skip_first, skip_tokens)
        self._model = unwrap(model)
        self._numbers, self._slices = _checked(named)
        self._named: list[int | slice] = [*self._numbers, *self._slices]
        self._unreached = list(self._named)
        self._generating = self._has_generated = self._is_new_pass = False
        # Both count columns of the padded batch, so they hold when beams multiply its rows.
        self._prompt_width: int | None = None
        self._width = 0
        self._current: Tensor | None = None  # The places in this pass, (batch, positions).

    @contextmanager
    def watch(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.readers and hasattr(self._model, "generate"):
                stack.callback(MethodHook(self._model, "generate", self._generate).remove)
            stack.enter_context(super().watch())
            yield
        if self._current is not None and self._unreached:
            problem = (
                f"Nothing was steered at position {self._unreached[0]}, since no sequence has a "
                f"token to steer there. The last pass ended at {int(self._current.max())}."
            )
            # How far generation goes is up to the model.
            if not self._has_generated:
                raise InputError(f"{problem} Count the tokenizer's tokens from 0.")
            warnings.warn(problem, HooklineWarning, stacklevel=2)

    def _generate(self, generate: Callable, /, *args: Any, **kwargs: Any) -> Any:
        # The first pass may hold only a chunk of the prompt, or guessed tokens beyond it.
        given = [kwargs.get(name) for name in ("inputs_embeds", "input_ids", "inputs")]
        prompt = next((one for one in (*given, *args[:1]) if isinstance(one, Tensor)), None)
        has_encoder = getattr(getattr(self._model, "config", None), "is_encoder_decoder", False)
        self._prompt_width = None if prompt is None or has_encoder else prompt.shape[1]
        self._generating = self._has_generated = True
        try:
            return generate(*args, **kwargs)
        finally:
            self._generating = False

    def _note(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        super()._note(module, args, kwargs)
        self._is_new_pass = True

    def _places(self, x: Tensor) -> Tensor:
        """The places of this pass, which a set asks for at each of its sites."""
        if self.readers and not self._is_new_pass and self._current is not None:
            if self._current.shape != x.shape[:2]:
                raise _no_positions(self.site.name, x)
            return self._current.to(x.device)
        places, start = super()._places(x).expand(x.shape[:2]), self.seen
        if self.seen and self.is_recurrent and self._current is not None:
            # A recurrent state does not know its length, so count on from the pass before.
            steps = torch.arange(1, x.shape[1] + 1, device=x.device)
            places, start = _last(self._current.to(x.device)) + steps, self._width
        elif self._generating and self._by_position("attention_mask", x) is None:
            # With a static cache there are only position ids, which give padding a place too.
            # It is all on the left, so count back from the last token.
            places = (places[:, -1:] - torch.arange(x.shape[1], device=x.device).flip(0)).clamp(-1)
        self._current, self._width, self._is_new_pass = places, start + x.shape[1], False
        if self._prompt_width is None or not (self._generating or self.seen):
            self._prompt_width = self._width
        return places

    def chosen(self, x: Tensor) -> Tensor:
        if x.ndim != 3:
            return super().chosen(x)
        places = self._places(x)
        assert self._prompt_width is not None
        lengths = _last(places) + 1 - (self._width - self._prompt_width)
        if (lowest := min(self._numbers, default=0)) < 0 and (shortest := lengths.min()) < -lowest:
            raise InputError(
                f"There is no position {lowest} in a prompt of {int(shortest)} token(s). Choose "
                f"from {-int(shortest)} on."
            )

        def counted(position: int) -> Tensor | int:
            return lengths + position if position < 0 else position

        chosen = torch.zeros_like(places, dtype=torch.bool)
        ordinary = super().chosen(x) if self._slices else chosen
        for one in self._named:
            if isinstance(one, slice):
                here = ordinary & (places >= counted(one.start or 0))
                here = here if one.stop is None else here & (places < counted(one.stop))
            else:
                here = places == counted(one)
            if one in self._unreached and here.any():
                self._unreached.remove(one)
            chosen = chosen | here
        return chosen

    def _all_rows(self, x: Tensor) -> Tensor:
        raise _no_positions(self.site.name, x)


def _last(places: Tensor) -> Tensor:
    """(batch, 1): the place of each sequence's last token that is not padding."""
    columns = torch.arange(places.shape[1], device=places.device)
    return places.gather(1, (columns * (places >= 0)).argmax(1, keepdim=True))


def _no_positions(site: str, x: Tensor) -> InputError:
    return InputError(
        f"The rows at {site!r}, of shape {tuple(x.shape)}, cannot be matched with a sequence's "
        "tokens. Leave positions out, or choose a site that has one row for each token."
    )


def _checked(named: Any) -> tuple[list[int], list[slice]]:
    given = as_list(named.tolist() if hasattr(named, "tolist") else named)
    if not given:
        raise InputError("positions is empty. Name some, as in [-1], or leave it out for all.")
    slices = []
    for one in (one for one in given if isinstance(one, slice)):
        if one.step not in (None, 1):
            raise InputError(f"{one} in positions has a step. List those positions instead.")
        ends = (one.start, one.stop)
        slices.append(slice(*(None if end is None else _position(end) for end in ends)))
    return [_position(one) for one in given if not isinstance(one, slice)], slices


def _position(given: Any) -> int:
    if abs(number := whole_number("A position", given, least=None)) >= 1 << 62:
        raise InputError(f"A position is {given!r:.60}. Count the tokenizer's tokens from 0.")
    return number

"""The number that an attribution explains: a logit, a difference of two, or any function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookline import models
from hookline.analysis.prompts import token_id, token_text
from hookline.errors import InputError

Token = str | int
TargetLike = Token | Callable[[Tensor], Tensor] | None


class Target(NamedTuple):
    """One prompt's. With neither a token nor a function, it is the likeliest token."""

    token: int | None = None
    versus: int | None = None
    function: Callable[[Tensor], Tensor] | None = None

    def settled(self, logits: Tensor) -> "Target":
        """With its token chosen, from the plain model's `logits` (positions, vocabulary)."""
        if self.function is not None:
            return self
        token = int(logits[-1].argmax()) if self.token is None else self.token
        if token == self.versus:
            raise InputError(
                f"The target and versus are the same token ({token}), so their difference is "
                "always 0. Give two different ones. The default target is the likeliest token."
            )
        return self._replace(token=token)

    def value(self, logits: Tensor) -> Tensor:
        """A scalar, from one prompt's logits (1, positions, vocabulary)."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.function is None:
            last = logits[0, -1]
            return last[self.token] - (0 if self.versus is None else last[self.versus])
        value = self.function(logits)
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
            found = type(value).__name__
            if isinstance(value, Tensor):
                found = f"{value.dtype} tensor of shape {tuple(value.shape)}"
            raise InputError(
                f"The target function returned a {found}. It is given one prompt's logits, of "
                f"shape {tuple(logits.shape)}, and must return a tensor of one real number."
            )
        return value.reshape(())

    def describe(self, model: "models.LoadedModel") -> str:
        if self.function is not None:
            return getattr(self.function, "__name__", type(self.function).__name__) + "(logits)"
        tokens = [one for one in (self.token, self.versus) if one is not None]
        return " - ".join(f"logit({token_text(model, one)!r})" for one in tokens)


def read_targets(model: "models.LoadedModel", target: Any, versus: Any, count: int) -> list[Target]:
    """A target for each of `count` prompts."""
    targets = []
    for one, other in zip(
        _for_each("target", target, count), _for_each("versus", versus, count), strict=True
    ):
        if callable(one) and other is not None:
            raise InputError("versus needs a token as the target. Subtract inside your function.")
        if callable(one):
            targets.append(Target(function=one))
            continue
        token = None if one is None else token_id(model, one)
        targets.append(Target(token, None if other is None else token_id(model, other, "versus")))
    return targets


def values_of(targets: Sequence[Target], logits: Tensor) -> Tensor:
    """(prompts,), from logits (prompts, positions, vocabulary)."""
    pairs = zip(targets, logits.split(1), strict=True)
    return torch.stack([target.value(own) for target, own in pairs])


def _for_each(name: str, given: Any, count: int) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise InputError(
            f"{name} lists {len(given)} tokens for {count} prompt(s). Give one token for all, or "
            "one for each prompt. For a sum over tokens, give a function of the logits as target."
        )
    return list(given)

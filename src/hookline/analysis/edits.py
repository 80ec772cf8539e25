"""The edits that `steer` is given, checked and in one form."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookline.analysis.numbering import is_number, is_pair
from hookline.coders import AnyCoder, Transcoders
from hookline.errors import InputError
from hookline.probes import Probe

Target = Any
"""A latent's number, a set's (layer, latent), a direction of shape (width,), or a probe's label."""
Amount = float | Tensor
Amounts = Mapping[Target, Amount] | Iterable[tuple[Target, Amount]]


class Edit(NamedTuple):
    target: Target
    amount: Amount
    holds: bool
    """Whether `amount` replaces the target's value, or is added to it."""


def edits_of(add: Amounts, clamp: Amounts, ablate: Any, coder: AnyCoder | None) -> list[Edit]:
    is_lone = isinstance(ablate, str | Probe) or is_vector(ablate) or is_number(ablate)
    is_lone = is_lone or (isinstance(coder, Transcoders) and is_pair(ablate))
    return [
        *(Edit(target, amount, False) for target, amount in _pairs(add, "add")),
        *(Edit(target, value, True) for target, value in _pairs(clamp, "clamp")),
        *(Edit(target, 0.0, True) for target in ([ablate] if is_lone else ablate)),
    ]


def _pairs(amounts: Amounts, name: str) -> list[tuple[Target, Amount]]:
    try:
        pairs = amounts.items() if isinstance(amounts, Mapping) else amounts
        checked = [(target, a if isinstance(a, Tensor) else float(a)) for target, a in pairs]
        sizes = [float(a.detach() if isinstance(a, Tensor) else a) for _, a in checked]
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{name} maps each target to a number, or a tensor of one number, as in {{12: 8.0}}."
        ) from None
    if not all(map(math.isfinite, sizes)):
        raise InputError(f"{name} holds an amount that is NaN or infinite. Give finite numbers.")
    return checked


def is_vector(target: Target) -> bool:
    return getattr(target, "ndim", None) == 1 and torch.as_tensor(target).is_floating_point()


def as_direction(one: Edit) -> Edit:
    try:
        vector = torch.as_tensor(one.target)
    except (TypeError, ValueError, RuntimeError):
        vector = torch.empty(0)
    # A vector that is being learned may start at zero.
    may_be_zero = vector.requires_grad and not one.holds
    if vector.ndim != 1 or not vector.isfinite().all() or not (may_be_zero or vector.any()):
        raise InputError(
            "A target is a latent's number or a finite vector that is not zero, such as "
            f"probe.direction(label), but one is a {type(one.target).__name__} that is neither."
        )
    return one._replace(target=vector)

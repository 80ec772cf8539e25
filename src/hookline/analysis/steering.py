"""`steer`: splice a coder into a model, and edit its latents or any direction."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookline import models
from hookline._files import PathLike
from hookline.analysis.attaching import Attachment, attach, latent_number
from hookline.analysis.positions import OrdinaryPositions
from hookline.analysis.splice import Splice, splice
from hookline.coders import AnyCoder, Coder, Crosscoder, Transcoders
from hookline.coders.applying import as_coder, check_whole
from hookline.data.tokens import special_ids
from hookline.errors import InputError
from hookline.hooks.paths import ModelLike, as_module

Target = Any  # A latent's number, a set's (layer, latent), or a direction of shape (width,).
Amounts = Mapping[Target, float] | Iterable[tuple[Target, float]]


@contextmanager
def steer(
    model: ModelLike,
    sae: AnyCoder | PathLike | None = None,
    site: str | None = None,
    *,
    writes: str | None = None,
    add: Amounts = (),
    clamp: Amounts = (),
    ablate: Iterable[Target] = (),
    error_term: bool = True,
    skip_first: bool = True,
    skip_tokens: Iterable[int] | None = None,
) -> Iterator[None]:
    """Within the block, every pass of `model` is edited at the sites that the coder writes.

    Args:
        sae: Any coder, or a set of transcoders. A crosscoder edits its sites in this model.
        site: The site that the coder reads, by default its own. For a crosscoder, the only one to
            edit: its name, or its number and name as in "1/layers.3".
        writes: The site that a transcoder predicts, by default its own.
        add: Amounts to add, by target. A target is a latent's number, (layer, latent) in a set, or
            a vector such as a probe's direction, which needs no coder and counts in multiples of
            itself.
        clamp: Values to hold targets at.
        ablate: Targets to hold at zero.
        error_term: Keep what the coder fails to reconstruct, so that only the edits change
            anything. Without it the model goes on from the reconstruction.
        skip_first: Leave each sequence's first position alone. Collection leaves it out, and in
            most language models it is far larger than anything that the coder has seen.
        skip_tokens: Token ids to leave alone. By default the special ones: the tokenizer's for
            what `load_model` returns, and those in the model's config for a bare module.
    """
    if skip_tokens is None and isinstance(model, models.LoadedModel) and model.kind == "text":
        skip_tokens = model.tokenizer and special_ids(model.tokenizer)
    coder = None if sae is None else as_coder(sae)
    sites = attach(model, coder, site, writes)
    edits = [_Edit(target, amount, False) for target, amount in _pairs(add, "add")]
    edits += [_Edit(target, value, True) for target, value in _pairs(clamp, "clamp")]
    edits += [_Edit(target, 0.0, True) for target in _targets(ablate, coder)]
    change, module = _Change(coder, sites, edits, error_term), as_module(model)
    positions = OrdinaryPositions(module, sites.written[0], skip_first, skip_tokens)
    with splice(module, coder, change, positions, reads=sites.reads, writes=sites.writes):
        yield


class _Edit(NamedTuple):
    target: Target
    amount: float
    holds: bool  # Whether `amount` replaces the target's value, or is added to it.


def _pairs(amounts: Amounts, name: str) -> list[tuple[Target, float]]:
    try:
        pairs = amounts.items() if isinstance(amounts, Mapping) else amounts
        checked = [(target, float(amount)) for target, amount in pairs]
    except (TypeError, ValueError):
        raise InputError(f"{name} maps each target to a number, as in {{12: 8.0}}.") from None
    if not all(math.isfinite(amount) for _, amount in checked):
        raise InputError(f"{name} holds an amount that is NaN or infinite. Give finite numbers.")
    return checked


def _targets(ablate: Any, coder: AnyCoder | None) -> list[Target]:
    """A lone latent or vector stands for a list of one."""
    is_pair = isinstance(coder, Transcoders) and isinstance(ablate, tuple) and _is_pair(ablate)
    return [ablate] if is_pair or _is_vector(ablate) or _is_number(ablate) else list(ablate)


def _is_number(target: Target) -> bool:
    return isinstance(target, Real) or getattr(target, "ndim", None) == 0


def _is_pair(target: tuple) -> bool:
    return len(target) == 2 and all(map(_is_number, target))


def _is_vector(target: Target) -> bool:
    return getattr(target, "ndim", None) == 1 and torch.as_tensor(target).is_floating_point()


class _Change:
    """The rewrite of a site's rows (n, width): latents are edited first, then directions."""

    def __init__(
        self, coder: AnyCoder | None, sites: Attachment, edits: list[_Edit], error_term: bool
    ) -> None:
        if isinstance(coder, Coder) and coder.config.n_components is not None:
            raise InputError("This SAE has several components. Steer with an SAE of one site.")
        if coder is None and not error_term:
            raise InputError(
                "Only an SAE or another coder has an error term to leave out. Pass one."
            )
        if coder is not None and not error_term:
            check_whole(coder, "Steer with")
        self.error_term = error_term
        self.latents: dict[int, _Edit] = {}
        self.directions: list[_Edit] = []
        for one in edits:
            if not _names_a_latent(one.target, coder):
                self.directions.append(_direction(one))
            elif coder is None:
                raise InputError(
                    f"Editing latent {one.target} needs an SAE or another coder. Pass one, or "
                    "edit a vector."
                )
            elif self.latents.setdefault(latent_number(coder, one.target), one) is not one:
                raise InputError(
                    f"Latent {one.target} is edited twice. Add, clamp or ablate it once."
                )
        if self.directions and len(sites.written) > 1:
            raise InputError(
                f"A vector belongs to one site, and this coder writes {len(sites.written)}. Edit "
                "it in a block of its own: steer(model, site=...)."
            )
        needs_code = not error_term or any(one.holds for one in self.latents.values())
        if needs_code and isinstance(coder, Crosscoder):
            _check_code_is_known(sites)

    def __call__(self, at: Splice) -> Tensor:
        x = at.outputs
        edits = {number: one for number, one in self.latents.items() if at.is_written_by(number)}
        amounts = x.new_tensor([one.amount for one in edits.values()]).repeat(len(x), 1)
        # Only the blocks with a latent to hold are encoded.
        if held := {place: n for place, (n, one) in enumerate(edits.items()) if one.holds}:
            amounts[:, list(held)] -= at.activations(list(held.values()))
        x = at.shifted(list(edits), amounts, error_term=self.error_term)
        return self._move(x) if self.directions else x

    def _move(self, x: Tensor) -> Tensor:
        for one in self.directions:
            if len(one.target) != x.shape[-1]:
                raise InputError(
                    f"A direction has {len(one.target)} numbers, but the site is {x.shape[-1]} "
                    "wide. Use a direction that was found at this site."
                )
        if held := [one for one in self.directions if one.holds]:
            # Solved together, since setting one direction would disturb another that overlaps it.
            vectors = torch.stack([one.target.to(x) for one in held])
            # A row's product with a gauge is how many times it holds that vector.
            gauges = vectors / vectors.square().sum(1, keepdim=True)
            missing = x.new_tensor([one.amount for one in held]) - x @ gauges.T
            x = x + missing @ torch.linalg.pinv(gauges).T
        return sum((one.amount * one.target.to(x) for one in self.directions if not one.holds), x)


def _names_a_latent(target: Target, coder: AnyCoder | None) -> bool:
    return not _is_vector(target) if isinstance(coder, Transcoders) else _is_number(target)


def _check_code_is_known(sites: Attachment) -> None:
    """A crosscoder's code needs all its sites, which a pass has only at the last of them."""
    if None in sites.reads:
        reason, remedy = "some are in another model", ""
    elif len(sites.written) > 1:
        reason, remedy = "a pass has them only at the last", "give that one as site=, "
    else:
        return
    raise InputError(
        "To clamp or ablate a latent, or to leave out the error term, a crosscoder must read all "
        f"its sites, and {reason}. Use add, {remedy}or ablate the latent's direction as a vector: "
        "crosscoder.split(crosscoder.directions[latent]) has one for each site."
    )


def _direction(one: _Edit) -> _Edit:
    try:
        vector = torch.as_tensor(one.target)
    except (TypeError, ValueError, RuntimeError):
        vector = torch.empty(0)
    if vector.ndim != 1 or not vector.isfinite().all() or not vector.any():
        raise InputError(
            "A target is a latent's number or a finite vector that is not zero, such as "
            f"probe.direction(label), but one is a {type(one.target).__name__} that is neither."
        )
    return one._replace(target=vector)

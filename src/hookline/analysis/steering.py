"""`steer`: splice an SAE into a model, and edit its latents or any direction."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookline import models
from hookline._files import PathLike
from hookline.analysis.positions import OrdinaryPositions
from hookline.analysis.splice import Splice, check_one_site, splice
from hookline.coders import SparseAutoencoder
from hookline.coders.applying import as_sae, check_fits
from hookline.data.tokens import special_ids
from hookline.errors import InputError
from hookline.hooks.paths import ModelLike, as_module
from hookline.parallel import unwrap

Target = Any  # A latent's number, or a direction of shape (width,).
Amounts = Mapping[Target, float] | Iterable[tuple[Target, float]]


@contextmanager
def steer(
    model: ModelLike,
    sae: SparseAutoencoder | PathLike | None = None,
    site: str | None = None,
    *,
    add: Amounts = (),
    clamp: Amounts = (),
    ablate: Iterable[Target] = (),
    error_term: bool = True,
    skip_first: bool = True,
    skip_tokens: Iterable[int] | None = None,
) -> Iterator[None]:
    """Within the block, every pass of `model` is edited at `site` (by default the SAE's own).

    Args:
        add: Amounts to add, by target. A target is a latent's number, or a vector such as a
            probe's direction, which needs no SAE and counts in multiples of itself.
        clamp: Values to hold targets at.
        ablate: Targets to hold at zero.
        error_term: Keep what the SAE fails to reconstruct, so that only the edits change anything.
            Without it the model goes on from the reconstruction.
        skip_first: Leave each sequence's first position alone. Collection leaves it out, and in
            most language models it is far larger than anything that the SAE has seen.
        skip_tokens: Token ids to leave alone. By default the special ones: the tokenizer's for
            what `load_model` returns, and those in the model's config for a bare module.
    """
    if skip_tokens is None and isinstance(model, models.LoadedModel) and model.kind == "text":
        skip_tokens = model.tokenizer and special_ids(model.tokenizer)
    model = as_module(model)
    sae = None if sae is None else as_sae(sae)
    site = _choose_site(model, sae, site)
    edits = [_Edit(target, amount, False) for target, amount in _pairs(add, "add")]
    edits += [_Edit(target, value, True) for target, value in _pairs(clamp, "clamp")]
    edits += [_Edit(target, 0.0, True) for target in _targets(ablate)]
    change = _Change(sae, edits, error_term)
    positions = OrdinaryPositions(model, site, skip_first, skip_tokens)
    with splice(model, sae, change, positions, reads=site):
        yield


def _choose_site(model: nn.Module, sae: SparseAutoencoder | None, site: str | None) -> str:
    if site is None and (sae is None or (site := sae.provenance.site) is None):
        raise InputError("No SAE says which site to steer. Give one, such as 'transformer.h.2'.")
    check_one_site(model, site)
    if sae is not None:
        name = getattr(unwrap(model), "name_or_path", None) or None
        if name and Path(name).is_dir():
            name = str(Path(name).resolve())
        if sae.provenance.model == type(unwrap(model)).__name__:
            name = None  # Its store knew the model only by its class.
        check_fits(sae, sae.config.n_input_features, name, site)
    return site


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


def _targets(ablate: Any) -> list[Target]:
    """A lone latent or vector stands for a list of one."""
    is_vector = getattr(ablate, "ndim", None) == 1 and torch.as_tensor(ablate).is_floating_point()
    return [ablate] if is_vector or _is_number(ablate) else list(ablate)


def _is_number(target: Target) -> bool:
    return isinstance(target, Real) or getattr(target, "ndim", None) == 0


class _Change:
    """The rewrite of a site's rows (n, width): latents are edited first, then directions."""

    def __init__(self, sae: SparseAutoencoder | None, edits: list[_Edit], error_term: bool) -> None:
        if sae is not None and sae.config.n_components is not None:
            raise InputError("This SAE has several components. Steer with an SAE of one site.")
        if sae is None and not error_term:
            raise InputError("Only an SAE has an error term to leave out. Pass one.")
        self.sae, self.error_term = sae, error_term
        self.latents = [self._latent(one) for one in edits if _is_number(one.target)]
        self.directions = [_direction(one) for one in edits if not _is_number(one.target)]
        numbers = [one.target for one in self.latents]
        if twice := [number for number in numbers if numbers.count(number) > 1]:
            raise InputError(f"Latent {twice[0]} is edited twice. Add, clamp or ablate it once.")

    def _latent(self, one: _Edit) -> _Edit:
        number = one.target.item() if hasattr(one.target, "item") else one.target
        if self.sae is None:
            raise InputError(f"Editing latent {number} needs an SAE. Pass one, or edit a vector.")
        total = self.sae.config.n_learned_features
        if not isinstance(number, Integral) or not 0 <= int(number) < total:
            raise InputError(f"There is no latent {number}. Choose from 0 to {total - 1}.")
        return one._replace(target=int(number))

    def __call__(self, at: Splice) -> Tensor:
        x = at.outputs
        if self.sae is not None:
            numbers = [one.target for one in self.latents]
            amounts = x.new_tensor([one.amount for one in self.latents]).expand(len(x), -1)
            if any(one.holds for one in self.latents):
                holds = x.new_tensor([one.holds for one in self.latents])
                amounts = amounts - holds * at.activations(numbers)
            x = at.shifted(numbers, amounts, error_term=self.error_term)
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

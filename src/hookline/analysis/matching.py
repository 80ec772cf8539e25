"""`match`: which latents of two coders point the same way."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from hookline._arguments import check_choice
from hookline._display import one_line
from hookline._tensors import as_tensor
from hookline.analysis.numbering import Latent, Numbering
from hookline.coders.applying import as_coder
from hookline.coders.kinds import blocks_of
from hookline.errors import InputError
from hookline.parallel import training_device

MOST_PAIRS = 1 << 28
"""The one-to-one matching holds a float64 for each pair of latents: 2 GiB."""
_TILE_NUMBERS = 1 << 22


class Pair(NamedTuple):
    latent: Latent
    other: Latent
    cosine: float
    label: str | None
    other_label: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Matches:
    """Each array has an entry for each of the first coder's latents, numbered as `encode` does."""

    nearest: ndarray
    """The other's latent with the largest cosine. Several may share one."""
    nearest_cosine: ndarray
    partner: ndarray | None
    """The other's latent in the one-to-one matching with the largest sum of cosines, or -1."""
    cosine: ndarray | None
    """With the partner; NaN for a latent that is left over."""
    _numberings: tuple[Numbering | None, Numbering | None]

    @property
    def mean_cosine(self) -> float | None:
        """Over the one-to-one pairs."""
        return None if self.cosine is None else float(np.nanmean(self.cosine))

    def pairs(self, *, nearest: bool = False) -> list[Pair]:
        """The one-to-one pairs, or each latent with its nearest, by falling cosine."""
        others = self.nearest if nearest else self.partner
        cosines = self.nearest_cosine if nearest else self.cosine
        if others is None or cosines is None:
            raise InputError("These were matched with one_to_one=False. Pass nearest=True.")
        found = []
        for number in np.argsort(-cosines, kind="stable")[: (others >= 0).sum()]:
            sides = list(zip(self._numberings, (int(number), int(others[number])), strict=True))
            first, second = (own.name(n) if own else n for own, n in sides)
            labels = (own.label(n) if own else None for own, n in sides)
            found.append(Pair(first, second, float(cosines[number]), *labels))
        return found

    def __repr__(self) -> str:
        return one_line(
            "Matches",
            f"{len(self.nearest):,} latents",
            mean_cosine=self.mean_cosine,
            mean_nearest_cosine=float(self.nearest_cosine.mean()),
        )


def match(
    coder: Any,
    other: Any,
    *,
    by: str = "decoder",
    one_to_one: bool = True,
    device: str | torch.device | None = None,
) -> Matches:
    """For each latent of `coder`, its nearest in `other`, and its partner in a one-to-one matching.

    Either may be any coder, its folder or hub name, or a tensor of directions (latents, width).
    Two sets are matched layer by layer, and two SAEs component by component.

    Args:
        by: "decoder" compares what the latents write, and "encoder" what they read.
        one_to_one: This needs all cosines at once, and takes at most 2**28 pairs of latents in a
            layer (16,384 against 16,384). Without it there is no limit.
    """
    check_choice("by", by, ["decoder", "encoder"])
    (ours, numbering), (theirs, other_numbering) = _groups(coder, by), _groups(other, by)
    if len(ours) != len(theirs):
        raise InputError(
            f"One of these has {len(ours)} layer(s) or component(s), and the other {len(theirs)}. "
            "Match one at a time, as in match(coders[3], other)."
        )
    for first, second in zip(ours, theirs, strict=True):
        _check_pair(first, second, by, one_to_one)
    layers, offset, place = [], 0, training_device(device)
    for first, second in zip(ours, theirs, strict=True):
        layers.append(_match(first, second, one_to_one, offset, place))
        offset += len(second)
    nearest, nearest_cosine, partner, cosine = map(np.concatenate, zip(*layers, strict=True))
    numberings = numbering, other_numbering
    if not one_to_one:
        return Matches(nearest, nearest_cosine, None, None, numberings)
    return Matches(nearest, nearest_cosine, partner, cosine, numberings)


def _groups(given: Any, by: str) -> tuple[list[Tensor], Numbering | None]:
    """The directions (latents, width) of each layer or component."""
    if isinstance(given, Tensor | ndarray):
        rows = as_tensor(given, "directions").detach()
        if rows.ndim != 2 or not rows.numel() or not rows.isfinite().all():
            raise InputError(
                f"Directions are finite and have shape (latents, width), and these have shape "
                f"{tuple(rows.shape)}. Give one in each row."
            )
        return [rows], None
    coder = as_coder(given)
    weights = (
        one.directions if by == "decoder" else one.encoder.weight for one in blocks_of(coder)
    )
    groups = [part for one in weights for part in (one if one.ndim == 3 else [one])]
    return [part.detach() for part in groups], Numbering(coder)


def _check_pair(first: Tensor, second: Tensor, by: str, one_to_one: bool) -> None:
    if first.shape[1] != second.shape[1]:
        raise InputError(
            f"These {by} directions are {first.shape[1]} and {second.shape[1]} wide. Match coders "
            "of the same sites, give one site's directions as a tensor, or, for a cross-layer "
            "set against a per-layer one, pass by='encoder'."
        )
    if one_to_one and len(first) * len(second) > MOST_PAIRS:
        raise InputError(
            f"A one-to-one matching takes at most {MOST_PAIRS:,} pairs, and these have "
            f"{len(first):,} by {len(second):,} latents. Pass one_to_one=False for each latent's "
            "nearest, which has no limit."
        )


def _unit(rows: Tensor, device: torch.device) -> Tensor:
    """A direction of zeros stays zero, and so has a cosine of 0 with every other."""
    return torch.nn.functional.normalize(rows.to(device, torch.float32), dim=1, eps=1e-30)


def _cosines(first: Tensor, second: Tensor, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """The matrix of cosines, a few of its rows at a time."""
    columns, step = _unit(second, device).T, max(32, _TILE_NUMBERS // len(second))
    for start in range(0, len(first), step):
        rows = slice(start, start + step)
        yield rows, (_unit(first[rows], device) @ columns).clamp_(-1, 1)


def _match(
    first: Tensor, second: Tensor, one_to_one: bool, offset: int, device: torch.device
) -> tuple[ndarray, ...]:
    from scipy.optimize import linear_sum_assignment

    count, is_tall = len(first), len(first) > len(second)
    nearest, partner = np.full((2, count), -1)
    nearest_cosine, cosine = np.full((2, count), np.nan, np.float32)
    # SciPy would copy a matrix that is not float64, has more rows than columns, or is to be
    # maximised. So the cosines are negated and laid out as it needs them.
    costs = np.empty(sorted((count, len(second))) if one_to_one else (0, 0))
    by_latent = costs.T if is_tall else costs
    for rows, tile in _cosines(first, second, device):
        nearest_cosine[rows], nearest[rows] = (one.cpu().numpy() for one in tile.max(1))
        if one_to_one:
            by_latent[rows] = tile.neg_().cpu().numpy()
    if one_to_one:
        ours, theirs = linear_sum_assignment(costs)[:: -1 if is_tall else 1]
        partner[ours], cosine[ours] = theirs + offset, -by_latent[ours, theirs]
    return nearest + offset, nearest_cosine, partner, cosine

"""The strength of all paths through a graph. A matrix is (targets, nodes), with targets first."""

import torch
from torch import Tensor


def shares_of(weights: Tensor, unlisted: Tensor | float = 0.0) -> Tensor:
    """Each edge's share, in float64, of its target's absolute input, which includes `unlisted`."""
    sizes = weights.to(torch.float64, copy=True).abs_()
    totals = sizes.sum(1) + unlisted
    return sizes.div_(totals.where(totals > 0, 1)[:, None])


def influence_of(shares: Tensor, start: Tensor, targets: Tensor | None = None) -> Tensor:
    """`start @ (A + A² + ...)`, where `shares` has the rows `targets` of A, by default its first.

    Every edge leads to a later layer, so the terms come to be exactly zero.
    """
    rows = slice(len(shares)) if targets is None else targets
    total, term = torch.zeros_like(start), start
    for _ in range(len(shares) + 1):
        if not (term := term[rows] @ shares).any():
            return total
        total += term
    raise ValueError("The graph's edges form a circle, or are not finite.")

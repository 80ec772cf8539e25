"""L-BFGS for smooth convex objectives, frugal with evaluations: each is a pass over the data."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY = 20
_MOST_EVALUATIONS = 1000
_TOLERANCE = 1e-5


def minimise(
    objective: Callable[[Tensor], tuple[float, Tensor]],
    precondition: Callable[[Tensor], Tensor],
    point: Tensor,
) -> tuple[Tensor, bool]:
    """The minimum, and whether it was reached.

    `objective` gives a value and its gradient; `precondition` approximates the inverse Hessian.
    """
    value, gradient = objective(point)
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=_HISTORY)
    direction, length = precondition(gradient), 1.0
    for _ in range(_MOST_EVALUATIONS):
        promised = length * _dot(gradient, direction)
        if promised <= _TOLERANCE * (value + 0.01):
            return point, True
        step = direction * -length
        trial = point + step
        new_value, new_gradient = objective(trial)
        if not new_value <= value - 1e-4 * promised:
            length /= 3
            continue
        change = new_gradient - gradient
        if (curvature := _dot(step, change)) > 0:
            history.append((step, change, curvature))
        point, value, gradient = trial, new_value, new_gradient
        direction, length = _direction(gradient, history, precondition), 1.0
    return point, False


def _direction(
    gradient: Tensor,
    history: deque[tuple[Tensor, Tensor, float]],
    precondition: Callable[[Tensor], Tensor],
) -> Tensor:
    """L-BFGS's two-loop recursion: the estimated inverse Hessian times the gradient."""
    rest, shares = gradient.clone(), []
    for step, change, curvature in reversed(history):
        shares.append(_dot(step, rest) / curvature)
        rest.sub_(change, alpha=shares[-1])
    direction = precondition(rest)
    if history:
        _, change, curvature = history[-1]
        direction *= curvature / _dot(change, precondition(change))
    for (step, change, curvature), share in zip(history, reversed(shares), strict=True):
        direction.add_(step, alpha=share - _dot(change, direction) / curvature)
    return direction


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first.view(-1), second.view(-1)))

"""Linear maps from standardised features, by passes over their blocks.

A map is (columns, width + 1), with its bias last. It minimises the loss plus
`penalty / 2` times the squared norm of its weights.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from hookline.errors import HooklineWarning
from hookline.probes.features import Features
from hookline.probes.lbfgs import minimise
from hookline.probes.losses import Loss, Squared

# For wider features, solving ridge regression exactly is slower than L-BFGS.
_WIDEST_EXACT = 2048
_PANEL = 128
_SAMPLE_ROWS, _SAMPLE_VALUES, _LEADING_AXES = 2048, 1 << 24, 128


def scores_of(linear: Tensor, block: Tensor) -> Tensor:
    return torch.addmm(linear[:, -1:], linear[:, :-1], block.T)


def mean_loss(linear: Tensor, features: Features, loss: Loss) -> float:
    return sum(
        float(loss.measure(scores_of(linear, block), place)[0] @ loss.weights[place])
        for place, block in features
    )


def difference_of_means(features: Features, loss: Loss) -> Tensor:
    """The map that picks the class whose mean is nearest, in the activations' own geometry."""
    sums = features.centre.new_zeros(loss.classes, features.width)
    for place, block in features:
        sums.index_add_(0, loss.answers[place], block)
    deviation = torch.where(features.scale > 0, 1 / features.scale, 0)
    means = sums / loss.answers.bincount()[:, None] * deviation
    linear = torch.cat([means * deviation, means.square().sum(1, keepdim=True) / -2], dim=1)
    return linear[1:] - linear[:1] if loss.classes == 2 else linear


class _Moments(NamedTuple):
    """The features' weighted mean, and the eigenvalues and eigenvectors of their covariance."""

    weights: Tensor
    centre: Tensor
    variances: Tensor
    axes: Tensor

    @classmethod
    def of(cls, features: Features, weights: Tensor) -> "_Moments":
        width = features.width
        centre = torch.zeros(width, dtype=torch.float64)
        products = torch.zeros(width, width, dtype=torch.float64)
        for place, block in features:
            centre += (weights[place] @ block).cpu()
            # The matrix is symmetric, so only its upper triangle is computed, in bands of rows.
            for start in range(0, width, _PANEL):
                panel = slice(start, start + _PANEL)
                weighted = block[:, panel] * weights[place, None]
                products[panel, start:] += (weighted.T @ block[:, start:]).cpu()
        variances, axes = torch.linalg.eigh(products - centre.outer(centre), UPLO="U")
        return cls(weights, centre, variances.clamp(min=0), axes)


class Solver:
    """Fits maps on one set of features, keeping what does not depend on the labels."""

    def __init__(self, features: Features, on_pass: Callable[[int], None]) -> None:
        self.features, self._on_pass = features, on_pass
        self._moments: _Moments | None = None
        self._latest: tuple[Tensor, float, Tensor] | None = None

    def path(self, loss: Loss, penalties: Iterable[float]) -> Iterator[Tensor]:
        """The best map at each penalty, computed when it is asked for."""
        features = self.features
        narrow = features.width <= min(_WIDEST_EXACT, len(features))
        exact = isinstance(loss, Squared) and narrow
        return self._exact(loss, penalties) if exact else self._iterative(loss, penalties)

    def _exact(self, loss: Loss, penalties: Iterable[float]) -> Iterator[Tensor]:
        """Ridge regression from the normal equations."""
        # The moments depend on the rows' weights and not on their labels, so the fit to shuffled
        # labels can usually reuse them.
        if self._moments is None or not torch.equal(self._moments.weights, loss.weights):
            self._moments = _Moments.of(self.features, loss.weights)
        _, centre, variances, axes = self._moments
        cross = torch.zeros(loss.columns, self.features.width, dtype=torch.float64)
        for place, block in self.features:
            cross += (loss.wanted(place) * loss.weights[place] @ block).cpu()
        self._on_pass(1)
        mean = loss.start(self.features.places).cpu().double()
        projected = (cross - mean.outer(centre)) @ axes
        for penalty in penalties:
            weight = projected / (variances + penalty) @ axes.T
            bias = mean - weight @ centre
            yield torch.cat([weight, bias[:, None]], dim=1).to(self.features.centre)

    def _iterative(self, loss: Loss, penalties: Iterable[float]) -> Iterator[Tensor]:
        """L-BFGS, each penalty starting from the map of the one before."""
        linear = self.features.centre.new_zeros(loss.columns, self.features.width + 1)
        linear[:, -1] = loss.start(self.features.places)
        for penalty in penalties:
            objective = partial(self._objective, loss, penalty)
            linear, reached = minimise(
                objective, self._preconditioner(loss, penalty, linear), linear
            )
            if not reached:
                warnings.warn(
                    f"The probe with penalty {penalty:g} had not converged when fitting stopped. "
                    "Choose a larger penalty.",
                    HooklineWarning,
                    stacklevel=2,
                )
            yield linear

    def _objective(self, loss: Loss, penalty: float, linear: Tensor) -> tuple[float, Tensor]:
        # The fit for each penalty starts from the previous fit's last map. Remembering that map's
        # loss and gradient saves a pass over the data.
        if self._latest is None or self._latest[0] is not linear:
            self._latest = (linear, *self._pass(loss, linear))
        _, value, gradient = self._latest
        weight = torch.nn.functional.pad(linear[:, :-1], (0, 1))
        return value + penalty / 2 * float(weight.square().sum()), gradient + penalty * weight

    def _pass(self, loss: Loss, linear: Tensor) -> tuple[float, Tensor]:
        """The mean loss and its gradient."""
        value = 0.0
        by_weight, by_bias = torch.zeros_like(linear[:, :-1]), torch.zeros_like(linear[:, -1:])
        for place, block in self.features:
            losses, slopes = loss.measure(scores_of(linear, block), place)
            value += float(losses @ loss.weights[place])
            slopes *= loss.weights[place]
            by_weight.addmm_(slopes, block)
            by_bias += slopes.sum(1, keepdim=True)
        self._on_pass(1)
        return value, torch.cat([by_weight, by_bias], dim=1)

    @cached_property
    def _sample(self) -> Tensor:
        return self.features.sample(min(_SAMPLE_ROWS, _SAMPLE_VALUES // self.features.width + 2))

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor, Tensor]:
        """The leading principal axes, the variance along each, and the least of those."""
        sample = self._sample
        count = min(_LEADING_AXES, *sample.shape)
        # Subspace iteration. It starts from some of the rows, so that it needs no random numbers.
        axes = torch.linalg.qr(sample[:: len(sample) // count][:count].T).Q
        for _ in range(2):
            axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
        within = sample @ axes
        variances, turn = torch.linalg.eigh(within.T @ within / len(sample))
        variances = variances.clamp(min=1e-4)
        return axes @ turn, variances, variances[0]

    def _preconditioner(self, loss: Loss, penalty: float, at: Tensor) -> Callable[[Tensor], Tensor]:
        """The inverse of the Hessian as it would be if every row had the mean curvature.

        Outside the leading principal axes, the variance is taken to be that of the last of them.
        """
        axes, variances, elsewhere = self._spectrum
        curvature = loss.curvature(scores_of(at, self._sample)).mean(1, keepdim=True) + 1e-6
        outside = 1 / (curvature * elsewhere + penalty)
        inside = 1 / (curvature * variances + penalty) - outside

        def precondition(gradient: Tensor) -> Tensor:
            weight, bias = gradient[:, :-1], gradient[:, -1:]
            scaled = torch.addmm(weight * outside, weight @ axes * inside, axes.T)
            return torch.cat([scaled, bias / curvature], dim=1)

        return precondition

"""Linear maps from standardised features, by passes over their blocks.

A map is (columns, width + 1), with its bias last. It minimises the loss plus
`penalty / 2` times the squared norm of its weights.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from hookline.errors import HooklineWarning
from hookline.training.probes.features import Features
from hookline.training.probes.lbfgs import minimise
from hookline.training.probes.losses import Loss, Squared

# Past this width the features' covariance costs more than iterating does.
_WIDEST_EXACT = 2048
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


class Solver:
    """Fits maps on one set of features, keeping what does not depend on the labels."""

    def __init__(self, features: Features, on_pass: Callable[[int], None]) -> None:
        self.features, self._on_pass = features, on_pass
        self._covariance: tuple[Tensor, Tensor, Tensor] | None = None

    def path(self, loss: Loss, penalties: Iterable[float]) -> Iterator[Tensor]:
        """The best map at each penalty, computed when it is asked for."""
        features = self.features
        narrow = features.width <= min(_WIDEST_EXACT, len(features))
        exact = isinstance(loss, Squared) and narrow
        return self._exact(loss, penalties) if exact else self._iterative(loss, penalties)

    def _exact(self, loss: Loss, penalties: Iterable[float]) -> Iterator[Tensor]:
        """Ridge regression from the normal equations."""
        features = self.features
        width = features.width
        covariance = torch.zeros(width, width, dtype=torch.float64)
        cross = torch.zeros(width, loss.columns, dtype=torch.float64)
        centre = torch.zeros(width, dtype=torch.float64)
        for place, block in features:
            weighted = block * loss.weights[place, None]
            covariance += (weighted.T @ block).cpu()
            cross += (loss.wanted(place) @ weighted).T.cpu()
            centre += weighted.sum(0).cpu()
        self._on_pass(1)
        mean = loss.start(features.places).cpu().double()
        variances, axes = torch.linalg.eigh(covariance - centre.outer(centre))
        projected = axes.T @ (cross - centre.outer(mean))
        for penalty in penalties:
            weight = (axes @ (projected / (variances.clamp(min=0)[:, None] + penalty))).T
            yield torch.cat([weight, (mean - weight @ centre)[:, None]], dim=1).to(features.centre)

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
        weight = linear[:, :-1]
        value = penalty / 2 * float(weight.square().sum())
        by_weight, by_bias = penalty * weight, linear.new_zeros(loss.columns, 1)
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
        """The features' leading axes, the variance along each, and a bound on it elsewhere."""
        sample = self._sample
        count = min(_LEADING_AXES, *sample.shape)
        # A few rounds of subspace iteration, from rows so that nothing is random.
        axes = torch.linalg.qr(sample[:: len(sample) // count][:count].T).Q
        for _ in range(2):
            axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
        within = sample @ axes
        variances, turn = torch.linalg.eigh(within.T @ within / len(sample))
        variances = variances.clamp(min=1e-4)
        return axes @ turn, variances, variances[0]

    def _preconditioner(self, loss: Loss, penalty: float, at: Tensor) -> Callable[[Tensor], Tensor]:
        """The inverse of the Hessian as it would be if every row had the mean curvature."""
        axes, variances, elsewhere = self._spectrum
        curvature = loss.curvature(scores_of(at, self._sample)).mean(1, keepdim=True) + 1e-6
        outside = 1 / (curvature * elsewhere + penalty)
        inside = 1 / (curvature * variances + penalty) - outside

        def precondition(gradient: Tensor) -> Tensor:
            weight, bias = gradient[:, :-1], gradient[:, -1:]
            scaled = torch.addmm(weight * outside, weight @ axes * inside, axes.T)
            return torch.cat([scaled, bias / curvature], dim=1)

        return precondition

"""How each architecture is kept sparse in training. The step is otherwise the same for all."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from hookline.coders.architectures import JumpRelu as JumpReluRule
from hookline.coders.architectures import jump_slope
from hookline.kernels import Code
from hookline.parallel import Communicator
from hookline.training.settings import Recipe
from hookline.training.state import State


def among_ranks(own: Code, comm: Communicator) -> tuple[Code, Tensor]:
    """Keep those of this rank's values that are among their row's largest over all ranks.

    Also returns those largest values, (rows, slots), which are the same on every rank.
    """
    ranks, slots = comm.get_size(), own.values.shape[1]
    if ranks == 1:
        return own, own.values
    # Each rank compares the offers for its own part of the rows, so more ranks add no work.
    parts = [len(part) for part in own.values.tensor_split(ranks)]
    mine = parts[comm.get_rank()]
    offers = comm.all_to_all(own.values, parts, [mine] * ranks).view(ranks, mine, slots)
    best = offers.transpose(0, 1).flatten(1).topk(slots, sorted=False).values
    largest = comm.all_gather(best, parts)
    return own.with_values(own.values * (own.values >= largest.amin(1, keepdim=True))), largest


def batch_cutoff(largest: Tensor, k: int) -> Tensor:
    """The level that k values a row reach, on average."""
    return largest.flatten().topk(k * len(largest), sorted=False).values.amin()


@dataclass
class Sparsity:
    """The step selects each row's largest pre-activations, and these methods do the rest.

    As they stand, they keep all that were selected. With k slots, that is TopK (Gao et al. 2024).
    """

    recipe: Recipe
    state: State
    has_penalty: ClassVar[bool] = False

    def start(self, cutoff: float) -> None:
        """Set the vectors of a new coder, in which k pre-activations a row exceed `cutoff`."""

    def selection_bias(self) -> Tensor:
        """A row's slots go to the latents that are largest, and positive, with this bias."""
        return self.state.vectors["bias"].value

    def activate(self, selected: Code, largest: Tensor) -> tuple[Code, Tensor]:
        """The pre-activations that get a gradient, with zeros for the rest, and the code's values.

        `largest` is from `among_ranks`.
        """
        return selected, selected.values

    def backward(self, pre: Code, slopes: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """From the error's gradient for the values, the whole loss's for each learned vector.

        Each is (rows, slots). That for `bias` is also the one for the pre-activations.
        """
        return {"bias": slopes}

    def steer(self, l0: Tensor) -> None:
        """React, after a step, to the mean number of latents that were active on a row."""


class BatchTopK(Sparsity):
    """Keeps the batch's largest pre-activations, k a row on average (Bussmann et al. 2024)."""

    def start(self, cutoff: float) -> None:
        self.state.vectors["threshold"].value.fill_(cutoff)

    def activate(self, selected: Code, largest: Tensor) -> tuple[Code, Tensor]:
        recipe, cutoff = self.recipe, batch_cutoff(largest, self.recipe.k)
        # By default the average spans the run's last fortieth, when the weights hardly move.
        rate = recipe.tuning.threshold_rate
        rate = min(1, max(0.01, 40 / recipe.steps)) * recipe.pace if rate is None else rate
        self.state.vectors["threshold"].value.lerp_(cutoff, rate * len(largest) / recipe.batch_size)
        values = selected.values * (selected.values >= cutoff)
        return selected.with_values(values), values


class Relu(Sparsity):
    """Keeps the positive pre-activations, under an L1 penalty (Bricken et al. 2023)."""

    has_penalty = True

    def start(self, cutoff: float) -> None:
        self.state.vectors["bias"].value.fill_(-cutoff)
        self.start_penalty(cutoff)

    def start_penalty(self, cutoff: float) -> None:
        """Weigh the penalty so that an activation of about `cutoff` just pays for itself."""
        self.state.log_coefficient[0].fill_(2 * cutoff).log_()

    def backward(self, pre: Code, slopes: Tensor, weights: Tensor) -> dict[str, Tensor]:
        return {"bias": slopes + self._coefficient() / 2 * weights}

    def _coefficient(self) -> Tensor | float:
        """The penalty's weight, against the sum of squared errors."""
        if (fixed := self.recipe.config.l1_coefficient) is not None:
            return fixed * self.recipe.config.output_width  # It is given against their mean.
        return self.state.log_coefficient.sum().exp()

    def steer(self, l0: Tensor) -> None:
        """Raise the penalty while too many latents are active, and lower it while too few are."""
        accumulated, latest = self.state.log_coefficient
        # The part for the latest batch damps the swings that the accumulated one would cause.
        latest.copy_((l0 / self.recipe.k).log().clamp(-1, 1))
        accumulated.add_(latest, alpha=self.recipe.tuning.penalty_steering)


class JumpRelu(Relu):
    """Keeps those above a learned threshold, under an L0 penalty (Rajamanoharan et al. 2024)."""

    def start(self, cutoff: float) -> None:
        self._threshold().fill_(cutoff)
        self.start_penalty(cutoff)

    def start_penalty(self, cutoff: float) -> None:
        self.state.log_coefficient[0].fill_(cutoff**2).log_()

    def _threshold(self) -> Tensor:
        return self.state.vectors["threshold"].value

    def _floor(self) -> Tensor:
        """Latents a little below their threshold get a gradient too, so they need a slot."""
        return self._threshold() * (1 - self.recipe.tuning.bandwidth / 2)

    def selection_bias(self) -> Tensor:
        return self.state.vectors["bias"].value - self._floor()

    def activate(self, selected: Code, largest: Tensor) -> tuple[Code, Tensor]:
        pre = (selected.values + self._floor()[selected.indices]) * (selected.values > 0)
        return selected.with_values(pre), pre * (pre > self._threshold()[selected.indices])

    def backward(self, pre: Code, slopes: Tensor, weights: Tensor) -> dict[str, Tensor]:
        threshold = self._threshold()[pre.indices]
        # Switching a latent on adds its value to the code, and 1 to the L0 penalty.
        switching = slopes * pre.values + self._coefficient() / 2 * weights
        switching *= jump_slope(pre.values, threshold, self.recipe.tuning.bandwidth)
        return {"bias": slopes * (pre.values > threshold) + switching, "threshold": -switching}

    def steer(self, l0: Tensor) -> None:
        super().steer(l0)
        # The penalty alone can only raise thresholds, and slowly.
        rate = self.recipe.tuning.threshold_steering * self.recipe.pace
        self._threshold().mul_(1 + rate * self.state.log_coefficient[1])
        JumpReluRule().constrain({"threshold": self._threshold()})


SPARSITIES: dict[str, type[Sparsity]] = {
    "relu": Relu,
    "topk": Sparsity,
    "batchtopk": BatchTopK,
    "jumprelu": JumpRelu,
}

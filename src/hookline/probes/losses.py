"""What a probe minimises. Scores are (outputs, n): reducing over a short last axis is slow."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hookline.probes.targets import Task


class Loss:
    """A weighted mean over one split's rows, given the scores of `columns` linear maps.

    Two classes share one map, whose score is the second class's lead over the first.
    """

    def __init__(self, task: Task, answers: Tensor, balanced: bool, device: torch.device) -> None:
        self.classes = len(task.labels or ())
        self.columns = 1 if self.classes == 2 else task.outputs
        weights = torch.ones(len(answers))
        if self.classes:
            # Rows of a class that training never saw weigh nothing, as no probe can predict it.
            weights = (answers < self.classes) / (answers.bincount()[answers] if balanced else 1)
            answers = answers.clamp(max=self.classes - 1)
        else:
            self._mean, deviation = task.train.answers.mean(0), task.train.answers.std(0)
            self._deviation = torch.where(deviation > 0, deviation, 1)
            answers = ((answers - self._mean) / self._deviation).float()
        self.answers = answers.to(device)
        self.weights = (weights / weights.sum().clamp(min=1)).to(device)

    def wanted(self, place: slice) -> Tensor:
        """The target as (columns, n) numbers: 0 or 1 for classes, else standardised."""
        answers = self.answers[place]
        if not self.classes:
            return answers.T
        ids = torch.arange(self.classes - self.columns, self.classes, device=answers.device)
        return (answers == ids[:, None]).float()

    def measure(self, scores: Tensor, place: slice) -> tuple[Tensor, Tensor]:
        """Each row's loss, and its derivative by each score."""
        raise NotImplementedError

    def curvature(self, scores: Tensor) -> Tensor:
        """The second derivative by each score."""
        raise NotImplementedError

    def start(self, places: Iterable[slice]) -> Tensor:
        """The best biases when all weights are zero."""
        return torch.stack([self.wanted(place) @ self.weights[place] for place in places]).sum(0)

    def finish(self, linear: Tensor) -> tuple[Tensor, Tensor]:
        """A fitted map's weight and bias: one per label, or in the target's own units."""
        weight, bias = linear[:, :-1], linear[:, -1]
        if not self.classes:
            deviation = self._deviation.to(bias)
            return weight * deviation[:, None], bias * deviation + self._mean.to(bias)
        if self.classes == 2:
            return torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
        return weight, bias


class Squared(Loss):
    def measure(self, scores: Tensor, place: slice) -> tuple[Tensor, Tensor]:
        errors = scores - self.wanted(place)
        return errors.square().sum(0) / 2, errors

    def curvature(self, scores: Tensor) -> Tensor:
        return torch.ones_like(scores)

    def finish(self, linear: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = super().finish(linear)
        # Two classes share one map, fitted to 0 and 1. This shift makes their scores tie at 0.5.
        return weight, (bias + bias.new_tensor([0.25, -0.25]) if self.classes == 2 else bias)


class Logistic(Loss):
    def measure(self, scores: Tensor, place: slice) -> tuple[Tensor, Tensor]:
        wanted = self.wanted(place)
        if self.classes == 2:
            losses = torch.nn.functional.softplus(scores * (1 - 2 * wanted))
            return losses[0], scores.sigmoid() - wanted
        logs = scores.log_softmax(0)
        return -(logs * wanted).sum(0), logs.exp() - wanted

    def curvature(self, scores: Tensor) -> Tensor:
        chances = scores.sigmoid() if self.classes == 2 else scores.softmax(0)
        return chances * (1 - chances)

    def start(self, places: Iterable[slice]) -> Tensor:
        shares = super().start(places)
        return shares.logit(1e-7) if self.classes == 2 else shares.clamp(min=1e-7).log()

"""Fitting one site's probe: choose the penalty, test, and run the control."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hookline._console import progress
from hookline.probes.features import Features, Reader
from hookline.probes.latents import choose_latents
from hookline.probes.losses import Logistic, Loss, Squared
from hookline.probes.probe import Probe, ProbeRecord, encode_chosen
from hookline.probes.solvers import Solver, difference_of_means, mean_loss
from hookline.probes.subjects import Subject
from hookline.probes.targets import SPLITS, Task
from hookline.store import Store

LOSSES = {"logistic": Logistic, "ridge": Squared, "means": Loss}
# Once the validation loss is this many times its lowest, weaker penalties only overfit more.
_OVERFITTING = 1.02


@dataclass(frozen=True)
class Job:
    """What the probes of all sites have in common."""

    store: Store
    task: Task
    control: Task
    target: str | None
    method: str
    penalties: Sequence[float]
    balanced: bool
    k: int
    seed: int
    device: torch.device
    budget: int

    def probe(self, subject: Subject) -> Probe:
        task, site = self.task, subject.site
        read, latents = self._reader(subject)
        train = Features(read, task.train.rows, self.budget)
        validation = Features(read, task.validation.rows, self.budget - train.cached_bytes, train)
        with progress(f"Passes over {site}", None) as advance:
            solver = Solver(train, advance)
            penalty, fitted = self._fit(task, solver, validation, self.penalties)
            # The control fits shuffled labels, with the real probe's features and penalty.
            _, shuffled = self._fit(self.control, solver, validation, [penalty or 0])
        predicted, by_chance = self._predict(
            Features(read, task.test.rows, 0, train), fitted, shuffled
        )
        figures = {"accuracy" if task.labels else "r2": task.score(predicted)}
        if task.labels:
            figures["balanced_accuracy"] = task.balanced_accuracy(predicted)
        record = ProbeRecord(
            site=site,
            model=self.store.provenance.model,
            shape=read.shape,
            target=self.target,
            labels=task.labels,
            outputs=task.outputs,
            latents=latents,
            method=self.method,
            penalty=penalty,
            balanced=self.balanced,
            seed=self.seed,
            rows={name: len(getattr(task, name).rows) for name in SPLITS}
            | ({"unlabelled": task.unlabelled} if task.unlabelled else {}),
            control=self.control.score(by_chance),
            baseline=task.baseline(),
            **figures,
        )
        weight, bias = fitted
        return Probe(record, weight * train.scale, bias.clone(), train.centre, subject.coder)

    def _reader(self, subject: Subject) -> tuple[Reader, list[int] | None]:
        columns = [part.store[part.site] for part in subject.parts if part.store is not None]
        sae = subject.coder
        if sae is None:
            return Reader(columns, self.device, widest=self.task.outputs), None
        count = sae.config.n_learned_features
        # Encoding a block reads the whole encoder, so blocks of 8 times the usual size pay off.
        everything = Reader(columns, self.device, sae.encode, max(count // 8, self.task.outputs))
        latents = choose_latents(everything, self.task, count, self.k)
        encode = partial(encode_chosen, sae, latents)
        return Reader(columns, self.device, encode, max(self.k, self.task.outputs)), latents

    def _fit(
        self, task: Task, solver: Solver, validation: Features, penalties: Sequence[float]
    ) -> tuple[float | None, tuple[Tensor, Tensor]]:
        """The best penalty, with its weight and bias for standardised features."""
        loss, held_out = (
            LOSSES[self.method](task, split.answers, self.balanced, self.device)
            for split in (task.train, task.validation)
        )
        if self.method == "means":
            return None, loss.finish(difference_of_means(solver.features, loss))
        tried: list[tuple[float, float, Tensor]] = []
        for penalty, linear in zip(penalties, solver.path(loss, penalties), strict=True):
            value = mean_loss(linear, validation, held_out) if len(penalties) > 1 else 0
            tried.append((value, penalty, linear))
            best = min(tried, key=lambda one: one[0])
            if value > best[0] * _OVERFITTING:
                break
        return best[1], loss.finish(best[2])

    def _predict(self, test: Features, *maps: tuple[Tensor, Tensor]) -> list[Tensor]:
        found = [torch.empty_like(self.task.test.answers) for _ in maps]
        for place, block in test:
            for predicted, (weight, bias) in zip(found, maps, strict=True):
                scores = torch.nn.functional.linear(block, weight, bias)
                predicted[place] = (scores.argmax(1) if self.task.labels else scores).cpu()
        return found

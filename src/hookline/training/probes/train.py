"""`train_probe` and `train_probes`: split, fit, choose the penalty, test, and run the control."""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hookline._arguments import (
    as_list,
    check_choice,
    optional_whole_number,
    whole_number,
)
from hookline._console import progress
from hookline._files import PathLike
from hookline.errors import InputError
from hookline.memory import available_memory
from hookline.parallel import choose_device
from hookline.sae import SparseAutoencoder
from hookline.sae.applying import as_sae, fitting_column
from hookline.store import Store, as_store
from hookline.store.reader import matching_columns
from hookline.training.probes.features import Features, Reader
from hookline.training.probes.latents import choose_latents
from hookline.training.probes.losses import Logistic, Loss, Squared
from hookline.training.probes.probe import Probe, ProbeRecord
from hookline.training.probes.solvers import Solver, difference_of_means, mean_loss
from hookline.training.probes.targets import SPLITS, Target, Task, make_task

_LOSSES = {"logistic": Logistic, "ridge": Squared, "means": Loss}
_PENALTIES = tuple(10.0**power for power in range(2, -7, -1))
# Once the validation loss is this many times its lowest, weaker penalties only overfit more.
_OVERFITTING = 1.02
_DEFAULT_LATENTS = 16
_LARGEST_DEFAULT_BUDGET = 2 << 30


def train_probe(
    store: Store | PathLike, site: str | None = None, target: Target = "target", **options: Any
) -> Probe:
    """Fit a linear probe on one site. The `options` are those of `train_probes`."""
    store = as_store(store)
    sites = _sites(store, site, target)
    if len(sites) != 1:
        raise InputError(
            f"That is {len(sites)} sites of {store.path}. Choose one of {', '.join(sites)}, or "
            "call train_probes for them all."
        )
    return train_probes(store, sites, target, **options)[sites[0]]


@torch.no_grad()
def train_probes(
    store: Store | PathLike,
    sites: str | Sequence[str] | None = None,
    target: Target = "target",
    *,
    method: str | None = None,
    penalty: float | None = None,
    balanced: bool = False,
    continuous: bool | None = None,
    sae: SparseAutoencoder | PathLike | None = None,
    k: int | None = None,
    split: Sequence[float] = (0.7, 0.1, 0.2),
    subset: Any = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    memory_budget: int | None = None,
) -> dict[str, Probe]:
    """Fit a linear probe on each of `sites` (names or globs; all by default), in natural order.

    `target` is a column's name, or a label or value for each row. `method` is `logistic`, `ridge`
    or `means`; by default, logistic for classes and ridge for a `continuous` target. `penalty` is
    chosen on the validation rows unless it is given, and `balanced` weighs every class alike.
    With `sae`, the probe reads the `k` latents that say most about the target. Rows are divided
    by `store.partition(split, seed)`, and `subset` (a mask or row numbers) keeps some of them.
    Features are kept in memory up to `memory_budget` bytes, and the rest are read at every pass.
    """
    k, seed = optional_whole_number("k", k), whole_number("seed", seed, least=0)
    _check(method, penalty, continuous, sae, k)
    store, device = as_store(store), choose_device(device)
    if sae is not None:
        sae = copy.deepcopy(as_sae(sae)).eval().to(device)
        if sites is None and sae.provenance.site in store.sites:
            sites = sae.provenance.site
    names = _sites(store, sites, target)
    if sae is not None:
        _check_sae(sae, store, names, k)
    if method in ("logistic", "means"):
        continuous = False
    task = make_task(store, target, continuous, split, subset, seed)
    if balanced and not task.labels:
        raise InputError("A continuous target has no classes to balance. Leave balanced out.")
    if memory_budget is None:
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
        memory_budget = min(free // 4, _LARGEST_DEFAULT_BUDGET)
    job = _Job(
        store=store,
        task=task,
        control=task.shuffled(seed),
        target=target if isinstance(target, str) else None,
        method=method or ("logistic" if task.labels else "ridge"),
        penalties=_PENALTIES if penalty is None else (penalty,),
        balanced=balanced,
        sae=sae,
        k=k or _DEFAULT_LATENTS,
        seed=seed,
        device=device,
        budget=memory_budget,
    )
    probes = {site: job.probe(site) for site in names}
    return {site: probe.cpu() for site, probe in probes.items()}


def _check(
    method: str | None, penalty: float | None, continuous: bool | None, sae: object, k: int | None
) -> None:
    if method is not None:
        check_choice("method", method, _LOSSES)
    if continuous and method not in (None, "ridge"):
        raise InputError(f"The {method} method needs classes. Use ridge for a continuous target.")
    if penalty is not None and method == "means":
        raise InputError("The means method has no penalty. Leave it out.")
    if penalty is not None and not 0 < penalty < math.inf:
        raise InputError(f"penalty is {penalty}. Give a positive number, or leave it out.")
    if k is not None and sae is None:
        raise InputError(f"k is {k}, and counts an SAE's latents. Give an SAE, or leave k out.")


def _check_sae(sae: SparseAutoencoder, store: Store, sites: list[str], k: int | None) -> None:
    config = sae.config
    if config.n_components is not None:
        raise InputError("This SAE has several components. Probe with an SAE of one site.")
    if k is not None and k > config.n_learned_features:
        raise InputError(
            f"k is {k}, but the SAE has only {config.n_learned_features} latents. Lower k."
        )
    for site in sites:
        fitting_column(sae, store, site)


def _sites(store: Store, wanted: str | Sequence[str] | None, target: Target) -> list[str]:
    others = [site for site in store.sites if not (isinstance(target, str) and site == target)]
    found = [site for site in others if store[site].dtype.is_floating_point]
    if wanted is not None:
        found = matching_columns(store, as_list(wanted), among=found)
    if isinstance(target, str) and target in found:
        raise InputError(
            f"{target!r} is the target, so it cannot also be the site to probe. Choose a site "
            f"from: {', '.join(others)}."
        )
    if not found:
        raise InputError(
            f"There is no site to probe. {store.path} has: {', '.join(store.columns)}."
        )
    return sorted(set(found), key=_natural)


def _natural(name: str) -> list[Any]:
    parts = re.split(r"(\d+)", name)
    return [(int(part), part) if place % 2 else part for place, part in enumerate(parts)]


@dataclass(frozen=True)
class _Job:
    """What the probes of all sites have in common."""

    store: Store
    task: Task
    control: Task
    target: str | None
    method: str
    penalties: Sequence[float]
    balanced: bool
    sae: SparseAutoencoder | None
    k: int
    seed: int
    device: torch.device
    budget: int

    def probe(self, site: str) -> Probe:
        task = self.task
        read, latents = self._reader(site)
        train = Features(read, task.train.rows, self.budget)
        validation = Features(read, task.validation.rows, self.budget - train.cached_bytes, train)
        with progress(f"Passes over {site}", None) as advance:
            solver = Solver(train, advance)
            penalty, fitted = self._fit(task, solver, validation, self.penalties)
            # The control is the same probe: the same features, and the penalty that was chosen.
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
            shape=tuple(self.store[site].shape[1:]),
            target=self.target,
            labels=task.labels,
            outputs=task.outputs,
            latents=latents,
            method=self.method,
            penalty=penalty,
            balanced=self.balanced,
            seed=self.seed,
            rows={name: len(getattr(task, name).rows) for name in SPLITS},
            control=self.control.score(by_chance),
            baseline=task.baseline(),
            **figures,
        )
        weight, bias = fitted
        return Probe(record, weight * train.scale, bias.clone(), train.centre, self.sae)

    def _reader(self, site: str) -> tuple[Reader, list[int] | None]:
        column, sae = self.store[site], self.sae
        if sae is None:
            return Reader(column, self.device, widest=self.task.outputs), None
        count = sae.config.n_learned_features
        # Larger blocks than usual: each one reads the encoder's whole matrix.
        widest = max(count // 8, self.task.outputs)
        everything = Reader(column, self.device, sae.encode, widest)
        latents = choose_latents(everything, self.task, count, self.k)
        return Reader(column, self.device, lambda x: sae.encode(x)[:, latents], widest), latents

    def _fit(
        self, task: Task, solver: Solver, validation: Features, penalties: Sequence[float]
    ) -> tuple[float | None, tuple[Tensor, Tensor]]:
        """The best penalty, with its weight and bias for standardised features."""
        loss, held_out = (
            _LOSSES[self.method](task, split.answers, self.balanced, self.device)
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

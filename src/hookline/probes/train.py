"""`train_probe` and `train_probes`: their arguments, sites and splits."""

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from hookline._arguments import as_list, check_choice, optional_whole_number, whole_number
from hookline._files import PathLike
from hookline.coders import SparseAutoencoder
from hookline.coders.applying import as_sae, fitting_column
from hookline.errors import InputError
from hookline.memory import available_memory
from hookline.parallel import explain_out_of_memory, training_device
from hookline.probes.job import LOSSES, Job
from hookline.probes.probe import Probe
from hookline.probes.targets import Target, make_task
from hookline.store import Store, as_store
from hookline.store.reader import matching_columns, verify_before_use

_PENALTIES = tuple(10.0**power for power in range(2, -7, -1))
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
    store, device = as_store(store), training_device(device)
    if sae is not None:
        sae = copy.deepcopy(as_sae(sae)).eval().to(device)
        if sites is None and sae.provenance.site in store.sites:
            sites = sae.provenance.site
    names = _sites(store, sites, target)
    if sae is not None:
        _check_sae(sae, store, names, k)
    verify_before_use(store, [*names, target] if isinstance(target, str) else names)
    if method in ("logistic", "means"):
        continuous = False
    task = make_task(store, target, continuous, split, subset, seed)
    if balanced and not task.labels:
        raise InputError("A continuous target has no classes to balance. Leave balanced out.")
    if memory_budget is None:
        memory_budget = min(available_memory(device) // 4, _LARGEST_DEFAULT_BUDGET)
    job = Job(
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
    remedy = "Lower memory_budget (--memory-budget), or fit on another device (--device)."
    with explain_out_of_memory("fitting probes", remedy):
        probes = {site: job.probe(site) for site in names}
    return {site: probe.cpu() for site, probe in probes.items()}


def _check(
    method: str | None, penalty: float | None, continuous: bool | None, sae: object, k: int | None
) -> None:
    if method is not None:
        check_choice("method", method, LOSSES)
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

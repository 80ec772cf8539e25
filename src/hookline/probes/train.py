"""`train_probe` and `train_probes`: their arguments, sites and splits."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch

from hookline._arguments import check_choice, optional_whole_number, whole_number
from hookline._files import PathLike
from hookline.coders import AnyCoder, Crosscoder
from hookline.coders.applying import as_coder
from hookline.coders.fitting import stores_of
from hookline.errors import InputError
from hookline.memory import available_memory
from hookline.parallel import explain_out_of_memory, training_device
from hookline.probes.job import LOSSES, Job
from hookline.probes.probe import Probe
from hookline.probes.subjects import one_store, site_names, subjects_in
from hookline.probes.targets import Target, make_task
from hookline.store import Store
from hookline.store.reader import verify_before_use

_PENALTIES = tuple(10.0**power for power in range(2, -7, -1))
_DEFAULT_LATENTS = 16
_LARGEST_DEFAULT_BUDGET = 2 << 30


def train_probe(
    store: Store | PathLike | Sequence[Any],
    site: str | None = None,
    target: Target = "target",
    **options: Any,
) -> Probe:
    """Fit a linear probe on one site. The `options` are those of `train_probes`."""
    coder = options["sae"] = None if options.get("sae") is None else as_coder(options["sae"])
    if not isinstance(coder, Crosscoder):
        store = one_store(store)
        if len(sites := site_names(store, site, target, coder)) != 1:
            raise InputError(
                f"That is {len(sites)} sites of {store.path}. Choose one of {', '.join(sites)}, or "
                "call train_probes for them all."
            )
    [probe] = train_probes(store, site, target, **options).values()
    return probe


@torch.no_grad()
def train_probes(
    store: Store | PathLike | Sequence[Any],
    sites: str | Sequence[str] | None = None,
    target: Target = "target",
    *,
    method: str | None = None,
    penalty: float | None = None,
    balanced: bool = False,
    continuous: bool | None = None,
    sae: AnyCoder | PathLike | None = None,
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
    Rows are divided by `store.partition(split, seed)`, and `subset` (a mask or row numbers) keeps
    some of them. Features are kept in memory up to `memory_budget` bytes, and the rest are read at
    every pass.

    With `sae`, which is any coder, a probe reads the `k` latents that say most about the target.
    A set of transcoders gives a probe for each layer. A crosscoder gives one, and `store` may then
    be a list of its stores, of which the first has the target.
    """
    k, seed = optional_whole_number("k", k), whole_number("seed", seed, least=0)
    _check(method, penalty, continuous, sae, k)
    device = training_device(device)
    store, subjects = subjects_in(store, sites, target, None if sae is None else as_coder(sae))
    for config in (subject.coder.config for subject in subjects if subject.coder is not None):
        if k is not None and k > config.n_learned_features:
            raise InputError(
                f"k is {k}, but the {config.kind} has only {config.n_learned_features} latents. "
                "Lower k."
            )
    parts = [part for subject in subjects for part in subject.parts]
    for one in stores_of(parts):
        own = [part.site for part in parts if part.store is one]
        verify_before_use(one, [*own, target] if one is store and isinstance(target, str) else own)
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
        k=k or _DEFAULT_LATENTS,
        seed=seed,
        device=device,
        budget=memory_budget,
    )
    remedy = "Lower memory_budget (--memory-budget), or fit on another device (--device)."
    # Probes keep their coder, so they get a copy. Those of one coder share it.
    copies = copy.deepcopy([subject.coder for subject in subjects])
    with explain_out_of_memory("fitting probes", remedy):
        probes = {
            subject.site: job.probe(subject._replace(coder=coder and coder.eval().to(device)))
            for subject, coder in zip(subjects, copies, strict=True)
        }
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
        raise InputError(
            f"k is {k}, and counts latents. Give an SAE or another coder, or leave k out."
        )

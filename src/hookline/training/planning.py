"""From a caller's arguments to checked recipes, before anything is read or written."""

import math
import re
from collections.abc import Sequence
from itertools import product
from numbers import Real
from typing import Any

from hookline._arguments import as_list, whole_number
from hookline._files import PathLike
from hookline.coders import Provenance, SparseAutoencoderConfig
from hookline.coders.architectures import ARCHITECTURES, Penalised, Selecting
from hookline.errors import InputError
from hookline.store import Column, Store, as_store
from hookline.store.reader import matching_columns
from hookline.training import choices
from hookline.training.choices import choose_config
from hookline.training.recipe import Recipe, count_steps

Plan = tuple[str | None, SparseAutoencoderConfig | None]
"""A site and a config. Either may be left to its default."""


def plan_sweep(
    store: Store | PathLike,
    sites: str | Sequence[str] = (),
    architectures: str | Sequence[str] = (),
    latents: int | Sequence[int] = (),
    ks: int | Sequence[int] = (),
    **options: Any,
) -> dict[str, Plan]:
    """Every combination, by a name that suits a folder. Sites may be globs.

    `options` go to `choose_config`.
    """
    store = as_store(store)
    plans: dict[str, Plan] = {}
    for site, architecture, width, k in product(
        matching_columns(store, as_list(sites or ())) or [store.choose_site(None)],
        as_list(architectures) or ["topk"],
        as_list(latents) or [None],
        as_list(ks) or [None],
    ):
        config = choose_config(
            store, site, architecture=architecture, latents=width, k=k, **options
        )
        safe_site = re.sub(r"[^\w.]+", "_", site).lstrip(".")
        name = f"{safe_site}-{architecture}-{config.n_learned_features}"
        name += f"-k{config.k}" if config.k else ""
        while plans.get(name, (site, config)) != (site, config):
            name += "_"
        plans[name] = site, config
    return plans


def make_recipe(
    store: Store,
    plan: Plan,
    available: int,
    *,
    rows: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    seed: int,
    holdout: float,
) -> Recipe:
    """`available` is the number of rows that are not held out."""
    site = store.choose_site(plan[0])
    config = choose_config(store, site) if plan[1] is None else plan[1]
    _check_trainable(config)
    _check_column(store[site], config)
    if available < 2:
        raise InputError(f"{store.path} has {available} row(s) to train on. Collect more.")
    rows = choices.default_rows(available) if rows is None else whole_number("rows", rows)
    if batch_size is None:
        batch_size = choices.default_batch_size(rows)
    batch_size = min(whole_number("batch_size", batch_size), available)
    steps = count_steps(rows, available, batch_size)
    if learning_rate is None:
        learning_rate = choices.default_learning_rate(config, steps)
    if not (isinstance(learning_rate, Real) and 0 < learning_rate < math.inf):
        raise InputError(f"learning_rate is {learning_rate!r}. Give a number above 0.")
    provenance = Provenance(
        model=store.provenance.model,
        revision=store.provenance.revision,
        site=site,
        store_fingerprint=store.fingerprint,
        holdout=holdout,
        seed=seed,
    )
    return Recipe(
        config=config,
        provenance=provenance,
        stored_dtype=store[site].stored_dtype,
        rows=rows,
        batch_size=batch_size,
        learning_rate=learning_rate,
        steps=steps,
    )


def _check_trainable(config: SparseAutoencoderConfig) -> None:
    if not isinstance(config, SparseAutoencoderConfig):
        raise InputError(f"config is a {type(config).__name__}. Pass a SparseAutoencoderConfig.")
    trainable = [name for name, a in ARCHITECTURES.items() if isinstance(a, Selecting | Penalised)]
    if config.architecture not in trainable:
        raise InputError(
            f"Hookline loads and runs {config.architecture} autoencoders, but does not train them. "
            f"Choose from: {', '.join(trainable)}."
        )


def _check_column(column: Column, config: SparseAutoencoderConfig) -> None:
    if not column.dtype.is_floating_point:
        raise InputError(
            f"Column {column.name!r} holds {column.dtype}, not activations. Choose a site."
        )
    found = tuple(column.shape[1:])
    components = () if config.n_components is None else (config.n_components,)
    expected = (*components, config.n_input_features)
    if found == expected:
        return
    if len(found) == 1:
        remedy = f"Give it n_input_features={found[0]} and no n_components."
    else:
        remedy = 'Collect one vector per row (rows="tokens", or a pooling)'
        remedy += (
            f", or give n_components={found[0]} and n_input_features={found[1]} to train an "
            "autoencoder for each index of the first axis."
            if len(found) == 2
            else "."
        )
    raise InputError(
        f"The rows of {column.name!r} have shape {found}, and the SAE takes {expected}. {remedy}"
    )

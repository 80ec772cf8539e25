"""From a caller's arguments to checked recipes, before anything is written."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import Any

import torch

from hookline._arguments import as_list, check_choice, optional_whole_number, whole_number
from hookline.coders import CoderConfig, Provenance, SparseAutoencoder, SparseAutoencoderConfig
from hookline.coders.applying import as_sae, check_fits, check_pooling
from hookline.coders.architectures import architecture_named
from hookline.errors import InputError
from hookline.store.reader import matching_columns
from hookline.store.trees import digest
from hookline.training.metrics import Destination, check_destinations
from hookline.training.rows import MEMORY_TYPES, Data, LoaderRows, RowSource, count_steps, stores_in
from hookline.training.settings import Recipe, Tuning, default_k
from hookline.training.sparsity import SPARSITIES

Plan = tuple[str | None, SparseAutoencoderConfig | None]
"""A site and a config. Either may be left to its default."""

_ROWS_PER_LATENT = 96
_ENOUGH_ROWS, _MOST_EPOCHS = 400_000, 30


@dataclass
class Options:
    """`train_sae`'s options, checked as far as that is possible without the rows."""

    rows: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    holdout: float = 0.05
    checkpoint_every: int | None = None
    log_to: Destination | Sequence[Destination] = ()
    device: str | torch.device | None = None
    memory: str | None = None
    subset: Any = None
    start_from: Any = None
    tuning: Tuning | None = None
    kernels: str = "auto"
    overwrite: bool = False

    def check(self, has_folder: bool) -> None:
        self.seed = whole_number("seed", self.seed, least=0)
        for name in ("rows", "batch_size", "checkpoint_every"):
            setattr(self, name, optional_whole_number(name, getattr(self, name)))
        rate = self.learning_rate
        if not (rate is None or (isinstance(rate, Real) and 0 < rate < math.inf)):
            raise InputError(f"learning_rate is {rate!r}. Give a number above 0.")
        if not isinstance(self.tuning, Tuning | None):
            raise InputError(f"tuning is a {type(self.tuning).__name__}. Give a hookline.Tuning.")
        if self.memory is not None:
            check_choice("memory", self.memory, MEMORY_TYPES)
        if self.checkpoint_every and not has_folder:
            raise InputError("Checkpoints go into the run's folder. Give out= too.")
        check_destinations(as_list(self.log_to), has_folder)
        if self.start_from is not None:
            self.start_from = as_sae(self.start_from)

    def open_rows(self, data: Data, site: str | None, writes: str | None = None) -> RowSource:
        stores = stores_in(data)
        if not stores and self.holdout not in (0, Options.holdout):
            raise InputError("Nothing of a tensor is held out. Pass only its rows to train on.")
        if site is None and stores and self.start_from is not None:
            site = next((s for s in stores[0].sites if s == self.start_from.provenance.site), None)
        choices = {name: getattr(self, name) for name in ("subset", "holdout", "seed", "memory")}
        for store in stores if self.start_from is not None else ():
            check_pooling(self.start_from, store)
        origin = Provenance() if self.start_from is None else self.start_from.provenance
        # Any other split would hold out rows that the SAE has been trained on already.
        if self.holdout and any(origin.trained_on(store.fingerprint) for store in stores):
            choices |= {"holdout": origin.holdout or 0, "seed": origin.seed or 0}
            if self.holdout not in (Options.holdout, origin.holdout):
                raise InputError(
                    f"The SAE to start from was trained on these rows with holdout "
                    f"{origin.holdout}, and has seen all the others. Leave holdout out."
                )
        return LoaderRows(stores or data, site, writes, **choices)


def choose_config(
    store: Data,
    site: str | None = None,
    *,
    architecture: str = "topk",
    latents: int | None = None,
    k: int | None = None,
    prefixes: Sequence[int] = (),
    l1_coefficient: float | None = None,
    n_components: int | None = None,
) -> SparseAutoencoderConfig:
    """A config for `site`, with as many latents as there are rows to train."""
    return suited_config(
        LoaderRows(store, site),
        architecture,
        latents,
        k,
        prefixes=prefixes,
        l1_coefficient=l1_coefficient,
        n_components=n_components,
    )


def suited_config(
    source: RowSource, architecture: str, latents: int | None, k: int | None, **rest: Any
) -> SparseAutoencoderConfig:
    width = max(source.shapes[0][-1:], default=1)
    latents, k = optional_whole_number("latents", latents), optional_whole_number("k", k)
    if latents is None:
        latents = width * _power_of_two(source.total / _ROWS_PER_LATENT / max(width, 1), 2, 32)
        latents = max(latents, 2 * (k or 0), *rest.get("prefixes", ()))
    takes_k = "k" in architecture_named(architecture).options
    if k is None and takes_k and rest.get("l1_coefficient") is None:
        k = default_k(width, latents)
    return SparseAutoencoderConfig(
        n_input_features=width, n_learned_features=latents, architecture=architecture, k=k, **rest
    )


def config_to_fine_tune(
    sae: SparseAutoencoder, source: RowSource, k: int | None = None
) -> SparseAutoencoderConfig:
    """The SAE's own. One that names no sparsity is held to what it has on these rows."""
    fields = sae.config.model_dump()
    if fields["architecture"] == "gated":
        fields["architecture"] = "jumprelu"
    if k is not None:
        fields |= {"k": k, "l1_coefficient": None}
    elif fields["k"] is None and fields["l1_coefficient"] is None and len(source):
        with torch.no_grad():
            values = sae.encode_sparse(source.sample(1024, 0).inputs).values
        fields["k"] = max(1, round(float(values.count_nonzero(-1).float().mean())))
    return SparseAutoencoderConfig(**fields)


def plan_sweep(
    store: Data,
    sites: str | Sequence[str] = (),
    architectures: str | Sequence[str] = (),
    latents: int | Sequence[int] = (),
    ks: int | Sequence[int] = (),
    **options: Any,
) -> dict[str, Plan]:
    """Every combination, by a name that suits a folder. Sites may be globs.

    `options` go to `choose_config`.
    """
    columns: Sequence[str] = as_list(sites or "rows")
    if stores := stores_in(store):
        columns = matching_columns(stores[0], as_list(sites or ())) or [stores[0].choose_site(None)]
    plans: dict[str, Plan] = {}
    for site, architecture, width, k in product(
        columns,
        as_list(architectures) or ["topk"],
        as_list(latents) or [None],
        as_list(ks) or [None],
    ):
        config = choose_config(
            stores or store, site, architecture=architecture, latents=width, k=k, **options
        )
        safe_site = re.sub(r"[^\w.]+", "_", site).lstrip(".")
        name = f"{safe_site}-{architecture}-{config.n_learned_features}"
        name += f"-k{config.k}" if config.k else ""
        plan = site if stores or sites else None, config
        while plans.get(name, plan) != plan:
            name += "_"
        plans[name] = plan
    return plans


def make_recipe(source: RowSource, config: CoderConfig, options: Options) -> Recipe:
    tuning, available = options.tuning or Tuning(), len(source)
    identity = source.identity()
    _check_config(config, tuning)
    origin, sae = identity["provenance"], options.start_from
    if sae is not None:
        check_fits(sae, max(source.shapes[0][-1:], default=1), origin.model, origin.site)
        identity["start_from"] = f"{digest(sae.state_dict()):016x}"
        # Rows that name no model, such as a tensor's, leave the SAE with its own.
        if origin.model is None:
            kept = sae.provenance.model_dump(include={"model", "revision", "pool"})
            identity["provenance"] = origin.model_copy(
                update=kept | {"site": origin.site or sae.provenance.site}
            )
    if origin.seed != options.seed:
        identity["own_seed"] = options.seed
    _check_shapes(source, config, origin.site or "rows")
    if available < 2:
        raise InputError(
            f"There are {available} row(s) to train on, of {source.total:,}. Give more, or hold "
            "out fewer."
        )
    if tuning.order == "blocked" and (options.memory or identity["stored_dtype"] == "tensor"):
        raise InputError("The blocked order is for rows on disk. Leave the tuning's order out.")
    # One pass, or several over a small store.
    rows = options.rows or max(available, min(_ENOUGH_ROWS, _MOST_EPOCHS * available))
    # A short run gains more from further steps than from larger ones.
    batch_size = min(options.batch_size or _power_of_two(rows**0.5, 32, 4096), available)
    steps = count_steps(rows, available, batch_size)
    # Higher for narrow inputs, whose weights are larger, and lower for long runs.
    rate = 4e-3 * (768 / max(config.n_input_features, 48)) ** 0.5 * min(1, (500 / steps) ** 0.5)
    rate /= 1 if sae is None else 10
    identity["order"] = tuning.order or identity["order"]
    return Recipe(
        config=config,  # type: ignore[arg-type]
        rows=rows,
        batch_size=batch_size,
        learning_rate=options.learning_rate or float(f"{rate:.3g}"),
        steps=steps,
        tuning=tuning,
        **identity,
    )


def _power_of_two(at_most: float, lowest: int, highest: int) -> int:
    return 2 ** int(math.log2(min(max(at_most, lowest), highest)))


def _check_config(config: CoderConfig, tuning: Tuning) -> None:
    if config.architecture not in SPARSITIES:
        raise InputError(
            f"Hookline loads and runs {config.architecture} autoencoders, but does not train them. "
            f"Choose from: {', '.join(SPARSITIES)}."
        )
    if tuning.auxiliary_weight and SPARSITIES[config.architecture].has_penalty:
        raise InputError("AuxK is for topk and batchtopk. Leave auxiliary_weight out.")
    if tuning.slots and tuning.slots < (config.k or 0):
        raise InputError(f"{tuning.slots} slots cannot hold k = {config.k} latents. Give more.")


def _check_shapes(source: RowSource, config: CoderConfig, site: str) -> None:
    components = () if config.n_components is None else (config.n_components,)
    widths = config.n_input_features, config.output_width
    for found, expected in zip(source.shapes, ((*components, w) for w in widths), strict=True):
        if found == expected:
            continue
        remedy = 'Give one vector per row (x.flatten(0, -2), or collect with rows="tokens")'
        if len(found) == 1:
            remedy = f"Give it n_input_features={found[0]} and no n_components"
        elif len(found) == 2:
            remedy += (
                f", or give a config with n_components={found[0]} and "
                f"n_input_features={found[1]} to train an autoencoder for each index of the "
                "first axis"
            )
        raise InputError(
            f"The rows of {site!r} have shape {found}, and the SAE takes {expected}. {remedy}."
        )

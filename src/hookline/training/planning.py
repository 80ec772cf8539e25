"""From a caller's arguments to checked recipes, before anything is written."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import torch

from hookline._arguments import as_list, check_choice, optional_whole_number, whole_number
from hookline.coders import Coder, CoderConfig, Provenance
from hookline.coders.applying import as_coder, check_origin, check_pooling
from hookline.coders.formats.checkpoint import Layer
from hookline.coders.kinds import blocks_of
from hookline.collection import Stream
from hookline.errors import InputError
from hookline.store.trees import digest
from hookline.training.loader_rows import MEMORY_TYPES, Data, rows_of, stores_in
from hookline.training.metrics import Destination, check_destinations
from hookline.training.rows import RowSource, Site
from hookline.training.settings import Recipe, Tuning, suited_rate
from hookline.training.shapes import Shape, config_class, configs_for, power_of_two
from hookline.training.sparsity import SPARSITIES

_ENOUGH_ROWS, _MOST_EPOCHS = 400_000, 30
_CALLS = {
    "SAE": "train_sae (--site)",
    "transcoder": "train_transcoder (--reads and --writes)",
    "set of transcoders": "train_transcoders (--transcoders)",
    "crosscoder": "train_crosscoder (--crosscoder)",
}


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

    @classmethod
    def of(cls, call: str, given: dict[str, Any]) -> Self:
        """From the keywords that `call` does not name itself."""
        if unknown := given.keys() - cls.__dataclass_fields__.keys():
            raise InputError(
                f"{call} has no option {min(unknown)!r}. Beside its own arguments it takes: "
                f"{', '.join(cls.__dataclass_fields__)}."
            )
        return cls(**given)

    @property
    def folders_read(self) -> list[Any]:
        """Before `check`: what overwriting must not remove."""
        return [self.start_from] if isinstance(self.start_from, str | os.PathLike) else []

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
            self.start_from = as_coder(self.start_from)

    @property
    def trained(self) -> list[Coder]:
        """What there is to start from: nothing, one coder, or a set's layers."""
        return [] if self.start_from is None else blocks_of(self.start_from)

    def open_rows(self, data: Data, site: str | None) -> RowSource:
        """An SAE's rows."""
        stores = stores_in(data)
        if site is None and self.trained:
            sites = stores[0].sites if stores else data.sites if isinstance(data, Stream) else []
            site = next((s for s in sites if s == self.trained[0].provenance.site), None)
        return rows_of(stores or data, [site], **self.row_choices(stores or data))

    def row_choices(self, data: Any) -> dict[str, Any]:
        """The keywords of `StreamRows` for a stream, and else of `LoaderRows`."""
        if isinstance(data, Stream):
            if self.holdout != Options.holdout:
                raise InputError("A stream holds out its own rows. Give held_out= to hl.stream.")
            tuning = self.tuning or Tuning()
            if self.subset is not None or self.memory or tuning.order or tuning.memory_budget:
                raise InputError(
                    "subset, memory, order and memory_budget are for stored rows, and a stream has "
                    "only its buffer. Leave them out."
                )
            return {"rows": self.rows, "seed": self.seed}
        stores = stores_in(data)
        if not stores and self.holdout not in (0, Options.holdout):
            raise InputError("Nothing of a tensor is held out. Pass only its rows to train on.")
        choices = {name: getattr(self, name) for name in ("subset", "holdout", "seed", "memory")}
        for coder in self.trained[:1]:
            for store in stores:
                check_pooling(coder, store)
            origin = coder.provenance
            # Any other split would hold out rows that the coder has been trained on already.
            has_seen = origin.holdout != 1 and any(origin.trained_on(s.fingerprint) for s in stores)
            if self.holdout and has_seen:
                choices |= {"holdout": origin.holdout or 0, "seed": origin.seed or 0}
                if self.holdout not in (Options.holdout, origin.holdout):
                    raise InputError(
                        f"The {coder.config.kind} to start from was trained on these rows with "
                        f"holdout {origin.holdout}, and has seen all the others. Leave holdout out."
                    )
        return choices


def make_recipe(
    source: RowSource, config: CoderConfig | None, options: Options, shape: Shape | None = None
) -> Recipe:
    """A caller gives the coder's `config`, or what it knows of its `shape`, or neither."""
    tuning, available, trained = options.tuning or Tuning(), len(source), options.trained
    if trained:
        _check_start(source, trained)
    configs = configs_for(source, shape or Shape(), config, trained)
    for layer, own in enumerate(configs):
        _check_config(own, configs[0], tuning)
        _check_shapes(source, layer, own)
    identity = source.identity()
    origins = _by_layer(identity["provenance"], source)
    if trained:
        identity["start_from"] = f"{digest(options.start_from.state_dict()):016x}"
        origins = list(map(_continued, trained, origins))
    if origins[0].seed != options.seed:
        identity["own_seed"] = options.seed
    if available < 2:
        raise InputError(
            f"There are {available} row(s) to train on, of {source.total:,}. Give more, or hold "
            "out fewer."
        )
    if tuning.order == "blocked" and (options.memory or identity["stored_dtype"] == "tensor"):
        raise InputError("The blocked order is for rows on disk. Leave the tuning's order out.")
    # One pass, or several over few rows, unless each pass would run the model again.
    epochs = _MOST_EPOCHS if source.keeps_rows else 1
    rows = options.rows or max(available, min(_ENOUGH_ROWS, epochs * available))
    # A short run gains more from further steps than from larger ones.
    batch_size = min(options.batch_size or power_of_two(rows**0.5, 32, 4096), available)
    steps = source.steps_for(rows, batch_size)
    rate = suited_rate(configs[0].n_input_features, steps, fine_tuning=bool(trained))
    layers: list[Any] = [
        {"config": own, "provenance": origin} for own, origin in zip(configs, origins, strict=True)
    ]
    return Recipe(
        **identity | layers[0] | {"order": tuning.order or identity["order"]},
        later=tuple(Layer(**layer) for layer in layers[1:]),
        rows=rows,
        batch_size=batch_size,
        learning_rate=options.learning_rate or rate,
        steps=steps,
        tuning=tuning,
    )


def _by_layer(first: Provenance, source: RowSource) -> list[Provenance]:
    later = (
        first.model_copy(update={"site": source.reads[layer].name, "writes": first.writes[layer:]})
        for layer in range(1, len(source.writes))
    )
    return [first, *later]


def _continued(coder: Coder, origin: Provenance) -> Provenance:
    """The provenance of `coder` once it is fine-tuned on rows from `origin`."""
    before = coder.provenance
    check_origin(coder, (before.model, before.site), (origin.model, origin.site))
    for trained, used in zip(before.writes, origin.writes, strict=False):
        check_origin(coder, (None, trained), (None, used))
    if origin.model is not None or origin.sources:
        return origin
    # Rows that name no model, such as a tensor's, leave the coder with its own.
    kept = before.model_dump(include={"model", "revision", "pool"})
    return origin.model_copy(update=kept | {"site": origin.site or before.site})


def _check_start(source: RowSource, trained: list[Coder]) -> None:
    found, wanted = trained[0].config, config_class(source).kind
    if found.kind != wanted:
        kind = "set of transcoders" if len(trained) > 1 else found.kind
        raise InputError(
            f"This call trains {wanted}s, and was given one {kind} to start from. Fine-tune that "
            f"with {_CALLS[kind]}."
        )
    n_layers = len(source.writes) or 1
    if len(trained) != n_layers or found.cross_layer != (n_layers > 1):
        raise InputError(
            "A set of transcoders is fine-tuned whole, on the sites of all its layers. Give the "
            "set to train_transcoders (--transcoders), and leave cross_layer out."
        )
    for layer, coder in enumerate(trained):
        reads, _ = _sites_of(source, layer)
        takes, given = coder.config.input_widths, tuple(site.width for site in reads)
        if takes != given:
            takes_text, given_text = (" + ".join(map(str, widths)) for widths in (takes, given))
            raise InputError(
                f"This {wanted} takes activations {takes_text} wide, but these are {given_text} "
                "wide. Use it on the model and site that it was trained on."
            )


def _check_config(config: CoderConfig, first: CoderConfig, tuning: Tuning) -> None:
    if config.architecture not in SPARSITIES:
        raise InputError(
            f"Hookline loads and runs {config.architecture} autoencoders, but does not train them. "
            f"Choose from: {', '.join(SPARSITIES)}."
        )
    if tuning.auxiliary_weight and SPARSITIES[config.architecture].has_penalty:
        raise InputError("AuxK is for topk and batchtopk. Leave auxiliary_weight out.")
    if tuning.slots and tuning.slots < (config.k or 0):
        raise InputError(f"{tuning.slots} slots cannot hold k = {config.k} latents. Give more.")
    if (config.n_learned_features, config.prefixes) != (first.n_learned_features, first.prefixes):
        raise InputError(
            "The layers of this cross-layer transcoder differ in their latents or prefixes, and "
            "training needs those alike. Start from another, or from nothing."
        )


def _sites_of(source: RowSource, layer: int) -> tuple[list[Site], list[Site]]:
    """What one layer reads and writes."""
    if not source.writes:
        return source.reads, source.reads
    return [source.reads[layer]], source.writes[layer:]


def _check_shapes(source: RowSource, layer: int, config: CoderConfig) -> None:
    components = () if config.n_components is None else (config.n_components,)
    reads, writes = _sites_of(source, layer)
    widths = config.input_widths + config.output_widths
    if len(widths) != len(reads + writes) or (config.cross_layer and len(source.writes) == 1):
        raise InputError(
            f"This {config.kind}'s config is for other sites than the {len(reads)} read and "
            f"{len(writes)} written here. Leave the config out, and give latents= and k=."
        )
    for (name, found), width in zip(reads + writes, widths, strict=True):
        if found == (expected := (*components, width)):
            continue
        remedy = 'Give one vector per row (x.flatten(0, -2), or collect with rows="tokens")'
        if len(found) == 1 and config.kind == "SAE":
            remedy = f"Give it n_input_features={found[0]} and no n_components"
        elif len(found) == 1:
            remedy = "Use the sites that it was made for"
        elif len(found) == 2 and config.kind == "SAE":
            remedy += (
                f", or give a config with n_components={found[0]} and "
                f"n_input_features={found[1]} to train an autoencoder for each index of the "
                "first axis"
            )
        raise InputError(
            f"The rows of {name!r} have shape {found}, and the {config.kind} takes {expected}. "
            f"{remedy}."
        )

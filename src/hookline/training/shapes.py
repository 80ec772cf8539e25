"""Choosing a coder's config: from a caller's words, the rows, or the coder to start from."""

import fnmatch
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from hookline._arguments import as_list, optional_whole_number
from hookline.coders import Coder, CoderConfig, SparseAutoencoderConfig
from hookline.coders.architectures import architecture_named
from hookline.coders.config import CrosscoderConfig, TranscoderConfig
from hookline.collection import Stream
from hookline.errors import InputError
from hookline.store.reader import matching_columns
from hookline.training.loader_rows import Data, rows_of, stores_in
from hookline.training.rows import RowSource
from hookline.training.settings import default_k
from hookline.training.stream_rows import column_of

Plan = tuple[str | None, SparseAutoencoderConfig | None]
"""A site and a config. Either may be left to its default."""

_ROWS_PER_LATENT = 96


@dataclass(frozen=True)
class Shape:
    """What a caller said of the coder. Whatever is left out is suited to the rows."""

    architecture: str | None = None
    latents: int | None = None
    k: int | None = None
    prefixes: Sequence[int] = ()
    l1_coefficient: float | None = None
    n_components: int | None = None
    skip: bool | None = None


def config_class(source: RowSource) -> type[CoderConfig]:
    if source.writes:
        return TranscoderConfig
    return CrosscoderConfig if len(source.reads) > 1 else SparseAutoencoderConfig


def configs_for(
    source: RowSource, shape: Shape, config: Any = None, trained: Sequence[Coder] = ()
) -> list[CoderConfig]:
    """One config, or one for each layer of a cross-layer transcoder, as `trained` has them."""
    kind = config_class(source)
    if config is not None:
        if not isinstance(config, kind):
            raise InputError(f"config is a {type(config).__name__}. Pass a {kind.__name__}.")
        if shape != Shape():
            raise InputError("A config already says latents, k and architecture. Give it or them.")
    if trained:
        return [_fine_tuned(one, source, n, shape, config) for n, one in enumerate(trained)]
    if config is not None:
        return [config]
    return [_suited(source, layer, shape) for layer in range(len(source.writes) or 1)]


def _suited(source: RowSource, layer: int, shape: Shape) -> CoderConfig:
    kind, widths = config_class(source), [site.width for site in source.reads]
    fields: dict[str, Any] = {"n_input_features": sum(widths)}
    if kind is TranscoderConfig:
        own, *later = (site.width for site in source.writes[layer:])
        fields = {"n_input_features": widths[layer], "n_output_features": own}
        fields |= {"later_widths": later, "earlier_layers": layer, "skip": shape.skip or False}
    elif kind is CrosscoderConfig:
        fields["widths"] = widths
    # Minder et al. 2025 find that BatchTopK makes the fewest false differences between models.
    architecture = shape.architecture or ("batchtopk" if kind is CrosscoderConfig else "topk")
    width, k = max(widths), optional_whole_number("k", shape.k)
    if (latents := optional_whole_number("latents", shape.latents)) is None:
        latents = width * power_of_two(source.total / _ROWS_PER_LATENT / max(width, 1), 2, 32)
        latents = max(latents, 2 * (k or 0), *shape.prefixes)
    takes_k = "k" in architecture_named(architecture).options
    if k is None and takes_k and shape.l1_coefficient is None:
        k = default_k(width, latents)
    return kind(
        n_learned_features=latents,
        n_components=shape.n_components,
        architecture=architecture,
        k=k,
        prefixes=shape.prefixes,
        l1_coefficient=shape.l1_coefficient,
        **fields,
    )


def _fine_tuned(
    coder: Coder, source: RowSource, layer: int, shape: Shape, config: CoderConfig | None
) -> CoderConfig:
    """The coder's own. One that names no sparsity is held to what it has on these rows."""
    fields = coder.config.model_dump()
    if fields["architecture"] == "gated":
        fields["architecture"] = "jumprelu"
    if shape.k is not None or shape.l1_coefficient is not None:
        fields |= {"k": shape.k, "l1_coefficient": shape.l1_coefficient}
    elif fields["k"] is None and fields["l1_coefficient"] is None and len(source):
        with torch.no_grad():
            values = coder.encode_sparse(source.sample(1024, 0, layer).inputs).values
        fields["k"] = max(1, round(float(values.count_nonzero(-1).float().mean())))
    fields["prefixes"] = shape.prefixes or fields["prefixes"]
    own = type(coder.config)(**fields)

    asked = {
        "architecture": shape.architecture,
        "n_learned_features": shape.latents,
        "skip": shape.skip,
    }
    if config is not None and config.normalise is None:
        # The weights only make sense on rows that are normalised as before.
        config = config.model_copy(update={"normalise": own.normalise})
    if config is not None and config != coder.config:
        asked = config.model_dump(exclude={"k", "prefixes", "l1_coefficient"})
    for name, value in asked.items():
        if value is not None and value != getattr(own, name):
            raise InputError(
                f"The {own.kind} to start from is trained with {name} {getattr(own, name)!r}, "
                f"which fine-tuning cannot make {value!r}. Leave that out."
            )
    return own if config is None or config == coder.config else config


def power_of_two(at_most: float, lowest: int, highest: int) -> int:
    return 2 ** int(math.log2(min(max(at_most, lowest), highest)))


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
    shape = Shape(architecture, latents, k, prefixes, l1_coefficient, n_components)
    return _suited(rows_of(store, [site]), 0, shape)  # type: ignore[return-value]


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
    elif isinstance(store, Stream):
        patterns = as_list(sites) or [None]
        found = (
            (p and fnmatch.filter(store.sites, p)) or [column_of(store, p).site] for p in patterns
        )
        columns = [site for matches in found for site in matches]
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

"""The top of the page: what the coder is, its figures, and plots of its training and densities."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hookline.analysis.diffing import Comparison
from hookline.analysis.examples import Examples
from hookline.analysis.figures import Evaluation, in_words, parts_in_words
from hookline.coders import AnyCoder, Crosscoder, Transcoder, Transcoders
from hookline.coders.fitting import Part, stores_of
from hookline.coders.kinds import blocks_of
from hookline.pages.axes import shorten
from hookline.pages.page import note, without_folders
from hookline.pages.plots import histogram_plot, line_plot

_PLOT_SIZE = (340, 196)
_BARS_PER_DECADE = 6
_RELATIVE_NORM_BARS = 25
_CURVES = {
    "fvu": ("Error in training", "FVU"),
    "l0": ("Active latents in training", "L0"),
    "dead_fraction": ("Dead latents in training", "fraction"),
}


def describe(
    coder: AnyCoder,
    reads: Sequence[Part],
    examples: Examples,
    evaluation: Evaluation | None,
    comparison: Comparison | None,
    metrics: Mapping[str | None, Path],
) -> dict[str, Any]:
    """`metrics` has the file of each layer that was trained by itself, or one under None."""
    store, origin = examples.store, examples.store.provenance
    documents = "images" if origin.kind == "images" else "documents"
    configs = [block.config for block in blocks_of(coder)]
    widths = _distinct(" + ".join(f"{w:,}" for w in one.input_widths) for one in configs)
    layers = f"{len(configs)} layers of " * isinstance(coder, Transcoders)
    facts = [
        *_kind(coder),
        _distinct(one.architecture + (f", k {one.k}" if one.k else "") for one in configs),
        f"{layers}{widths} → {_distinct(f'{size:,}' for size in examples.numbering.sizes)} latents",
        f"{len(store):,} rows"
        + (f" from {store.documents:,} {documents}" if store.documents else ""),
    ]
    return {
        "model": " and ".join(dict.fromkeys(_store_names(reads))),
        "site": _sites(coder, reads),
        "facts": facts + ([without_folders(origin.data)] if origin.data else []),
        "figures": in_words(evaluation) if evaluation else [],
        "parts": _parts(coder, reads, evaluation) if evaluation else [],
        "curves": _curves(metrics),
        "densities": _densities(examples),
        "relative_norms": comparison and _relative_norms(comparison, site_names(coder, reads)),
    }


def site_names(coder: AnyCoder, reads: Sequence[Part]) -> list[str]:
    """What the page calls each layer of a set, or each site that a coder writes."""
    if isinstance(coder, Transcoder):
        return [site or f"Site {number}" for number, site in enumerate(coder.writes)]
    if not isinstance(coder, Crosscoder):
        return [f"Layer {layer}" for layer in range(len(reads))]
    sites, stores = [part.site for part in reads], _store_names(reads)
    both = [f"{store} {site}" for store, site in zip(stores, sites, strict=True)]
    numbered = [f"Site {number}" for number in range(len(reads))]
    choices = (stores, sites, both, numbered)
    return next(names for names in choices if len(set(names)) == len(reads))


def _store_names(reads: Sequence[Part]) -> list[str]:
    """For each part, its model's name. Stores of one model's checkpoints go by their folders."""
    stores = stores_of(reads)
    names = [without_folders(store.provenance.model or str(store.path)) for store in stores]
    if len(set(names)) < len(stores):
        names = [
            f"{name} ({store.path.resolve().name})"
            for name, store in zip(names, stores, strict=True)
        ]
    by_store = dict(zip(map(id, stores), names, strict=True))
    return [by_store[id(part.store)] for part in reads]


def _distinct(texts: Iterable[str], between: str = " or ") -> str:
    return between.join(dict.fromkeys(texts))


def _kind(coder: AnyCoder) -> list[str]:
    configs = [block.config for block in blocks_of(coder)]
    if configs[0].kind == "SAE":
        return []
    kind = "cross-layer " * configs[0].cross_layer + configs[0].kind
    if isinstance(coder, Transcoders) and not coder.cross_layer:
        kind = "per-layer transcoders"
    return [kind + " with a skip" * any(config.has_skip for config in configs)]


def _sites(coder: AnyCoder, reads: Sequence[Part]) -> str:
    if isinstance(coder, Transcoders):
        return _distinct((str(coder[layer].writes[0]) for layer in (0, -1)), " … ")
    if isinstance(coder, Transcoder) and coder.writes[0]:
        return f"{reads[0].site} → {coder.writes[0]}"
    return _distinct((part.site for part in reads), ", ")


def _parts(coder: AnyCoder, reads: Sequence[Part], evaluation: Evaluation) -> list[Sequence[str]]:
    """The table of each layer's or site's figures, under the names that the page has for them."""
    table = parts_in_words(evaluation)
    if len(table) != 1 + len(reads):
        return list(table)
    if isinstance(coder, Transcoders):
        layers = ["Layer", *map(str, range(len(reads)))]
        return [(layer, *row) for layer, row in zip(layers, table, strict=True)]
    names = ["Site", *site_names(coder, reads)]
    return [(name, *row[1:]) for name, row in zip(names, table, strict=True)]


def _curves(files: Mapping[str | None, Path]) -> list[str]:
    curves: dict[str, dict[str, list[tuple[float, float]]]] = {name: {} for name in _CURVES}
    for layer, path in files.items():
        try:
            steps = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
            for name, (_, label) in _CURVES.items():
                points = [(float(one["rows"]), float(one[name])) for one in steps if name in one]
                curves[name] |= {layer or label: points} if points else {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            note(f"The training curves are missing. {path} cannot be read as metrics: {error}.")
            return []
    return [
        line_plot(
            curves[name],
            title=title if None in files else f"{title}, by layer",
            x_label="rows seen",
            y_label=label,
            log_y=name == "fvu",
            size=_PLOT_SIZE,
        )
        for name, (title, label) in _CURVES.items()
        if curves[name]
    ]


def _densities(examples: Examples) -> str:
    live = examples.density[examples.density > 0]
    decades = max(math.ceil(math.log10(len(examples.store))), 1)
    edges = np.logspace(-decades, 0, decades * _BARS_PER_DECADE + 1)
    counts = np.histogram(live.clip(edges[0]), edges)[0]
    return histogram_plot(
        edges.tolist(),
        counts.tolist(),
        title=f"Latent density (never active: {len(examples.density) - len(live):,})",
        x_label="share of rows",
        y_label="latents",
        log_x=True,
        size=_PLOT_SIZE,
    )


def _relative_norms(comparison: Comparison, names: Sequence[str]) -> str:
    live = comparison.relative_norm[comparison.density > 0].numpy()
    counts, edges = np.histogram(live, _RELATIVE_NORM_BARS, (0, 1))
    return histogram_plot(
        edges.tolist(),
        counts.tolist(),
        title="Relative norm of the latents that fire",
        x_label=f"0 is {shorten(names[0], 16)}, 1 is {shorten(names[1], 16)}",
        y_label="latents",
        size=_PLOT_SIZE,
    )

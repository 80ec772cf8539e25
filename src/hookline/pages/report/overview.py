"""The top of the page: what the SAE is, its figures, and plots of its training and densities."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from hookline._files import PathLike
from hookline.analysis.figures import Evaluation, in_words
from hookline.analysis.examples import Examples
from hookline.coders import SparseAutoencoder
from hookline.pages.plots import histogram_plot, line_plot
from hookline.pages.report.page import note

_PLOT_SIZE = (340, 196)
_BARS_PER_DECADE = 6
_CURVES = {
    "fvu": ("Error in training", "FVU"),
    "l0": ("Active latents in training", "L0"),
    "dead_fraction": ("Dead latents in training", "fraction"),
}


def describe(
    sae: SparseAutoencoder,
    examples: Examples,
    evaluation: Evaluation | None,
    metrics: PathLike | None,
) -> dict[str, Any]:
    config, store = sae.config, examples.store
    origin, total = store.provenance, len(examples.density)
    documents = "images" if origin.kind == "images" else "documents"
    facts = [
        config.architecture + (f", k {config.k}" if config.k else ""),
        f"{config.n_input_features:,} → {total:,} latents",
        f"{len(store):,} rows"
        + (f" from {store.documents:,} {documents}" if store.documents else ""),
    ]
    return {
        "model": without_folders(origin.model or str(store.path)),
        "site": examples.site,
        "facts": facts + ([without_folders(origin.data)] if origin.data else []),
        "figures": in_words(evaluation) if evaluation else [],
        "curves": _curves(Path(metrics)) if metrics else [],
        "densities": _densities(examples),
    }


def without_folders(name: str) -> str:
    """Shorten absolute paths to their last part, since the page will be read on other machines."""
    return ", ".join(Path(one).name if Path(one).is_absolute() else one for one in name.split(", "))


def _curves(path: Path) -> list[str]:
    try:
        steps = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        curves = {
            name: [(float(step["rows"]), float(step[name])) for step in steps if name in step]
            for name in _CURVES
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        note(f"The training curves are missing. {path} cannot be read as metrics: {error}.")
        return []
    return [
        line_plot(
            {label: curves[name]},
            title=title,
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

"""Sparsity against error, for several autoencoders."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from hookline._files import PathLike, write_atomically, writing
from hookline.analysis.evaluation import Evaluation, evaluate
from hookline.analysis.plots import line_plot
from hookline.sae import SparseAutoencoder
from hookline.store import Store, as_store

PLOT, TABLE = "frontier.svg", "frontier.json"


def compare_saes(
    saes: Mapping[str, SparseAutoencoder], store: Store | PathLike, *, out: PathLike | None = None
) -> dict[str, Evaluation]:
    """Each autoencoder's held-out figures. `out` gets them as frontier.json and frontier.svg."""
    store = as_store(store)
    results = {name: evaluate(sae, store, loss_tokens=0) for name, sae in saes.items()}
    if out is not None:
        folder = Path(out)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        table = [summary(name, saes[name], result) for name, result in results.items()]
        write_atomically(folder / TABLE, json.dumps(table, indent=1).encode())
        write_atomically(folder / PLOT, _plot(saes, results).encode())
    return results


def summary(name: str, sae: SparseAutoencoder, result: Evaluation | None) -> dict[str, object]:
    """One line of the table."""
    figures = ("fvu", "l0", "dead_fraction", "held_out")
    return {
        "name": name,
        "site": sae.provenance.site,
        "architecture": sae.config.architecture,
        "latents": sae.config.n_learned_features,
        "k": sae.config.k,
        **{figure: getattr(result, figure, None) for figure in figures},
    }


def _plot(saes: Mapping[str, SparseAutoencoder], results: Mapping[str, Evaluation]) -> str:
    """A line joins the autoencoders that differ only in their sparsity."""
    lines: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for name, sae in saes.items():
        config, result = sae.config, results[name]
        parts = [sae.provenance.site, config.architecture, f"{config.n_learned_features:,}"]
        lines[" ".join(filter(None, parts))].append((result.l0, result.fvu))
    return line_plot(
        {name: sorted(points) for name, points in lines.items()},
        title="Sparsity against error",
        x_label="L0 (active latents per row)",
        y_label="FVU",
    )

"""Sparsity against error, for several coders."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hookline._files import PathLike, as_path, claim_folder, write_atomically
from hookline.analysis.evaluation import Evaluation, evaluate
from hookline.coders import AnyCoder
from hookline.coders.applying import as_coder
from hookline.coders.kinds import blocks_of
from hookline.errors import InputError
from hookline.pages.plots import line_plot
from hookline.parallel import Communicator, given_or_alone
from hookline.store import Store

PLOT, TABLE = "frontier.svg", "frontier.json"
_FIGURES = ("fvu", "l0", "dead_fraction", "held_out")
_OUTLIER_FIGURES = ("fvu_typical", "outlier_rows", "outliers_decide")


def compare_saes(
    saes: Mapping[str, AnyCoder | PathLike],
    store: Store | PathLike,
    *,
    out: PathLike | None = None,
    comm: Communicator | None = None,
) -> dict[str, Evaluation]:
    """Each coder's held-out figures.

    `out` gets them as frontier.json and frontier.svg, which replace only an earlier comparison.
    `comm` is as for `evaluate`, and only its first rank writes.
    """
    comm = given_or_alone(comm)
    with comm.agree(patient=True):
        if not isinstance(saes, Mapping):
            raise InputError('Give each SAE a name, as in {"small": sae, "large": "its/folder"}.')
        loaded = {name: as_coder(sae) for name, sae in saes.items()}
        folder = as_path(out) if out is not None and comm.get_rank() == 0 else None
        if folder is not None:
            claim_folder(folder, "the comparison of SAEs", _may_stay)
    comm.check_same(list(loaded), "names of SAEs")
    results = {name: evaluate(sae, store, loss_tokens=0, comm=comm) for name, sae in loaded.items()}
    with comm.agree(patient=True):
        if folder is not None:
            table = [summary(name, loaded[name], result) for name, result in results.items()]
            write_atomically(folder / TABLE, json.dumps(table, indent=1).encode())
            write_atomically(folder / PLOT, _plot(loaded, results).encode())
    return results


def _may_stay(entry: Path) -> bool:
    """Other files may share the folder, but our two names must be from an earlier comparison."""
    if entry.name not in (TABLE, PLOT):
        return True
    with suppress(OSError, ValueError, LookupError, TypeError):
        first_line = json.loads(entry.with_name(TABLE).read_bytes())[0]
        return all(figure in first_line for figure in _FIGURES)
    return False


def summary(name: str, sae: AnyCoder, result: Evaluation | None) -> dict[str, object]:
    """One line of the table. A set has the architecture and the k of its first layer."""
    blocks = blocks_of(sae)
    return {
        "name": name,
        "site": blocks[0].provenance.site if len(blocks) == 1 else None,
        "architecture": blocks[0].config.architecture,
        "latents": sum(block.config.n_learned_features for block in blocks),
        "k": blocks[0].config.k,
        **{figure: getattr(result, figure, None) for figure in _FIGURES + _OUTLIER_FIGURES},
    }


def _plot(saes: Mapping[str, AnyCoder], results: Mapping[str, Evaluation]) -> str:
    """A line joins the coders that differ only in their sparsity."""
    lines: dict[str, list[tuple[float, float]]] = defaultdict(list)
    typical = any(result.outliers_decide for result in results.values())
    for name, sae in saes.items():
        config, result, line = blocks_of(sae)[0].config, results[name], summary(name, sae, None)
        kind = ["cross-layer" * config.cross_layer, "skip" * config.has_skip]
        parts = [str(line["site"] or ""), config.architecture, *kind, f"{line['latents']:,}"]
        fvu = result.fvu_typical if typical and result.fvu_typical is not None else result.fvu
        lines[" ".join(filter(None, parts))].append((result.l0, fvu))
    return line_plot(
        {name: sorted(points) for name, points in lines.items()},
        title="Sparsity against error",
        x_label="L0 (active latents per row)",
        y_label="FVU of typical rows" if typical else "FVU",
    )

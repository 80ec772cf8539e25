"""What `hookline train` prints once training has ended. Every rank takes part in evaluating."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hookline as hl
from hookline._console import say
from hookline.cli._shared import print_json, print_table, print_text
from hookline.cli.evaluate import print_evaluation
from hookline.errors import HooklineWarning, InputError

if TYPE_CHECKING:
    from hookline.coders import AnyCoder, SparseAutoencoder

# The heading and the format of each column.
_COLUMNS = {
    "site": ("Site", ""),
    "architecture": ("Architecture", ""),
    "latents": ("Latents", ","),
    "l0": ("L0", ".1f"),
    "fvu_typical": ("Typical FVU", ".3f"),
    "fvu": ("FVU", ".3f"),
    "dead_fraction": ("Dead", ".1%"),
    "path": ("In", ""),
}


def print_trained(
    saes: dict[str, "SparseAutoencoder"],
    store: Any,
    out: Path,
    several: bool,
    as_json: bool,
) -> None:
    """Evaluate SAEs that were just trained into `out`, and print a line for each."""
    from hookline.pages.frontier import PLOT, compare_saes, summary

    if not isinstance(store, os.PathLike):
        say("Nothing of an array is held out, so these figures are for rows that were trained on.")
    try:
        comm = hl.get_global_communicator()
        results = compare_saes(saes, store, out=out if several else None, comm=comm)
    except InputError as error:
        results = {}
        warnings.warn(f"Trained, but not evaluated. {error}", HooklineWarning, stacklevel=1)
    lines: list[dict[str, Any]] = [
        summary(name, sae, results.get(name)) | {"path": out / name if several else out}
        for name, sae in saes.items()
    ]
    plot = out / PLOT if several and results else None
    if as_json:
        print_json({"saes": lines, "plot": plot} if several else lines[0])
        return
    columns = dict(_COLUMNS)
    if not any(line["outliers_decide"] for line in lines):
        del columns["fvu_typical"]
    print_table((_cells(line, columns) for line in lines), [title for title, _ in columns.values()])
    if plot:
        print_text(f"\nSparsity against error: {plot}")


def print_other_kind(coder: "AnyCoder", data: Any, out: Path, as_json: bool) -> None:
    """Evaluate transcoders or a crosscoder that were just trained into `out`."""
    from hookline.analysis import evaluate

    result = None
    try:
        result = evaluate(coder, data, loss_tokens=0, comm=hl.get_global_communicator())
    except InputError as error:
        warnings.warn(f"Trained, but not evaluated. {error}", HooklineWarning, stacklevel=1)
    if as_json:
        print_json({**(result.as_dict() if result else {}), "path": out})
        return
    if result:
        print_evaluation(result)
    print_text(f"\nSaved in {out}.")


def _cells(line: dict[str, Any], columns: dict[str, tuple[str, str]]) -> list[str]:
    return [
        "-" if line[name] is None else format(line[name], style)
        for name, (_, style) in columns.items()
    ]

"""`hookline probe`: a linear probe on every site of a store."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hookline._console import is_first_rank
from hookline.cli._shared import Device, Json, Seed, StorePaths, print_json, print_table, print_text

if TYPE_CHECKING:
    from hookline.probes import Probe


def probe(
    store: StorePaths,
    site: Annotated[
        list[str] | None, typer.Option(help="A site or a glob; repeat for more. [default: all]")
    ] = None,
    target: Annotated[str, typer.Option(help="The column to predict.")] = "target",
    method: Annotated[
        str | None,
        typer.Option(help="logistic, ridge or means. [default: logistic; ridge if continuous]"),
    ] = None,
    penalty: Annotated[
        float | None, typer.Option(help="The L2 penalty. [default: chosen on validation rows]")
    ] = None,
    balanced: Annotated[
        bool, typer.Option("--balanced", help="Weigh every class alike, however rare.")
    ] = False,
    continuous: Annotated[
        bool, typer.Option("--continuous", help="Read whole numbers as values, not classes.")
    ] = False,
    sae: Annotated[
        str | None, typer.Option(help="Probe the latents of this coder (a folder or a hub name).")
    ] = None,
    k: Annotated[int | None, typer.Option(help="With --sae: latents to use. [default: 16]")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the probes and a plot.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace probes in that folder.")
    ] = False,
    seed: Seed = 0,
    device: Device = None,
    memory_budget: Annotated[
        int | None, typer.Option(min=0, help="Bytes of features to keep. [default: at most 2 GiB]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Fit a linear probe on each site, beside a shuffled-label control and a baseline."""
    from hookline.pages.probe_folder import PLOT, check_probe_folder, save_probes
    from hookline.probes import train_probes

    if not is_first_rank():
        return
    if out is not None:
        check_probe_folder(out, overwrite=overwrite)
    probes = train_probes(
        store if len(store) > 1 else store[0],
        site or None,
        target,
        method=method,
        penalty=penalty,
        balanced=balanced,
        continuous=continuous or None,
        sae=sae,
        k=k,
        seed=seed,
        device=device,
        memory_budget=memory_budget,
    )
    if not as_json:
        _print(probes)
    folders = {} if out is None else save_probes(probes, out, overwrite=overwrite)
    if as_json:
        listed = [{**found.as_dict(), "path": folders.get(name)} for name, found in probes.items()]
        print_json({"probes": listed, "plot": out and out / PLOT})
    elif out is not None:
        print_text(f"\nThe probes are in {out}, and their plot is {out / PLOT}.")


def _print(probes: Mapping[str, "Probe"]) -> None:
    first = next(iter(probes.values()))
    rows = first.as_dict()["rows"]
    print_text(
        f"{first.method.capitalize()} probes of "
        + (f"{len(first.labels):,} labels" if first.labels else "a continuous target")
        + f": {rows['train']:,} training, {rows['validation']:,} validation and "
        f"{rows['test']:,} test rows."
        + (f" {first.unlabelled:,} labelled -100 are left out.\n" if first.unlabelled else "\n")
    )
    figures = {"Accuracy": "accuracy", "Balanced": "balanced_accuracy"}
    figures = (figures if first.labels else {"R²": "r2"}) | {"Shuffled": "control"}
    figures["Majority" if first.labels else "Mean"] = "baseline"
    style = ".1%" if first.labels else "z.3f"
    table = [
        [
            site,
            *(format(getattr(found, name), style) for name in figures.values()),
            "-" if found.penalty is None else f"{found.penalty:g}",
        ]
        for site, found in probes.items()
    ]
    print_table(table, ["Site", *figures, "Penalty"])
    for site, found in probes.items():
        if found.latents:
            print_text(f"\nLatents at {site}, best first: {found.listed_latents(32)}")

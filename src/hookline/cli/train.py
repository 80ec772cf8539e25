"""`hookline train`."""

import re
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import typer

import hookline as hl
from hookline._console import is_first_rank
from hookline.cli._shared import Device, Json, Seed, store_or_array, suited_count
from hookline.cli.trained import print_trained
from hookline.errors import InputError


def train(
    store: Annotated[
        list[Path],
        typer.Argument(metavar="STORE...", help="One or more stores, or one .npy file of rows."),
    ],
    out: Annotated[Path, typer.Option(help="The SAE's folder, or with several their parent.")],
    site: Annotated[
        list[str] | None, typer.Option(help="A site or a glob. [default: the only one]")
    ] = None,
    architecture: Annotated[
        list[str] | None, typer.Option(help="topk, batchtopk, jumprelu or relu. [default: topk]")
    ] = None,
    latents: Annotated[list[int] | None, suited_count("The SAE's width.")] = None,
    k: Annotated[list[int] | None, suited_count("Active latents per row.")] = None,
    prefix: Annotated[
        list[int] | None, typer.Option(min=1, help="A Matryoshka prefix. Repeat it.")
    ] = None,
    l1_coefficient: Annotated[
        float | None, typer.Option(min=0, help="A fixed penalty for relu, in place of --k.")
    ] = None,
    components: Annotated[
        int | None, typer.Option(min=1, help="For rows of shape (components, width).")
    ] = None,
    rows: Annotated[int | None, suited_count("Rows to train on, over all epochs.")] = None,
    batch_size: Annotated[int | None, suited_count("Rows per step, over all ranks.")] = None,
    learning_rate: Annotated[
        float | None, typer.Option(help="[default: suited to the data]")
    ] = None,
    holdout: Annotated[float, typer.Option(help="The share kept for evaluation.")] = 0.05,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, help="Steps. [default: by time]")
    ] = None,
    log_to: Annotated[list[str] | None, typer.Option(help="tensorboard or wandb.")] = None,
    memory: Annotated[
        str | None, typer.Option(help="shared or distributed: load the rows into memory first.")
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
    subset: Annotated[
        str | None, typer.Option(help="Rows to use: START:STOP, or a .npy of numbers or a mask.")
    ] = None,
    start_from: Annotated[
        str | None, typer.Option(metavar="SAE", help="A folder or hub name to fine-tune.")
    ] = None,
    tuning: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A field of hookline.Tuning. Repeat it."),
    ] = None,
    kernels: Annotated[str, typer.Option(help="auto, torch, numba or triton.")] = "auto",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Train afresh, in place of the run in --out.")
    ] = False,
) -> None:
    """Train an SAE on a store, or resume one.

    Repeat --site, --architecture, --latents or --k to train every combination in one pass.
    """
    data = store_or_array(store[0]) if len(store) == 1 else store
    axes: tuple[list[Any], ...] = (site or [], architecture or [], latents or [], k or [])
    options: dict[str, Any] = {
        "out": out,
        "rows": rows,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
        "holdout": holdout,
        "checkpoint_every": checkpoint_every,
        "log_to": log_to or (),
        "device": device,
        "memory": memory,
        "subset": None if subset is None else _subset(subset),
        "start_from": start_from,
        "tuning": hl.Tuning(**dict(map(_field, tuning or ()))),
        "kernels": kernels,
        "overwrite": overwrite,
    }
    if start_from is not None:
        if prefix or l1_coefficient is not None or components or max(map(len, axes)) > 1:
            raise InputError(
                "--start-from fine-tunes one SAE and keeps its shape. Give --site and --k at most "
                "once, and leave out --prefix, --l1-coefficient and --components."
            )
        names = ("site", "architecture", "latents", "k")
        given = {name: values[0] for name, values in zip(names, axes, strict=True) if values}
        saes = {out.name: hl.train_sae(data, **given, **options)}
    else:
        shape: dict[str, Any] = {"l1_coefficient": l1_coefficient, "n_components": components}
        plans = hl.plan_sweep(data, *axes, prefixes=prefix or (), **shape)
        if len(plans) > 1:
            saes = hl.train_saes(data, plans, **options)
        else:
            saes = {name: hl.train_sae(data, *plan, **options) for name, plan in plans.items()}
    if is_first_rank():
        print_trained(saes, store_or_array(store[0]), out, len(saes) > 1, as_json)


def _subset(text: str) -> Any:
    if found := re.fullmatch(r"(\d*):(\d*)", text):
        start = int(found[1] or 0)
        return range(start, int(found[2])) if found[2] else slice(start, None)
    if not text.endswith(".npy"):
        raise InputError(f"--subset is {text!r}. Give START:STOP, such as 0:50000, or a .npy file.")
    return store_or_array(Path(text))


def _field(text: str) -> tuple[str, Any]:
    """Commas make a list, as in betas=0.9,0.999."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--tuning is {text!r}. Give NAME=VALUE, such as whiten=false.")
    items = [_value(item.strip()) for item in value.strip("()[]").split(",")]
    return name.replace("-", "_"), items[0] if len(items) == 1 else items


def _value(text: str) -> Any:
    """Numbers are as in Python, or fractions. `Tuning` reads "true" and "false" itself."""
    with suppress(ValueError, ArithmeticError):
        return float(Fraction(text) if "/" in text else text)
    return None if text.lower() in ("none", "null") else text

"""`hookline train`."""

import os
import re
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import typer

import hookline as hl
from hookline._files import as_path
from hookline.cli._shared import (
    CheckpointEvery,
    CrossLayer,
    Device,
    EveryMlp,
    Json,
    Seed,
    Skip,
    store_or_array,
    suited_count,
)
from hookline.cli.trained import print_other_kind, print_trained
from hookline.errors import InputError

_AXES = ("site", "architecture", "latents", "k")


def train(
    store: Annotated[
        list[Path],
        typer.Argument(metavar="STORE...", help="One or more stores, or one .npy file of rows."),
    ],
    out: Annotated[Path, typer.Option(help="The coder's folder, or with several their parent.")],
    site: Annotated[
        list[str] | None, typer.Option(help="A site or a glob. [default: the only one]")
    ] = None,
    architecture: Annotated[
        list[str] | None,
        typer.Option(
            help="topk, batchtopk, jumprelu or relu. [default: topk; a crosscoder, batchtopk]"
        ),
    ] = None,
    latents: Annotated[
        list[int] | None, suited_count("The coder's width, or each layer's.")
    ] = None,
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
    checkpoint_every: CheckpointEvery = None,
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
        str | None, typer.Option(metavar="CODER", help="A folder or hub name to fine-tune.")
    ] = None,
    tuning: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A field of hookline.Tuning. Repeat it."),
    ] = None,
    kernels: Annotated[str, typer.Option(help="auto, torch, numba or triton.")] = "auto",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Train afresh, in place of the run in --out.")
    ] = False,
    reads: Annotated[
        list[str] | None, typer.Option(help="A transcoder's input site. Repeat it for a set.")
    ] = None,
    writes: Annotated[list[str] | None, typer.Option(help="The site that it predicts.")] = None,
    skip: Skip = False,
    transcoders: EveryMlp = False,
    cross_layer: CrossLayer = False,
    crosscoder: Annotated[
        bool, typer.Option("--crosscoder", help="One code for each --site of each store.")
    ] = False,
) -> None:
    """Train an SAE, transcoders or a crosscoder on a store, or resume that.

    Repeat --site, --architecture, --latents or --k to train every such SAE in one pass.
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
    predicts = bool(reads or writes or skip or transcoders or cross_layer)
    if predicts or crosscoder:
        if components or max(map(len, axes[1:])) > 1 or (predicts and (crosscoder or site)):
            raise InputError(
                "Transcoders take --reads and --writes, and a crosscoder takes --site. Both take "
                "--architecture, --latents and --k at most once, and no --components."
            )
        options |= {
            name: values[0] for name, values in zip(_AXES[1:], axes[1:], strict=True) if values
        }
        options |= {"prefixes": prefix or (), "l1_coefficient": l1_coefficient}
        coder: Any
        if crosscoder:
            held: Any = list(map(store_or_array, store))
            if site or start_from is None:
                held = _crosscoder_sites(held, site or [])
            coder = hl.train_crosscoder(held, **options)
        else:
            held, options["skip"] = store_or_array(store[0]), skip or None
            coder = _train_transcoders(data, reads, writes, transcoders, cross_layer, options)
        print_other_kind(coder, held, out, as_json)
        return
    if start_from is not None:
        if prefix or l1_coefficient is not None or components or max(map(len, axes)) > 1:
            raise InputError(
                "--start-from fine-tunes one SAE and keeps its shape. Give --site and --k at most "
                "once, and leave out --prefix, --l1-coefficient and --components."
            )
        given = {name: values[0] for name, values in zip(_AXES, axes, strict=True) if values}
        saes = {out.name: hl.train_sae(data, **given, **options)}
    else:
        shape: dict[str, Any] = {"l1_coefficient": l1_coefficient, "n_components": components}
        plans = hl.plan_sweep(data, *axes, prefixes=prefix or (), **shape)
        if len(plans) > 1:
            saes = hl.train_saes(data, plans, **options)
        else:
            saes = {name: hl.train_sae(data, *plan, **options) for name, plan in plans.items()}
    print_trained(saes, store_or_array(store[0]), out, len(saes) > 1, as_json)


def _train_transcoders(
    data: Any,
    reads: list[str] | None,
    writes: list[str] | None,
    is_set: bool,
    cross_layer: bool,
    options: dict[str, Any],
) -> Any:
    reads, writes = reads or [], writes or []
    if not (is_set or cross_layer) and len(reads) < 2 and len(writes) < 2:
        return hl.train_transcoder(
            data, next(iter(reads), None), next(iter(writes), None), **options
        )
    if len(reads) != len(writes):
        raise InputError("Give one --writes for each --reads, in the order of the layers.")
    pairs = list(zip(reads, writes, strict=True)) or None
    return hl.train_transcoders(data, pairs=pairs, cross_layer=cross_layer or None, **options)


def _crosscoder_sites(stores: list[Any], patterns: list[str]) -> list[Any]:
    """Each store's sites that match, or all of them. An array is one site."""
    from hookline.store.reader import matching_columns

    sites: list[Any] = []
    for given in stores:
        if isinstance(given, os.PathLike):
            store = hl.open_store(given)
            sites += [(store, name) for name in matching_columns(store, patterns) or store.sites]
        else:
            sites.append(given)
    return sites


def _subset(text: str) -> Any:
    if found := re.fullmatch(r"(\d*):(\d*)", text):
        start = int(found[1] or 0)
        return range(start, int(found[2])) if found[2] else slice(start, None)
    if not text.endswith(".npy"):
        raise InputError(f"--subset is {text!r}. Give START:STOP, such as 0:50000, or a .npy file.")
    return store_or_array(as_path(text))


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

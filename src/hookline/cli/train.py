"""`hookline train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import hookline as hl
from hookline._console import is_first_rank
from hookline.cli._shared import Device, Json, Seed, StorePath, suited_count
from hookline.cli.trained import print_trained


def train(
    store: StorePath,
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
) -> None:
    """Train an SAE on a store, or resume one.

    Repeat --site, --architecture, --latents or --k to train every combination in one pass.
    """
    axes = (site or [], architecture or [], latents or [], k or [])
    plans = hl.plan_sweep(
        store, *axes, prefixes=prefix or (), l1_coefficient=l1_coefficient, n_components=components
    )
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
    }
    several = len(plans) > 1
    if several:
        saes = hl.train_saes(store, plans, **options)
    else:
        saes = {name: hl.train_sae(store, *plan, **options) for name, plan in plans.items()}
    if is_first_rank():
        print_trained(saes, store, out, several, as_json)

"""`hookline eval`."""

from typing import TYPE_CHECKING, Annotated

import typer

import hookline as hl
from hookline._console import is_first_rank
from hookline.cli._shared import Device, Json, SaePath, StorePath, print_json, print_table
from hookline.defaults import EVALUATION_ROWS, LOSS_TOKENS

if TYPE_CHECKING:
    from hookline.analysis import Evaluation


def evaluate(
    sae: SaePath,
    store: StorePath,
    site: Annotated[str | None, typer.Option(help="[default: the SAE's own]")] = None,
    rows: Annotated[int, typer.Option(min=1, help="The most rows to use.")] = EVALUATION_ROWS,
    loss_tokens: Annotated[
        int, typer.Option(min=0, help="Tokens for the model's loss; 0 skips it.")
    ] = LOSS_TOKENS,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Rows at a time.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure an SAE on held-out documents."""
    from hookline.parallel import choose_device

    if not is_first_rank():
        return
    result = hl.evaluate(
        sae,
        store,
        site,
        rows=rows,
        loss_tokens=loss_tokens,
        batch_size=batch_size,
        device=choose_device(device),
    )
    if as_json:
        print_json(result.as_dict())
    else:
        print_evaluation(result)


def print_evaluation(result: "Evaluation") -> None:
    which = "held-out rows" if result.held_out else "rows (no held-out split applies)"
    table = [
        ("FVU", f"{result.fvu:.3f}", f"of the variance is unexplained, on {result.rows:,} {which}"),
        ("L0", f"{result.l0:.1f}", "latents fire on a row"),
        ("Dead", f"{result.dead_fraction:.1%}", "of the latents fire on none"),
    ]
    if result.loss_recovered is not None:
        losses = (
            f"loss {result.loss_clean:.3f} clean, {result.loss_spliced:.3f} with the SAE, "
            f"{result.loss_ablated:.3f} ablated"
        )
        table.append(("Loss recovered", f"{result.loss_recovered:.1%}", losses))
    print_table(table)

"""`hookline eval`."""

from typing import TYPE_CHECKING, Annotated

import typer

import hookline as hl
from hookline._console import is_first_rank
from hookline.cli._shared import (
    Device,
    Json,
    SaePath,
    SaeSite,
    StorePath,
    print_json,
    print_table,
    store_or_array,
)
from hookline.defaults import EVALUATION_ROWS, LOSS_TOKENS

if TYPE_CHECKING:
    from hookline.analysis import Evaluation


def evaluate(
    sae: SaePath,
    store: StorePath,
    site: SaeSite = None,
    rows: Annotated[int, typer.Option(min=1, help="The most rows to use.")] = EVALUATION_ROWS,
    loss_tokens: Annotated[
        int, typer.Option(min=0, help="Tokens for the model's loss; 0 skips it.")
    ] = LOSS_TOKENS,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Rows at a time.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure an SAE on a store's held-out documents, or on the rows of a .npy file."""
    from hookline.parallel import choose_device

    if not is_first_rank():
        return
    result = hl.evaluate(
        sae,
        store_or_array(store),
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
    from hookline.analysis.evaluation import in_words

    print_table(in_words(result))

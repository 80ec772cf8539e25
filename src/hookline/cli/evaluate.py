"""`hookline eval`."""

from typing import TYPE_CHECKING, Annotated

import typer

import hookline as hl
from hookline.cli._shared import (
    CoderPath,
    Device,
    Json,
    ReadSite,
    StorePaths,
    WrittenSite,
    print_json,
    print_table,
    print_text,
    store_or_array,
)
from hookline.defaults import EVALUATION_ROWS, LOSS_TOKENS
from hookline.errors import InputError

if TYPE_CHECKING:
    from hookline.analysis import Evaluation


def evaluate(
    sae: CoderPath,
    store: StorePaths,
    site: ReadSite = None,
    writes: WrittenSite = None,
    rows: Annotated[int, typer.Option(min=1, help="The most rows to use.")] = EVALUATION_ROWS,
    loss_tokens: Annotated[
        int, typer.Option(min=0, help="Tokens for the model's loss; 0 skips it.")
    ] = LOSS_TOKENS,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Rows at a time.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure a coder on a store's held-out documents, or on the rows of a .npy file."""
    from hookline.parallel import choose_device

    comm = hl.get_global_communicator()
    with comm.agree(patient=True):
        coder, data = hl.load_coder(sae), [store_or_array(path) for path in store]
        own_device = choose_device(device)
    if len(data) > 1 and not isinstance(coder, hl.Crosscoder):
        raise InputError("Only a crosscoder reads several stores. Give one.")
    result = hl.evaluate(
        coder,
        data if len(data) > 1 else data[0],
        site,
        writes=writes,
        rows=rows,
        loss_tokens=loss_tokens,
        batch_size=batch_size,
        device=own_device,
        comm=comm,
    )
    if as_json:
        print_json(result.as_dict())
    else:
        print_evaluation(result)


def print_evaluation(result: "Evaluation") -> None:
    from hookline.analysis.figures import in_words, parts_in_words

    print_table(in_words(result))
    if parts := parts_in_words(result):
        print_text()
        print_table(parts[1:], parts[0])

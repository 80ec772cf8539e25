"""Options and printing that several commands share."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from hookline._console import is_first_rank, printable
from hookline.errors import InputError

StorePath = Annotated[Path, typer.Argument(metavar="STORE", help="A store's folder.")]
StorePaths = Annotated[
    list[Path],
    typer.Argument(metavar="STORE...", help="A store's folder, or each of a crosscoder's."),
]
CoderPath = Annotated[str, typer.Argument(metavar="CODER", help="A coder's folder or hub name.")]
ReadSite = Annotated[str | None, typer.Option(help="The site to read. [default: the coder's own]")]
WrittenSite = Annotated[
    str | None, typer.Option(help="The site that a transcoder predicts. [default: its own]")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:1... [default: the best present]")
]
Model = Annotated[str, typer.Option(help="A Hugging Face model's name or folder.")]
Data = Annotated[
    list[str] | None,
    typer.Option(help="A file, folder, glob or hub data set. [default: Python's own prose]"),
]
TextColumn = Annotated[
    str | None, typer.Option(help="The data's column of text. [default: the obvious one]")
]
Encoding = Annotated[
    str | None, typer.Option(help="The text files' encoding, such as cp1254. [default: UTF-8]")
]
TokenDtype = Annotated[str | None, typer.Option(help="The integers of a .bin: uint16, uint32...")]
BatchTokens = Annotated[
    int | None,
    typer.Option(min=1, help="Tokens per pass of the model. [default: suits the device]"),
]
CheckpointEvery = Annotated[int | None, typer.Option(min=1, help="Steps. [default: by time]")]
Context = Annotated[
    int | None,
    typer.Option(min=1, help="Tokens per sequence. [default: 128; 2048 for chats and token ids]"),
]
Roles = Annotated[
    list[str] | None,
    typer.Option(help="Keep only these speakers' tokens, as in user,assistant. [default: all]"),
]
Pack = Annotated[bool, typer.Option("--pack", help="Join documents into full contexts.")]
Mix = Annotated[str | None, typer.Option(help="A weight for each --data, as in 3,1.")]
Tower = Annotated[str | None, typer.Option(help="text or vision, for a model that has both.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")
]
DeviceMap = Annotated[
    str | None, typer.Option(help="auto spreads the model over the GPUs, and then the CPU.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace what Hookline wrote there before.")
]
Dtype = Annotated[str, typer.Option(help="Store activations as fp16, bf16, fp32 or int8.")]
ModelDtype = Annotated[
    str | None,
    typer.Option(help="Run the model in fp16, bf16 or fp32. [default: its own; fp32 on a CPU]"),
]
Skip = Annotated[bool, typer.Option("--skip", help="Give a transcoder a linear skip.")]
EveryMlp = Annotated[bool, typer.Option("--transcoders", help="Train a transcoder for every MLP.")]
CrossLayer = Annotated[
    bool, typer.Option("--cross-layer", help="The same, with latents that write to later MLPs too.")
]
Seed = Annotated[int, typer.Option(min=0, help="Seed of everything random.")]


def suited_count(what: str) -> Any:
    """An option for a positive number whose default depends on the data."""
    return typer.Option(min=1, help=f"{what} [default: suited to the data]")


def split_roles(roles: list[str] | None) -> list[str] | None:
    return [name.strip() for text in roles for name in text.split(",")] if roles else None


def split_weights(mix: str | None) -> list[float] | None:
    try:
        return None if mix is None else [float(weight) for weight in mix.split(",")]
    except ValueError:
        raise InputError(f"Cannot read --mix {mix!r}. Write it as in --mix 3,1.") from None


def store_or_array(path: Path) -> Any:
    """A `.npy` file's rows, mapped. Any other path is left for a store."""
    if path.suffix != ".npy" or path.is_dir():
        return path
    import numpy as np

    from hookline._files import local_copy
    from hookline.errors import BucketError

    try:
        with local_copy(path) as local:
            return np.load(local, mmap_mode="r")
    except BucketError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path} ({error}). Give a file from numpy.save.") from None


def print_text(text: str = "") -> None:
    if is_first_rank():
        print(printable(text, keep_newlines=True))


def print_json(content: Mapping[str, Any]) -> None:
    if is_first_rank():
        print(json.dumps(_without_nan(content), default=str))


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity: an undefined figure is null."""
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Print aligned columns. Cells are shown as plain text, whatever they hold."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(show_header=bool(header), box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    if not is_first_rank():
        return
    console = Console()
    if console.is_terminal:
        console.print(table)
        return
    console.width = 10_000
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))

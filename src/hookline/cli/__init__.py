"""The command line: it parses arguments and prints. Commands import torch only when they run."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from hookline._console import is_first_rank, printable, say, verbose
from hookline.cli import collect, convert, evaluate, info, probe, report, run, sites, steer, train
from hookline.errors import HooklineError, HooklineWarning

app = typer.Typer(
    help="Collect a model's activations, and train and explain sparse autoencoders and probes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run)
app.command("sites")(sites.sites)
app.command("collect")(collect.collect)
app.command("info")(info.info)
app.command("verify")(info.verify)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("report")(report.report)
app.command("probe")(probe.probe)
app.command("steer")(steer.steer)
app.command("convert")(convert.convert)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"Warning: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with verbose(), warnings.catch_warnings():
            warnings.simplefilter("default", HooklineWarning)
            warnings.showwarning = _show_warning
            app(arguments, prog_name="hookline")
    except (HooklineError, OSError) as error:
        # Every rank raises the same error, unless rank 0 is the one that died.
        if is_first_rank() or os.environ.get("LOCAL_RANK") == "0":
            print(f"Error: {printable(str(error), keep_newlines=True)}", file=sys.stderr)
        raise SystemExit(1) from None

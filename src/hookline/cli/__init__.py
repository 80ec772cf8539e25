"""The command line: it parses arguments and prints. Commands import torch only when they run."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import typer

from hookline._console import is_first_rank, printable, say, verbose
from hookline.cli import (
    collect,
    convert,
    doctor,
    evaluate,
    info,
    inspect,
    probe,
    report,
    run,
    sites,
    steer,
    trace,
    train,
)
from hookline.errors import HooklineError, HooklineWarning


def _in_job(command: Callable[..., None]) -> Callable[..., None]:
    """Under torchrun, join the other ranks first, so that only rank 0 prints and writes results."""

    @wraps(command)
    def joined(**arguments: Any) -> None:
        from hookline.parallel import get_global_communicator

        get_global_communicator()
        command(**arguments)

    return joined


def _add(name: str, command: Callable[..., None]) -> None:
    """typer makes a `Path` of every path, and only `as_path` knows one that is in a bucket."""

    def parsed(value: Any) -> Any:
        from hookline._files import as_path

        if isinstance(value, list):
            return list(map(parsed, value))
        return as_path(value) if isinstance(value, Path) else value

    @wraps(command)
    def with_paths(**arguments: Any) -> None:
        command(**{option: parsed(value) for option, value in arguments.items()})

    app.command(name)(with_paths)


app = typer.Typer(
    help="Collect a model's activations, train SAEs, transcoders and probes, and trace circuits.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_add("run", _in_job(run.run))
_add("sites", sites.sites)
_add("collect", _in_job(collect.collect))
_add("info", info.info)
_add("verify", info.verify)
_add("train", _in_job(train.train))
_add("eval", _in_job(evaluate.evaluate))
_add("report", _in_job(report.report))
_add("probe", _in_job(probe.probe))
_add("inspect", _in_job(inspect.inspect))
_add("steer", _in_job(steer.steer))
_add("trace", _in_job(trace.trace))
_add("convert", _in_job(convert.convert))
_add("doctor", doctor.doctor)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"Warning: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    # A label or a path may have characters that the output's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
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

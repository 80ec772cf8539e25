"""Where a run's figures go: JSON Lines, and TensorBoard, Weights & Biases or a function."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

from hookline._extras import import_extra
from hookline._files import write_atomically, writing
from hookline.errors import InputError
from hookline.training.settings import Recipe

METRICS = "metrics.jsonl"

Figures = dict[str, float]
Log = Callable[[Figures], object]
Destination = str | Log

_SERVICES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}


def check_destinations(destinations: Sequence[Destination], has_folder: bool) -> None:
    for name in destinations:
        if not callable(name):
            _service(name)
        if name == "tensorboard" and not has_folder:
            raise InputError("TensorBoard's files go into the run's folder. Give out= too.")


def _service(name: str) -> ModuleType:
    if name not in _SERVICES:
        raise InputError(f"Cannot log to {name!r}. Choose from: {', '.join(_SERVICES)}.")
    return import_extra(_SERVICES[name], name, f"Logging to {name}")


@contextmanager
def open_logs(
    destinations: Sequence[Destination], folder: Path | None, recipe: Recipe, step: int
) -> Iterator[list[Log]]:
    """Logs that carry on after `step`. What a killed run wrote beyond it is dropped."""
    with ExitStack() as stack:
        logs = [] if folder is None else [_json_lines(folder / METRICS, step)]
        logs += [log for log in destinations if callable(log)]
        if folder is not None and "tensorboard" in destinations:
            logs.append(stack.enter_context(_tensorboard(folder, step)))
        if "wandb" in destinations:
            logs.append(stack.enter_context(_wandb(folder, recipe)))
        yield logs


def _json_lines(path: Path, step: int) -> Log:
    with writing(path):
        lines = path.read_bytes().splitlines() if path.exists() else []
    write_atomically(path, b"".join(line + b"\n" for line in lines if _is_within(line, step)))

    def log(figures: Figures) -> None:
        with writing(path), path.open("a") as file:
            file.write(json.dumps(figures) + "\n")

    return log


def _is_within(line: bytes, step: int) -> bool:
    try:
        return json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False  # cut short by a kill or a full disk


@contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Log]:
    open_writer = _service("tensorboard").SummaryWriter
    with open_writer(folder / "tensorboard", purge_step=step + 1) as writer:

        def log(figures: Figures) -> None:
            for name in figures.keys() - {"step"}:
                writer.add_scalar(name, figures[name], figures["step"])

        yield log


@contextmanager
def _wandb(folder: Path | None, recipe: Recipe) -> Iterator[Log]:
    with _service("wandb").init(
        project=os.environ.get("WANDB_PROJECT", "hookline"),
        name=folder.name if folder else None,
        dir=folder,
        config=recipe.model_dump(mode="json"),
        reinit="create_new",
    ) as run:
        yield lambda figures: run.log(figures, step=figures["step"])

"""Where a run's figures go: JSON Lines, and TensorBoard, Weights & Biases or a function."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType

from hookline._buckets import BucketPath
from hookline._extras import import_extra
from hookline._files import remove_tree, temporary_name, write_atomically, writing
from hookline.errors import HooklineError, InputError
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
        local = folder and stack.enter_context(_local_folder(folder))
        logs = [_json_lines(folder / METRICS, local / METRICS, step)] if folder and local else []
        logs += [log for log in destinations if callable(log)]
        if local and "tensorboard" in destinations:
            logs.append(stack.enter_context(_tensorboard(local, step)))
        if "wandb" in destinations:
            logs.append(stack.enter_context(_wandb(folder, recipe)))
        yield logs


@contextmanager
def _local_folder(folder: Path) -> Iterator[Path]:
    """Where logs grow. An object cannot be appended to, so a bucket gets copies of them."""
    if not isinstance(folder, BucketPath):
        yield folder
        return
    with writing(folder):
        (local := temporary_name(folder)).mkdir()
    try:
        yield local
    except BaseException:
        # The last lines may explain the failure, but a failed upload must not hide it.
        with suppress(HooklineError):
            upload_logs(folder)
        raise
    else:
        upload_logs(folder)
    finally:
        remove_tree(local)


def upload_logs(folder: Path) -> None:
    """Bring a bucket's copies of the run's logs up to date."""
    if isinstance(folder, BucketPath):
        local = temporary_name(folder)
        for file in (*local.glob(METRICS), *local.glob("tensorboard/*")):
            (folder / file.relative_to(local)).upload(file)


def _json_lines(saved: Path, path: Path, step: int) -> Log:
    with writing(saved):
        lines = saved.read_bytes().splitlines() if saved.exists() else []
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
        dir=None if isinstance(folder, BucketPath) else folder,
        config=recipe.model_dump(mode="json"),
        reinit="create_new",
    ) as run:
        yield lambda figures: run.log(figures, step=figures["step"])

"""The folder of a training run: who may write there, and whether the run has finished."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import pydantic

from hookline._files import claim_folder, remove_tree
from hookline._locking import locked, sharing_lock
from hookline._replacing import files_under
from hookline._sealed import json_checksum, read_sealed, write_sealed
from hookline.coders import AnyCoder
from hookline.coders.formats import checkpoint, label_files, native, sets
from hookline.coders.formats.checkpoint import RUN_RECORD, committed
from hookline.coders.kinds import blocks_of, of_its_kind
from hookline.collection.comparing import Sketch
from hookline.errors import DamagedFileError, InputError
from hookline.parallel import Communicator
from hookline.training.metrics import METRICS
from hookline.training.settings import Recipe

VERSION = 2
CHECKPOINTS = "checkpoints"
_REMEDY = "Restore it from a copy, or delete {folder} to train from the start."


class Record(pydantic.BaseModel, frozen=True, extra="forbid"):
    version: Literal[1, 2] = 2
    recipe: Recipe
    recipe_checksum: str | None = None
    """What checkpoints know the run by. It is stored, so that new fields cannot change it."""
    kernels: tuple[str, str] | None = None
    """The kind of device and the back end that the run began on."""
    sketches: tuple[Sketch, ...] = ()
    """Of the first rows of each stream that the run reads."""
    finished: bool = False

    def checksum_of_recipe(self) -> str:
        given = self.recipe.model_dump(mode="json", exclude_defaults=True)
        return self.recipe_checksum or json_checksum(given)


@contextmanager
def owning(folder: Path, new: Record, comm: Communicator) -> Iterator[Record]:
    """Be the only trainer in `folder`, and yield its run's record, or else `new`. Collective."""
    with ExitStack() as lock:
        with comm.agree():
            record = _take(folder, new, lock) if comm.get_rank() == 0 else None
        lock.enter_context(sharing_lock(folder, comm.broadcast_object))
        yield comm.broadcast_object(record)  # type: ignore[misc]


def _take(folder: Path, new: Record, lock: ExitStack) -> Record:
    # A finished run needs no lock, so its folder may be read-only.
    if (record := begun(folder, new.recipe)) and record.finished:
        return record
    if (folder / sets.RUNS_MARK).exists():
        raise occupied(folder, "a run for each layer of a set")
    claim_folder(folder, "a training run", record=RUN_RECORD)
    lock.enter_context(locked(folder))
    if not (record := begun(folder, new.recipe)):
        record = new.model_copy(update={"recipe_checksum": new.checksum_of_recipe()})
        write_sealed(folder / RUN_RECORD, record)
    return record


def begun(folder: Path, recipe: Recipe) -> Record | None:
    """The record of a run that has left weights here, which must be a run of `recipe`."""
    if not (record := _recorded(folder)) or not (
        record.finished
        or committed(folder / CHECKPOINTS)
        or any((own / native.WEIGHTS).exists() for own in (folder, sets.layer_folder(folder, 0)))
    ):
        return None
    if changes := recipe.changes_since(record.recipe):
        raise InputError(
            f"{folder} holds a run with other settings or rows: {'; '.join(changes)}. Give the "
            "same ones to carry on with it, choose another folder, or replace it with "
            "overwrite=True (--overwrite)."
        )
    return record


def occupied(folder: Path, by: str) -> InputError:
    return InputError(
        f"{folder} holds {by}. Choose another folder, or replace it with overwrite=True "
        "(--overwrite)."
    )


def _recorded(folder: Path) -> Record | None:
    if not (folder / RUN_RECORD).exists():
        return None
    remedy = "If it is a run's, restore it from a copy. Otherwise choose a new folder."
    return read_sealed(folder / RUN_RECORD, Record, version=VERSION, remedy=remedy)


def training_files(folder: Path) -> list[Path]:
    """What training, or a coder's `save`, has written in `folder`, with the record last."""
    names = *native.FILES, native.CONFIG
    layers = sorted(path for path in folder.glob("layer_*") if not path.is_symlink())
    if (folder / sets.RUNS_MARK).exists():
        runs = [file for layer in layers for file in training_files(layer)]
        return [folder / sets.CONFIG, *runs, folder / sets.RUNS_MARK]
    saved = [folder / name for name in names]
    whole_set = [*(layer / name for layer in layers for name in names), folder / sets.CONFIG]
    if not (record := _recorded(folder)):
        return saved if native.is_described(folder) else whole_set * sets.is_described(folder)
    saved = whole_set if record.recipe.later else saved
    patterns = (
        f"{CHECKPOINTS}/step-*/{checkpoint.MANIFEST}",
        f"{CHECKPOINTS}/step-*/part-*.safetensors",
        "tensorboard/events.out.tfevents.*",
    )
    found = [path for pattern in patterns for path in folder.glob(pattern)]
    logs = [*files_under(folder / "wandb"), folder / METRICS]
    return [*saved, *found, *logs, folder / RUN_RECORD]


def result_in(folder: Path, recipe: Recipe) -> Path:
    """The file of the finished coder that is written last."""
    return folder / (sets.CONFIG if recipe.later else native.CONFIG)


def load_finished(folder: Path, recipe: Recipe, *, mapped: bool) -> AnyCoder:
    remedy = _REMEDY.format(folder=folder)
    if not (path := result_in(folder, recipe)).exists():
        raise DamagedFileError(f"The run finished, but {path} is gone. {remedy}")
    coder = of_its_kind((sets.read if recipe.later else native.read)(folder, remedy, mapped=mapped))
    found = [(block.config, block.provenance) for block in blocks_of(coder)]
    if found != [(layer.config, layer.provenance) for layer in recipe.layers()]:
        kind = recipe.config.kind
        raise DamagedFileError(f"The {kind} in {folder} is not the one trained there. {remedy}")
    return coder


def finish(folder: Path, record: Record, labels: Sequence[Mapping[int, str]] = ()) -> None:
    """Once the weights are there, add each layer's `labels` and mark the run as finished."""
    for layer, own in enumerate(labels):
        place = sets.layer_folder(folder, layer) if record.recipe.later else folder
        label_files.write(own, place, native.manifest_in(place).weights)
    done = {"version": VERSION, "finished": True}
    write_sealed(folder / RUN_RECORD, record.model_copy(update=done))
    remove_tree(folder / CHECKPOINTS)

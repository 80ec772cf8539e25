"""The folder of a training run: who may write there, and whether the run has finished."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import pydantic

from hookline._files import claim_folder, locked
from hookline._sealed import read_sealed, write_sealed
from hookline.coders import SparseAutoencoder, formats
from hookline.coders.formats import native
from hookline.errors import DamagedFileError
from hookline.parallel import Communicator
from hookline.training.recipe import Recipe

VERSION = 1
RECORD = "training.json"
CHECKPOINTS = "checkpoints"
_REMEDY = "Restore it from a copy, or delete {folder} to train from the start."


class _Record(pydantic.BaseModel, frozen=True, extra="forbid"):
    version: Literal[1] = 1
    recipe: Recipe
    finished: bool


@contextmanager
def owning(folder: Path, recipe: Recipe, comm: Communicator) -> Iterator[bool]:
    """Be the only trainer in `folder`, and yield whether its run has finished. Collective."""
    with ExitStack() as lock:
        finished = False
        with comm.agree():
            if comm.get_rank() == 0:
                # A finished run needs no lock, so its folder may be read-only.
                finished = _has_finished(folder, recipe) or _take(folder, recipe, lock)
        yield comm.broadcast_object(finished)


def _take(folder: Path, recipe: Recipe, lock: ExitStack) -> bool:
    if not (folder / RECORD).exists():
        claim_folder(folder, "a training run")
    lock.enter_context(locked(folder))
    if not (folder / RECORD).exists():
        write_sealed(folder / RECORD, _Record(recipe=recipe, finished=False))
    return _has_finished(folder, recipe)


def _has_finished(folder: Path, recipe: Recipe) -> bool:
    if not (folder / RECORD).exists():
        return False
    remedy = _REMEDY.format(folder=folder)
    record = read_sealed(folder / RECORD, _Record, version=VERSION, remedy=remedy)
    recipe.check_matches(record.recipe, folder)
    return record.finished


def load_finished(folder: Path, recipe: Recipe) -> SparseAutoencoder:
    remedy = _REMEDY.format(folder=folder)
    if not (folder / native.CONFIG).exists():
        raise DamagedFileError(f"The run finished, but {folder / native.CONFIG} is gone. {remedy}")
    sae = native.read(folder, remedy)
    if (sae.config, sae.provenance) != (recipe.config, recipe.provenance):
        raise DamagedFileError(f"The SAE in {folder} is not the one trained there. {remedy}")
    return sae


def finish(folder: Path, recipe: Recipe, sae: SparseAutoencoder, comm: Communicator) -> None:
    with comm.agree():
        if comm.get_rank() == 0:
            formats.write(sae, folder)
            write_sealed(folder / RECORD, _Record(recipe=recipe, finished=True))
            shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)

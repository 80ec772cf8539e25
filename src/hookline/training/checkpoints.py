"""A run's whole state on disk. Each rank writes its own latents; one rename commits them all."""

import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from torch import Tensor

from hookline._files import sync, temporary_name, writing
from hookline._sealed import json_checksum, read_sealed, write_sealed
from hookline.coders.formats.files import Seal, mapped_tensors, write_tensors
from hookline.errors import DamagedFileError, HooklineWarning
from hookline.feed.state import State as LoaderState
from hookline.parallel import Communicator
from hookline.training.recipe import Recipe
from hookline.training.state import State, share_of

VERSION = 1
_MANIFEST = "checkpoint.json"


class Position(pydantic.BaseModel, frozen=True, extra="forbid"):
    """How far a run has come."""

    step: int = 0
    rows: int = 0
    loader: dict[str, Any] | None = None


class _Manifest(pydantic.BaseModel, frozen=True, extra="forbid"):
    version: Literal[1] = 1
    recipe_checksum: str
    position: Position
    parts: list[Seal] = pydantic.Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        loader = LoaderState.model_validate(self.position.loader)
        batch = max(1, loader.global_batch_size)
        step = loader.epoch * -(-loader.rows // batch) + loader.step
        rows = loader.epoch * loader.rows + min(loader.step * batch, loader.rows)
        if (step, rows) != (self.position.step, self.position.rows):
            raise ValueError("the run and its loader are not at the same place")
        return self


class Checkpoints:
    """The last two checkpoints of one run. `states` has a state per component. All collective."""

    def __init__(self, folder: Path, recipe: Recipe, comm: Communicator) -> None:
        self._folder, self._comm = folder, comm
        self._n_latents = recipe.config.n_learned_features
        self._recipe_checksum = json_checksum(recipe.model_dump(mode="json", exclude_defaults=True))
        self._last_good: Path | None = None

    def save(self, states: list[State], position: Position) -> None:
        final, rank = self._folder / _name_at(position.step), self._comm.get_rank()
        draft = temporary_name(final)
        part = draft / _part_name(rank)
        with self._comm.agree(), writing(draft):
            if rank == 0:
                self._prune(keep={path for path in self._committed() if path < final})
                draft.mkdir(parents=True)
        with self._comm.agree(), writing(part):
            tensors = {name: tensor for name, tensor, _ in _tensors(states)}
            seal = write_tensors(part, tensors)
            sync(part)
        parts = self._comm.all_gather_object(seal)
        with self._comm.agree(), writing(final):
            if rank == 0:
                write_sealed(
                    draft / _MANIFEST,
                    _Manifest(
                        recipe_checksum=self._recipe_checksum, position=position, parts=parts
                    ),
                )
                draft.rename(final)
                sync(self._folder)
                self._prune(keep={final, self._last_good})
        self._last_good = final

    def restore(self, states: list[State]) -> Position:
        """Fill `states` from the newest sound checkpoint, if there is any checkpoint."""
        problems: list[str] = []
        for folder in self._comm.broadcast_object(self._committed())[::-1]:
            try:
                with self._comm.agree():
                    position = self._read(folder, states)
            except DamagedFileError as error:
                problems.append(str(error).strip())
                continue
            if problems and self._comm.get_rank() == 0:
                warnings.warn(
                    f"{' '.join(problems)} Falling back to the checkpoint before it, at step "
                    f"{position.step}.",
                    HooklineWarning,
                    stacklevel=2,
                )
            self._last_good = folder
            return position
        if problems:
            raise DamagedFileError(
                f"No checkpoint is sound. {' '.join(problems)} Restore one from a copy, or delete "
                f"{self._folder} to train from the start."
            )
        return Position()

    def _read(self, folder: Path, states: list[State]) -> Position:
        manifest = read_sealed(folder / _MANIFEST, _Manifest, version=VERSION, remedy="")
        if manifest.recipe_checksum != self._recipe_checksum:
            raise DamagedFileError(f"{folder / _MANIFEST} belongs to another run.")
        if folder.name != _name_at(manifest.position.step):
            raise DamagedFileError(f"{folder / _MANIFEST} belongs to another step.")
        mine = states[0].share
        for rank, seal in enumerate(manifest.parts):
            theirs = share_of(self._n_latents, rank, len(manifest.parts))
            if theirs.start < mine.stop and mine.start < theirs.stop:
                _read_part(folder / _part_name(rank), seal, theirs, states)
        return manifest.position

    def _committed(self) -> list[Path]:
        found = self._folder.glob("step-*")
        return sorted(path for path in found if re.fullmatch(r"step-\d+", path.name))

    def _prune(self, keep: set[Path | None]) -> None:
        """Remove all else: old checkpoints, damaged ones, and the drafts that a kill left."""
        for draft in self._folder.glob(temporary_name(Path("step-*")).name):
            shutil.rmtree(draft)
        for path in set(self._committed()) - keep:
            # Renamed first, so that a kill leaves no half of one to be taken for damage.
            shutil.rmtree(path.rename(temporary_name(path)))


def _name_at(step: int) -> str:
    return f"step-{step:08}"


def _part_name(rank: int) -> str:
    return f"part-{rank}.safetensors"


def _tensors(states: list[State]) -> Iterator[tuple[str, Tensor, bool]]:
    """Each tensor's name in a part, the tensor, and whether ranks divide it between them."""
    for component, state in enumerate(states):
        for group, divided in ((state.per_latent(), True), (state.replicated(), False)):
            for name, tensor in group.items():
                yield f"{component}.{name}", tensor, divided


def _read_part(path: Path, seal: Seal, theirs: slice, states: list[State]) -> None:
    """Copy the latents that a part and this rank have in common."""
    mine = states[0].share
    start, stop = max(mine.start, theirs.start), min(mine.stop, theirs.stop)
    with mapped_tensors(path, "", seal) as part:
        for name, tensor, divided in _tensors(states):
            saved = part.get(name)
            if saved is not None and divided:
                saved = saved[start - theirs.start : stop - theirs.start]
                tensor = tensor[start - mine.start : stop - mine.start]
            if saved is None or saved.shape != tensor.shape:
                raise DamagedFileError(f"{path} lacks {name}, or holds it in the wrong shape.")
            tensor.copy_(saved)

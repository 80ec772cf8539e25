"""A run's whole state in files. Each rank writes its own latents, and the first commits them all.

On a disk the commit is the rename of a draft folder. In a bucket it is the manifest, written last.
"""

import shutil
import warnings
from pathlib import Path

from hookline._buckets import BucketPath
from hookline._files import atomic_path, remove_files, sync, temporary_name, writing
from hookline._replacing import files_under
from hookline._sealed import read_sealed, write_sealed
from hookline.coders.formats import checkpoint
from hookline.coders.formats.checkpoint import MANIFEST, committed, part_name, share_of
from hookline.coders.formats.files import Seal, write_tensors
from hookline.errors import DamagedFileError, HooklineWarning
from hookline.parallel import Communicator
from hookline.training.metrics import upload_logs
from hookline.training.rows import Position
from hookline.training.run_folder import CHECKPOINTS, Record
from hookline.training.state import State


class _Manifest(checkpoint.Manifest, frozen=True):
    position: Position


class Checkpoints:
    """The last two checkpoints of one run, with a state per component or layer. All collective."""

    def __init__(self, run: Path, record: Record, comm: Communicator) -> None:
        self._folder, self._comm = run / CHECKPOINTS, comm
        self._recipe, self._recipe_checksum = record.recipe, record.checksum_of_recipe()
        self._last_good: Path | None = None

    def save(self, states: list[State], position: Position) -> None:
        final, rank = self._folder / _name_at(position.step), self._comm.get_rank()
        draft = final if isinstance(final, BucketPath) else temporary_name(final)
        part = draft / part_name(rank)
        with self._comm.agree(), writing(draft):
            if rank == 0:
                # A run that resumes from this checkpoint expects the log to reach it.
                upload_logs(self._folder.parent)
                self._prune(final, keep={path for path in committed(self._folder) if path < final})
                draft.mkdir(parents=True)
        with self._comm.agree(patient=True), atomic_path(part) as temporary:
            tensors = {
                f"{component}.{name}": tensor
                for component, state in enumerate(states)
                for name, tensor in (state.per_latent() | state.replicated()).items()
            }
            seal = write_tensors(temporary, tensors)
        manifest = _Manifest(
            recipe_checksum=self._recipe_checksum,
            position=position,
            parts=self._comm.all_gather_object(seal),
            **self._recipe.model_dump(include={"config", "provenance", "later"}),
        )
        with self._comm.agree(), writing(final):
            if rank == 0:
                write_sealed(draft / MANIFEST, manifest, unique=True)
                if draft != final:
                    draft.rename(final)
                    sync(self._folder)
                self._prune(final, keep={final, self._last_good})
        self._last_good = final

    def restore(self, states: list[State]) -> Position:
        """Fill `states` from the newest sound checkpoint, if there is any checkpoint."""
        problems: list[str] = []
        for folder in self._comm.broadcast_object(committed(self._folder))[::-1]:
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
        manifest = read_sealed(folder / MANIFEST, _Manifest, version=checkpoint.VERSION, remedy="")
        if manifest.recipe_checksum != self._recipe_checksum:
            raise DamagedFileError(f"{folder / MANIFEST} belongs to another run.")
        if folder.name != _name_at(manifest.position.step):
            raise DamagedFileError(f"{folder / MANIFEST} belongs to another step.")
        mine = states[0].share
        for rank, seal in enumerate(manifest.parts):
            theirs = share_of(self._recipe.config.n_learned_features, rank, len(manifest.parts))
            if theirs.start < mine.stop and mine.start < theirs.stop:
                _read_part(folder / part_name(rank), seal, manifest.version, theirs, states)
        return manifest.position

    def _prune(self, newest: Path, keep: set[Path | None]) -> None:
        """Remove all else: old checkpoints, damaged ones, and the drafts that a kill left."""
        if isinstance(self._folder, BucketPath):
            # Manifests go first, so that a kill leaves no half of one to be taken for damage. Parts
            # from `newest` on stay, since a writer that replaces this one may write them again.
            remove_files(
                self._folder, [one / MANIFEST for one in {*committed(self._folder)} - keep]
            )
            passed = {one for one in self._folder.glob("step-*") if one < newest} - keep
            remove_files(self._folder, [file for one in passed for file in files_under(one)])
            return
        for draft in self._folder.glob(temporary_name(Path("step-*")).name):
            shutil.rmtree(draft)
        for path in set(committed(self._folder)) - keep:
            # Renamed first, so that a kill leaves no half of one to be taken for damage.
            shutil.rmtree(path.rename(temporary_name(path)))


def _name_at(step: int) -> str:
    return f"step-{step:08}"


def _read_part(path: Path, seal: Seal, version: int, theirs: slice, states: list[State]) -> None:
    """Copy the latents that a part and this rank have in common."""
    mine = states[0].share
    start, stop = max(mine.start, theirs.start), min(mine.stop, theirs.stop)
    with checkpoint.open_part(path, seal, "") as components:
        for state, part in zip(states, components, strict=True):
            divided = state.per_latent()
            for name, tensor in (divided | state.replicated()).items():
                saved = part.get(name)
                if saved is None and version == 1:
                    continue  # What version 1 did not have keeps its blank value.
                if saved is not None and name in divided:
                    saved = saved[start - theirs.start : stop - theirs.start]
                    tensor = tensor[start - mine.start : stop - mine.start]
                if saved is None or saved.shape != tensor.shape:
                    raise DamagedFileError(f"{path} lacks {name}, or holds it in the wrong shape.")
                tensor.copy_(saved)

"""One coder's training: its start or its checkpoint, its steps, and its end."""

import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from hookline._arguments import as_list
from hookline._console import say
from hookline.coders import AnyCoder
from hookline.coders.formats.weights import not_finite
from hookline.coders.kinds import blocks_of, of_its_kind
from hookline.errors import HooklineWarning, InputError
from hookline.kernels import kernels_for
from hookline.parallel import Communicator
from hookline.training import export, run_folder
from hookline.training.checkpoints import Checkpoints
from hookline.training.graphs import Graphs
from hookline.training.metrics import Log, open_logs
from hookline.training.monitor import Monitor, diverged
from hookline.training.planning import Options
from hookline.training.room import fits_whole
from hookline.training.rows import Pair, Position, RowSource
from hookline.training.run_folder import Record
from hookline.training.settings import Recipe
from hookline.training.start import start, weights_by_block
from hookline.training.state import State
from hookline.training.step import Step

_STEPS_BETWEEN_READINGS = 20
# Unless told a number of steps, save this often, but spend at most a fiftieth of the time on it.
_SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_PER_SAVING = 10, 50


class Job(NamedTuple):
    source: RowSource
    recipe: Recipe
    folder: Path | None
    options: Options | None = None
    """In place of the call's, for a layer that starts from a coder of its own."""


class Run:
    """One coder's training, from where its checkpoints left off. Everything here is collective."""

    def __init__(
        self,
        job: Job,
        record: Record,
        options: Options,
        device: torch.device,
        comm: Communicator,
        stack: ExitStack,
    ) -> None:
        self.recipe = recipe = record.recipe
        config, folder, options = recipe.config, job.folder, job.options or options
        say(_announcement(recipe))
        self._record, self._folder, self._device, self._comm = record, folder, device, comm
        self._labels = [dict(block.labels) for block in options.trained]
        if recipe.has_restarts and any(self._labels):
            warnings.warn(
                "Restarts give some latents a new meaning, and each keeps its label. Check the "
                "labels afterwards, or fine-tune without restarts.",
                HooklineWarning,
                stacklevel=2,
            )
        kernels = kernels_for(device, options.kernels)
        if options.kernels == "auto" and record.kernels and record.kernels[0] == device.type:
            # Another back end would round differently. One that is gone now is no reason to stop.
            with suppress(InputError):
                kernels = kernels_for(device, record.kernels[1])
        self.steps = [
            Step(recipe, [State.blank(one, device, comm) for one in recipe.layers()], kernels, comm)
            for _ in range(config.n_components or 1)
        ]
        self.states = [block.state for step in self.steps for block in step.blocks]
        self._checkpoints = None if folder is None else Checkpoints(folder, record, comm)
        self.position = self._checkpoints.restore(self.states) if self._checkpoints else Position()
        if self.position.step:
            say(f"Resuming {folder} after step {self.position.step:,} of {recipe.steps:,}.")
        else:
            self._start(job.source, options.start_from)

        with comm.agree():
            logs: list[Log] = []
            if comm.get_rank() == 0:
                opened = open_logs(as_list(options.log_to), folder, recipe, self.position.step)
                logs = stack.enter_context(opened)
        self._monitor = Monitor(recipe, logs, comm)
        self._every = options.checkpoint_every
        self._save_after = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def _start(self, source: RowSource, trained: AnyCoder | None) -> None:
        # A long run draws its first directions from more rows than it fits its units on.
        least = self.recipe.tuning.sample_rows
        count = min(max(self.recipe.rows // 8, least), 4 * least)
        weights = None if trained is None else weights_by_block(trained)
        # The last layer comes first, since the others write in its units.
        for layer, recipe in reversed(list(enumerate(self.recipe.layers()))):
            sample = source.sample(count, recipe.seed, layer, self._comm).as_read(recipe)
            for number, part in enumerate(sample.components()):
                block, *later = self.steps[number].blocks[layer:]
                start(block, part, weights[number + layer] if weights else None, later)

    def advance(
        self, graphs: Graphs, rows: Pair, rows_by_rank: list[int], position: Position
    ) -> None:
        """Learn from the batch that leads to `position`, unless a checkpoint already has."""
        number, last = position.step, position.last_step(self.recipe)
        if number <= self.position.step:
            return
        sums, rows = [], rows.as_read(self.recipe)
        schedule, in_schedule = position.schedule(self.recipe)
        for step, part in zip(self.steps, rows.components(), strict=True):
            with step.kernels.taking_cores():
                step.schedule(number, position.rate(self.recipe))
                sums.append(graphs.take(step, part, rows_by_rank))
                if not position.is_cooling:
                    step.restart_latents(in_schedule, schedule)
        self.position = position
        self._monitor.add(position, sum(rows_by_rank), torch.stack(sums))

        checkpoints = self._checkpoints if number < last else None
        saves = checkpoints is not None and self._checkpoint_is_due(number)
        # Reading before a save keeps weights that have diverged out of the checkpoint.
        if saves or number == last or number % _STEPS_BETWEEN_READINGS == 0:
            self._monitor.read()
        if saves and checkpoints is not None:
            started = time.monotonic()
            checkpoints.save(self.states, position)
            pause = _TRAINING_PER_SAVING * (time.monotonic() - started)
            self._save_after = time.monotonic() + max(_SECONDS_BETWEEN_CHECKPOINTS, pause)

    def _checkpoint_is_due(self, step: int) -> bool:
        if step % (self._every or _STEPS_BETWEEN_READINGS):
            return False
        return bool(self._every) or self._comm.broadcast_object(time.monotonic() > self._save_after)

    def finish(self) -> AnyCoder:
        recipe, config, comm = self.recipe, self.recipe.config, self._comm
        shares = export.fold(self.states, config)
        self.states, self.steps = [], []
        with comm.agree():
            if any(map(not_finite, shares)):
                raise diverged(recipe, "its weights are no longer finite")
        if self._folder is None:
            coder = of_its_kind(export.gather(shares, recipe, comm))
            for block, labels in zip(blocks_of(coder), self._labels, strict=False):
                block.labels = labels
            return coder
        export.write(shares, recipe, self._folder, comm)
        del shares
        with comm.agree():
            if comm.get_rank() == 0:
                run_folder.finish(self._folder, self._record, self._labels)
        return load_finished(self._folder, recipe, self._device, comm)


def _announcement(recipe: Recipe) -> str:
    config = recipe.config
    what = f"{config.architecture} {config.kind} on {recipe.site}"
    latents = f"{config.n_input_features:,} to {config.n_learned_features:,} latents"
    if recipe.later:
        what = f"{config.architecture} cross-layer transcoder of {len(recipe.later) + 1} layers"
        latents += " in each"
    return (
        f"Training a {what}: {latents}, {recipe.rows:,} rows in batches of {recipe.batch_size:,}."
    )


def load_finished(
    folder: Path, recipe: Recipe, device: torch.device, comm: Communicator
) -> AnyCoder:
    """On the device, or mapped from its file if it is too large for one rank."""
    fits = fits_whole(recipe, comm.get_size())
    with comm.agree(patient=True):
        coder = run_folder.load_finished(folder, recipe, mapped=not fits or device.type != "cpu")
        return coder.to(device) if fits else coder

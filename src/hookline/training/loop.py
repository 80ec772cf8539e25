"""The training loop: one pass over a source of rows feeds every run that reads it."""

import math
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hookline._arguments import as_list
from hookline._console import format_bytes, progress, say
from hookline._files import claim_folder
from hookline.coders import Coder
from hookline.coders.formats.weights import not_finite
from hookline.errors import HooklineWarning, InputError
from hookline.kernels import Kernels, kernels_for
from hookline.memory import available_memory
from hookline.parallel import Communicator, explain_out_of_memory, training_device
from hookline.training import export, run_folder
from hookline.training.checkpoints import Checkpoints
from hookline.training.graphs import Graphs, replays_on
from hookline.training.metrics import Log, open_logs
from hookline.training.planning import Options, memory_needed
from hookline.training.rows import Pair, Position, RowSource
from hookline.training.run_folder import Record
from hookline.training.settings import Recipe
from hookline.training.start import component_of, start
from hookline.training.state import State
from hookline.training.step import Step, Sums

_STEPS_BETWEEN_READINGS = 20
_MOST_LOGGED_STEPS = 1000
# Unless told a number of steps, save this often, but spend at most a fiftieth of the time on it.
_SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_PER_SAVING = 10, 50
# An error this many times the data's variance is not one that training comes back from.
_DIVERGED = 100
_SMALL_CODER_BYTES = 256 << 20
_LESS_MEMORY = (
    "Train fewer latents (--latents), in smaller batches (--batch-size) or on more devices."
)


class Job(NamedTuple):
    source: RowSource
    recipe: Recipe
    folder: Path | None


def train(
    jobs: list[Job], options: Options, comm: Communicator, sweep: Path | None = None
) -> list[Coder]:
    """Each job's coder. Jobs with one source train together. Collective."""
    with comm.agree():
        device = training_device(options.device)
        kernels = kernels_for(device, options.kernels)
        room = _check_room(jobs, device, comm)
    comm.check_same([job.recipe.model_dump() for job in jobs], "training settings")
    with comm.agree(patient=True):
        if comm.get_rank() == 0:
            for source in {id(job.source): job.source for job in jobs}.values():
                source.verify()
            if sweep is not None:
                claim_folder(sweep, "a sweep of SAEs", mark=".hookline-sweep")

    with ExitStack() as stack:
        # The caller may be inside inference mode or autocast, and neither suits a trainer.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(
            explain_out_of_memory("training", f"{_LESS_MEMORY} Any checkpoint is kept.")
        )
        coders: dict[int, Coder] = {}
        groups: dict[object, dict[int, Record]] = defaultdict(dict)
        for number, (source, recipe, folder) in enumerate(jobs):
            record = Record(recipe=recipe)
            if folder is not None:
                record = stack.enter_context(run_folder.owning(folder, recipe, comm))
            if folder is not None and record.finished:
                say(f"{folder} is already trained.")
                coders[number] = _load_finished(folder, recipe, device, comm)
            else:
                groups[id(source), record.recipe.order][number] = record
        for records in groups.values():
            with ExitStack() as logs:
                runs = [
                    Run(jobs[number], record, options, device, kernels, comm, logs)
                    for number, record in records.items()
                ]
                _feed(runs, jobs[next(iter(records))].source, device, room, comm)
            coders |= {number: runs.pop(0).finish() for number in records}
        return [coders[number] for number in range(len(jobs))]


def _feed(
    runs: list["Run"], source: RowSource, device: torch.device, room: int, comm: Communicator
) -> None:
    """Read from where the hindmost run stands. Rows, batch size and seed are common to all."""
    recipe = runs[0].recipe
    after = min((run.position for run in runs), key=lambda position: position.step)
    batches, graphs = source.batches(recipe, after, device, room, comm), Graphs()
    with closing(batches), progress("Training", recipe.steps, after.step) as advance:
        for batch in batches:
            for run in runs:
                run.advance(graphs, *batch)
            advance(1)


class Run:
    """One coder's training, from where its checkpoints left off. Everything here is collective."""

    def __init__(
        self,
        job: Job,
        record: Record,
        options: Options,
        device: torch.device,
        kernels: Kernels,
        comm: Communicator,
        stack: ExitStack,
    ) -> None:
        self.recipe = recipe = record.recipe
        config, folder = recipe.config, job.folder
        say(
            f"Training a {config.architecture} SAE on {recipe.site}: {config.n_input_features:,} "
            f"to {config.n_learned_features:,} latents, {recipe.rows:,} rows in batches of "
            f"{recipe.batch_size:,}."
        )
        self._record, self._folder, self._device, self._comm = record, folder, device, comm
        self.states = [State.blank(recipe, device, comm) for _ in range(config.n_components or 1)]
        self.steps = [Step(recipe, state, kernels, comm) for state in self.states]
        self._checkpoints = None if folder is None else Checkpoints(folder, record, comm)
        self.position = self._checkpoints.restore(self.states) if self._checkpoints else Position()
        if self.position.step:
            say(f"Resuming {folder} after step {self.position.step:,} of {recipe.steps:,}.")
        else:
            # A long run draws its first directions from more rows than it fits its units on.
            least = recipe.tuning.sample_rows
            with comm.agree():
                sample = job.source.sample(
                    min(max(recipe.rows // 8, least), 4 * least), recipe.seed
                )
            for number, (step, part) in enumerate(
                zip(self.steps, sample.components(), strict=True)
            ):
                start(step, part, options.start_from and component_of(options.start_from, number))

        self._logs: list[Log] = []
        with comm.agree():
            if comm.get_rank() == 0:
                logs = open_logs(as_list(options.log_to), folder, recipe, self.position.step)
                self._logs = stack.enter_context(logs)
        self._unread: list[tuple[Position, int, Tensor]] = []
        self._full_share = 0.0
        self._every = options.checkpoint_every
        self._save_after = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def advance(
        self, graphs: Graphs, rows: Pair, rows_by_rank: list[int], position: Position
    ) -> None:
        """Learn from the batch that leads to `position`, unless a checkpoint already has."""
        number, last = position.step, self.recipe.steps
        if number <= self.position.step:
            return
        sums = []
        for step, part in zip(self.steps, rows.components(), strict=True):
            with step.kernels.taking_cores():
                step.schedule(number)
                sums.append(graphs.take(step, part, rows_by_rank))
                step.restarts.after(number)
        self.position = position
        self._unread.append((position, sum(rows_by_rank), torch.stack(sums)))

        on_reading = number % _STEPS_BETWEEN_READINGS == 0
        saves = self._checkpoints is not None and number < last
        if self._every is not None:
            saves &= number % self._every == 0
        elif saves := saves and on_reading:
            saves = self._comm.broadcast_object(time.monotonic() > self._save_after)
        if on_reading or saves or number == last:
            self._read_figures()
        if saves and self._checkpoints is not None:
            started = time.monotonic()
            self._checkpoints.save(self.states, position)
            pause = _TRAINING_PER_SAVING * (time.monotonic() - started)
            self._save_after = time.monotonic() + max(_SECONDS_BETWEEN_CHECKPOINTS, pause)

    def _read_figures(self) -> None:
        """Check and log the steps since the last reading. Only here does the host wait."""
        recipe, (unread, self._unread) = self.recipe, (self._unread, [])
        totals = self._comm.all_reduce(torch.stack([sums for *_, sums in unread])).mean(1).tolist()
        with self._comm.agree():
            for (position, n_rows, _), total in zip(unread, totals, strict=True):
                sums, step = Sums(*total), position.step
                expected = n_rows * recipe.config.output_width
                if not math.isfinite(sums.variance):
                    raise InputError(
                        f"Step {step} met NaN, infinity or an enormous value in {recipe.site!r}. "
                        "Check a store with `hookline verify` and `hookline info`."
                    )
                fvu = float(sums.squared_error / (sums.variance or expected))
                if not sums.squared_error <= _DIVERGED * max(float(sums.variance), expected):
                    raise self._diverged(
                        f"at step {step} the error is {fvu:.3g} times the variance"
                    )
                self._full_share += 0.1 * (float(sums.full_rows) / n_rows - self._full_share)
                if step in (1, recipe.steps) or step % -(-recipe.steps // _MOST_LOGGED_STEPS) == 0:
                    figures = {
                        "step": step,
                        "rows": position.rows,
                        "fvu": fvu,
                        "l0": float(sums.active) / n_rows,
                        "dead_fraction": float(sums.dead) / recipe.config.n_learned_features,
                        "learning_rate": recipe.rate_at(step),
                    }
                    for log in self._logs:
                        log(figures)

    def _diverged(self, evidence: str) -> InputError:
        return InputError(
            f"Training on {self.recipe.site!r} diverged: {evidence}. Train again, in a new "
            f"folder, with a learning rate below {self.recipe.learning_rate:g}."
        )

    def finish(self) -> Coder:
        recipe, config, comm = self.recipe, self.recipe.config, self._comm
        is_capped = config.architecture != "topk" and recipe.slots < config.n_learned_features
        if is_capped and self._full_share > 0.05 and comm.get_rank() == 0:
            warnings.warn(
                f"{self._full_share:.0%} of the last rows filled all {recipe.slots} slots of a "
                "step, so more latents may fire on a row than were trained on it. Raise slots in "
                "the tuning, or train a sparser SAE.",
                HooklineWarning,
                stacklevel=2,
            )
        shares = export.fold(self.states, config)
        self.states, self.steps = [], []
        with comm.agree():
            if any(map(not_finite, shares)):
                raise self._diverged("its weights are no longer finite")
        if self._folder is None:
            return export.gather(shares, recipe, comm)
        export.write(shares, recipe, self._folder, comm)
        del shares
        with comm.agree():
            if comm.get_rank() == 0:
                run_folder.finish(self._folder, self._record)
        return _load_finished(self._folder, recipe, self._device, comm)


def _whole_bytes(recipe: Recipe) -> int:
    return memory_needed(recipe, 1)[0] // 3


def _load_finished(folder: Path, recipe: Recipe, device: torch.device, comm: Communicator) -> Coder:
    """On the device, unless that takes more memory than training did: then it stays in its file."""
    fits = _whole_bytes(recipe) <= max(
        memory_needed(recipe, comm.get_size())[0], _SMALL_CODER_BYTES
    )
    with comm.agree(patient=True):
        coder = run_folder.load_finished(folder, recipe, mapped=not fits or device.type != "cpu")
        return coder.to(device) if fits else coder


def _check_room(jobs: list[Job], device: torch.device, comm: Communicator) -> int:
    """The bytes to spare. Asked beforehand, as the system kills a process that takes too much."""
    ranks = comm.get_size()
    if (fewest := min(job.recipe.config.n_learned_features for job in jobs)) < ranks:
        raise InputError(f"{ranks} ranks cannot share {fewest} latent(s). Use fewer ranks.")
    held, added = zip(*(memory_needed(job.recipe, ranks) for job in jobs), strict=True)
    gathered = sum(_whole_bytes(job.recipe) for job in jobs if job.folder is None)
    # A CUDA graph keeps a step's working memory to itself, and a short batch needs its own.
    working = max(added) * (2 if replays_on(device, comm) else 1)
    needed = max(sum(held), sum(held) // 3 + gathered) + working
    sharing = len(comm.ranks_on_this_host()) if device.type == "cpu" else 1
    if needed > (free := available_memory(device) // sharing):
        without_folder = " With out=, no rank has to hold the finished SAE whole."
        raise InputError(
            f"Training needs {format_bytes(needed)} on {device}, which has {format_bytes(free)} "
            f"free. {_LESS_MEMORY}" + without_folder * (gathered > sum(held))
        )
    return free - needed

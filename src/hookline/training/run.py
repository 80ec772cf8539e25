"""One recipe's run: its learner, how far it has come, and what it writes on the way."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from hookline._console import say
from hookline.coders import SparseAutoencoder
from hookline.parallel import Communicator
from hookline.training import run_folder
from hookline.training.checkpoints import Checkpoints, Position
from hookline.training.learner import Learner
from hookline.training.metrics import Destination, Log, open_logs
from hookline.training.recipe import Recipe

_MOST_LOGGED_STEPS = 1000
# Unless told a number of steps, save this often, but spend at most a fiftieth of the time on it.
_SECONDS_BETWEEN_CHECKPOINTS = 10
_TRAINING_PER_SAVING = 50


class Run:
    """It starts where `folder`'s checkpoints left off. Everything here is collective."""

    def __init__(
        self,
        recipe: Recipe,
        learner: Learner,
        folder: Path | None,
        checkpoint_every: int | None,
        comm: Communicator,
    ) -> None:
        self.recipe, self.position = recipe, Position()
        self._learner, self._folder, self._every, self._comm = (
            learner,
            folder,
            checkpoint_every,
            comm,
        )
        self._logs: list[Log] = []
        self._checkpoints = None
        self._save_after = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        if folder is not None:
            self._checkpoints = Checkpoints(folder / run_folder.CHECKPOINTS, recipe, comm)
            self.position = self._checkpoints.restore(learner.states)
        if self.position.step:
            say(f"Resuming {folder} after step {self.position.step:,} of {recipe.steps:,}.")

    def open_logs(self, destinations: Sequence[Destination], stack: ExitStack) -> None:
        with self._comm.agree():
            if self._comm.get_rank() == 0:
                logs = open_logs(destinations, self._folder, self.recipe, self.position.step)
                self._logs = stack.enter_context(logs)

    def advance(self, rows: Tensor, position: Position) -> None:
        """Learn from the batch that leads to `position`, unless a checkpoint already has."""
        step, last = position.step, self.recipe.steps
        if step <= self.position.step:
            return
        figures = self._learner.learn(rows, step)
        self.position = position
        if step in (1, last) or step % -(-last // _MOST_LOGGED_STEPS) == 0:
            rate = self.recipe.adam(step).rate
            with self._comm.agree():
                for log in self._logs:
                    log({"step": step, "rows": position.rows, **figures, "learning_rate": rate})
        if self._checkpoints is not None and step < last and self._checkpoint_is_due(step):
            started = time.monotonic()
            self._checkpoints.save(self._learner.states, position)
            pause = _TRAINING_PER_SAVING * (time.monotonic() - started)
            self._save_after = time.monotonic() + max(_SECONDS_BETWEEN_CHECKPOINTS, pause)

    def _checkpoint_is_due(self, step: int) -> bool:
        if self._every is not None:
            return step % self._every == 0
        is_due = torch.tensor([float(time.monotonic() > self._save_after)])
        return bool(self._comm.all_reduce(is_due, "max"))

    def finish(self) -> SparseAutoencoder:
        sae = self._learner.export()
        if self._folder is not None:
            run_folder.finish(self._folder, self.recipe, sae, self._comm)
        return sae

"""Reading the steps' sums: to log them, and to stop a run that has gone wrong."""

import math
import warnings

import torch
from torch import Tensor

from hookline.errors import HooklineWarning, InputError
from hookline.parallel import Communicator
from hookline.training.metrics import Log
from hookline.training.rows import Position
from hookline.training.settings import Recipe, Tuning
from hookline.training.step import Sums

_MOST_LOGGED_STEPS = 1000
# An error this many times the data's variance is not one that training comes back from.
_DIVERGED = 100


class Monitor:
    """Sums stay on the device until `read`, which is collective and makes the host wait."""

    def __init__(self, recipe: Recipe, logs: list[Log], comm: Communicator) -> None:
        self._recipe, self._logs, self._comm = recipe, logs, comm
        self._unread: list[tuple[Position, int, Tensor]] = []
        self._full_share, self._may_warn = 0.0, comm.get_rank() == 0

    def add(self, position: Position, n_rows: int, sums: Tensor) -> None:
        """`sums` has a step's `Sums` for each component."""
        self._unread.append((position, n_rows, sums))

    def read(self) -> None:
        unread, self._unread = self._unread, []
        totals = self._comm.all_reduce(torch.stack([sums for *_, sums in unread])).mean(1).tolist()
        with self._comm.agree():
            for (position, n_rows, _), total in zip(unread, totals, strict=True):
                self._check_and_log(position, n_rows, dict(zip(Sums._fields, total, strict=True)))
            self._warn_of_full_rows(position.step)

    def _check_and_log(self, position: Position, n_rows: int, sums: dict[str, float]) -> None:
        recipe, step = self._recipe, position.step
        if not math.isfinite(sums["variance"]):
            raise InputError(
                f"Step {step} met NaN, infinity or an enormous value in {recipe.site!r}. "
                "Check a store with `hookline verify` and `hookline info`."
            )
        usual_variance = n_rows * recipe.config.output_width
        fvu = sums["squared_error"] / (sums["variance"] or usual_variance)
        if not sums["squared_error"] <= _DIVERGED * max(sums["variance"], usual_variance):
            raise diverged(recipe, f"at step {step} the error is {fvu:.3g} times the variance")
        self._full_share += 0.1 * (sums["full_rows"] / n_rows - self._full_share)
        last = position.last_step(recipe)
        if step in (1, last) or step % -(-last // _MOST_LOGGED_STEPS) == 0:
            figures = {
                "step": step,
                "rows": position.rows,
                "fvu": fvu,
                "l0": sums["active"] / n_rows,
                "dead_fraction": sums["dead"] / recipe.config.n_learned_features,
                "learning_rate": position.rate(recipe),
            }
            for log in self._logs:
                log(figures)

    def _warn_of_full_rows(self, step: int) -> None:
        """Once, and not in the first fifth of the run, while the sparsity is still settling."""
        recipe, config = self._recipe, self._recipe.config
        is_capped = config.architecture != "topk" and recipe.slots < config.n_learned_features
        if is_capped and self._may_warn and self._full_share > 0.05 and 5 * step >= recipe.steps:
            self._may_warn = False
            warnings.warn(
                f"At step {step:,}, {self._full_share:.0%} of the rows filled all {recipe.slots} "
                "slots of a step. The other latents that fire on them get neither a gradient nor "
                "a penalty. Train with a larger Tuning(slots=...) (--tuning slots=...).",
                HooklineWarning,
                stacklevel=2,
            )


def diverged(recipe: Recipe, evidence: str) -> InputError:
    return InputError(
        f"Training on {recipe.site!r} diverged: {evidence}. Train again, in a new folder, with a "
        f"learning rate below {recipe.learning_rate:g}"
        + ("." if recipe.tuning == Tuning() else ", or with a tuning nearer the default.")
    )

"""Where a loader stands: saved to resume, and shared with DataLoader's worker processes."""

import mmap
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeInt

from hookline._sealed import summarise
from hookline.errors import InputError

VERSION = 1
_MOST_WORKERS = 1024
_MUST_MATCH = (
    "rows",
    "stores",
    "subset",
    "seed",
    "shuffle",
    "global_batch_size",
    "last_batch_policy",
)


class State(pydantic.BaseModel, frozen=True, extra="forbid"):
    version: int = VERSION
    epoch: NonNegativeInt
    step: NonNegativeInt
    rows: int
    stores: str | None  # a fingerprint; bare tensors have none
    subset: str
    seed: int
    shuffle: bool
    global_batch_size: int
    last_batch_policy: str
    order: Literal["sequential", "exact", "blocked"]
    block_rows: NonNegativeInt
    window_steps: NonNegativeInt

    @pydantic.model_validator(mode="after")
    def _check_strategy(self) -> "State":
        if self.order == "blocked" and not (self.block_rows and self.window_steps):
            raise ValueError("the blocked order needs a block size and a window")
        if self.shuffle == (self.order == "sequential"):
            raise ValueError("order and shuffle contradict each other")
        return self


def read_state(fields: Mapping[str, Any], ours: State, *, same_order: bool) -> State:
    """Parse a saved state, refusing one that would not continue the epoch it was saved in."""
    remedy = "Give load_state_dict what Loader.state_dict returned."
    if not isinstance(fields, Mapping) or "version" not in fields:
        raise InputError(f"This is not the state of a Loader: it has no version. {remedy}")
    if fields["version"] != VERSION:
        raise InputError(
            f"The loader state has version {fields['version']!r}, and this Hookline reads version "
            f"{VERSION}. Resume with the Hookline that saved it."
        )
    try:
        saved = State.model_validate(dict(fields))
    except pydantic.ValidationError as error:
        raise InputError(f"The loader state is damaged ({summarise(error)}). {remedy}") from error
    names = _MUST_MATCH + (("order",) if same_order else ())
    changes = [
        f"{name} was {then!r} and is now {now!r}"
        for name, then, now in _differences(saved, ours, names)
    ]
    if changes:
        raise InputError(
            f"The saved state does not fit this Loader: {'; '.join(changes)}. "
            "Build the Loader as it was when the state was saved, or start without the state."
        )
    return saved


def check_alike(states: Sequence[State]) -> None:
    """Ranks that disagree on the order would repeat some rows and lose others."""
    for rank, state in enumerate(states):
        for name, first, other in _differences(states[0], state, State.model_fields):
            raise InputError(
                f"The Loader's {name} is {first!r} on rank 0 and {other!r} on rank {rank}. Build "
                "it alike on all ranks: each then takes its own slice of every batch."
            )


def _differences(one: State, other: State, names: Iterable[str]) -> list[tuple[str, Any, Any]]:
    values = [(name, getattr(one, name), getattr(other, name)) for name in names]
    return [(name, a, b) for name, a, b in values if a != b and None not in (a, b)]


class NextPass:
    """The epoch and step at which the next `for` starts, in memory that workers share.

    DataLoader copies a loader into its workers, often anew for each epoch, so a plain attribute
    would repeat one epoch for ever. Each worker has a line of its own, which needs no lock.
    """

    def __init__(self) -> None:
        # An anonymous mapping is inherited by a fork and, unlike a shared tensor, holds no file.
        shared = np.frombuffer(mmap.mmap(-1, _MOST_WORKERS * 2 * 8), dtype=np.int64)
        self._lines = torch.from_numpy(shared.reshape(-1, 2))

    def get(self) -> tuple[int, int]:
        epoch, step = self._lines[0].tolist()
        return epoch, step

    def set(self, epoch: int, step: int) -> None:
        self._lines.numpy()[:] = epoch, step

    def claim(self, worker: int, workers: int) -> tuple[int, int]:
        lines = self._lines.numpy()
        epoch, step = lines[worker].tolist()
        lines[worker] = epoch + 1, 0
        if worker == 0:
            lines[workers:] = epoch + 1, 0  # the next pass may have more workers
        return epoch, step

    def __getstate__(self) -> torch.Tensor | tuple[int, int]:
        # A spawned worker shares the position, while a copy or a pickle goes its own way.
        return self._lines.share_memory_() if get_spawning_popen() else self.get()

    def __setstate__(self, state: torch.Tensor | tuple[int, int]) -> None:
        if isinstance(state, torch.Tensor):
            self._lines = state
        else:
            NextPass.__init__(self)
            self.set(*state)

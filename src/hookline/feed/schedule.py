"""Which places of an epoch one rank takes at each step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from hookline.feed.permutation import Indices

# Orders cost a few dozen NumPy calls, so they are evaluated for several batches at once.
_ROWS_AT_ONCE = 65_536


class LastBatchPolicy(StrEnum):
    """What becomes of an epoch's last rows when they do not make a full batch."""

    PARTIAL = "partial"
    FILL = "fill"
    DROP = "drop"


@dataclass(frozen=True)
class Schedule:
    """Step `s` covers the places from `s * batch` on, and each rank takes one slice of them."""

    rows: int
    batch: int  # over all ranks
    rank: int
    world_size: int
    policy: LastBatchPolicy

    @property
    def full_steps(self) -> int:
        return self.rows // self.batch

    @property
    def steps(self) -> int:
        has_short_batch = self.rows % self.batch > 0 and self.policy != LastBatchPolicy.DROP
        return self.full_steps + has_short_batch

    @property
    def slots(self) -> range:
        """This rank's slice of a full batch."""
        return self._share(self.batch)

    def _share(self, count: int) -> range:
        each, extra = divmod(count, self.world_size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def full_batches(self, steps: range, find: Callable[[Indices], Indices]) -> Iterator[Indices]:
        """`find` applied to this rank's places at each of `steps`, which have full batches."""
        slots = np.arange(self.slots.start, self.slots.stop)
        at_once = max(1, _ROWS_AT_ONCE // max(1, len(slots)))
        for first in range(0, len(steps), at_once):
            some = steps[first : first + at_once]
            places = np.arange(some.start, some.stop, some.step)[:, None] * self.batch + slots
            yield from find(places.ravel()).reshape(places.shape)

    def last_places(self) -> Indices:
        """This rank's places in the batch that follows the full ones."""
        filled = self.policy == LastBatchPolicy.FILL
        slots = self.slots if filled else self._share(self.rows % self.batch)
        return (self.full_steps * self.batch + np.arange(slots.start, slots.stop)) % self.rows

    def batches(self, steps: range, find: Callable[[Indices], Indices]) -> Iterator[Indices]:
        yield from self.full_batches(
            range(steps.start, min(steps.stop, self.full_steps), steps.step), find
        )
        if self.full_steps in steps:
            yield find(self.last_places())

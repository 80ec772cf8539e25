"""Dividing a pass between the ranks, so that their number changes nothing in its result."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from hookline.parallel.communicator import Communicator

Chunk = TypeVar("Chunk")
Result = TypeVar("Result", Tensor, None)

# How many chunks a rank takes before the ranks meet. With more, less time goes on waiting for the
# slowest rank, but more results are held at once and an error takes longer to reach the others.
_CHUNKS_PER_TURN = 8


def divided(
    comm: Communicator, chunks: Sequence[Chunk], work: Callable[[Chunk], Result]
) -> Iterator[Result]:
    """`map(work, chunks)` on every rank, although only one rank works on each chunk. Collective.

    Results come in the chunks' order, so a sum of them has the same bits on any number of ranks.
    Those that have travelled are on the CPU. A rank meets its own chunks in order too, and the
    error of the earliest chunk that fails is raised on all. `work` must make no collective call.
    """
    rank, ranks = comm.get_rank(), comm.get_size()
    if ranks == 1:
        yield from map(work, chunks)
        return
    for first in range(0, len(chunks), ranks * _CHUNKS_PER_TURN):
        turn = chunks[first : first + ranks * _CHUNKS_PER_TURN]
        start, stop = (-(-edge * len(turn) // ranks) for edge in (rank, rank + 1))
        with comm.agree(patient=True):
            results: list[Any] = list(map(work, turn[start:stop]))
            # As arrays, since a pickled tensor would be rebuilt on its sender's GPU.
            mine = [None if one is None else one.cpu().numpy() for one in results]
        for one in chain(*comm.all_gather_object(mine)):
            yield one if one is None else torch.from_numpy(one)  # type: ignore[misc]


def batches_of(count: int, size: int) -> list[slice]:
    """Consecutive slices that cover `count` rows. Only the last may be shorter than `size`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]

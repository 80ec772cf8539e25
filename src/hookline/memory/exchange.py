"""Gather and scatter where each rank holds only its own rows: three all-to-all calls each."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from hookline.errors import InputError
from hookline.memory import rows
from hookline.memory.layout import Layout
from hookline.parallel import Communicator

_FAILED = -1


@contextmanager
def checking(comm: Communicator) -> Iterator[None]:
    """Like `comm.agree()` just before `Route.plan`, but with no message unless a rank fails."""
    try:
        yield
    except Exception:
        _exchange_counts(comm, [_FAILED] * comm.get_size(), 0)
        with comm.agree():
            raise


def _exchange_counts(comm: Communicator, sent: list[int], call: int) -> list[list[int]]:
    """Each rank's count for this one, and each rank's `call`."""
    one_each = [1] * comm.get_size()
    return comm.all_to_all(torch.tensor([[n, call] for n in sent]), one_each, one_each).T.tolist()


@dataclass(frozen=True)
class Route:
    """Which rank asks which for what, in one gather or scatter."""

    comm: Communicator
    length: int  # Of this rank's indices, skipped ones included.
    order: Tensor  # The positions of those that are not skipped, sorted by their rows' owner.
    sent: list[int]  # How many of them each rank owns.
    received: list[int]  # How many of this rank's rows each rank names.
    named: Tensor  # Those rows, numbered locally.

    @classmethod
    def plan(cls, comm: Communicator, layout: Layout, call: int, indices: Tensor) -> "Route":
        """Exchange the indices. `call` is equal on ranks that make the same call on one tensor."""
        indices = indices.to("cpu", torch.int64).contiguous()
        # Bucket 0 takes the negative indices, and bucket r + 1 those of rank r.
        buckets = torch.bucketize(indices, torch.tensor(layout.bounds[:-1]), right=True)
        skipped, *sent = torch.bincount(buckets, minlength=comm.get_size() + 1).tolist()
        received, calls = _exchange_counts(comm, sent, call)
        if _FAILED in received:
            with comm.agree():  # Raises the error of a rank that failed in `checking`.
                pass
        if len(set(calls)) > 1:
            raise InputError(
                "The ranks are not making the same call on the same tensor. On a 'distributed' "
                "tensor every rank must call gather or scatter together, if only with no indices."
            )
        order = torch.from_numpy(buckets.short().numpy().argsort(kind="stable"))[skipped:]
        named = comm.all_to_all(indices[order], sent, received) - layout.bounds[comm.get_rank()]
        return cls(comm, len(indices), order, sent, received, named)

    def gather(self, mine: Tensor) -> Tensor:
        answers = rows.select(mine, self.named)
        arrived = self.comm.all_to_all(answers, self.received, self.sent)
        places = torch.full((self.length,), -1)
        places[self.order] = torch.arange(len(self.order))
        return rows.select(arrived, places)

    def scatter(self, mine: Tensor, values: Tensor) -> None:
        outgoing = rows.select(values, self.order).to(mine.device)
        rows.assign(mine, self.named, self.comm.all_to_all(outgoing, self.sent, self.received))

"""Gather and scatter where each rank holds only its own rows.

One all-to-all carries the indices, and a second the rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookline.errors import InputError
from hookline.memory import rows
from hookline.memory.allocation import empty
from hookline.memory.layout import Layout
from hookline.parallel import Communicator

_GATHER, _SCATTER = range(2)
_FAILED = -1
# The first message has a fixed size, since nobody knows the counts yet. It has room for this many
# indices, shared evenly between the ranks, so that ordinary batches need no message of their own.
_INDICES_IN_HEADER = 8192
_KEPT_BUFFER_BYTES = 128 << 20


class _Route(NamedTuple):
    """Where this rank's indices go. Those of its own rows never leave it."""

    away: np.ndarray  # The positions of the indices that other ranks own, sorted by owner.
    sent: list[int]  # How many of them each rank owns.
    home: np.ndarray  # The positions of the indices that this rank owns.
    home_rows: Tensor  # Their rows, numbered locally.
    received: list[int]  # How many of this rank's rows each other rank names.
    named_rows: Tensor  # Those rows, numbered locally.


class Exchange:
    """The traffic of one tensor. `serial` tells it from the communicator's other tensors."""

    def __init__(self, comm: Communicator, layout: Layout, serial: int) -> None:
        self._comm = comm
        self._layout = layout
        self._serial = serial
        self._kept: Tensor | None = None

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Like `comm.agree()` just before a gather or scatter, but free unless a rank fails."""
        try:
            yield
        except Exception:
            self._exchange_headers([np.empty(0, np.int64)] * self._comm.get_size(), _FAILED)
            with self._comm.agree():
                raise

    def gather(self, mine: Tensor, indices: Tensor) -> Tensor:
        route = self._route(_GATHER, indices)
        counts = [len(route.named_rows), len(route.away)]
        answers, from_away = self._buffer(mine, sum(counts)).split(counts)
        torch.index_select(mine, 0, route.named_rows.to(mine.device), out=answers)
        found = empty((len(indices), *mine.shape[1:]), mine.dtype, mine.device)

        def select_own() -> None:
            # No operation both picks rows and places them. So the other ranks' places get row 0
            # for now, which stays in the cache, and this rank's rows are copied only once.
            local = np.full(len(indices), -1)
            local[route.away], local[route.home] = 0, route.home_rows.numpy()
            rows.select(mine, torch.from_numpy(local), out=found)

        self._comm.all_to_all(answers, route.received, route.sent, from_away, meanwhile=select_own)
        rows.place(found, route.away, from_away)
        return found

    def scatter(self, mine: Tensor, indices: Tensor, values: Tensor) -> None:
        route = self._route(_SCATTER, indices)
        values = values.to(mine.device)
        arrived = self._comm.all_to_all(values[route.away], route.sent, route.received)
        named = torch.cat([route.named_rows, route.home_rows])
        rows.assign(mine, named, torch.cat([arrived, values[route.home]]))

    def release(self) -> None:
        self._kept = None

    def _route(self, kind: int, indices: Tensor) -> _Route:
        rank, bounds = self._comm.get_rank(), self._layout.bounds
        # NumPy does such small jobs several times faster, and sorts 16-bit keys in linear time.
        wanted = indices.cpu().numpy().astype(np.int64, copy=False)
        # Bucket 0 takes the negative indices, and bucket r + 1 those of rank r.
        buckets = np.searchsorted(bounds[:-1], wanted, side="right")
        order = buckets.astype(np.uint16).argsort(kind="stable")
        _, *by_owner = np.split(order, np.bincount(buckets, minlength=len(bounds)).cumsum()[:-1])
        home, by_owner[rank] = by_owner[rank], order[:0]
        named, received = self._exchange_indices([wanted[part] for part in by_owner], kind)
        return _Route(
            away=np.concatenate(by_owner),
            sent=[len(part) for part in by_owner],
            home=home,
            home_rows=torch.from_numpy(wanted[home] - bounds[rank]),
            received=received,
            named_rows=named - bounds[rank],
        )

    def _exchange_indices(self, asked: list[np.ndarray], kind: int) -> tuple[Tensor, list[int]]:
        """Send `asked[r]` to rank r. Returns what the ranks ask of this one, and how much each."""
        # Integers hash alike in every process, and no hash is -1.
        call = hash((kind, self._serial, self._layout.offset, *self._layout.shape))
        headers = self._exchange_headers(asked, call)
        calls, complete, received = headers[:, :3].T.tolist()
        if _FAILED in calls:
            with self._comm.agree():  # Raises the error of a rank that failed in `checking`.
                pass
        if len(set(calls)) > 1:
            raise InputError(
                "The ranks are not making the same call on the same tensor. On a 'distributed' "
                "tensor every rank must call gather or scatter together, if only with no indices."
            )
        if all(complete):
            named = [header[3 : 3 + count] for header, count in zip(headers, received, strict=True)]
            return torch.from_numpy(np.concatenate(named)), received
        outgoing = torch.from_numpy(np.concatenate(asked))
        return self._comm.all_to_all(outgoing, list(map(len, asked)), received), received

    def _exchange_headers(self, asked: list[np.ndarray], call: int) -> np.ndarray:
        """From each rank: its call, whether all its indices fit, their count, and the indices."""
        room = _INDICES_IN_HEADER // len(asked)
        complete = max(map(len, asked)) <= room
        headers = np.zeros((len(asked), 3 + room), np.int64)
        for header, indices in zip(headers, asked, strict=True):
            header[:3] = call, complete, len(indices)
            header[3 : 3 + len(indices)] = indices[:room]
        one_each = [1] * len(asked)
        return self._comm.all_to_all(torch.from_numpy(headers), one_each, one_each).numpy()

    @torch.inference_mode(False)
    def _buffer(self, like: Tensor, count: int) -> Tensor:
        """Room for rows in transit. Fresh pages cost more than the copy into them, so keep it."""
        if self._kept is not None and count <= len(self._kept):
            return self._kept[:count]
        buffer = empty((count + count // 8, *like.shape[1:]), like.dtype, like.device)
        if buffer.nbytes <= _KEPT_BUFFER_BYTES:
            self._kept = buffer
        return buffer[:count]

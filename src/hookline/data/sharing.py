"""Dividing the work of tokenising among ranks that all read the same data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from hookline.errors import InputError
from hookline.parallel import Communicator

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Parted(BaseException):
    """Another rank has stopped reading, or has read something else."""


class Sharing:
    """Every rank reads inside `with sharing.together():`, where `map` is collective."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._parted = comm, False

    @contextmanager
    def together(self) -> Iterator[None]:
        """As `comm.agree()`. A rank that leaves makes one more exchange, to let the others know."""
        self._parted = False
        with self._comm.agree(), suppress(_Parted):
            try:
                yield
            except Exception:
                self._comm.all_gather_object(None)
                raise
            self._parted = any(self._comm.all_gather_object(None))
        if self._parted:
            raise InputError(
                "The ranks have read different data. Give every rank all of the same data: "
                "Hookline divides it among them."
            )

    def map(
        self,
        work: Callable[[Sequence[Item]], list[Result]],
        items: Sequence[Item],
        checksum: Callable[[], int],
    ) -> list[Result]:
        """`work(items)`, of which each rank does every nth. `checksum` identifies the items."""
        rank, size = self._comm.get_rank(), self._comm.get_size()
        if size == 1:
            return work(items)
        own = checksum(), work(items[rank::size])
        results: list[Any] = [None] * len(items)
        for other, message in enumerate(self._comm.all_gather_object(own)):
            if message is None or message[0] != own[0]:
                self._parted = True
                raise _Parted
            results[other::size] = message[1]
        return results

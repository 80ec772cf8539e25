"""A set of ranks, and the collective calls between them."""

import os
import pickle
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hookline._tensors import as_bytes
from hookline.errors import InputError, StateError

Item = TypeVar("Item")

MEMORY_TYPES = ("continuous", "chunked", "distributed")
MEMORY_LOCATIONS = ("cpu", "cuda")
_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# The back end's refusal of these would look like a lost rank, and end the job.
_NOT_REDUCED = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_SECONDS_BETWEEN_HEARTBEATS = 0.5


class Communicator:
    """Every rank must make the same collective calls in the same order. On one rank they are free.

    Creating one over a process group is itself collective. Rows travel as bytes, since back ends
    refuse some dtypes, such as int16.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        # A weak reference lets `destroy_process_group` end the group's threads before Python exits.
        self._group = None if group is None else weakref.ref(group)
        self._rank = 0 if group is None else group.rank()
        self._size = 1 if group is None else group.size()
        self._backends = "" if group is None else dist.get_backend_config(group)
        self._failure: str | None = None
        self._process = os.getpid()
        self._hosts = self.all_gather_object(_host())

    @classmethod
    def alone(cls) -> "Communicator":
        """This process by itself, whatever job it belongs to."""
        return cls(None)

    def __repr__(self) -> str:
        return f"Communicator(rank={self._rank}, size={self._size})"

    @property
    def group(self) -> dist.ProcessGroup | None:
        if self._group is None:
            return None
        group = self._group()
        if group is None or not dist.is_initialized():
            raise StateError(
                "This communicator's job has ended. Finish all collective calls before "
                "finalize() or destroy_process_group()."
            )
        return group

    def get_rank(self) -> int:
        return self._rank

    def get_size(self) -> int:
        return self._size

    def ranks_on_this_host(self) -> list[int]:
        return [rank for rank, host in enumerate(self._hosts) if host == self._hosts[self._rank]]

    def support_type_location(self, memory_type: str, memory_location: str) -> bool:
        """Whether these ranks can hold a `WholeMemoryTensor` of this type in this location."""
        return why_unsupported(self, memory_type, memory_location) is None

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max", "min"] = "sum") -> Tensor:
        """Combine every rank's `tensor` in place, and return it."""
        if op not in _OPERATIONS:
            raise InputError(f"There is no reduction {op!r}. Choose from {tuple(_OPERATIONS)}.")
        if tensor.dtype in _NOT_REDUCED:
            raise InputError(f"Ranks cannot combine {tensor.dtype}. Convert it to torch.int64.")
        if self._size == 1:
            return tensor
        staged = self._staged(tensor)
        with self._talking() as group:
            dist.all_reduce(staged, _OPERATIONS[op], group)
        return _unstaged(staged, tensor)

    def all_gather(self, tensor: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        """Every rank's rows, concatenated in rank order. Their numbers may differ.

        `lengths` gives each rank's number of rows, the same list on every rank. It saves an
        exchange of counts, which the host would have to wait for.
        """
        rows = torch.atleast_1d(tensor)
        if lengths is not None and (len(lengths) != self._size or lengths[self._rank] != len(rows)):
            raise InputError(
                f"lengths is {list(lengths)}, and rank {self._rank} of {self._size} has "
                f"{len(rows)} rows. Give each rank's number of rows, or leave lengths out."
            )
        if self._size == 1:
            return tensor
        if lengths is None:
            counts = torch.zeros(self._size, dtype=torch.int64)
            counts[self._rank] = len(rows)
            lengths = self.all_reduce(counts).tolist()
        mine, longest = self._staged(rows), max(lengths)
        if len(mine) < longest:
            mine = torch.cat([mine, mine.new_zeros(longest - len(mine), *mine.shape[1:])])
        parts = mine.new_empty(self._size, *mine.shape)
        if mine.numel():
            with self._talking() as group:
                dist.all_gather([as_bytes(part) for part in parts], as_bytes(mine), group)
        if min(lengths) == longest:
            return parts.flatten(0, 1).to(tensor.device)
        unpadded = [part[:length] for part, length in zip(parts, lengths, strict=True)]
        return torch.cat(unpadded).to(tensor.device)

    def all_to_all(
        self,
        tensor: Tensor,
        sent: Sequence[int],
        received: Sequence[int],
        out: Tensor | None = None,
        *,
        meanwhile: Callable[[], object] | None = None,
    ) -> Tensor:
        """Send the next `sent[r]` rows to each rank r, and return `received[r]` rows from each.

        `meanwhile` is called while the rows travel. It must touch neither `tensor` nor `out`.
        """
        if out is None:
            out = tensor.new_empty(sum(received), *tensor.shape[1:])
        if self._size == 1:
            if meanwhile is not None:
                meanwhile()
            return out.copy_(tensor)
        mine, theirs = self._staged(tensor), self._staged(out)
        row_bytes = mine.shape[1:].numel() * mine.element_size()
        with self._talking() as group:
            travelling = dist.all_to_all_single(
                as_bytes(theirs),
                as_bytes(mine),
                [count * row_bytes for count in received],
                [count * row_bytes for count in sent],
                group,
                async_op=meanwhile is not None,
            )
        if meanwhile is not None:
            try:
                meanwhile()
            finally:
                with self._talking():
                    travelling.wait()
        return _unstaged(theirs, out)

    def all_gather_object(self, obj: Item) -> list[Item]:
        objects = [obj] * self._size
        if self._size > 1:
            with self._talking() as group:
                dist.all_gather_object(objects, obj, group)
        return objects

    def broadcast_object(self, obj: Item, src: int = 0) -> Item:
        """The `obj` of this communicator's rank `src`."""
        objects = [obj]
        if self._size > 1:
            with self._talking() as group:
                dist.broadcast_object_list(objects, group=group, group_src=src)
        return objects[0]

    def check_same(self, value: object, what: str) -> None:
        """Raise on every rank unless all pass an equal `value`. `what` is a plural noun for it."""
        first = self.broadcast_object(value)
        with self.agree():
            if value != first:
                theirs, own = _where_they_differ(repr(first), repr(value))
                raise InputError(
                    f"Ranks 0 and {self._rank} were given different {what}: {theirs} and {own}. "
                    "Pass the same on every rank."
                )

    @contextmanager
    def agree(self, *, patient: bool = False) -> Iterator[None]:
        """Raise on every rank if the block raises on any. It ends with a barrier.

        Keep collective calls out of the block: a rank that has failed would never make them.
        With `patient`, the block may take one rank any time longer than the others. The timeout
        then only catches a rank whose whole process has stopped answering.
        """
        try:
            with self._heartbeats() if patient and self._size > 1 else nullcontext():
                yield
        except Exception as error:
            if self._failure is None:
                self._raise_first(error)
            raise
        self._raise_first(None)

    def on_first_rank(self, work: Callable[[], Item]) -> Item:
        """Run `work` on rank 0, for however long it takes. Its result or error reaches all."""
        with self.agree(patient=True):
            result = [work()] if self._rank == 0 else []
        return self.broadcast_object(result)[0]

    @contextmanager
    def _heartbeats(self) -> Iterator[None]:
        """Keep the ranks in touch, from a thread, until all have left the block."""
        left, interrupted = threading.Event(), threading.Event()
        busy = self._staged(torch.ones(1))  # Here, since a new thread's GPU would be number 0.

        def beat() -> None:
            with suppress(StateError):  # The next collective call raises it again.
                while not interrupted.is_set():
                    working = not left.wait(_SECONDS_BETWEEN_HEARTBEATS)
                    if not self.all_reduce(torch.full_like(busy, working), "max").item():
                        return

        thread = threading.Thread(target=beat, name="hookline-heartbeats")
        thread.start()
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            interrupted.set()
            raise
        finally:
            left.set()
            try:
                thread.join()
            finally:
                interrupted.set()

    def _raise_first(self, mine: Exception | None) -> None:
        """Raise the error of the lowest rank that has one, unless that is this rank."""
        if self._size == 1:
            return
        vote = torch.tensor([self._size if mine is None else self._rank])
        first = int(self.all_reduce(vote, "min"))
        if first == self._size:
            return
        error = self.broadcast_object(None if mine is None else _portable(mine), src=first)
        if error is not None and first != self._rank:
            error.add_note(f"Raised on rank {first}.")
            try:
                raise error
            finally:
                del error  # A cycle through this frame would keep the callers' tensors alive.

    def _staged(self, tensor: Tensor) -> Tensor:
        """`tensor`, contiguous and on a device that the group serves: NCCL alone serves no CPU."""
        if f"{tensor.device.type}:" not in self._backends:
            tensor = tensor.to("cuda" if tensor.device.type == "cpu" else "cpu")
        return tensor.detach().contiguous()

    @contextmanager
    def _talking(self) -> Iterator[dist.ProcessGroup | None]:
        """After one failed call the ranks are out of step, so every later call fails at once."""
        if self._failure is not None:
            raise StateError(self._failure)
        if os.getpid() != self._process:
            raise StateError(
                "A forked process, such as a DataLoader worker, cannot make collective calls. "
                "Make them in the rank's own process (num_workers=0)."
            )
        group = self.group
        try:
            yield group
        except RuntimeError as error:
            cause = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            self._failure = (
                f"Rank {self._rank} of {self._size} lost contact with another rank ({cause}). "
                "Look in that rank's output for the cause, and start the job again. If the rank "
                "was only slow, set HOOKLINE_TIMEOUT to more seconds."
            )
            raise StateError(self._failure) from error


def why_unsupported(comm: Communicator, memory_type: str, memory_location: str) -> str | None:
    """The cause and the remedy where `support_type_location` says no, else None."""
    if memory_type not in MEMORY_TYPES:
        return f"There is no memory type {memory_type!r}. Choose from {MEMORY_TYPES}."
    if memory_location not in MEMORY_LOCATIONS:
        return f"There is no location {memory_location!r}. Choose from {MEMORY_LOCATIONS}."
    if memory_location == "cuda" and not torch.cuda.is_available():
        return "Location 'cuda' needs a CUDA device, and PyTorch finds none. Use 'cpu'."
    if memory_type == "distributed" or comm._size == 1:
        return None
    if memory_location == "cuda":
        return (
            f"Several ranks cannot share {memory_type!r} memory on GPUs. "
            "Use the type 'distributed', or the location 'cpu'."
        )
    if len(set(comm._hosts)) > 1:
        return (
            f"{memory_type!r} memory is shared within a host, and these ranks do not all see "
            "the same shared memory. Use the type 'distributed'."
        )
    return None


def check_communicator(comm: object) -> None:
    if not isinstance(comm, Communicator):
        raise InputError(f"comm is {comm!r}. Give hookline.get_global_communicator().")


def given_or_alone(comm: Communicator | None) -> Communicator:
    """For calls that a program may also make on one rank of a job, or differently on each."""
    if comm is None:
        return Communicator.alone()
    check_communicator(comm)
    return comm


def _unstaged(staged: Tensor, tensor: Tensor) -> Tensor:
    if staged.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(staged)
    return tensor


def _portable(error: Exception) -> Exception:
    """`error` if it survives the trip to another rank, else one that carries its words."""
    with suppress(Exception):
        if str(pickle.loads(pickle.dumps(error))) == str(error):
            return error
    return StateError(f"{type(error).__name__}: {error}")


def _host() -> tuple[Any, ...]:
    """Equal on ranks that can map each other's shared memory, which containers may not."""
    try:
        return (
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            Path("/proc/self/ns/pid").stat().st_ino,
            Path("/dev/shm").stat().st_dev,
        )
    except OSError:
        return socket.gethostname(), os.getpid()


def _where_they_differ(*texts: str, reach: int = 100) -> list[str]:
    """Each text, cut to `reach` characters on either side of the first difference."""
    at = next((at for at, letters in enumerate(zip_longest(*texts)) if len(set(letters)) > 1), 0)
    start, stop = max(at - reach, 0), at + reach
    return ["..." * (start > 0) + text[start:stop] + "..." * (len(text) > stop) for text in texts]

"""Joining and leaving the job that `torchrun` started."""

import atexit
import itertools
import math
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from hookline.errors import InputError, StateError
from hookline.parallel.communicator import Communicator

DEFAULT_TIMEOUT_SECONDS = 1800

_ALONE = Communicator.alone()
_communicators: weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator] = (
    weakref.WeakKeyDictionary()
)
_joined_by_us = False
_meetings = itertools.count()


def get_global_communicator() -> Communicator:
    """All ranks of the job. The first call is collective.

    It adopts the program's own process group if there is one, else joins the `torchrun` job.
    Outside a job it is one rank.
    """
    if not dist.is_initialized():
        size = _integer_variable("WORLD_SIZE", 1)
        if size == 1:
            return _ALONE
        _join(_integer_variable("RANK", -1), size, _integer_variable("LOCAL_RANK", 0))
    world = dist.group.WORLD
    assert world is not None
    if world not in _communicators:
        _communicators[world] = Communicator(world)
    return _communicators[world]


def init(world_rank: int, world_size: int, local_rank: int, local_size: int) -> None:
    """Join a job at MASTER_ADDR and MASTER_PORT. Under `torchrun` this call is optional."""
    if not (0 <= world_rank < world_size and 0 <= local_rank < local_size <= world_size):
        raise InputError(
            f"Rank {world_rank} of {world_size}, local rank {local_rank} of {local_size} is not a "
            "place in a job. Ranks count from 0, and a host has at most world_size of them."
        )
    if dist.is_initialized():
        if (dist.get_rank(), dist.get_world_size()) != (world_rank, world_size):
            raise InputError(
                f"This process is already rank {dist.get_rank()} of {dist.get_world_size()}, not "
                f"{world_rank} of {world_size}. Pass the process group's own numbers."
            )
    elif world_size > 1:
        _join(world_rank, world_size, local_rank)
    get_global_communicator()


def finalize() -> None:
    """Leave the job. A process group that the program made itself stays. Also runs at exit."""
    global _joined_by_us
    if _joined_by_us and dist.is_initialized():
        dist.destroy_process_group()
    _joined_by_us = False


def create_group_communicator(group_size: int = -1, comm_stride: int = 1) -> Communicator:
    """Split all ranks into groups of `group_size`, `comm_stride` apart, and return this rank's.

    On four ranks, size 2 gives {0, 1} and {2, 3}; with stride 2, {0, 2} and {1, 3}. Collective.
    """
    world = get_global_communicator()
    size = world.get_size()
    members, stride = size if group_size == -1 else group_size, comm_stride
    world.check_same((members, stride), "group sizes or strides")
    positive = all(isinstance(number, int) and number > 0 for number in (members, stride))
    if not positive or size % (members * stride):
        raise InputError(
            f"{size} ranks do not split into groups of {members} with stride {stride}. "
            "Choose positive numbers whose product divides the number of ranks."
        )
    if members == 1:
        return Communicator.alone()
    span = members * stride
    groups = [
        list(range(block + offset, block + span, stride))
        for block in range(0, size, span)
        for offset in range(stride)
    ]
    with _without_gloo_notices():
        mine, _ = dist.new_subgroups_by_enumeration(groups, timeout=_timeout())
    return Communicator(mine)


def ensure_process_group() -> None:
    """PyTorch's DDP needs a process group even on one rank, where communicators do without."""
    get_global_communicator()
    if not dist.is_initialized():
        _join(0, 1, _integer_variable("LOCAL_RANK", 0))


def _join(rank: int, size: int, local_rank: int) -> None:
    global _joined_by_us
    if size != 1 and not (0 <= rank < size and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()):
        raise InputError(
            f"This process belongs to a job of {size} ranks, but RANK, MASTER_ADDR and MASTER_PORT "
            "do not say where. Start it with torchrun, or unset WORLD_SIZE to run alone."
        )
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():
        backend = "cpu:gloo,cuda:nccl"
        if size > 1 and local_rank < torch.cuda.device_count():
            torch.cuda.set_device(local_rank)
    timeout = _timeout()
    try:
        store = dist.HashStore() if size == 1 else _meeting_place(rank, size, timeout)
        with _without_gloo_notices():
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=timeout
            )
    except RuntimeError as error:
        raise StateError(
            f"Rank {rank} of {size} could not join the job: {error} Check that every rank has "
            "started, and that the hosts reach each other (GLOO_SOCKET_IFNAME names the interface)."
        ) from error
    _joined_by_us = True
    atexit.register(finalize)


@contextmanager
def _without_gloo_notices() -> Iterator[None]:
    """In older PyTorch, gloo announces each connection on stdout, where it would spoil `--json`."""
    if torch.__version__ >= "2.13":
        yield
        return
    sys.stdout.flush()
    # C++ writes the notice, so only redirecting the file descriptor catches it.
    with os.fdopen(os.dup(1), "wb") as original, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 1)


def _meeting_place(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """torchrun's store outlives `finalize`, so each join keeps clear of the last one's keys."""
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    store.set_timeout(timeout)
    return dist.PrefixStore(f"hookline-{next(_meetings)}", store)


def _timeout() -> timedelta:
    """How long a rank waits for a silent one. A rank that has died is noticed at once."""
    text = os.environ.get("HOOKLINE_TIMEOUT", str(DEFAULT_TIMEOUT_SECONDS))
    try:
        if 0 < float(text) < math.inf:
            return timedelta(seconds=float(text))
    except (ValueError, OverflowError):
        pass
    raise InputError(f"HOOKLINE_TIMEOUT is {text!r}. Set it to a positive number of seconds.")


def _integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    try:
        return int(text)
    except ValueError:
        raise InputError(f"{name} is {text!r}, not an integer. Leave it to torchrun.") from None

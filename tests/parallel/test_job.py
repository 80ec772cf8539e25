"""Joining, leaving and dying. No launcher is there to end the ranks, as on a remote host."""

import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from random import Random

import pytest
import torch
import torch.distributed as dist

from hookline.errors import InputError, StateError
from hookline.memory import allocation, create_wholememory_tensor
from hookline.parallel import finalize, get_global_communicator, init

PATIENCE = 60
TENSOR_BYTES = 64 << 20


def enter(work, rank, port, *arguments):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    work(rank, *arguments)


@contextmanager
def two_ranks(work, *arguments):
    """Ranks forked from a clean process that has imported PyTorch, so they start at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hookline.memory", "pytest"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = [context.Process(target=enter, args=(work, r, port, *arguments)) for r in (0, 1)]
    for process in ranks:
        process.start()
    try:
        yield ranks
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()


def succeeds(process):
    process.join(PATIENCE)
    return process.exitcode == 0


def lose_rank_one(rank, fate):
    init(rank, 2, rank, 2)
    comm = get_global_communicator()
    tensor = create_wholememory_tensor(comm, "distributed", "cpu", [4], torch.int8)
    if rank == 1:
        os.kill(os.getpid(), fate)
    with pytest.raises(StateError, match=r"Rank 0 of 2 lost contact.*HOOKLINE_TIMEOUT"):
        tensor.gather(torch.arange(4))
    with pytest.raises(StateError, match="lost contact"), comm.agree():
        pass
    finalize()


def lose_rank_one_to_silence(rank):
    os.environ["HOOKLINE_TIMEOUT"] = "3"
    lose_rank_one(rank, signal.SIGSTOP)


def test_a_dead_rank_is_noticed_without_waiting_for_the_timeout():
    with two_ranks(lose_rank_one, signal.SIGKILL) as (survivor, _):
        assert succeeds(survivor)


def test_a_frozen_rank_is_given_up_after_the_timeout():
    with two_ranks(lose_rank_one_to_silence) as (survivor, _):
        assert succeeds(survivor)


def wait_patiently_for_rank_one(rank, fate):
    os.environ["HOOKLINE_TIMEOUT"] = "3"
    init(rank, 2, rank, 2)
    comm = get_global_communicator()
    with pytest.raises(StateError, match="lost contact"), comm.agree(patient=True):
        os.kill(os.getpid(), fate if rank == 1 else 0)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_patience_ends_with_a_dead_or_frozen_rank(fate):
    with two_ranks(wait_patiently_for_rank_one, fate) as (survivor, _):
        assert succeeds(survivor)


def adopt(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    comm = get_global_communicator()
    assert comm.all_gather_object(rank) == [0, 1]
    with pytest.raises(InputError, match="already rank"):
        init(rank, 3, rank, 3)
    finalize()
    comm.barrier()
    dist.destroy_process_group()
    with pytest.raises(StateError, match="job has ended"):
        comm.barrier()


def test_the_programs_own_process_group_is_adopted_and_left_to_it():
    with two_ranks(adopt) as ranks:
        assert all(map(succeeds, ranks))


def create_for_ever(rank, shared, started):
    allocation.SHARED_FOLDER = shared
    init(rank, 2, rank, 2)
    comm, kept = get_global_communicator(), []
    while True:
        tensor = create_wholememory_tensor(comm, "continuous", "cpu", [TENSOR_BYTES], torch.int8)
        kept[:] = [tensor]
        started.touch()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_killing_every_rank_at_any_moment_leaves_no_shared_memory(tmp_path):
    random = Random(0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        before = shutil.disk_usage(shared).used
        for attempt in range(4):
            started = tmp_path / str(attempt)
            with two_ranks(create_for_ever, Path(shared), started):
                wait_until(started.exists)
                time.sleep(random.uniform(0, 0.05))
            assert list(Path(shared).iterdir()) == []
        wait_until(lambda: shutil.disk_usage(shared).used < before + TENSOR_BYTES)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"WORLD_SIZE": "2"}, "Start it with torchrun"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        (
            {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
            | {"HOOKLINE_TIMEOUT": "-1"},
            "positive number of seconds",
        ),
    ],
)
def test_a_broken_environment_is_named(monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=cause):
        get_global_communicator()


def test_init_refuses_an_impossible_place():
    with pytest.raises(InputError, match="not a place in a job"):
        init(2, 2, 0, 1)

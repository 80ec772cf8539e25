"""Tests that mean nothing on one rank, so only `test_ranks.py` collects them."""

import copy
import errno
import os
import shutil
import time
from pathlib import Path

import pytest
import torch

from hookline.errors import InputError, StateError
from hookline.memory import (
    create_wholememory_tensor,
    create_wholememory_tensor_from_filelist,
    destroy_wholememory_tensor,
)
from hookline.parallel import create_group_communicator
from tests.parallel.fixtures import file_size_limit, is_last


def shared_files():
    """The inode of each file in shared memory that this process maps."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/dev/shm/" in line}


@pytest.mark.parametrize("kind", ["continuous", "chunked"])
def test_shared_memory_is_one_copy_that_a_rank_uses_alone(comm, kind):
    before = shared_files()
    tensor = create_wholememory_tensor(comm, kind, "cpu", [9, 2], torch.int32)
    (inode,) = shared_files() - before
    assert set(comm.all_gather_object(inode)) == {inode}
    if is_last(comm):
        tensor.scatter(torch.tensor([[5, 6]]), torch.tensor([0]))
    comm.barrier()
    if comm.get_rank() == 0:
        assert tensor.gather(torch.tensor([0])).tolist() == [[5, 6]]
    destroy_wholememory_tensor(tensor)
    assert inode not in shared_files()


def test_a_shared_tensor_is_never_copied_into_a_private_one(comm):
    with pytest.raises(StateError, match="cannot be copied"):
        copy.deepcopy(create_wholememory_tensor(comm, "continuous", "cpu", [4], torch.int8))
    with pytest.raises(InputError, match="get_global_communicator"):
        create_wholememory_tensor(comm.group, "continuous", "cpu", [4], torch.int8)


def test_a_distributed_tensor_holds_only_its_own_rows(comm):
    tensor = create_wholememory_tensor(comm, "distributed", "cpu", [1200, 4], torch.int8)
    assert tensor.get_local_tensor()[0].untyped_storage().nbytes() == 4800 // comm.get_size()


def test_too_little_shared_memory_is_an_error_at_creation(comm):
    rows = shutil.disk_usage("/dev/shm").total + 1
    with pytest.raises(InputError, match=r"/dev/shm has .* free.*--shm-size"):
        create_wholememory_tensor(comm, "continuous", "cpu", [rows], torch.int8)
    # The kernel refuses only after the check of free space has passed.
    with pytest.raises(InputError, match="Cannot reserve"), file_size_limit(1 << 20):
        create_wholememory_tensor(comm, "continuous", "cpu", [2 << 20], torch.int8)


def test_a_reservation_that_fails_on_one_rank_keeps_no_memory_on_another(comm, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if is_last(comm):
        monkeypatch.setattr(os, "posix_fallocate", full)
    before = shared_files()
    with pytest.raises(InputError, match="No space left") as held_with_its_frames:
        create_wholememory_tensor(comm, "continuous", "cpu", [1 << 20], torch.int8)
    assert shared_files() <= before, held_with_its_frames


def test_ranks_that_disagree_all_raise(comm, folder):
    odd = int(is_last(comm))
    with pytest.raises(InputError, match="different tensors"):
        create_wholememory_tensor(comm, "chunked", "cpu", [8 + odd], torch.int8)
    with pytest.raises(InputError, match="different group sizes"):
        create_group_communicator(1 if odd else -1)
    twins = [create_wholememory_tensor(comm, "distributed", "cpu", [8], torch.int8) for _ in "ab"]
    none = torch.tensor([], dtype=torch.int64)
    with pytest.raises(InputError, match="same call"):
        twins[odd].gather(none)
    with pytest.raises(InputError, match="same call"):
        twins[0].gather(none) if odd else twins[0].scatter(none, none)
    with pytest.raises(InputError, match="different tensors"):
        twins[odd].to_file_prefix(folder / "twin")
    with pytest.raises(InputError, match="Several ranks would write"):
        twins[0].local_to_file(folder / "same")
    twins[0].to_file_prefix(folder / "twin")
    files = sorted(folder.iterdir(), reverse=odd)
    with pytest.raises(InputError, match="different files"):
        create_wholememory_tensor_from_filelist(comm, "chunked", "cpu", files, torch.int8)


def test_long_values_are_shown_where_they_differ(comm):
    settings = {"before": "x" * 1000, "seed": int(is_last(comm)), "after": "y" * 1000}
    with pytest.raises(InputError, match=r"'seed': 0.*'seed': 1") as raised:
        comm.check_same(settings, "settings")
    assert len(str(raised.value)) < 600


def test_round_robin_overflow_changes_nothing(comm, folder):
    tensor = create_wholememory_tensor(comm, "distributed", "cpu", [12], torch.int8)
    with comm.agree():
        if is_last(comm):
            (folder / "rows").write_bytes(b"\1" * 12)
    with pytest.raises(InputError, match="deals 7 rows to rank 0"):
        tensor.from_filelist([folder / "rows"], round_robin_size=7)
    assert not tensor.gather(torch.arange(12)).any()


def test_groups_hold_separate_tensors(comm):
    half = comm.get_size() // 2 if comm.get_size() == 4 else 1
    group = create_group_communicator(half, comm.get_size() // half)
    for kind in ("continuous", "distributed"):
        tensor = create_wholememory_tensor(group, kind, "cpu", [half], torch.int64)
        tensor.get_local_tensor()[0].fill_(comm.get_rank())
        group.barrier()
        assert tensor.gather(torch.arange(half)).tolist() == group.all_gather_object(
            comm.get_rank()
        )


def test_a_forked_worker_is_refused_rather_than_left_to_hang(comm, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(StateError, match="num_workers=0"):
        comm.barrier()


def test_long_work_by_one_rank_does_not_time_the_others_out(comm, monkeypatch):
    comm.barrier()
    monkeypatch.setenv("HOOKLINE_TIMEOUT", "2")
    hasty = create_group_communicator()
    assert hasty.on_first_rank(lambda: time.sleep(4) or f"from {comm.get_rank()}") == "from 0"

"""A program in pylibwholegraph's style. `tests/parallel/test_ranks.py` reruns it on two ranks."""

import os
import time

import numpy as np
import torch

import hookline
import hookline.compat.wholegraph as wgth


def test_a_round_robin_program(tmp_path):
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    wgth.init(rank, size, rank, size)
    comm = wgth.get_global_communicator()
    assert (comm.get_rank(), comm.get_size()) == (rank, size)
    np.arange(11).tofile(tmp_path / "rows")
    tensor = wgth.create_wholememory_tensor(comm, "distributed", "cpu", [11], torch.int64, None)
    tensor.from_filelist([str(tmp_path / "rows")], round_robin_size=2)
    held = [list(range(11))] if size == 1 else [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10]]
    assert tensor.get_local_tensor(host_view=True)[0].tolist() == held[rank]
    assert tensor.gather(torch.arange(11)).tolist() == [row for rows in held for row in rows]
    tensor.local_to_file(str(tmp_path / "mine"))
    assert np.fromfile(tmp_path / "mine", np.int64).tolist() == held[rank]
    wgth.destroy_wholememory_tensor(tensor)
    wgth.finalize()


def test_a_program_may_leave_the_job_and_join_again():
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    for turn in range(2):
        time.sleep(0.2 * (rank == turn + 1))  # The early rank must not find the old addresses.
        wgth.init(rank, size, rank, size)
        assert wgth.get_global_communicator().all_reduce(torch.ones(1)).item() == size
        wgth.finalize()


def test_the_names_are_hooklines_own():
    for name in set(wgth.__all__) - {"WholeMemoryCommunicator"}:
        assert getattr(wgth, name) is getattr(hookline, name)

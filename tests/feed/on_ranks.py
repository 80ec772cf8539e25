"""Run by `test_processes.py` on several ranks."""

import sys
import threading

import pytest
import torch

import hookline as hl
from hookline.errors import InputError
from hookline.feed import budget
from hookline.parallel import get_global_communicator


def main(path):
    comm, store = get_global_communicator(), hl.open_store(path)
    names = ["x", "token"]
    threads = threading.active_count()
    for memory_type in ("distributed", "continuous"):
        memory = {name: store[name].to_whole_memory(comm, memory_type) for name in names}
        # The last global batch has one row, so two ranks gather nothing.
        loader = hl.Loader(store, names, global_batch_size=10, memory=memory, comm=comm)
        expected = list(hl.Loader(store, names, 10))
        for batch, whole in zip(loader, expected, strict=True):
            assert memory_type != "distributed" or threading.active_count() == threads
            for name in names:
                assert torch.equal(comm.all_gather(batch[name]), whole[name])

    with pytest.raises(InputError, match="seed is 0 on rank 0 and 1 on rank 1"):
        hl.Loader(store, "x", seed=comm.get_rank(), comm=comm)

    if comm.get_rank() == 1:  # Each loader asks twice: for its order, then for its window.
        budget.available_memory = iter([100, 1 << 30, 100, 100]).__next__
    assert hl.Loader(store, "x", 10, comm=comm).order == "blocked"
    with pytest.raises(InputError, match="is free"):
        hl.Loader(store, "x", 10, comm=comm)
    print("agreed")


if __name__ == "__main__":
    main(sys.argv[1])

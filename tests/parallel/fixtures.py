"""For tests that hold on any number of ranks. `test_ranks.py` reruns them on several."""

import resource
from contextlib import contextmanager

import pytest

from hookline.parallel import get_global_communicator


@pytest.fixture
def comm():
    return get_global_communicator()


@pytest.fixture
def folder(comm, tmp_path):
    """One temporary folder for all ranks."""
    return comm.broadcast_object(tmp_path)


def is_last(comm):
    return comm.get_rank() == comm.get_size() - 1


@contextmanager
def file_size_limit(size):
    """Make the kernel refuse to grow any file past `size` bytes, or nothing if it is None."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft if size is None else size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))

"""Zeroed memory, shared or private, reserved at once so that a shortage shows at creation."""

import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hookline._console import format_bytes
from hookline.errors import InputError
from hookline.memory.available import available_memory
from hookline.memory.layout import Layout
from hookline.parallel import Communicator, choose_device

SHARED_FOLDER = Path("/dev/shm")
_HUGE_BYTES = 4 << 20
_SPREAD_OUT = "Use the type 'distributed' over more hosts, or keep the rows on disk."


@torch.inference_mode(False)
def allocate(comm: Communicator, layout: Layout, *, shared: bool, location: str) -> Tensor:
    """All rows if they are `shared`, else this rank's. Collective."""
    stride = layout.strides[0] * layout.dtype.itemsize
    with comm.agree():
        if location == "cpu":
            rows_on_host = sum(len(layout.rows_of(rank)) for rank in comm.ranks_on_this_host())
            _check_room(rows_on_host * stride, shared)
    mine = layout.rows_of(comm.get_rank())
    if shared and layout.shape[0]:
        total = layout.shape[0] * stride
        flat = _shared_bytes(comm, total, mine.start * stride, len(mine) * stride)
    else:
        with comm.agree():
            flat = _private_bytes(len(mine) * stride, choose_device(location))
    rows = layout.shape[0] if shared else len(mine)
    elements = flat.view(layout.dtype) if rows else flat.new_empty(0, dtype=layout.dtype)
    return elements.as_strided((rows, *layout.shape[1:]), layout.strides)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, but large host tensors come from NumPy, which asks for huge pages.

    Those are much cheaper to touch for the first time, and to read at random.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def _check_room(size: int, shared: bool) -> None:
    """The kernel answers an excessive request by killing a process, so ask beforehand."""
    if shared and size > (free := shutil.disk_usage(SHARED_FOLDER).free):
        raise InputError(
            f"The tensor needs {format_bytes(size)} of shared memory, and {SHARED_FOLDER} has "
            f"{format_bytes(free)} free. Enlarge it (in Docker, --shm-size), or use the type "
            "'distributed'."
        )
    if size > (free := available_memory()):
        raise InputError(
            f"The tensor needs {format_bytes(size)} of memory on this host, which has "
            f"{format_bytes(free)} free. {_SPREAD_OUT}"
        )


def _private_bytes(size: int, device: torch.device) -> Tensor:
    try:
        return empty((size,), torch.uint8, device).zero_()
    except (MemoryError, RuntimeError) as error:
        raise InputError(
            f"Cannot allocate {format_bytes(size)} on {device}: {error} {_SPREAD_OUT}"
        ) from error


def _shared_bytes(comm: Communicator, size: int, my_start: int, my_size: int) -> Tensor:
    """Map one file on every rank.

    The file never has a name: the others open it through rank 0's descriptor. So the kernel frees
    it with the last process that maps it, however and whenever they die.
    """
    with ExitStack() as files:
        link = ""
        with comm.agree(), _reserving(size):
            if comm.get_rank() == 0:
                nameless = files.enter_context(tempfile.TemporaryFile(dir=SHARED_FOLDER))
                nameless.truncate(size)
                link = f"/proc/{os.getpid()}/fd/{nameless.fileno()}"
        link = comm.broadcast_object(link)
        with comm.agree(), _reserving(size):
            file = files.enter_context(Path(link).open("r+b"))
            # Unreserved pages would be a bus error when first touched. Each rank reserves its own
            # rows, which also puts them in the memory nearest to it.
            if my_size:
                os.posix_fallocate(file.fileno(), my_start, my_size)
        # Only now, since a mapping would keep the pages of a reservation that failed elsewhere.
        with comm.agree(), _reserving(size):
            mapping = mmap.mmap(file.fileno(), size)
    return torch.frombuffer(mapping, dtype=torch.uint8)


@contextmanager
def _reserving(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot reserve {format_bytes(size)} of shared memory in {SHARED_FOLDER}: {error}. "
            "Enlarge it (in Docker, --shm-size), or use the type 'distributed'."
        ) from error

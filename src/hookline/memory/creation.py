"""Making and destroying tensors. Every call here is collective."""

import itertools
from collections.abc import Iterable

import torch

from hookline._arguments import whole_number
from hookline._files import PathLike
from hookline.errors import InputError
from hookline.memory.allocation import allocate
from hookline.memory.layout import Layout, check_dtype
from hookline.memory.parts import PartFiles
from hookline.memory.tensor import WholeMemoryTensor
from hookline.parallel import Communicator, check_communicator
from hookline.parallel.communicator import why_unsupported

_serials = itertools.count()


def create_wholememory_tensor(
    comm: Communicator,
    memory_type: str,
    memory_location: str,
    sizes: Iterable[int],
    dtype: torch.dtype,
    strides: Iterable[int] | None = None,
    tensor_entry_partition: Iterable[int] | None = None,
) -> WholeMemoryTensor:
    """A 1-D or 2-D tensor of zeros over the ranks of `comm`.

    `memory_type` "continuous" or "chunked" keeps one copy in a host's shared memory. "distributed"
    keeps on each rank only its own rows. `tensor_entry_partition` lists each rank's row count.
    """
    check_communicator(comm)
    with comm.agree():
        if refusal := why_unsupported(comm, memory_type, memory_location):
            raise InputError(refusal)
        layout = Layout.of(sizes, dtype, strides, tensor_entry_partition, comm.get_size())
    comm.check_same((memory_type, memory_location, layout), "tensors")
    serial = comm.broadcast_object(next(_serials))
    shared = memory_type != "distributed" and comm.get_size() > 1
    held = allocate(comm, layout, shared=shared, location=memory_location)
    return WholeMemoryTensor(comm, memory_type, layout, held, serial)


def create_wholememory_tensor_from_filelist(
    comm: Communicator,
    memory_type: str,
    memory_location: str,
    filelist: PathLike | Iterable[PathLike],
    dtype: torch.dtype,
    last_dim_size: int = 0,
    last_dim_strides: int = -1,
    tensor_entry_partition: Iterable[int] | None = None,
) -> WholeMemoryTensor:
    """A tensor of the files' rows, each `last_dim_size` wide; 0 makes it 1-D."""
    check_communicator(comm)
    with comm.agree():
        check_dtype(dtype)
        width = whole_number("last_dim_size", last_dim_size, least=0)
        files = PartFiles(filelist, max(width, 1) * dtype.itemsize)
        stride = whole_number("last_dim_strides", last_dim_strides, least=-1)
    sizes, strides = ([files.rows, width], [stride, 1]) if width else ([files.rows], [stride])
    tensor = create_wholememory_tensor(
        comm,
        memory_type,
        memory_location,
        sizes,
        dtype,
        None if stride == -1 else strides,
        tensor_entry_partition,
    )
    tensor.from_filelist(files.paths)
    return tensor


def destroy_wholememory_tensor(wm_tensor: WholeMemoryTensor) -> None:
    """End a tensor and the sub-tensors cut from it. Its memory goes with the last view of it."""
    wm_tensor._release()
    wm_tensor.get_comm().barrier()

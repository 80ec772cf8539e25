"""A `WholeMemoryTensor` beside the plain tensor that it must equal, alike on every rank."""

import itertools

import pytest
import torch

from hookline.memory import create_wholememory_tensor
from hookline.memory.layout import DTYPES

KINDS = ["continuous", "chunked", "distributed"]
every_kind = pytest.mark.parametrize("kind", KINDS)
shared_and_distributed = pytest.mark.parametrize("kind", ["chunked", "distributed"])


def filled(comm, kind, plain, **options):
    tensor = create_wholememory_tensor(comm, kind, "cpu", plain.shape, plain.dtype, **options)
    mine, first = tensor.get_local_tensor()
    mine.copy_(plain[first : first + len(mine)])
    comm.barrier()
    return tensor


def random_pair(comm, kind, random):
    """Any dtype, 1-D or 2-D, padded or not, on the default or a custom partition."""
    ranks, rows = comm.get_size(), random.choice([1, 2, 3, 5, 11, 40])
    shape = random.choice([(rows,), (rows, 1), (rows, 5)])
    plain = torch.randint(1, 100, shape).to(random.choice(DTYPES))
    strides = [shape[1] + random.choice([0, 3]), 1] if len(shape) == 2 else None
    counts = None
    if rows >= ranks and random.random() < 0.5:
        bounds = [0, *sorted(random.sample(range(1, rows), ranks - 1)), rows]
        counts = [stop - start for start, stop in itertools.pairwise(bounds)]
    return filled(comm, kind, plain, strides=strides, tensor_entry_partition=counts), plain


def random_window(tensor, plain, random):
    ranges = [sorted(random.sample(range(size + 1), 2)) for size in plain.shape]
    starts = [random.choice([-1, 0]) if start == 0 else start for start, _ in ranges]
    ends = [-1 if end == size else end for (_, end), size in zip(ranges, plain.shape, strict=True)]
    return tensor.get_sub_tensor(starts, ends), plain[tuple(slice(*pair) for pair in ranges)]


def assert_holds(tensor, plain):
    tensor.get_comm().barrier()
    torch.testing.assert_close(tensor.gather(torch.arange(len(plain))), plain, rtol=0, atol=0)
    tensor.get_comm().barrier()


def raw(plain):
    return (
        plain.clone(memory_format=torch.contiguous_format)
        .view(-1)
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


def write_files(comm, folder, pieces):
    paths = [folder / f"{number}.bin" for number in range(len(pieces))]
    with comm.agree():
        if comm.get_rank() == 0:
            for path, piece in zip(paths, pieces, strict=True):
                path.write_bytes(raw(piece) if len(piece) else b"")
    return paths

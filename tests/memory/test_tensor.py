from random import Random

import numpy as np
import pytest
import torch

from hookline.errors import InputError
from hookline.memory import create_wholememory_tensor
from tests.memory.cases import (
    assert_holds,
    every_kind,
    filled,
    random_pair,
    random_window,
    shared_and_distributed,
)
from tests.parallel.fixtures import is_last


def check_gather(comm, tensor, plain, random):
    requests = [
        torch.randint(-2, len(plain), (random.choice([0, 1, 30]),)) for _ in range(comm.get_size())
    ]
    indices = requests[comm.get_rank()].to(random.choice([torch.int32, torch.int64]))
    expected = plain[indices.clamp_min(0)]
    expected[indices < 0] = 0
    torch.testing.assert_close(tensor.gather(indices), expected, rtol=0, atol=0)
    comm.barrier()


def check_scatter(comm, tensor, plain):
    """Ranks write different rows, some of them twice, and skip others."""
    for rank, rows in enumerate(torch.randperm(len(plain)).tensor_split(comm.get_size())):
        indices = torch.cat([rows[:3], torch.tensor([-1]), rows[:2]])
        values = torch.randint(1, 100, (len(indices), *plain.shape[1:])).to(plain.dtype)
        for index, value in zip(indices, values, strict=True):
            if index >= 0:
                plain[index] = value
        if rank == comm.get_rank():
            tensor.scatter(values, indices)


def check_local_rows(comm, tensor, plain):
    mine, first = tensor.get_local_tensor()
    assert torch.equal(comm.all_gather(mine), plain)
    assert first == sum(comm.all_gather_object(len(mine))[: comm.get_rank()])


@shared_and_distributed
def test_tensors_and_nested_sub_tensors_behave_like_plain_ones(comm, kind):
    random = Random(0)
    for _ in range(12):
        root, whole = tensor, plain = random_pair(comm, kind, random)
        for _ in range(3):
            assert (tensor.shape, tensor.dtype, tensor.dim()) == (
                plain.shape,
                plain.dtype,
                plain.dim(),
            )
            check_local_rows(comm, tensor, plain)
            check_gather(comm, tensor, plain, random)
            check_scatter(comm, tensor, plain)
            assert_holds(root, whole)
            tensor, plain = random_window(tensor, plain, random)


@shared_and_distributed
def test_one_rank_may_ask_for_far_more_than_the_others(comm, kind):
    plain = torch.rand(50, 64)
    tensor = filled(comm, kind, plain)
    indices = torch.randint(50, (20_000 if is_last(comm) else 3,))
    with torch.inference_mode():
        first = tensor.gather(indices)
    second = tensor.gather(indices.flip(0))
    assert torch.equal(first, plain[indices])
    assert torch.equal(second, first.flip(0))
    tensor.scatter(first, indices)
    assert_holds(tensor, plain)


@every_kind
def test_strides_and_offsets_count_elements(comm, kind):
    tensor = create_wholememory_tensor(comm, kind, "cpu", [10, 6], torch.float64, [8, 1])
    inner = tensor.get_sub_tensor([2, 1], [-1, 5]).get_sub_tensor([1, 2], [4, -1])
    assert (tensor.stride(), tensor.storage_offset(), tensor.get_comm()) == ((8, 1), 0, comm)
    assert (inner.shape, inner.stride(), inner.storage_offset()) == ((3, 2), (8, 1), 27)


@pytest.mark.parametrize("kind", ["continuous", "chunked"])
def test_views_of_shared_memory_are_writable_and_copy_nothing(comm, kind):
    plain = torch.arange(10.0).view(5, 2)
    tensor = filled(comm, kind, plain)
    whole, zero = tensor.get_global_tensor(host_view=True)
    chunks, firsts = tensor.get_all_chunked_tensor()
    assert zero == 0
    assert firsts == {1: [0], 2: [0, 3], 3: [0, 2, 4], 4: [0, 2, 4, 5]}[comm.get_size()]
    assert torch.equal(torch.cat(chunks), plain)
    comm.barrier()
    if is_last(comm):
        whole[4, 0] = -1
        chunks[0][0, 1] = -2
    plain[4, 0], plain[0, 1] = -1, -2
    whole.t_()
    assert_holds(tensor, plain)


def test_a_distributed_tensor_has_only_a_local_view(comm):
    tensor = filled(comm, "distributed", torch.ones(4))
    for view in (tensor.get_global_tensor, tensor.get_all_chunked_tensor):
        with pytest.raises(ValueError, match="no view of other ranks' rows"):
            view()


@shared_and_distributed
def test_a_forced_dtype_rounds_but_never_overflows(comm, kind):
    floats = filled(comm, kind, torch.tensor([2.75, 8e5]))
    integers = filled(comm, kind, torch.tensor([3, 800_000]))
    for tensor, dtype, first in [
        (floats, torch.float16, 2.75),
        (floats, torch.int8, 2),
        (integers, torch.float16, 3),
        (integers, torch.int16, 3),
    ]:
        assert tensor.gather(torch.tensor([0]), force_dtype=dtype).tolist() == [first]
        with pytest.raises(InputError, match=f"800000 does not fit in {dtype}"):
            tensor.gather(torch.tensor([0, 1]), force_dtype=dtype)


@shared_and_distributed
def test_dtypes_convert_unless_a_value_would_be_lost(comm, kind):
    halves = filled(comm, kind, torch.zeros(4, dtype=torch.float16))
    small = filled(comm, kind, torch.zeros(4, dtype=torch.int8))
    last = torch.tensor([3])
    halves.scatter(torch.tensor([0.5], requires_grad=True), last)
    small.scatter(torch.tensor([-128]), last)
    found = halves.gather(np.array([3, -1]), force_dtype=torch.float32)
    assert (found.tolist(), found.dtype, found.requires_grad) == ([0.5, 0], torch.float32, False)
    assert small.gather(last).tolist() == [-128]
    for tensor, value, cause in [
        (halves, 8e5, "not fit"),
        (small, 128, "not fit"),
        (small, 1.5, "Convert"),
    ]:
        with pytest.raises(InputError, match=cause):
            tensor.scatter(torch.tensor([value]), last)


@shared_and_distributed
def test_scattering_a_view_of_the_tensor_itself(comm, kind):
    plain = torch.arange(24)
    tensor = filled(comm, kind, plain)
    mine, first = tensor.get_local_tensor()
    tensor.scatter(mine, torch.arange(first, first + len(mine)).flip(0))
    assert_holds(tensor, plain.view(comm.get_size(), -1).flip(1).flatten())


@shared_and_distributed
def test_bad_rows_or_indices_raise_and_change_nothing(comm, kind):
    plain = torch.rand(6, 2)
    tensor = filled(comm, kind, plain)
    fine = {"indice": torch.tensor([0]), "input_tensor": torch.ones(1, 2)}
    # A collective call must raise on every rank when only one is at fault.
    at_fault = is_last(comm) or kind != "distributed"
    for mistake, cause in [
        ({"indice": torch.tensor([6])}, "Index 6 is past the end"),
        ({"indice": torch.tensor([0.0])}, "1-D int32 or int64"),
        ({"indice": torch.tensor([[0]])}, "1-D int32 or int64"),
        ({"indice": [0]}, "of type list"),
        ({"input_tensor": torch.ones(2, 2)}, "one row per index"),
        ({"input_tensor": torch.ones(1, 3)}, "one row per index"),
    ]:
        arguments = fine | mistake if at_fault else fine
        with pytest.raises(InputError, match=cause):
            tensor.scatter(**arguments)
        if "indice" in mistake:
            with pytest.raises(InputError, match=cause):
                tensor.gather(arguments["indice"])
    with pytest.raises(InputError, match="does not hold 'float'"):
        tensor.gather(fine["indice"], force_dtype="float" if at_fault else None)
    assert_holds(tensor, plain)


def test_empty_or_oversized_sub_tensors_are_refused(comm):
    tensor = filled(comm, "distributed", torch.ones(6, 2))
    for starts, ends in [([2, 0], [2, 2]), ([0, 0], [7, 2]), ([0, 0], [6, 3]), ([-2, 0], [6, 2])]:
        with pytest.raises(InputError, match="is empty or leaves"):
            tensor.get_sub_tensor(starts, ends)
    with pytest.raises(InputError, match="one number per dimension"):
        tensor.get_sub_tensor([0], [1])


@pytest.mark.gpu
def test_rows_on_a_gpu_gather_to_the_device_of_the_indices(comm):
    tensor = create_wholememory_tensor(comm, "distributed", "cuda", [6, 2], torch.float32)
    plain = torch.rand(6, 2)
    tensor.scatter(plain, torch.arange(6))
    assert tensor.get_local_tensor()[0].is_cuda
    assert tensor.gather(torch.arange(6).cuda()).is_cuda
    assert_holds(tensor, plain)
    with pytest.raises(InputError, match="host cannot view"):
        tensor.get_local_tensor(host_view=True)

import pytest
import torch

from hookline.errors import InputError, StateError
from hookline.memory import create_wholememory_tensor, destroy_wholememory_tensor
from tests.memory.cases import KINDS, assert_holds, every_kind, filled, shared_and_distributed
from tests.parallel.fixtures import is_last


@every_kind
@pytest.mark.parametrize("rows", [0, 1, 7])
def test_a_new_tensor_holds_zeros(comm, kind, rows):
    tensor = create_wholememory_tensor(comm, kind, "cpu", [rows, 3], torch.bfloat16)
    assert_holds(tensor, torch.zeros(rows, 3, dtype=torch.bfloat16))
    assert tensor.gather(torch.tensor([-1])).tolist() == [[0, 0, 0]]


def test_bad_arguments_on_one_rank_raise_on_all(comm):
    fine = {
        "memory_type": "chunked",
        "memory_location": "cpu",
        "sizes": [8, 2],
        "dtype": torch.int8,
    }
    for mistake, cause in [
        ({"memory_type": "striped"}, "no memory type 'striped'"),
        ({"memory_location": "disk"}, "no location 'disk'"),
        ({"sizes": [2, 2, 2]}, r"Give \[rows\]"),
        ({"sizes": [-1]}, r"Give \[rows\]"),
        ({"sizes": [8, 0]}, r"Give \[rows\]"),
        ({"sizes": 8}, "list of integers"),
        ({"sizes": [8.5]}, "list of integers"),
        ({"dtype": torch.bool}, "does not hold torch.bool"),
        ({"strides": [1, 1]}, "do not fit"),
        ({"strides": [4, 2]}, "do not fit"),
        ({"tensor_entry_partition": [1] * comm.get_size()}, "sum to 8"),
        ({"tensor_entry_partition": [8, 0]}, "positive row counts"),
    ]:
        with pytest.raises(InputError, match=cause):
            create_wholememory_tensor(comm, **(fine | mistake if is_last(comm) else fine))


def test_creation_refuses_exactly_what_is_not_supported(comm):
    for kind in KINDS:
        assert comm.support_type_location(kind, "cpu")
        possible = torch.cuda.is_available() and (kind == "distributed" or comm.get_size() == 1)
        assert comm.support_type_location(kind, "cuda") == possible
        if not possible:
            with pytest.raises(InputError, match="'cpu'"):
                create_wholememory_tensor(comm, kind, "cuda", [4], torch.float32)


@shared_and_distributed
def test_more_than_the_host_has_is_an_error(comm, kind):
    with pytest.raises(InputError, match=r"needs 1,000\.0 TB"):
        create_wholememory_tensor(comm, kind, "cpu", [10**12, 1000], torch.int8)


@shared_and_distributed
def test_destroying_ends_sub_tensors_but_never_a_view(comm, kind):
    tensor = filled(comm, kind, torch.ones(12))
    view, _ = tensor.get_local_tensor()
    inner = tensor.get_sub_tensor([1], [9]).get_sub_tensor([1], [3])
    destroy_wholememory_tensor(tensor.get_sub_tensor([0], [2]))
    assert_holds(inner, torch.ones(2))
    destroy_wholememory_tensor(tensor)
    for ended in (tensor, inner):
        with pytest.raises(StateError, match="destroyed"):
            ended.gather(torch.tensor([0]))
    assert view.tolist() == [1] * (12 // comm.get_size())

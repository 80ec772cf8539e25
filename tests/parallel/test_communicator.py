import pytest
import torch

from hookline.errors import InputError
from hookline.parallel import Communicator, create_group_communicator, get_global_communicator
from tests.parallel.fixtures import is_last


def test_there_is_one_global_communicator(comm):
    assert get_global_communicator() is comm
    assert comm.all_gather_object(comm.get_rank()) == list(range(comm.get_size()))
    assert comm.ranks_on_this_host() == list(range(comm.get_size()))


def test_alone_is_one_rank_in_any_job():
    alone = Communicator.alone()
    assert (alone.get_rank(), alone.get_size(), alone.group) == (0, 1, None)


def test_a_dtype_that_cannot_be_reduced_leaves_the_job_running(comm):
    with pytest.raises(InputError, match="int16"):
        comm.all_reduce(torch.ones(1, dtype=torch.int16))
    assert comm.all_reduce(torch.ones(1)).item() == comm.get_size()


def test_all_reduce_works_in_place_also_on_a_strided_view(comm):
    size = comm.get_size()
    for op, expected in {"sum": size * (size + 1) / 2, "max": size, "min": 1}.items():
        whole = torch.full((2, 3), comm.get_rank() + 1.0)
        comm.all_reduce(whole[:, 1], op)
        assert whole.tolist() == [[comm.get_rank() + 1, expected, comm.get_rank() + 1]] * 2
    with pytest.raises(InputError, match="no reduction 'mean'"):
        comm.all_reduce(whole, "mean")


@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16, torch.bool])
def test_all_gather_takes_uneven_and_empty_shares(comm, dtype):
    shares = [torch.randint(2, (rank * 2, 3)).to(dtype) for rank in range(comm.get_size())]
    assert torch.equal(comm.all_gather(shares[comm.get_rank()]), torch.cat(shares))
    assert comm.all_gather(shares[0]).shape == (0, 3)


@pytest.mark.parametrize("step", [0, 2], ids=["even", "uneven"])
def test_all_gather_with_known_lengths_exchanges_no_counts(comm, monkeypatch, step):
    lengths = [1 + rank * step for rank in range(comm.get_size())]
    shares = [torch.randn(length, 3) for length in lengths]
    monkeypatch.delattr(Communicator, "all_reduce")
    assert torch.equal(comm.all_gather(shares[comm.get_rank()], lengths), torch.cat(shares))
    with pytest.raises(InputError, match="has 99 rows"):
        comm.all_gather(torch.ones(99), lengths)


def test_broadcast_from_any_rank(comm):
    last = comm.get_size() - 1
    assert comm.broadcast_object({"from": comm.get_rank()}, src=last) == {"from": last}


@pytest.mark.parametrize("patient", [False, True])
def test_an_error_on_one_rank_is_raised_on_all(comm, tmp_path, patient):
    with pytest.raises(FileNotFoundError, match="nowhere"), comm.agree(patient=patient):
        (tmp_path / "nowhere" if is_last(comm) else tmp_path).stat()


def test_of_several_errors_all_ranks_raise_the_first(comm):
    with pytest.raises(InputError, match="from 0"), comm.agree():
        raise InputError(f"from {comm.get_rank()}")


def test_an_error_that_cannot_be_pickled_still_reaches_all(comm):
    class LocalError(Exception):
        pass

    def fail():
        if is_last(comm):
            raise LocalError("its words")

    with pytest.raises(Exception, match="its words"), comm.agree():
        fail()


def test_groups_are_consecutive_or_strided(comm):
    rank, size = comm.get_rank(), comm.get_size()
    assert create_group_communicator().all_gather_object(rank) == list(range(size))
    assert create_group_communicator(1).all_gather_object(rank) == [rank]
    if size == 4:
        first = rank // 2 * 2
        assert create_group_communicator(2).all_gather_object(rank) == [first, first + 1]
        strided = create_group_communicator(2, 2)
        assert strided.all_gather_object(rank) == [rank % 2, rank % 2 + 2]
        assert strided.broadcast_object(rank, src=1) == rank % 2 + 2
    for arguments in [(size + 1, 1), (0, 1), (1, 0), (size, 2)]:
        with pytest.raises(InputError, match="do not split"):
            create_group_communicator(*arguments)


def test_work_during_an_all_to_all_may_fail_without_losing_the_ranks(comm):
    rank, each = comm.get_rank(), [1] * comm.get_size()
    mine, calls = torch.full((len(each), 3), rank), []

    def fail():
        raise RuntimeError("not the network's")

    with pytest.raises(RuntimeError, match=r"^not the network's"):
        comm.all_to_all(mine, each, each, meanwhile=fail)
    arrived = comm.all_to_all(mine, each, each, meanwhile=lambda: calls.append(rank))
    assert (arrived[:, 0].tolist(), calls) == (list(range(len(each))), [rank])

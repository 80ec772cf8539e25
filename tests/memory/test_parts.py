import resource
from random import Random

import pytest
import torch

from hookline.errors import DamagedFileError, InputError, WriteError
from hookline.memory import create_wholememory_tensor_from_filelist, parts
from tests.memory.cases import (
    assert_holds,
    every_kind,
    filled,
    random_pair,
    random_window,
    raw,
    shared_and_distributed,
    write_files,
)
from tests.parallel.fixtures import file_size_limit, is_last


def random_pieces(rows, random):
    """Any number of pieces, some of them empty."""
    return rows.tensor_split(sorted(random.choices(range(len(rows) + 1), k=random.randrange(5))))


@shared_and_distributed
def test_sub_tensors_save_and_load_only_their_own_elements(comm, folder, kind, monkeypatch):
    monkeypatch.setattr(parts, "BUFFER_BYTES", 24)
    random, ranks = Random(1), comm.get_size()
    for _ in range(6):
        root, whole = random_pair(comm, kind, random)
        tensor, plain = random_window(root, whole, random)
        tensor.to_file_prefix(folder / "saved")
        files = [folder / f"saved_part_{rank}_of_{ranks}" for rank in range(ranks)]
        assert b"".join(file.read_bytes() for file in files) == raw(plain)

        before = whole.clone()
        fewer = random.randint(0, len(plain))
        plain[:fewer] += 1
        tensor.from_filelist(write_files(comm, folder, random_pieces(plain[:fewer], random)))
        assert_holds(root, whole)
        tensor.from_file_prefix(folder / "saved")
        assert_holds(root, before)


@shared_and_distributed
def test_round_robin_deals_rows_by_the_formula(comm, folder, kind, monkeypatch):
    random, ranks = Random(2), comm.get_size()
    for _ in range(10):
        monkeypatch.setattr(parts, "BUFFER_BYTES", random.choice([1, 100, 1 << 20]))
        stripe, owned = random.choice([1, 2, 3, 7]), 42
        dealt = torch.randint(1, 100, (random.randint(0, owned * ranks), 2), dtype=torch.int16)
        plain = torch.full((owned * ranks, 2), -1, dtype=torch.int16)
        tensor = filled(comm, kind, plain, strides=[random.choice([2, 3]), 1])
        tensor.from_filelist(write_files(comm, folder, random_pieces(dealt, random)), stripe)
        for i, row in enumerate(dealt):
            plain[i // stripe % ranks * owned + i // (stripe * ranks) * stripe + i % stripe] = row
        assert_holds(tensor, plain)


@every_kind
def test_creation_from_files(comm, folder, kind):
    plain = torch.randint(256, (14, 3), dtype=torch.uint8)
    files = write_files(comm, folder, plain.split(4))
    partition = [1] * (comm.get_size() - 1) + [15 - comm.get_size()]
    tensor = create_wholememory_tensor_from_filelist(
        comm, kind, "cpu", files, torch.uint8, 3, 4, partition
    )
    assert tensor.stride() == (4, 1)
    assert len(tensor.get_local_tensor()[0]) == partition[comm.get_rank()]
    assert_holds(tensor, plain)
    flat = create_wholememory_tensor_from_filelist(comm, kind, "cpu", str(files[0]), torch.int16)
    assert_holds(flat, plain[:4].flatten().view(torch.int16))


def test_more_files_than_may_be_open(comm, folder):
    plain = torch.rand(600, 2)
    files = write_files(comm, folder, plain.split(1))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        tensor = create_wholememory_tensor_from_filelist(
            comm, "continuous", "cpu", files, torch.float32, 2
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_holds(tensor, plain)


def test_files_saved_by_another_number_of_ranks(comm, folder):
    with comm.agree():
        for part in range(5 * is_last(comm)):
            (folder / f"old_part_{part}_of_5").write_bytes(bytes([part]))
    tensor = filled(comm, "distributed", torch.zeros(5, dtype=torch.int8))
    with pytest.raises(InputError, match="part_count"):
        tensor.from_file_prefix(folder / "old")
    tensor.from_file_prefix(folder / "old", 5)
    assert_holds(tensor, torch.arange(5, dtype=torch.int8))


@shared_and_distributed
def test_files_that_do_not_fit_raise_on_all_ranks_and_change_nothing(comm, folder, kind):
    plain = torch.rand(4, 2)
    tensor = filled(comm, kind, plain)
    fine, partial = write_files(comm, folder, [torch.ones(3, 2), torch.ones(3)])
    for files, cause in [
        ([fine, folder / "absent"], "Cannot read .*absent"),
        ([partial, partial], "partial row"),
        ([fine, fine], "hold 6 rows, and the tensor only 4"),
        ([folder], "is a folder"),
        ([], "empty"),
        (7, "not a file name"),
    ]:
        with pytest.raises(InputError, match=cause):
            tensor.from_filelist(files if is_last(comm) else [fine])
    with pytest.raises(InputError, match="round_robin_size is -1"):
        tensor.from_filelist([fine], -1 if is_last(comm) else 0)
    assert_holds(tensor, plain)


def test_a_file_cut_short_while_loading_is_an_error(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(8))
    files = parts.PartFiles(tmp_path / "rows", 4)
    (tmp_path / "rows").write_bytes(bytes(6))
    with pytest.raises(DamagedFileError, match="became shorter"):
        files.read_into(torch.empty(2), 0)


def test_a_failed_write_raises_on_all_ranks_and_replaces_no_file(comm, folder):
    tensor = filled(comm, "distributed", torch.ones(120))
    tensor.to_file_prefix(folder / "kept")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    tensor.get_local_tensor()[0].zero_()
    limit = file_size_limit(8 if is_last(comm) else None)
    with pytest.raises(WriteError, match="Free some disk space"), limit:
        tensor.to_file_prefix(folder / "kept")
    for name, cause in [(folder / "absent" / "part", "Cannot write"), (folder, "is a folder")]:
        with pytest.raises(WriteError, match=cause):
            tensor.local_to_file(name if is_last(comm) else folder / str(comm.get_rank()))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

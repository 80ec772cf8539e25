"""Whatever happens to a file, a read gives the rows that were written or names that file."""

import errno
import os
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hookline as hl
from hookline.errors import DamagedFileError, StateError
from hookline.parallel import Communicator
from hookline.store import mapping, shard_folder, splits
from hookline.store.blocks import FileHash
from hookline.store.column import gather_raw
from tests.stores import as_version_1, flip_a_bit, write

# A row of `wide` is a block. One of `odd` is a 43rd of a block, so a shard ends in a short one.
COLUMNS = {
    "wide": torch.arange(250 * 130.0).view(250, 130),
    "odd": torch.arange(750.0).view(250, 3),
}
SHUFFLED = np.random.default_rng(0).permutation(250)


def epoch(**options):
    return lambda store, name: torch.cat(list(hl.Loader(store, name, 32, **options)))


def shared(store, name):
    return store[name].to_whole_memory(Communicator.alone(), "distributed").get_local_tensor()[0]


READS = {
    "slice": lambda store, name: store[name][:],
    "gather": lambda store, name: store[name][SHUFFLED],
    "runs": lambda store, name: store[name].decode(gather_raw(store[name], SHUFFLED, mapped=False)),
    "exact": epoch(order="exact"),
    "blocked": epoch(order="blocked"),
    "sequential": epoch(shuffle=False),
    "kept": epoch(memory="device", device="cpu"),
    "whole memory": shared,
}


@pytest.fixture(params=["held", "read along", "version 1", "version 1, large"])
def store(request, tmp_path, monkeypatch):
    """Each way in which the checksums of blocks are come by."""
    if request.param in ("read along", "version 1, large"):
        monkeypatch.setattr(shard_folder, "HELD_CHECKSUM_BYTES", 16)
    write(tmp_path, COLUMNS, step=37, shard_rows=100)
    if "version 1" in request.param:
        as_version_1(tmp_path)
    return hl.open_store(tmp_path)


def reads_all_rows(read, store, name):
    found = read(store, name)
    return torch.equal(found[found[:, 0].argsort()], COLUMNS[name])


@pytest.mark.parametrize("name", COLUMNS)
def test_a_flipped_bit_is_named_by_every_way_of_reading(store, name):
    file = store[name].files[1]
    for read in READS.values():
        assert reads_all_rows(read, store, name)
        flip_a_bit(file)
        for opened in (store, hl.open_store(store.path)):  # One has read the file before.
            with pytest.raises(DamagedFileError, match=re.escape(f"{file} does not match")):
                read(opened, name)
        flip_a_bit(file)


def test_any_rows_come_back_as_they_were_written(store):
    @given(st.lists(st.integers(0, 249), min_size=1), st.sampled_from(list(COLUMNS)), st.booleans())
    def check(rows, name, mapped):
        column, low, high = store[name], min(rows), max(rows)
        found = column.decode(gather_raw(column, rows, mapped=mapped))
        assert torch.equal(found, COLUMNS[name][rows])
        assert torch.equal(column[low:high], COLUMNS[name][low:high])

    check()


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_error_of_the_disk_is_named(tmp_path, monkeypatch, read):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    store = write(tmp_path, COLUMNS)
    assert reads_all_rows(read, store, "wide")
    monkeypatch.setattr(os, "preadv", fail)
    monkeypatch.setattr(mapping, "_copy_in_kernel", fail)
    with pytest.raises(DamagedFileError, match=r"0-wide/0000000000\.bin.*Input/output error"):
        read(store, "wide")


def test_a_page_that_cannot_be_had_raises_no_signal(tmp_path):
    """A cut takes pages from a mapping as a failing disk does, and nothing looks for it first."""
    store = write(tmp_path, torch.ones(2000, 512))
    store["x"].gather(range(2000))
    os.truncate(store["x"].files[0], 1 << 20)
    with pytest.raises(DamagedFileError, match="1,048,576 bytes and should have"):
        store["x"].gather(range(2000))


def test_damage_spoils_only_its_own_block(tmp_path):
    store = write(tmp_path, COLUMNS)
    flip_a_bit(store["wide"].files[0])
    others = np.delete(np.arange(250), 125)
    assert torch.equal(store["wide"][others], COLUMNS["wide"][others])
    with pytest.raises(DamagedFileError):
        store["wide"][125]


def test_a_damaged_file_of_checksums_is_the_one_that_is_blamed(tmp_path):
    store = write(tmp_path, COLUMNS, shard_rows=100)
    flip_a_bit(file := tmp_path / "checksums/0000000001.bin")
    with pytest.raises(DamagedFileError, match=re.escape(f"{file} does not fit")):
        store["wide"][:]
    with pytest.raises(DamagedFileError, match=re.escape(f"{file} does not match")):
        store.verify()


def test_another_stores_shard_is_refused_even_with_its_own_checksums(tmp_path):
    store = write(tmp_path / "ours", COLUMNS["wide"])
    write(tmp_path / "theirs", COLUMNS["wide"] + 1)
    for folder in ("columns", "checksums"):
        shutil.copytree(tmp_path / "theirs" / folder, store.path / folder, dirs_exist_ok=True)
    with pytest.raises(DamagedFileError):
        store["x"][0]


def test_later_epochs_come_from_memory_only_within_the_budget(tmp_path):
    store = write(tmp_path, COLUMNS)
    roomy, tight = (
        hl.Loader(store, "wide", 32, order="exact", memory_budget=budget) for budget in (None, 1000)
    )
    for _ in range(2):
        assert torch.equal(torch.cat(list(roomy)), torch.cat(list(tight)))
    flip_a_bit(store["wide"].files[0])
    assert reads_all_rows(lambda *_: torch.cat(list(roomy)), store, "wide")
    with pytest.raises(DamagedFileError):
        list(tight)


def test_an_overwritten_store_is_not_taken_for_a_damaged_one(tmp_path):
    store = write(tmp_path, COLUMNS["wide"])
    write(tmp_path, COLUMNS["wide"] + 1, overwrite=True)
    with pytest.raises(StateError, match="overwritten"):
        store["x"][:]


@given(st.binary(max_size=60), st.lists(st.integers(0, 60)))
def test_checksums_do_not_depend_on_how_the_bytes_came(content, cuts):
    whole, pieces = FileHash(7), FileHash(7)
    whole.update(content)
    for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        pieces.update(content[start:stop])
    assert pieces.block_checksums().tolist() == whole.block_checksums().tolist()
    assert len(whole.block_checksums()) == -(-len(content) // 7)


def test_a_split_reads_the_index_of_documents_and_gives_what_the_column_would(
    tmp_path, monkeypatch
):
    document = torch.randint(0, 40, (60,)).repeat_interleave(torch.randint(1, 20, (60,)))
    store = write(tmp_path / "new", {"x": torch.randn(len(document)), "document": document})
    old = as_version_1(shutil.copytree(store.path, tmp_path / "old"))
    expected = hl.open_store(old).split(0.2)[1]
    monkeypatch.delattr(splits, "_runs")
    found = store.split(0.2)[1]
    assert np.array_equal([found.starts, found.stops], [expected.starts, expected.stops])
    flip_a_bit(store.path / "documents.bin")
    for use in (store.split, store.verify):
        with pytest.raises(DamagedFileError, match=r"documents\.bin"):
            use()


def test_an_altered_chunk_is_not_read(tmp_path):
    model = torch.nn.Sequential(torch.nn.Identity())
    path = hl.collect(model, "0", [torch.randn(500, 8)], tmp_path, "chunks", format="pt")
    flip_a_bit(tmp_path / "chunks/0.pt")
    for rows in (hl.open_store(path)["0"], hl.CollectedDataset(path)):
        with pytest.raises(DamagedFileError, match=r"0\.pt"):
            rows[3]

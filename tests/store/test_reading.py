import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hookline as hl
from hookline.errors import InputError
from hookline.store import mapping
from hookline.store.reader import content_digest
from hookline.store.rows import as_rows
from tests.stores import write

ROWS = torch.arange(103 * 6, dtype=torch.float32).view(103, 2, 3)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write(tmp_path_factory.mktemp("store"), ROWS, step=7, shard_rows=10)


bounds = st.none() | st.integers(-120, 120)


@given(bounds, bounds, st.sampled_from([None, 1, 3, -1, -4]))
def test_slices_are_pythons(store, start, stop, step):
    assert np.array_equal(store["x"][start:stop:step], ROWS.numpy()[start:stop:step])


@given(st.lists(st.integers(-103, 102)))
def test_gather_keeps_order_and_repeats(store, indices):
    assert torch.equal(store["x"].gather(indices), ROWS[indices])


def test_other_kinds_of_index(store):
    mask = torch.arange(103) % 3 == 0
    for index in (-1, torch.tensor(5), mask, (slice(2, 9), 1), (4, 0, 2)):
        assert torch.equal(store["x"][index], ROWS[index])


def test_bad_indices_are_refused(store):
    for index in (103, -104, [0, 103]):
        with pytest.raises(IndexError, match="103 rows"):
            store["x"][index]
    with pytest.raises(InputError, match="integers"):
        store["x"].gather(torch.tensor([1.5]))


def test_what_is_read_is_a_copy(store):
    store["x"][:5].zero_()
    store["x"].gather([1]).zero_()
    assert torch.equal(store["x"][:5], ROWS[:5])


def test_a_wrong_column_names_the_closest(store):
    with pytest.raises(KeyError, match="Did you mean 'x'"):
        store["xx"]


def test_a_store_can_be_pickled_and_moved(store, tmp_path):
    store["x"].gather([3])
    assert torch.equal(pickle.loads(pickle.dumps(store))["x"].gather([50]), ROWS[[50]])
    moved = hl.open_store(shutil.copytree(store.path, tmp_path / "moved"))
    moved.verify()
    assert torch.equal(moved["x"][:], ROWS)


@pytest.mark.parametrize("most_mapped", [4096, 8])
def test_more_shards_than_open_files(tmp_path, monkeypatch, most_mapped):
    monkeypatch.setattr(mapping, "MOST_MAPPED_SHARDS", most_mapped)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = max(int(path.name) for path in Path("/dev/fd").iterdir())
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 20, limits[1]))
    try:
        store = write(tmp_path, ROWS, shard_rows=1)
        order = torch.randperm(103)
        assert torch.equal(store["x"].gather(order), ROWS[order])
        store.verify()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@given(st.lists(st.booleans(), min_size=1, max_size=40))
def test_rows_are_the_masks_true_places(mask):
    rows = as_rows(np.array(mask), len(mask))
    assert rows.take(np.arange(len(rows))).tolist() == np.flatnonzero(mask).tolist()


def test_a_subset_cannot_repeat_or_overrun():
    with pytest.raises(InputError, match="Row 3 is chosen twice"):
        as_rows([3, 1, 3], 5)
    with pytest.raises(IndexError):
        as_rows(range(6), 5)


def numbers(rows):
    return rows.take(np.arange(len(rows)))


def test_a_split_never_cuts_a_document(tmp_path):
    pieces = torch.randint(0, 200, (600,))  # A document's rows need not lie together.
    document = pieces.repeat_interleave(torch.randint(1, 20, (600,)))
    store = write(tmp_path, {"x": torch.randn(len(document), 2), "document": document})
    parts = store.partition([0.7, 0.1, 0.2], seed=3)
    assert sorted(np.concatenate([numbers(part) for part in parts])) == list(range(len(store)))
    documents = [set(document[numbers(part)].tolist()) for part in parts]
    assert sum(map(len, documents)) == len(set.union(*documents)) == store.documents
    assert [len(part) / len(store) for part in parts] == pytest.approx([0.7, 0.1, 0.2], abs=0.01)
    assert set(numbers(store.split(0.1, 0)[1])) != set(numbers(store.split(0.1, 1)[1]))


def test_one_huge_document_is_not_the_one_held_out(tmp_path):
    document = torch.arange(11).repeat_interleave(torch.tensor([900] + [10] * 10))
    store = write(tmp_path, {"x": torch.randn(1000, 2), "document": document})
    assert {len(store.split(0.05, seed)[1]) for seed in range(20)} == {50}


def test_a_single_document_is_split_by_sequence(tmp_path):
    sequence = torch.arange(400) // 10
    store = write(tmp_path, {"x": torch.randn(400), "document": 0 * sequence, "sequence": sequence})
    assert torch.bincount(sequence[numbers(store.split(0.1)[1])]).unique().tolist() == [0, 10]


def test_the_split_is_the_same_in_every_release(store):
    """A saved SAE finds its held-out rows by repeating the split."""
    assert numbers(store.split(0.05, seed=0)[1]).tolist() == [10, 21, 48, 68, 83]


def test_later_axes_index_as_in_a_tensor_and_a_data_set_slices(tmp_path):
    rows = torch.randn(5, 4, 3)
    store = write(tmp_path, rows)
    for index in [([0, 4], [2, 3]), ([4, 0], slice(2)), (..., 0), (slice(3), [1, 2]), (1, [2, 0])]:
        assert torch.equal(store["x"][index], rows[index])
    items = hl.CollectedDataset(store)[1::2]
    assert torch.equal(torch.stack([item["x"] for item in items]), rows[1::2])


def test_rows_of_zeros_do_not_make_sinks_of_the_others(tmp_path):
    rows = torch.tensor([[0.0]] * 9 + [[2.0], [2.0], [50.0]])
    health = hl.describe(write(tmp_path, rows))["health"]["x"]
    assert (health["median_norm"], health["outlier_rows"]) == (pytest.approx(2, rel=0.02), 1)


def test_a_subset_takes_positions_of_any_kind():
    rows = as_rows([2, 3, 7, 8, 9], 10)
    for positions in ([0, 2, -1], torch.tensor([0, 2, 4]), range(0, 5, 2), np.array([0, 2, 4])):
        assert rows.take(positions).tolist() == [2, 7, 9]
    assert as_rows(range(4, 8), 10).take([[0, 1], [3, 2]]).tolist() == [[4, 5], [7, 6]]
    with pytest.raises(IndexError, match="5 rows"):
        rows.take([5])


@pytest.mark.parametrize("format", ["store", "pt"])
def test_a_columns_digest_follows_its_values(tmp_path, format):
    def digests(name, rows):
        model = torch.nn.Sequential(torch.nn.Identity())
        path = hl.collect(model, "0", [rows], tmp_path, name, format=format)
        return content_digest(hl.open_store(path), "0")

    changed = ROWS.clone()
    changed[50, 1, 1] += 1
    assert digests("a", ROWS) == digests("b", ROWS) != digests("c", changed)


def test_a_columns_digest_sees_what_int8_keeps_outside_the_shards(tmp_path):
    rows = torch.tensor([[-1.0, 1.0], [1.0, -1.0]])
    first, shifted = (write(tmp_path / str(n), rows + n, dtype="int8") for n in (0, 8))
    assert first["x"].files[0].read_bytes() == shifted["x"].files[0].read_bytes()
    assert content_digest(first, "x") != content_digest(shifted, "x")

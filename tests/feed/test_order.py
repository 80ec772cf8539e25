import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hookline as hl
from hookline.feed.order import BlockedOrder, Strategy
from hookline.feed.permutation import Permutation, derive_key
from hookline.feed.schedule import LastBatchPolicy, Schedule

keys = st.integers(0, 2**64 - 1)


def chi_square_z(counts):
    """How many standard deviations `counts` are from those of uniform draws."""
    counts = np.asarray(counts, float).ravel()
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    return (statistic - (len(counts) - 1)) / np.sqrt(2 * (len(counts) - 1))


@given(st.integers(0, 40_000) | st.sampled_from([1, 4096, 4097, 8192, 16383, 16385]), keys)
def test_a_permutation_is_a_bijection(length, key):
    assert np.array_equal(np.sort(Permutation(length, key)(np.arange(length))), np.arange(length))


def test_every_arrangement_of_a_few_rows_is_equally_likely():
    seen = Counter(tuple(Permutation(4, derive_key(k))(np.arange(4))) for k in range(2400))
    assert len(seen) == 24
    assert abs(chi_square_z(list(seen.values()))) < 4


@pytest.mark.parametrize("length", [4097, 100_003, 10**10, 2**59 + 1])
def test_a_permutation_shows_no_pattern(length):
    count = min(length, 100_000)
    rows = Permutation(length, derive_key(length))(np.arange(count))
    assert len(np.unique(rows)) == count
    assert 0 <= rows.min() <= rows.max() < length
    for cells in ((rows / length * 16).astype(int), rows % 16):
        for lag in (1, 2, 64, 256):
            pairs = cells[:-lag] * 16 + cells[lag:]
            assert chi_square_z(np.bincount(pairs, minlength=256)) < 4


def test_the_first_row_can_be_any_row():
    firsts = [Permutation(5000, derive_key(key))(np.array([0]))[0] for key in range(1000)]
    assert abs(chi_square_z(np.bincount(np.array(firsts) // 250))) < 4


@pytest.mark.parametrize("strategy", [Strategy("exact"), Strategy("blocked", 43, 128)])
def test_ten_billion_rows_need_no_array_of_them(strategy):
    schedule = Schedule(10**10, 4096, 0, 1, LastBatchPolicy.PARTIAL)
    tracemalloc.start()
    order = strategy.order_of(10**10, 4096, seed=0, epoch=0)
    first = next(schedule.batches(range(schedule.steps), order))
    (last,) = schedule.batches(range(schedule.steps - 1, schedule.steps), order)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000
    assert len({*first, *last}) == 4096 + 10**10 % 4096
    assert first.min() < 10**8 < 99 * 10**8 < first.max()


def test_saved_orders_stay_the_same():
    """A change here breaks every resume from a saved state, and needs a new state version."""
    strategies = [(Strategy("exact"), 10), (Strategy("exact"), 10**10)]
    strategies.append((Strategy("blocked", 43, 100), 10**7))
    found = [s.order_of(rows, 256, 0, 0)(np.arange(3)).tolist() for s, rows in strategies]
    assert found == [[2, 8, 0], [1927789974, 2902661409, 452952364], [6278572, 798055, 8094718]]


@given(st.integers(1, 3000), st.integers(1, 70), st.integers(1, 50), st.integers(1, 40), keys)
def test_the_blocked_order_is_a_bijection_within_its_windows(rows, batch, block, steps, key):
    batch = max(batch, rows // 200)
    order = BlockedOrder(rows, batch, block, steps, key)
    assert np.array_equal(np.sort(order(np.arange(rows))), np.arange(rows))
    lengths = [len(window.steps) for window in order.windows_from(0)]
    assert sum(lengths) == rows // batch
    assert all(order.longest_window - 1 <= length <= steps for length in lengths)


def documents_per_batch(strategy, documents, batch, steps=10):
    rows = documents * 128
    order = strategy.order_of(rows, batch, seed=0, epoch=0)
    chosen = np.linspace(0, rows // batch - 1, steps).astype(int)
    return np.mean([len(np.unique(order(s * batch + np.arange(batch)) // 128)) for s in chosen])


def test_an_exact_batch_of_256_holds_about_226_of_1000_documents():
    assert documents_per_batch(Strategy("exact"), 1000, 256, steps=200) == pytest.approx(
        226, abs=1.5
    )


@pytest.mark.parametrize(
    ("documents", "batch", "width"),
    [
        (1000, 256, 768),
        (10**5, 256, 768),
        (10**6, 4096, 768),
        (10**6, 16384, 768),
        (10**6, 4096, 8192),
        (10**6, 16384, 4096),
    ],
)
def test_the_blocked_order_mixes_like_the_exact_one(tmp_path, documents, batch, width):
    with hl.StoreWriter(tmp_path) as writer:
        writer.append({"x": torch.zeros(1, width, dtype=torch.float16)})
    state = hl.Loader(tmp_path, "x", batch, dtype=torch.float32, order="blocked").state_dict()
    defaults = Strategy("blocked", state["block_rows"], state["window_steps"])
    exact = documents_per_batch(Strategy("exact"), documents, batch)
    assert documents_per_batch(defaults, documents, batch) == pytest.approx(exact, rel=0.1)


@given(st.integers(0, 200), st.integers(1, 40), st.integers(1, 6), st.sampled_from(LastBatchPolicy))
def test_ranks_share_each_global_batch_evenly_and_in_order(rows, batch, ranks, policy):
    def batches(rank, world_size):
        schedule = Schedule(rows, batch, rank, world_size, policy)
        return list(schedule.batches(range(schedule.steps), np.asarray))

    whole = batches(0, 1)
    count = {"partial": rows, "drop": rows // batch * batch, "fill": -(-rows // batch) * batch}
    assert [row for b in whole for row in b] == [n % rows for n in range(count[policy])]
    for rank in range(ranks):
        expected = [np.array_split(b, ranks)[rank].tolist() for b in whole]
        assert [b.tolist() for b in batches(rank, ranks)] == expected

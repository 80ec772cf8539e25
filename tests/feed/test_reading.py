"""Threads, files, memory and faults."""

import gc
import os
import re
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import hookline as hl
from hookline.errors import DamagedFileError
from hookline.feed.threads import thread_pool
from tests.feed import stores
from tests.feed.stores import values


def resources():
    return threading.active_count(), psutil.Process().num_fds()


def test_no_thread_or_file_outlives_a_loop(store, order):
    gc.collect()
    before = resources()
    loader = hl.Loader(store, "x", 50, **order)
    for _ in loader:
        assert threading.active_count() > before[0]
        break
    assert resources() == before
    batches = iter(loader)
    next(batches)
    del batches
    assert resources() == before
    with pytest.raises(ZeroDivisionError):
        sum(len(batch) / 0 for batch in loader)
    gc.collect()
    assert resources() == before
    batches = iter(loader)
    list(batches)
    assert resources() == before


def test_python_exits_quietly_in_the_middle_of_an_epoch(store):
    program = (
        "import sys, torch, hookline as hl\n"
        "torch.kept = [iter(hl.Loader(sys.argv[1], 'x', 9, order=o)) for o in ('exact', 'blocked')]"
        "\nfor batches in torch.kept: next(batches)"
    )
    ended = subprocess.run([sys.executable, "-c", program, store.path], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_a_view_of_a_batch_is_never_overwritten(store, order):
    loader = hl.Loader(store, ["x", "token"], 50, **order)
    kept = [(b["x"][:2].numpy(), b["token"][:2]) for n, b in enumerate(loader) if n % 5 == 0]
    for batch in loader:
        batch["x"].zero_()
    assert all(torch.equal(torch.tensor(x), values(ids, 1024)) for x, ids in kept)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 5000)])
@pytest.mark.parametrize("midway", [False, True])
def test_a_read_error_reaches_the_consumer_with_the_shards_name(tmp_path, order, damage, midway):
    store = stores.write(tmp_path, 1000, width=1024, shard_rows=250)
    shard = store["x"].files[2]
    threads = threading.active_count()
    loader = hl.Loader(store, "x", 50, **order)
    batches = iter(loader)
    if midway:
        next(batches)
    damage(shard)
    with pytest.raises(DamagedFileError, match=re.escape(str(shard))):
        list(batches) + list(loader)  # the first epoch may have read that shard already
    assert threading.active_count() == threads


@pytest.mark.parametrize("cut", [1, 100_000])
@pytest.mark.parametrize(("batch", "shard_rows"), [(500, 250), (500, 50), (100, 50)])
def test_a_gather_notices_a_shard_cut_since_it_was_mapped(tmp_path, cut, batch, shard_rows):
    store = stores.write(tmp_path, 1000, width=1000, shard_rows=shard_rows)
    loader, shard = hl.Loader(store, "x", batch), store["x"].files[2]
    list(loader)
    os.truncate(shard, shard.stat().st_size - cut)
    with pytest.raises(DamagedFileError, match=shard.name):
        list(loader)


def test_the_blocked_order_stays_inside_its_budget(tmp_path):
    store = stores.write(tmp_path, 8192, width=1024, shard_rows=1024)
    budget = store["x"].nbytes // 4
    loader = hl.Loader(store, ["x", "token"], 64, memory_budget=budget)
    assert loader.order == "blocked"
    tracemalloc.start()  # which sees windows and batches, since NumPy allocates them
    rows = sum(len(batch["x"]) for batch in loader)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 8192
    assert budget / 3 < peak < budget
    assert not [area for area in psutil.Process().memory_maps() if str(tmp_path) in area.path]


@pytest.mark.parametrize("size", [{"batch_size": 16}, {"global_batch_size": 64}])
def test_a_rank_reads_little_more_than_its_own_rows(store, size):
    loader = hl.Loader(store, "x", rank=1, world_size=4, order="blocked", memory_budget=9e6, **size)
    before = psutil.Process().io_counters().read_chars
    given = sum(batch.nbytes for batch in loader)
    assert given <= psutil.Process().io_counters().read_chars - before < 1.5 * given


def test_it_works_in_inference_mode(store, order):
    with torch.inference_mode():
        assert sum(map(len, hl.Loader(store, "x", 50, **order))) == len(store)


def test_readers_start_no_openmp_team_and_leave_other_threads_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with thread_pool(1) as ours, ThreadPoolExecutor(1) as theirs:
            assert ours.submit(torch.get_num_threads).result() == 1
            assert theirs.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)

import ast
import multiprocessing
import os
import random
import resource
import signal
import time

import pytest
import torch

import hookline as hl
from hookline.errors import InputError, StateError, WriteError
from hookline.store import shard
from tests.collection import worker
from tests.processes import torchrun
from tests.stores import assert_same_rows, flip_a_bit


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert worker.collect(folder) == list(range(worker.BATCHES))
    return folder


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shard, "SHARD_BYTES", 3000)


def committed(folder):
    if not (folder / "manifest.json").exists():
        return set()
    return set(hl.open_store(folder, unfinished=True)["target"][:].tolist())


def stop_at(folder, number):
    with pytest.raises(ArithmeticError):
        worker.collect(folder, on_batch=worker.fail_at(number))


def assert_resumes(folder, unbroken):
    """The model runs on the missing batches, and on one stored one to compare with."""
    stored = committed(folder)
    assert worker.collect(folder) == sorted(stored)[:1] + sorted(
        set(range(worker.BATCHES)) - stored
    )
    assert_same_rows(folder, unbroken)
    hl.open_store(folder).verify()
    assert not list(folder.rglob("*tmp"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_real_kills_at_random_moments(tmp_path, unbroken, how):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.collection.worker", "hookline.collection"])
    generator, partial = random.Random(how), 0
    for attempt in range(8):
        folder = tmp_path / str(attempt)
        process = context.Process(target=worker.collect_slowly, args=(folder,))
        process.start()
        wanted = generator.randrange(worker.BATCHES // 2)
        while process.is_alive() and not (folder.exists() and len(committed(folder)) >= wanted):
            time.sleep(0.002)
        time.sleep(generator.random() / 100)
        if process.is_alive():
            os.kill(process.pid, how)
        process.join()
        partial += 0 < len(committed(folder)) < worker.BATCHES
        assert_resumes(folder, unbroken)
    assert partial


def test_a_full_disk_is_named_and_loses_no_committed_shard(tmp_path, unbroken):
    stop_at(tmp_path, 3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(WriteError, match=r"0000000003\.bin.*Free some disk space"):
            worker.collect(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert committed(tmp_path) == {0, 1, 2}
    assert_resumes(tmp_path, unbroken)


def test_int8_resumes_to_the_same_bytes(tmp_path):
    def batches():
        return [(x.repeat(1, 100, 1), y) for x, y in worker.make_batches(10)]

    worker.collect(tmp_path / "a", batches=batches(), dtype="int8")
    with pytest.raises(ArithmeticError):
        worker.collect(tmp_path / "b", batches=batches(), dtype="int8", on_batch=worker.fail_at(7))
    assert worker.collect(tmp_path / "b", batches=batches(), dtype="int8") == [0, 7, 8, 9]
    assert_same_rows(tmp_path / "a", tmp_path / "b")


def other_data():
    batches = list(worker.make_batches())
    batches[4][0][0, 1, 1] += 1
    return batches


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"batches": other_data()}, "the data has changed"),
        (lambda: {"batches": list(worker.make_batches(5))}, "the data has changed"),
        (lambda: {"model": worker.make_model(seed=1)}, "weights have changed"),
        (lambda: {"dtype": "fp16"}, "dtype was None and is now 'float16'"),
        (lambda: {"paths": ["0"]}, r"sites was \['0', '1'\] and is now \['0'\]"),
    ],
)
def test_a_change_is_refused_by_name(tmp_path, unbroken, finished, change, message):
    worker.collect(tmp_path) if finished else stop_at(tmp_path, 10)
    with pytest.raises(InputError, match=message):
        worker.collect(tmp_path, **change())
    assert_resumes(tmp_path, unbroken)


def test_more_data_is_not_taken_for_a_finished_store(unbroken):
    with pytest.raises(InputError, match="grown"):
        worker.collect(unbroken, batches=worker.make_batches(41))


def test_a_store_with_no_rows_yet_may_start_again_differently(tmp_path):
    batches = [(1e6 * x, y) for x, y in worker.make_batches(2)]
    with pytest.raises(InputError, match="bf16"):
        worker.collect(tmp_path, batches=batches, dtype="fp16")
    worker.collect(tmp_path, batches=batches, dtype="bf16")
    assert hl.open_store(tmp_path)["0"].dtype == torch.bfloat16


def test_a_second_collection_is_refused(tmp_path):
    with pytest.raises(StateError, match="Another writer"):
        worker.collect(tmp_path, on_batch=lambda _: worker.collect(tmp_path))


def test_only_damaged_shards_are_rebuilt(tmp_path, unbroken, small_shards):
    worker.collect(tmp_path)
    store = hl.open_store(tmp_path)
    flip_a_bit(store["1"].files[1])
    store["position"].files[-1].unlink()
    bad = [store._manifest.shards[1], store._manifest.shards[-1]]
    assert worker.collect(tmp_path) == [0, *(n for one in bad for n in range(one.start, one.stop))]
    assert_resumes(tmp_path, unbroken)


def test_three_ranks_write_the_rows_of_one(tmp_path, unbroken, small_shards):
    stop_at(tmp_path / "resumed", 30)
    (tmp_path / "resumed/records/0000000000.json").unlink()
    missing = sorted(set(range(worker.BATCHES)) - committed(tmp_path / "resumed"))
    compared = min(committed(tmp_path / "resumed"))
    job = torchrun(3, "-m", "tests.collection.worker", tmp_path)
    assert job.returncode == 0, job.stderr

    def outcomes(name):
        return [ast.literal_eval((tmp_path / f"{name}.{rank}").read_text()) for rank in range(3)]

    def ran(name):
        return sorted(number for share in outcomes(name) for number in share)

    for name in ("whole", "unsized", "ddp", "resumed"):
        assert_same_rows(tmp_path / name, unbroken)
    assert [len(share) for share in outcomes("whole")] == [14, 13, 13]
    assert ran("whole") == ran("unsized") == list(range(worker.BATCHES))
    assert ran("resumed") == sorted([compared, *missing])
    assert outcomes("one batch") == [[0], [], []]
    worker.collect(tmp_path / "int8 alone", dtype="int8")
    assert_same_rows(tmp_path / "int8", tmp_path / "int8 alone")
    assert all("do not shard the loader" in outcome for outcome in outcomes("sharded"))
    assert outcomes("failing") == ["a bad batch"] * 3
    assert_resumes(tmp_path / "failing", unbroken)

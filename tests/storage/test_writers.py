"""One writer at a time, and whole commits, in a bucket and on a cluster's file system."""

import errno
import fcntl
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hookline as hl
from hookline import _leases
from hookline._files import as_path, write_atomically
from hookline._locking import locked
from hookline._replacing import files_under
from hookline.errors import BucketError, StateError, WriteError
from hookline.store import shard
from tests.buckets import FAULTS
from tests.collection import worker
from tests.stores import assert_same_rows
from tests.training import planted

# A lease from a job on another host, which lasts for 0.2 s.
OF_A_DEAD_JOB = f"{'0' * 32}_7_0.2_elsewhere_1"


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture(autouse=True)
def _short_leases(monkeypatch):
    monkeypatch.setenv("HOOKLINE_LEASE_SECONDS", "3")
    monkeypatch.setattr(shard, "SHARD_SECONDS", 0)


@pytest.fixture(params=["bucket", "no flock"])
def folder(request, tmp_path, monkeypatch):
    """One that cannot be locked."""
    if request.param == "bucket":
        return as_path(f"{request.getfixturevalue('bucket')}/out")
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOSYS))
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def collect(folder, **options):
    return worker.collect(folder, batches=list(worker.make_batches(4)), paths=["1"], **options)


def train(store, out=None):
    options = {"out": out, "checkpoint_every": 2} if out else {}
    return hl.train_sae(store, latents=16, k=2, rows=50, batch_size=10, **options)


def take_over(folder):
    """What a writer on another host does once the lease has run out."""
    cell = _leases._cell_of(folder)
    assert cell.swap((cell.read() or [None, None])[1], OF_A_DEAD_JOB)
    cell.shut_out_others(OF_A_DEAD_JOB)


def test_of_writers_that_start_together_one_goes_on(folder):
    start, refusals = threading.Barrier(6), threading.Semaphore(0)

    def write(_):
        start.wait()
        try:
            with locked(folder):
                return all(refusals.acquire(timeout=20) for _ in range(5))
        except StateError as error:
            refusals.release()
            return "Another writer is using" in str(error) and "refused"

    with ThreadPoolExecutor(6) as pool:
        assert sorted(map(str, pool.map(write, range(6)))) == ["True", *["refused"] * 5]


def test_a_job_that_was_killed_on_another_host_is_resumed(folder, tmp_path):
    with pytest.raises(ArithmeticError):
        collect(folder, on_batch=worker.fail_at(2))
    take_over(folder)
    assert collect(folder)[-2:] == [2, 3]
    collect(tmp_path / "unbroken")
    assert_same_rows(folder, tmp_path / "unbroken")
    assert _leases._cell_of(folder).read() is None


def test_a_writer_that_has_been_replaced_commits_nothing_more(folder):
    with locked(folder):
        write_atomically(folder / "before", b"1")
        take_over(folder)
        with pytest.raises(StateError, match="has taken over"):
            write_atomically(folder / "after", b"2")
    assert [(folder / name).exists() for name in ("before", "after")] == [True, False]
    assert _leases._cell_of(folder).read()[0] == OF_A_DEAD_JOB


def test_a_commit_that_is_on_its_way_is_cancelled_by_the_next_writer(bucket, proxy):
    folder = as_path(bucket)

    def freeze_the_commit(request):
        if request.method == "POST" and "uploadId" in request.path:
            proxy.rule = lambda _: None
            take_over(folder)

    with locked(folder):
        proxy.rule = freeze_the_commit
        with pytest.raises(StateError, match="has taken over"):
            write_atomically(folder / "late", b"1")
    assert not (folder / "late").exists()


def test_a_server_that_ignores_conditions_is_refused(bucket, proxy):
    def forget_conditions(request):
        for name in ("if-match", "if-none-match"):
            request.headers.pop(name, None)

    proxy.rule = forget_conditions
    with pytest.raises(BucketError, match="does not honour conditional writes"):
        collect(bucket)
    assert not list(files_under(as_path(bucket)))


def test_faults_of_the_network_change_no_row_and_no_weight(bucket, proxy, tmp_path):
    collect(tmp_path)
    proxy.rates = dict.fromkeys(FAULTS, 0.025)
    collect(f"{bucket}/store")
    with planted.stopping_after(3):
        train(f"{bucket}/store", f"{bucket}/sae")
    planted.assert_same(train(f"{bucket}/store", f"{bucket}/sae"), train(tmp_path))
    assert set(proxy.faults) == set(FAULTS)
    proxy.rates = {}
    hl.open_store(f"{bucket}/store").verify()
    assert_same_rows(f"{bucket}/store", tmp_path)
    assert b"<Upload>" not in proxy.directly("GET", f"{bucket.removeprefix('s3:/')}?uploads")[2]


def test_an_outage_is_an_error_after_which_the_run_resumes(bucket, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("HOOKLINE_RETRY_SECONDS", "0.1")
    proxy.fail("busy", 10**6, lambda request: "0000000002" in request.path)
    with pytest.raises(BucketError, match=r"SlowDown.*run the same command again"):
        collect(bucket)
    assert len(hl.open_store(bucket, unfinished=True)) == 9
    proxy.reset()
    collect(bucket)
    collect(tmp_path)
    assert_same_rows(bucket, tmp_path)


@pytest.mark.parametrize("refusal", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_modes_or_flushed_folders(tmp_path, monkeypatch, refusal):
    collect(tmp_path / "usual")
    fsync = os.fsync

    def only_files(descriptor):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        (failing_with(errno.EINVAL) if is_folder else fsync)(descriptor)

    monkeypatch.setattr(os, "fsync", only_files)
    monkeypatch.setattr(fcntl, "flock", failing_with(refusal))
    monkeypatch.setattr(Path, "chmod", failing_with(errno.EPERM))
    collect(tmp_path / "store")
    assert_same_rows(tmp_path / "store", tmp_path / "usual")
    with planted.stopping_after(3):
        train(tmp_path / "store", tmp_path / "sae")
    take_over(tmp_path / "sae")
    train(tmp_path / "store", tmp_path / "sae").save(tmp_path / "copy")
    planted.assert_same(hl.load_coder(tmp_path / "copy"), train(tmp_path / "usual"))


def test_a_flush_that_fails_is_an_error_that_blames_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_with(errno.EIO))
    with pytest.raises(WriteError, match=r"Input/output error\. Check the disk"):
        collect(tmp_path)

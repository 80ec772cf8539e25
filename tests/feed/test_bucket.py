"""Reading a store from a bucket, through a network that misbehaves."""

import pickle
import re
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import hookline as hl
from hookline.errors import BucketError, DamagedFileError, InputError
from hookline.parallel import Communicator
from hookline.store import shard_folder
from tests.feed import stores
from tests.feed.stores import flat, ids_of, values
from tests.stores import upload

NAMES = ["x", "token"]
BLOCKED = {"order": "blocked", "memory_budget": 5_000_000}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """600 rows of 4 KiB in three shards: several windows of 16-row blocks, in blocked order."""
    return stores.write(tmp_path_factory.mktemp("local") / "store", 600, width=1024, shard_rows=200)


@pytest.fixture(scope="module")
def url(local, s3_server):
    return upload(local.path, s3_server.new_bucket(), s3_server)


@pytest.fixture
def remote(url, proxy):
    store = hl.open_store(url)
    proxy.reset()
    return store


def checked_ids(batches):
    batches = list(batches)
    assert all(torch.equal(batch["x"], values(batch["token"], 1024)) for batch in batches)
    return ids_of(batches)


def reads_of(proxy, folder):
    return [request for request in proxy.requests if f"/{folder}/" in request.path]


def test_a_bucket_gives_the_batches_that_a_disk_does(local, remote, order):
    ours, theirs = (
        hl.Loader(store, NAMES, 64, subset=store.split(0.2)[0], **order)
        for store in (remote, local)
    )
    assert checked_ids(ours) == ids_of(theirs)
    assert ours.state_dict() == theirs.state_dict()


def test_every_other_way_of_reading(local, remote):
    rows, picks = local["x"][:], [599, 3, 3, 200, 199, 450]
    assert torch.equal(remote["x"][150:450], rows[150:450])
    assert torch.equal(pickle.loads(pickle.dumps(remote))["x"][picks], rows[picks])
    assert remote["token"][picks].tolist() == picks
    whole = remote["x"].to_whole_memory(Communicator.alone(), "distributed")
    assert torch.equal(whole.get_local_tensor()[0], rows)
    arrays = hl.JaxIterator(hl.Loader(remote, "token", 300))
    assert sorted(np.concatenate([x for (x,) in arrays])) == list(range(600))
    remote.verify()


@pytest.mark.parametrize("fault", ["busy", "cut_request", "cut_reply", "flip_reply"])
@pytest.mark.parametrize("held_checksums", [1 << 20, 16])
def test_faults_of_the_network_cost_only_retries(
    url, proxy, monkeypatch, order, fault, held_checksums
):
    monkeypatch.setattr(shard_folder, "HELD_CHECKSUM_BYTES", held_checksums)
    store, seen = hl.open_store(url), set()

    def each_files_first(request):
        is_first = request.path not in seen
        seen.add(request.path)
        return fault if is_first else None

    proxy.rule = each_files_first
    loader = hl.Loader(store, "x", 50, subset=range(150, 250), **order)
    found = torch.cat(list(loader))
    assert torch.equal(found[found[:, 0].argsort()], values(torch.arange(150, 250), 1024))
    assert proxy.faults[fault] == 4  # Two shards, and the checksums of each.


@pytest.mark.parametrize("fault", ["busy", "cut_reply", "flip_reply"])
def test_a_fault_that_lasts_is_an_error_that_names_the_object(remote, proxy, monkeypatch, fault):
    monkeypatch.setenv("HOOKLINE_RETRY_SECONDS", "0.05")
    proxy.rule = lambda request: fault if "0-x/0000000001" in request.path else None
    with pytest.raises((BucketError, DamagedFileError), match=r"s3://.*0-x/0000000001\.bin"):
        list(hl.Loader(remote, "x", 50, **BLOCKED))


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_a_damaged_object_is_named(tmp_path, bucket, proxy, damage):
    file = stores.write(tmp_path, 20, shard_rows=10)["x"].files[1]
    store = hl.open_store(upload(tmp_path, bucket, proxy))
    name, content = str(store["x"].files[1]), file.read_bytes()
    body = {"flipped": b"\xff" + content[1:], "cut": content[:-1], "missing": b""}[damage]
    proxy.directly("PUT" if body else "DELETE", name.removeprefix("s3:/"), body)
    opening = [] if damage == "flipped" else [lambda: hl.open_store(store.path)]
    for use in (lambda: store["x"][:], lambda: list(hl.Loader(store)), store.verify, *opening):
        with pytest.raises(DamagedFileError, match=re.escape(name)):
            use()


def test_opening_lists_the_shards_and_a_split_reads_none(url, proxy):
    hl.open_store(url).split()
    assert not reads_of(proxy, "0-x") + reads_of(proxy, "2-document")


def test_the_exact_order_downloads_its_rows_once(remote, proxy):
    loader = hl.Loader(remote, NAMES, 50)
    first, second = checked_ids(loader), checked_ids(loader)
    assert first != second
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(600))
    assert len(reads_of(proxy, "0-x")) == 3
    with pytest.raises(InputError, match="exceed the memory budget"):
        hl.Loader(remote, "x", order="exact", memory_budget=1_000_000)


def test_a_rank_fetches_only_its_own_strips(remote, proxy):
    loader = hl.Loader(remote, "x", global_batch_size=60, rank=1, world_size=4, **BLOCKED)
    given = sum(batch.nbytes for batch in loader)
    assert given < proxy.bytes_sent < 1.01 * given


def test_blocks_are_fetched_side_by_side_and_ahead_of_need(remote, proxy):
    remote["x"][::200]  # The checksums are in memory from here on.
    waiting, most = [], []

    def count(request):
        waiting.append(request)
        most.append(len(waiting))
        time.sleep(0.05)
        waiting.pop()

    proxy.reset()
    proxy.rule = count
    loader = hl.Loader(remote, "x", 50, **BLOCKED)
    batches = iter(loader)
    two_windows = 2 * loader.state_dict()["window_steps"] * next(batches).nbytes
    deadline = time.monotonic() + 20
    while proxy.bytes_sent < two_windows and time.monotonic() < deadline:
        time.sleep(0.01)
    assert proxy.bytes_sent == two_windows < remote["x"].nbytes  # The second came unasked.
    assert max(most) > 1


def test_a_buckets_blocks_grow_with_the_window(local, remote, monkeypatch):
    monkeypatch.setattr("hookline.feed.budget._BLOCKS_FROM_A_BUCKET", 6)
    ours, theirs = (hl.Loader(store, NAMES, 64, order="blocked") for store in (remote, local))
    assert (ours.state_dict()["block_rows"], theirs.state_dict()["block_rows"]) == (100, 32)
    theirs.load_state_dict(ours.state_dict())
    assert checked_ids(ours) == ids_of(theirs)


@pytest.mark.filterwarnings("ignore:os.fork")  # JAX warns of any fork once it has started.
def test_forked_workers_read_a_bucket(local, remote):
    remote["token"][0]
    batches = DataLoader(hl.Loader(remote, "token", 100), batch_size=None, num_workers=2)
    assert torch.equal(torch.cat(list(batches)), torch.cat(list(hl.Loader(local, "token", 100))))


def test_training_and_evaluation_give_what_they_do_from_a_disk(local, remote):
    config = hl.SparseAutoencoderConfig(1024, 16, k=2)
    ours, theirs = (
        hl.train_sae(store, "x", config, rows=128, batch_size=64) for store in (remote, local)
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert hl.evaluate(ours, remote).fvu == hl.evaluate(theirs, local).fvu

import runpy
import socket
import subprocess
import sys
import threading
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch.utils.data import DataLoader, TensorDataset

import hookline as hl
from hookline.errors import InputError, MissingExtraError, StateError
from tests.feed import stores
from tests.feed.stores import flat, ids_of, values
from tests.processes import ROOT

BOTH = ["x", "token"]


def loaders(store, count=4, batch_size=50, policy="fill", **options):
    options |= {"world_size": count, "last_batch_policy": policy}
    return [hl.Loader(store, BOTH, batch_size, rank=rank, **options) for rank in range(count)]


def sharded(*spec, devices=None, shape=(4,), names=("data",)):
    mesh = Mesh(np.reshape(devices or jax.devices(), shape), names)
    return NamedSharding(mesh, PartitionSpec(*spec))


def test_one_pipeline_gives_the_loaders_batches_partial_included(store):
    iterator, reference = hl.JaxIterator(hl.Loader(store, BOTH, 500)), hl.Loader(store, BOTH, 500)
    assert (iterator.num_devices, iterator.batch_size, iterator.iterator_length) == (1, 500, 5)
    assert iterator.last_batch_policy is hl.LastBatchPolicy.PARTIAL
    for _ in range(2):
        steps = [iterator.next(), *iter(iterator)]
        assert len(steps) == len(iterator)
        assert [ids.tolist() for _, ids in steps] == ids_of(reference)
        for x, ids in steps:
            assert isinstance(x, jax.Array)
            assert np.array_equal(x, values(torch.tensor(ids.tolist()), 1024))
        assert list(iterator) == []
        iterator.reset()


@pytest.mark.parametrize(("policy", "steps"), [("fill", 11), ("drop", 10)])
def test_several_pipelines_feed_pmap(store, policy, steps):
    iterator = hl.JaxIterator(loaders(store, policy=policy))
    total = jax.pmap(lambda x: jax.lax.psum(x[:, 0].sum(), "p"), axis_name="p")
    found = []
    for x, ids in iterator:
        assert x.shape == (4, 50, 1024)
        assert [(s.device, s.index[0].start) for s in x.addressable_shards] == [
            (device, number) for number, device in enumerate(jax.devices())
        ]
        found.append(np.ravel(ids).tolist())
        assert np.asarray(total(x)).tolist() == [sum(found[-1]) / 4] * 4
    assert len(iterator) == len(found) == steps
    assert found == ids_of(hl.Loader(store, BOTH, 200, last_batch_policy=policy))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_sharding_is_honoured_and_rows_follow_its_mesh(store, count):
    devices = jax.devices()[::-1]
    sharding = sharded("data", None, devices=devices)
    x, ids = next(hl.JaxIterator(loaders(store, count, 200 // count), sharding))
    expected = next(iter(hl.Loader(store, BOTH, 200)))
    assert x.sharding == sharding
    assert np.array_equal(jax.jit(lambda x: x * 2, in_shardings=sharding)(x), expected["x"] * 2)
    on_device = {shard.device: shard.data.tolist() for shard in ids.addressable_shards}
    assert flat(on_device[device] for device in devices) == expected["token"].tolist()


@pytest.mark.parametrize("spec", [("a", "b"), (None, "a"), (("b", "a"),), ()])
def test_one_sharding_per_output(store, spec):
    grid = {"shape": (2, 2), "names": ("a", "b")}
    shardings = [sharded(*spec, **grid), sharded(**grid)]
    arrays = next(hl.JaxIterator(loaders(store), shardings))
    assert [array.sharding for array in arrays] == shardings
    for array, expected in zip(
        arrays, next(iter(hl.Loader(store, BOTH, 200))).values(), strict=True
    ):
        for shard in array.addressable_shards:
            assert np.array_equal(shard.data, expected[shard.index])


def test_bfloat16_arrives_bit_for_bit(store):
    x, ids = next(hl.JaxIterator(loaders(store, dtype=torch.bfloat16), sharded("data")))
    assert x.dtype == jnp.bfloat16
    expected = values(torch.tensor(ids.tolist()), 1024).bfloat16()
    assert np.array_equal(np.asarray(x).view(np.int16), expected.view(torch.int16))


class Reusing:
    """An unsized pipeline that writes every batch into one buffer, aligned as JAX likes it."""

    def __iter__(self):
        buffer = torch.empty(8, 64)
        for number in range(5):
            yield buffer.fill_(number)


@pytest.mark.parametrize(("count", "spread"), [(1, False), (4, False), (4, True)])
def test_a_reused_buffer_never_changes_earlier_batches(count, spread):
    iterator = hl.JaxIterator([Reusing()] * count, sharded("data") if spread else None)
    assert [np.unique(x).tolist() for (x,) in list(iterator)] == [[n] for n in range(5)]
    assert (iterator.batch_size, iterator.iterator_length) == (8, None)


def test_data_loaders_and_lists_of_batches_are_pipelines():
    data = TensorDataset(torch.randn(10, 3), torch.arange(10))
    iterator = hl.JaxIterator([DataLoader(data, 4, drop_last=True) for _ in range(2)])
    assert iterator.last_batch_policy is hl.LastBatchPolicy.DROP
    assert [y.tolist() for _, y in iterator] == [[[0, 1, 2, 3]] * 2, [[4, 5, 6, 7]] * 2]
    assert [x.shape for x, _ in hl.JaxIterator(DataLoader(data, 4))] == [(4, 3), (4, 3), (2, 3)]
    assert [len(step) for step in hl.JaxIterator([(np.ones(2), np.ones(2))] * 3)] == [2, 2, 2]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_state_loaded_before_the_first_step_gives_what_is_left(store, wrapped):
    loader, saved = (hl.Loader(store, BOTH, 500) for _ in range(2))
    batches = iter(saved)
    list(islice(batches, 2))
    iterator = hl.JaxIterator(DataLoader(loader, batch_size=None) if wrapped else loader)
    loader.load_state_dict(saved.state_dict())
    iterator.reset()
    assert len(iterator) == 3
    assert [ids.tolist() for _, ids in iterator] == ids_of(batches)
    assert len(iterator) == 3
    iterator.reset()
    assert len(iterator) == 5


def test_set_epoch_chooses_the_epoch_and_a_state_follows_reset(store):
    loader, reference = (hl.Loader(store, BOTH, 500) for _ in range(2))
    iterator = hl.JaxIterator(loader)
    for epoch in (0, 1, 7):
        loader.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert [next(iterator)[1].tolist() for _ in range(len(iterator))] == ids_of(reference)
        iterator.reset()
        assert loader.state_dict() == reference.state_dict()


def test_values_that_narrowing_would_change_are_errors():
    iterator = hl.JaxIterator(hl.Loader(torch.tensor([1, 2**31])))
    with pytest.raises(InputError, match=r"2147483648.*jax_enable_x64"):
        next(iterator)
    with pytest.raises(StateError, match="reset"):
        next(iterator)
    iterator.reset()
    with jax.enable_x64():
        assert sorted(next(iterator)[0].tolist()) == [1, 2**31]
    with pytest.raises(InputError, match="float64"):
        next(hl.JaxIterator([np.array([1e300])]))


def test_what_cannot_be_fed_is_refused(store):
    rows, data = np.zeros((4, 2), np.float32), torch.zeros(10)
    for pipelines, sharding, message in [
        (loaders(store, policy="partial"), None, "PARTIAL.*FILL.*DROP"),
        (hl.Loader(store), sharded("data"), "PARTIAL.*FILL.*DROP"),
        ([DataLoader(data, 4)] * 2, None, "PARTIAL.*FILL.*DROP"),
        ([[rows, rows[:2]]] * 2, None, "FILL.*DROP"),
        ([[rows], [rows, rows]], None, "lengths differ"),
        ([[rows], [rows[:, :1]]], None, "outputs differ"),
        (loaders(store)[:1] * 2, None, "same Loader"),
        (loaders(store, 5), None, "5 pipelines"),
        (loaders(store, 1, 7), sharded("data"), "cannot be laid out"),
        (
            loaders(store),
            sharded("data", "more", shape=(2, 2), names=("data", "more")),
            "per output",
        ),
        (loaders(store), [sharded("data")], "1 shardings for 2 outputs"),
        (loaders(store), "data", "NamedSharding"),
        (iter([rows]), None, "again for each epoch"),
        ([{"text": np.array(["a"])}], None, "numeric"),
        ([], None, "empty"),
    ]:
        with pytest.raises(InputError, match=message):
            list(hl.JaxIterator(pipelines, sharding))


def test_without_jax_the_error_names_the_extra(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(MissingExtraError, match=r"\[jax\]"):
        hl.JaxIterator(hl.Loader(store))


def test_deleting_the_iterator_ends_its_threads(store):
    before = set(threading.enumerate())
    iterator = hl.JaxIterator(loaders(store))
    next(iterator)
    assert set(threading.enumerate()) - before
    del iterator
    assert not set(threading.enumerate()) - before


def test_peeking_does_not_move_on(store):
    iterator = hl.PeekableJaxIterator(hl.Loader(store, BOTH, 1000))
    specs = [(spec.shape, spec.dtype) for spec in iterator.element_spec]
    assert specs == [((1000, 1024), jnp.float32), ((1000,), jnp.int32)]
    assert iterator.peek() is iterator.peek_async().result() is next(iterator)
    future = iterator.peek_async()
    assert iterator.next() is future.result()
    assert len(list(iterator)) == 1
    with pytest.raises(StopIteration):
        iterator.peek()
    with pytest.raises(StopIteration):
        iterator.peek_async().result()
    iterator.reset()
    iterator.peek_async()
    iterator.reset()
    assert len(list(iterator)) == 3


def test_two_processes_each_feed_their_own_devices(tmp_path):
    stores.write(tmp_path, 101)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.feed.on_jax_processes", tmp_path, str(port)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    jobs = [subprocess.Popen([*command, number], cwd=ROOT, **streams) for number in "01"]
    try:
        outputs = [job.communicate(timeout=180)[0] for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    assert [job.returncode for job in jobs] == [0, 0], "\n".join(outputs)
    assert all("fed 3 layouts" in output for output in outputs)


def test_the_example_trains_a_probe(tmp_path, monkeypatch, capsys):
    target = torch.randint(3, (1500,))
    x = 50 + torch.randn(1500, 16) + 2 * torch.randn(3, 16)[target]
    with hl.StoreWriter(tmp_path, "fp16") as writer:
        writer.append({"x": x, "target": target, "document": torch.arange(1500) // 10})
    monkeypatch.setattr(sys, "argv", ["jax_probe.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "jax_probe.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.95

"""Batches for a device. Without a GPU, the CPU and the meta device take the GPU's path."""

import copy
from contextlib import contextmanager
from itertools import islice

import pytest
import torch

import hookline as hl
from hookline.errors import InputError
from hookline.feed import delivery, links
from hookline.feed import loader as loader_module
from hookline.parallel import Communicator, choose_device
from tests.feed import stores

BOTH = ["x", "token"]
ABOUT_A_SECOND = 2 * 10**9  # in a GPU's clock cycles


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    def as_for_a_gpu(table, device):
        return (delivery.DeviceDelivery if device else delivery.HostDelivery)(table, device)

    if request.param == "cpu":
        monkeypatch.setattr(loader_module, "_delivery", as_for_a_gpu)
    return request.param


@pytest.fixture(params=[None, "device"], ids=["sent", "kept"])
def memory(request):
    return request.param


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Stores of 150 rows of 7 values, so that no row is a whole number of 8-byte words."""
    root = tmp_path_factory.mktemp("small")
    kinds = {"fp32": "fp32", "fp16": "fp16", "bf16": "bf16", "int8": "int8", "int8 too": "int8"}
    return {
        name: stores.write(root / name, 150, first=150 * number, width=7, dtype=dtype)
        for number, (name, dtype) in enumerate(kinds.items())
    }


def assert_same(found, expected, device, rtol=0):
    found, expected = list(found), list(expected)
    assert expected
    assert {values.device.type for batch in found for values in batch.values()} == {device}
    torch.testing.assert_close(found, expected, rtol=rtol, atol=100 * rtol, check_device=False)


def test_the_order_state_and_batches_are_those_of_the_host(store, order, device, memory):
    options = {"subset": store.split(0.2)[0], **order}
    options |= {"global_batch_size": 50, "rank": 1, "world_size": 3}
    plain = hl.Loader(store, BOTH, **options)
    loader = hl.Loader(store, BOTH, device=device, memory=memory, **options)
    assert_same(loader, plain, device)
    assert_same(islice(loader, 7), islice(rest := iter(plain), 7), device)
    assert loader.state_dict() == plain.state_dict()
    loader.load_state_dict(plain.state_dict())
    with torch.inference_mode():
        assert_same(copy.deepcopy(loader), rest, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("order", ["exact", "blocked"])
@pytest.mark.parametrize(
    "names", ["fp32", "fp16", "bf16", "int8", "fp16,fp16", "int8,int8 too", "bf16,int8,fp32"]
)
def test_every_stored_dtype_is_decoded_as_on_the_host(small, names, order, dtype, device, memory):
    chosen = [small[name] for name in names.split(",")]
    options = {"batch_size": 149, "dtype": dtype, "order": order}
    loader = hl.Loader(chosen, BOTH, device=device, memory=memory, **options)
    # A GPU may fuse int8's multiplication and addition where the CPU rounds twice.
    rtol = 1e-6 if device == "cuda" and "int8" in names else 0
    assert_same(loader, hl.Loader(chosen, BOTH, **options), device, rtol)


@pytest.mark.parametrize("start_there", [False, True])
def test_tensors_of_any_kind_arrive(device, memory, start_there):
    tensors = {
        "strided": torch.randn(3, 2, 21).half().permute(2, 1, 0),
        "mask": torch.rand(21) < 0.5,
        "nothing": torch.ones(21, 0),
        "trained": torch.randn(21, 1, requires_grad=True),
    }
    given = {name: t.to(device) for name, t in tensors.items()} if start_there else tensors
    # Rank 1's last batch is empty.
    options = {"batch_size": 5, "rank": 1, "world_size": 2, "dtype": torch.float32}
    loader = hl.Loader(given, device=device, memory=memory, **options)
    assert_same(loader, hl.Loader(tensors, **options), device)


@pytest.mark.parametrize("name", ["bf16", "int8"])
def test_rows_in_whole_memory_arrive(small, name, device):
    whole = small[name]["x"].to_whole_memory(Communicator.alone(), "continuous")
    expected = list(hl.Loader(small[name], BOTH, 40))
    for rows in (whole, whole.get_global_tensor()[0].to(device)):
        loader = hl.Loader(small[name], BOTH, 40, device=device, memory={"x": rows})
        assert_same(loader, expected, device, rtol=1e-6)


def test_a_value_that_overflows_is_still_an_error(device, memory):
    big = {"big": torch.tensor([1.0, -8e5])}
    with pytest.raises(InputError, match=r"'big' holds -8e\+05"):
        list(hl.Loader(big, dtype=torch.float16, device=device, memory=memory))


@pytest.mark.parametrize(("name", "row_bytes"), [("fp16", 14), ("int8", 7 + 4)])
def test_rows_travel_and_are_kept_as_stored(small, name, row_bytes, device, monkeypatch):
    loader = hl.Loader(small[name], "x", 50, dtype=torch.float32, device=device, subset=range(100))
    link, sent = links.link_to(choose_device(device)), []
    send = link.send
    monkeypatch.setattr(link, "send", lambda buffer: sent.append(buffer.nbytes) or send(buffer))
    list(loader)
    assert sum(sent) == loader.device_bytes == 100 * row_bytes
    monkeypatch.setattr(delivery, "_LOADED_AT_ONCE", 100)
    loader.keep_on_device()
    sent.clear()
    assert len(torch.cat(list(loader)).unique(dim=0)) == 100
    assert sum(sent) == 100 * torch.int64.itemsize


def test_rows_that_cannot_be_kept_are_refused(store, monkeypatch):
    spread = store["x"].to_whole_memory(Communicator.alone(), "distributed")
    with pytest.raises(InputError, match="spread over the ranks"):
        hl.Loader(spread, device="cpu", memory="device")
    monkeypatch.setattr(delivery, "available_memory", lambda device: 5_000_000)
    with pytest.raises(InputError, match=r"needs 8\.2 MB, and 5\.0 MB is free"):
        hl.Loader(store, "x", device="cpu", memory="device")


def every_path(small, device, memory):
    options = {"batch_size": 40, "dtype": torch.float32, "device": device, "memory": memory}
    return [
        hl.Loader(small["fp16"], BOTH, **options),
        hl.Loader(small["int8"], BOTH, order="blocked", **options),
        hl.Loader(list(small.values()), BOTH, **options),
        hl.Loader(small["fp32"], BOTH, **options | {"dtype": torch.float16}),
        hl.Loader({"x": torch.ones(150, 7, dtype=torch.float16, device=device)}, **options),
    ]


def test_no_value_is_read_back_from_the_device(small, memory, monkeypatch):
    """A meta tensor has no values, so reading one raises."""
    monkeypatch.setattr(loader_module, "choose_device", torch.device)
    monkeypatch.setattr(loader_module, "_delivery", delivery.DeviceDelivery)
    for loader in every_path(small, "meta", memory):
        assert [batch["x"].is_meta for batch in loader] == [True] * len(loader)


@contextmanager
def waiting_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_synchronises(small, memory):
    loaders = every_path(small, "cuda", memory)
    with waiting_is_an_error():
        rows = [sum(len(batch["x"]) for batch in loader) for loader in loaders]
    assert rows == [150, 150, 750, 150, 150]


@pytest.mark.gpu
def test_the_host_runs_an_epoch_ahead_of_a_busy_device(store, memory):
    loader = hl.Loader(store, "x", 50, dtype=torch.float64, device="cuda", memory=memory)
    for _ in range(2):  # The first epoch loads kernels and takes memory from the driver.
        torch.cuda.synchronize()
        torch.cuda._sleep(ABOUT_A_SECOND)
        slept = torch.cuda.current_stream().record_event()
        for _ in loader:
            pass
        ahead = not slept.query()
    assert ahead


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["consumer", "copies"])
def test_no_buffer_is_reused_while_the_device_lags(store, order, memory, slow):
    loader = hl.Loader(store, BOTH, 50, device="cuda", memory=memory, **order)
    consumer = torch.cuda.Stream()
    lagging = consumer if slow == "consumer" else links.link_to(loader._device)._stream
    seen = []
    with torch.cuda.stream(consumer):
        for batch in loader:
            with torch.cuda.stream(lagging):
                torch.cuda._sleep(ABOUT_A_SECOND // 200)
            seen.append({name: values.clone() for name, values in batch.items()})
    torch.cuda.synchronize()
    assert_same(seen, hl.Loader(store, BOTH, 50, **order), "cuda")


@pytest.mark.gpu
def test_a_graph_is_captured_while_the_loader_reads_ahead(store):
    batches = iter(hl.Loader(store, "x", 50, shuffle=False, device="cuda"))
    rows, graph = next(batches).clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = rows * 2
    rows.copy_(next(batches))
    graph.replay()
    assert torch.equal(doubled.cpu(), store["x"][50:100] * 2)

"""Models inside DataParallel, DistributedDataParallel, torch.compile and TorchScript."""

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import hookline as hl
from hookline.errors import InputError, StateError
from tests.hooks.models import MLP, ThreadedDataParallel, leftovers, runs_twice


@pytest.mark.parametrize("rows", [1, 2, 8])
@pytest.mark.parametrize("prefix", ["", "0."])
def test_replicas_come_back_whole_and_in_order(rows, prefix):
    plain, x = runs_twice(), torch.randn(rows, 4)
    sites = ["shared@0", "shared:input@1", "middle", "middle:grad_output"]
    with hl.edit(plain, {"middle": torch.sin}), hl.capture(plain, sites) as expected:
        plain(x).square().sum().backward()
    model = ThreadedDataParallel(plain)
    model = nn.Sequential(model) if prefix else model
    sites = [prefix + site for site in sites]
    with hl.edit(model, {sites[2]: torch.sin}), hl.capture(model, sites) as cache:
        model(torch.randn(5, 4))
        model(x).square().sum().backward()
    assert_close(list(cache.values()), list(expected.values()))
    with hl.capture(model, sites[0], stop=True) as cache, hl.Interceptor(model, sites[:1]) as spy:
        model(x)
        assert_close([cache[sites[0]], spy.outputs[sites[0]]], [expected["shared@0"]] * 2)
    assert not leftovers(model)


def test_one_replicas_share_is_never_passed_off_as_the_batch():
    plain, x = MLP(), torch.randn(6, 4)
    model = ThreadedDataParallel(plain)
    with pytest.raises(StateError, match="Hook the DataParallel"), hl.capture(plain, "relu"):
        model(x)
    with hl.HookingContextFactory().prepare(model) as hooked:
        hooked.get(TensorDict(), "relu")
        with pytest.raises(StateError, match="joins the shares"):
            hooked(x)


@pytest.mark.gpu
def test_real_data_parallel():
    plain, x = MLP().cuda(), torch.randn(9, 4).cuda()
    model = nn.DataParallel(plain, device_ids=[0, torch.cuda.device_count() - 1])
    with hl.capture(model, "linear1") as cache:
        model(x)
    assert_close(cache["linear1"], plain.linear1(x))


def test_ddp_goes_on_training_after_a_cut(tmp_path, monkeypatch):
    if dist.is_initialized():
        pytest.skip("another test left a process group behind")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        plain, x = MLP(), torch.randn(3, 4)
        model = nn.parallel.DistributedDataParallel(plain)
        with hl.capture(model, ["linear1", "module.linear1"], stop=True) as cache:
            model(x + 1)
            with torch.no_grad():
                assert model(x) is None
            assert_close(list(cache.values()), [plain.linear1(x)] * 2)
            plain(-x)
            assert_close(cache["linear1"], plain.linear1(-x))
        for _ in range(2):
            model(x).sum().backward()
        assert plain.linear3.bias.grad.tolist() == [6, 6]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("how", ["wrapper", "unseen wrapper", "in place", "forward", "child"])
def test_a_model_that_was_compiled_and_run_before_it_was_hooked(how):
    torch.compiler.reset()
    graph_runs = []

    def backend(graph, inputs):
        return lambda *args: (graph_runs.append(1), graph(*args))[1]

    plain, x = MLP(), torch.randn(3, 4)
    model = called = plain
    hidden, out, site = plain.linear1(x), plain(x), "linear1"
    zeroed = plain.linear3(plain.linear2(torch.zeros(3, 6)))
    if how == "in place":
        plain.compile(backend=backend)
    elif how == "forward":
        plain.forward = torch.compile(plain.forward, backend=backend)
    elif how == "child":
        model = called = nn.Sequential(torch.compile(plain, backend=backend))
        site = "0.linear1"
    else:
        called = torch.compile(plain, backend=backend)
        model = called if how == "wrapper" else plain
    called(x)
    with hl.capture(model, site, stop=True) as cache:
        called(x + 1)
        called(x)
    assert_close(cache[site], hidden)
    with hl.edit(model, {site: torch.zeros_like}):
        assert_close(called(x), zeroed)
    with hl.Interceptor(called, [site]) as spy:
        spy(x)
        assert_close(spy.outputs[site], hidden)
    hooked = hl.HookingContextFactory().prepare(called, return_context=False)
    with hooked.run(TensorDict(input=x)) as run:
        proxy = run.get(site)
    hooked.restore()
    assert_close(proxy.resolve(), hidden)
    assert_close(called(x), out)
    assert len(graph_runs) == 2  # compiled before the hooks, and again after them


def test_compiling_an_interceptor():
    plain, x = MLP(), torch.randn(3, 4)
    spy = hl.Interceptor(plain, ["linear1"])
    torch.compile(spy, backend="eager")(x)
    seen = spy.outputs["linear1"]
    assert_close(seen, spy.reduce().linear1(x))


def test_torchscript_is_refused():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Tanh())))
    with pytest.raises(InputError, match="TorchScript"), hl.capture(model, "0.0"):
        pass

"""The same programs on pytorch_probing and on Hookline, then what only Hookline gets right."""

import copy
import pickle

import pytest
import pytorch_probing
import torch
from torch import nn
from torch.testing import assert_close

import hookline as hl
from hookline.compat.tdhook import HookFactory
from tests.hooks.models import MLP, Lambda, branches, leftovers, runs_twice


@pytest.fixture(params=[pytorch_probing, hl], ids=["pytorch_probing", "hookline"])
def lib(request):
    return request.param


def test_interceptor(lib):
    model, x = MLP(), torch.randn(3, 4)
    out, hidden = model(x), model.linear1(x)
    model.note = "the model's"
    with lib.Interceptor(model, ["linear1", "relu"]) as spy:
        assert spy.outputs == {"linear1": None, "relu": None}
        spy(x + 1)
        assert_close(spy(x), out)
        assert_close(spy.outputs, {"linear1": hidden, "relu": hidden.relu()})
        assert not spy.outputs["relu"].requires_grad
        spy.interceptor_clear()
        assert spy.outputs == {"linear1": None, "relu": None}
        model(x)
        assert_close(spy.outputs["linear1"], hidden)
        assert spy.note == "the model's"
        spy.note = "changed"
        spy.eval()
        assert (model.note, model.training) == ("changed", False)
    assert not leftovers(model)
    assert type(model.linear1) is nn.Linear


def test_reduce_and_unknown_paths(lib):
    model = MLP()
    with pytest.raises(ValueError, match="nowhere"):
        lib.Interceptor(model, ["linear1", "nowhere"])
    assert lib.Interceptor(model, ["linear1"]).reduce() is model
    assert not leftovers(model)


def test_tuples_repeats_and_attached_outputs(lib):
    model, x = runs_twice(), torch.randn(3, 4)
    spy = lib.Interceptor(model, ["shared"], detach=False)
    out = spy(x)
    assert_close(spy.outputs["shared"], out)
    assert spy.outputs["shared"].requires_grad
    spy = lib.Interceptor(nn.Sequential(Lambda(lambda m, x: (x, -x))), ["0"])
    assert isinstance(spy(x), tuple)
    assert isinstance(spy.outputs["0"], list)
    assert_close(spy.outputs["0"], [x, -x])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_work_alone(lib, clone):
    x = torch.randn(3, 4)
    prober = lib.Prober(MLP(), {"linear1": nn.Linear(6, 1)})
    expected = prober(x)
    twin = clone(prober)
    assert twin.outputs is None
    prober.probes_clear()
    assert_close(twin(x), expected)
    assert prober.outputs is None
    assert not leftovers(twin.reduce())


def test_prober(lib):
    model, x, probe = MLP(), torch.randn(3, 4), nn.Linear(6, 1)
    out, hidden = model(x), model.linear1(x)
    both = lib.ParallelModuleDict({"probe": probe, "sign": nn.Tanh()})
    prober = lib.Prober(model, {"linear1": both, "relu": None})
    assert prober.outputs is None
    result, probed = prober(x)
    expected = {"linear1": {"probe": probe(hidden), "sign": hidden.tanh()}, "relu": hidden.relu()}
    assert_close([result, probed, prober.outputs], [out, expected, expected])
    probed["linear1"]["probe"].sum().backward()
    assert [p for p in prober.parameters() if p.grad is not None] == list(probe.parameters())
    quiet = lib.Prober(prober.reduce(), {"relu": None}, return_in_forward=False)
    assert_close([quiet(x), quiet.outputs["relu"]], [out, hidden.relu()])


def test_the_models_gradients_and_keys_are_untouched():
    model, x = nn.Sequential(MLP(), nn.BatchNorm1d(2)), torch.randn(3, 4)
    keys = list(model.state_dict())
    spy = hl.Interceptor(model, ["0", "0.linear2"])
    spy(x).square().sum().backward()
    assert model[0].linear1.weight.grad.any()
    assert list(model.state_dict()) == list(spy.state_dict()) == keys
    other = nn.Sequential(MLP(), nn.BatchNorm1d(2))
    spy.load_state_dict(other.state_dict())
    assert_close(model.state_dict(), other.state_dict())


def test_probes_on_dotted_paths_globs_and_dicts_save_and_load():
    def build():
        model = nn.Sequential(MLP(), Lambda(lambda m, x: {"y": x}))
        return hl.Prober(model, {"0.relu": nn.Linear(6, 1), "0.linear?": None, "1": None})

    first, second, x = build(), build(), torch.randn(3, 4)
    outer = nn.ModuleList([second])
    outer.load_state_dict(nn.ModuleList([first]).state_dict())
    result, probed = second(x)
    assert list(probed) == ["0.relu", "0.linear1", "0.linear2", "0.linear3", "1"]
    assert_close([probed, probed["1"]], [first(x)[1], result])


def test_a_skipped_path_never_shows_an_old_value():
    spy, x = hl.Interceptor(branches(), ["a"]), torch.ones(1)
    spy(x)
    spy(x, left=False)
    assert spy.outputs == {"a": None}
    with pytest.raises(ValueError, match="did not run"):
        hl.Prober(spy.reduce(), {"a": None})(x, left=False)
    with pytest.warns(hl.HooklineWarning, match="reduced"):
        spy(x)
    assert spy.outputs is None


def test_a_reading_hook_sees_the_output_and_changes_nothing():
    model, x, seen = nn.Linear(2, 3), torch.randn(4, 2), []
    expected = model(x)
    hook = HookFactory.make_reading_hook(callback=lambda output, **_: seen.append(output) or 0)
    with hl.register_hook_to_module(model, hook, "fwd"):
        assert torch.equal(model(x), expected)
    torch.testing.assert_close(seen, [expected])

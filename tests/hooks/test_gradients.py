import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookline as hl
from hookline.errors import InputError, StateError
from tests.hooks.models import MLP, Lambda, runs_twice, tiny_gpt2


def gradients(model):
    found = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return found


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4)])  # on three axes, Linear returns a view
@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_around_an_in_place_relu(shape, frozen):
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 2))
    x = torch.randn(shape, requires_grad=True)
    hidden = model[0](x)
    active = hidden.relu()
    loss = model[2](active).square().sum()
    dx, dhidden, dactive, *dweights = torch.autograd.grad(
        loss, [x, hidden, active, *model.parameters()]
    )
    model.requires_grad_(not frozen)
    sites = ["0:grad_input", "0:grad_output", "1:grad_input", "1:grad_output", "0"]
    with hl.capture(model, sites) as cache:
        model(x.detach()).square().sum().backward()
    assert_close(list(cache.values()), [dx, dhidden, dhidden, dactive, hidden])
    assert_close(gradients(model), [None] * 4 if frozen else dweights)


def test_a_module_that_works_only_by_changing_its_input_still_does():
    model = Lambda(lambda m, x: (m.relu(y := x * 1), y)[1], relu=nn.ReLU(inplace=True))
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    with hl.capture(model, "relu:grad_input") as a, hl.capture(model, "relu:grad_input") as b:
        out = model(x)
        out.sum().backward()
    assert out.tolist() == [0, 2]
    assert a["relu:grad_input"].tolist() == b["relu:grad_input"].tolist() == [0, 1]


def test_a_gradient_leaves_out_the_residual_path():
    model = Lambda(lambda m, x: x + 3 * m.branch(input=x), branch=nn.Identity())
    x = torch.ones(1, requires_grad=True)
    with hl.capture(model, ["branch:grad_input", "branch:grad_output"]) as cache:
        model(x).backward()
    assert [*cache.values(), x.grad] == [3, 3, 4]
    x.grad = None
    with hl.edit(model, {"branch:grad_output": torch.zero_}):
        model(x).backward()
    assert x.grad == 1


def test_gradients_follow_their_own_call_and_the_latest_pass():
    model, x = runs_twice(), torch.randn(3, 4)
    first = model.shared(x)
    (expected,) = torch.autograd.grad(model.shared(first.tanh()).sum(), first)
    with hl.capture(model, ["shared:grad_output@0", "shared:grad_output@1"]) as cache:
        earlier = model(x + 1)
        model(x).sum().backward()
        (5 * earlier).sum().backward()
    assert_close(list(cache.values()), [expected, torch.ones(3, 4)])


def test_the_gradient_of_a_model_output_field():
    model, ids = tiny_gpt2(), torch.randint(20, (2, 5))
    with hl.capture(model, ":grad_output.logits") as cache:
        model(ids).logits.sum().backward()
    assert_close(cache[":grad_output.logits"], torch.ones(2, 5, 20))


def test_checkpointing_is_not_a_second_call():
    inner, x = MLP(), torch.randn(3, 4)
    saving = Lambda(lambda m, x: checkpoint(m.net, x, use_reentrant=False), net=inner)
    results = []
    for model in (saving, nn.ModuleDict({"net": inner})):
        sites = ["net.linear1", "net.linear1:grad_output"]
        with hl.capture(model, sites) as cache, hl.edit(model, {"net.relu": torch.sin}):
            (model if model is saving else inner)(x).sum().backward()
        results.append([dict(cache), gradients(inner)])
    assert_close(*results)
    with pytest.raises(StateError, match="checkpointing"):  # noqa: SIM117
        with hl.edit(saving, {"net.relu@0": torch.sin}):
            saving(x).sum().backward()


def test_a_gradient_hook_ends_with_its_block():
    model, x = MLP(), torch.randn(3, 4)
    with hl.edit(model, {"linear2:grad_output": torch.zeros_like}):
        model(x).sum().backward()
        later = model(x)
    assert not model.linear2.bias.grad.any()
    later.sum().backward()
    assert model.linear2.bias.grad.all()


def test_gradients_that_cannot_come():
    model, x, site = MLP(), torch.randn(3, 4), "relu:grad_output"
    with pytest.raises(InputError, match="backward"), hl.capture(model, site):
        model(x)
    with pytest.raises(StateError, match="no_grad"), hl.capture(model, site), torch.no_grad():
        model(x)
    with pytest.raises(InputError, match="stop=True"), hl.capture(model, site, stop=True):
        pass
    model = nn.Embedding(3, 2)
    with pytest.raises(InputError, match="int64"), hl.capture(model, ":grad_input"):
        model(torch.tensor([1]))

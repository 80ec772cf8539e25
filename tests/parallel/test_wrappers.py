import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from hookline.parallel import (
    DataParallelWithModelAttributes,
    DistributedDataParallelWithModelAttributes,
    finalize,
    unwrap,
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(n_learned_features=3)
        self.layer = nn.Linear(2, 3)

    def forward(self, x):
        return self.layer(x)

    def width(self):
        return self.layer.out_features


@pytest.fixture(autouse=True)
def _leave_no_process_group_behind(comm):
    yield
    if comm.get_size() == 1:
        finalize()


@pytest.fixture(
    params=[DataParallelWithModelAttributes, DistributedDataParallelWithModelAttributes]
)
def wrap(request):
    return request.param[Model]


def test_attributes_and_methods_come_from_the_model(wrap):
    wrapped = wrap(Model())
    assert wrapped.config.n_learned_features == wrapped.width() == 3
    assert wrapped.layer is wrapped.module.layer
    with pytest.raises(AttributeError, match="'Model' object has no attribute 'absent'"):
        _ = wrapped.absent


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_copies_are_working_wrappers(wrap, duplicate):
    wrapped = wrap(Model())
    twin, x = duplicate(wrapped), torch.ones(4, 2)
    assert type(twin) is type(wrapped)
    assert twin.width() == 3
    twin(x).sum().backward()
    assert twin.layer.bias.grad.tolist() == [4, 4, 4]
    assert torch.equal(twin(x), wrapped.module(x.to(twin.layer.bias.device)))


def test_saved_weights_have_the_models_own_keys(wrap):
    for outer in (lambda model: model, lambda model: nn.ModuleDict({"inner": model})):
        plain, wrapped = outer(Model()), outer(wrap(Model()))
        assert list(wrapped.state_dict()) == list(plain.state_dict())
        wrapped.load_state_dict(plain.state_dict())
        torch.testing.assert_close(wrapped.state_dict(), plain.state_dict(), check_device=False)


def test_weights_saved_by_a_plain_wrapper_load(wrap):
    old, wrapped = nn.DataParallel(Model()), wrap(Model())
    wrapped.load_state_dict(old.state_dict())
    assert torch.equal(wrapped.layer.weight.cpu(), old.module.layer.weight.cpu())


def test_a_model_may_have_a_child_called_module():
    plain, model = (nn.ModuleDict({"module": Model()}) for _ in range(2))
    DataParallelWithModelAttributes(model).load_state_dict(plain.state_dict())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)


def test_ddp_gradients_equal_those_of_one_process(comm):
    plain, batch = Model(), torch.rand(12, 2)
    wrapped = DistributedDataParallelWithModelAttributes(copy.deepcopy(plain))
    plain(batch).square().mean().backward()
    wrapped(batch.chunk(comm.get_size())[comm.get_rank()]).square().mean().backward()
    torch.testing.assert_close(wrapped.layer.weight.grad, plain.layer.weight.grad)


def test_unwrap_sees_through_stacked_wrappers(wrap):
    model = Model()
    wrapped = wrap(torch.compile(nn.DataParallel(model), backend="eager"))
    assert unwrap(wrapped) is unwrap(model) is model
    assert list(wrapped.state_dict()) == ["layer.weight", "layer.bias"]

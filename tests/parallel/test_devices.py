import pytest
import torch

from hookline.errors import InputError
from hookline.parallel import choose_device


def test_the_default_is_a_device_that_works():
    assert torch.ones(1, device=choose_device(None)).device == choose_device(None)
    assert choose_device("cpu") == choose_device(torch.device("cpu:0")) == torch.device("cpu")


@pytest.mark.parametrize("name", ["gpu", "", "cuda:99", "meta"])
def test_an_absent_device_is_refused(name):
    with pytest.raises(InputError, match=r"Use cpu|Choose one"):
        choose_device(name)


@pytest.mark.gpu
def test_each_rank_gets_its_own_gpu(monkeypatch):
    last = torch.cuda.device_count() - 1
    monkeypatch.setenv("LOCAL_RANK", str(last))
    assert choose_device(None) == choose_device("cuda") == torch.device("cuda", last)

import pytest
import torch

from hookline.errors import HooklineError, InputError
from hookline.parallel import choose_device, explain_out_of_memory, training_device


def test_the_default_is_the_best_device_present():
    assert choose_device(None).type == ("cuda" if torch.cuda.is_available() else "cpu")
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


@pytest.mark.parametrize(("present", "trains_on"), [("mps", "cpu"), ("cuda", "cuda:0")])
def test_a_mac_runs_the_model_on_mps_and_trains_on_the_cpu(monkeypatch, present, trains_on):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(present))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert choose_device() == torch.device(present, 0)
    assert training_device() == training_device(present) == torch.device(trains_on)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_running_out_of_memory_names_the_option_to_lower(device):
    with (
        pytest.raises(
            HooklineError, match=r"while testing \(.*allocate.*\)\. Lower n\.$"
        ) as caught,
        explain_out_of_memory("waiting", "Lower the outer option."),
        explain_out_of_memory("testing", "Lower n."),
    ):
        torch.empty(2**50, device=device)
    assert isinstance(caught.value, torch.OutOfMemoryError)


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match=r"^shape"), explain_out_of_memory("testing", "Lower n."):
        torch.ones(2).view(3)

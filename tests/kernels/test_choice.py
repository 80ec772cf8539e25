"""The check of a back end, what `auto` makes of it, and `hookline doctor`."""

import json
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import hookline as hl
from hookline._console import verbose
from hookline.errors import HooklineWarning, InputError
from hookline.kernels import ByLatent, Code, choice, kernels_for
from hookline.kernels.checking import Problem, Sizes, disagreements
from hookline.kernels.choice import Check
from hookline.kernels.torch_backend import TorchKernels

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SMALL = Sizes(rows=40, width=24, latents=100, k=4)
RIGHT = TorchKernels()


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(choice, "_automatic", cache(choice._automatic.__wrapped__))


def with_fault(operation, wrong):
    right = {name: getattr(RIGHT, name) for name in dir(RIGHT) if name[0] != "_"}
    return SimpleNamespace(**right | {operation: wrong})


def without_the_best(inputs, encoder, bias, slots):
    code = RIGHT.select(inputs, encoder, bias, slots + 1)
    values, kept = code.values.topk(slots, largest=False)
    return Code(code.indices.gather(1, kept), values, code.n_latents)


def in_bfloat16(*arguments):
    code = RIGHT.select(*arguments)
    return code.with_values(code.values.bfloat16().float())


def out_of_range(*arguments):
    code = RIGHT.select(*arguments)
    return Code(code.indices - 1, code.values, code.n_latents)


def unordered(code):
    starts, places = RIGHT.by_latent(code)
    return ByLatent(starts, places[[1, 0, *range(2, len(places))]])


FAULTS = [
    ("select", without_the_best),
    ("select", in_bfloat16),
    ("select", out_of_range),
    ("decode", lambda *given: RIGHT.decode(*given) * 1.001),
    ("decode", lambda *given: RIGHT.decode(*given) * torch.nan),
    ("slopes", lambda code, *rest: RIGHT.slopes(code.with_values(code.values + 1), *rest)),
    ("multiply", lambda left, middle, right: left @ middle),
    ("by_latent", unordered),
    ("totals", lambda *given: RIGHT.totals(*given).roll(1)),
    ("update", lambda *given, unit_norm: RIGHT.update(*given)),
    ("update", lambda *given, unit_norm: None),
]


@pytest.mark.parametrize(("operation", "wrong"), FAULTS)
def test_the_check_names_the_one_wrong_operation(operation, wrong):
    assert disagreements(with_fault(operation, wrong), Problem(SMALL, CPU)) == [operation]


def test_a_choice_made_in_bfloat16_agrees():
    def select(inputs, encoder, bias, slots):
        rough = torch.addmm(bias.bfloat16(), inputs.bfloat16(), encoder.bfloat16().T)
        indices = rough.topk(slots).indices
        exact = torch.addmm(bias, inputs, encoder.T).relu()
        assert not torch.equal(indices.sort().values, exact.topk(slots).indices.sort().values)
        return Code(indices, exact.gather(1, indices), len(encoder))

    problem = Problem(Sizes(rows=64, width=64, latents=2000, k=16), CPU)
    assert disagreements(with_fault("select", select), problem) == []


def test_the_check_neither_needs_nor_changes_the_callers_settings():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert choice.check(CPU, "torch").outcome == "agrees"
    assert torch.equal(torch.get_rng_state(), before)


def pretend(monkeypatch, triton):
    """A GPU on which the torch back end takes 2 ms. Returns the names that have been checked."""
    checked, checks = [], {"triton": triton, "torch": Check("torch", "agrees", None, 2.0)}
    once = cache(lambda device, name: checked.append(name) or checks[name])
    monkeypatch.setattr(choice, "_check_once", once)
    monkeypatch.setattr(choice, "_why_unavailable", lambda name, device: None)
    monkeypatch.setattr(choice, "_load", str)
    return checked


@pytest.mark.parametrize(
    ("triton", "taken", "said"),
    [
        (Check("triton", "agrees", None, 1.0), "triton", None),
        (Check("triton", "agrees", None, 3.0), "torch", "triton took 3.00 ms and torch 2.00 ms"),
        (Check("triton", "agrees"), "torch", "TRITON_INTERPRET"),
        (Check("triton", "unavailable", "needs a package"), "torch", "triton needs a package"),
    ],
)
def test_auto_takes_triton_only_if_it_is_faster(monkeypatch, capsys, triton, taken, said):
    pretend(monkeypatch, triton)
    with verbose():
        assert kernels_for(GPU) == kernels_for(GPU) == taken
    lines = capsys.readouterr().err.splitlines()
    assert [said in line for line in lines] == ([True] if said else [])


@pytest.mark.parametrize("outcome", ["disagrees", "fails"])
def test_a_broken_triton_is_passed_over_by_auto_and_refused_by_name(monkeypatch, outcome):
    checked = pretend(monkeypatch, Check("triton", outcome, "is broken"))
    with pytest.warns(HooklineWarning, match="torch back end on cuda:0: triton is broken"):
        assert kernels_for(GPU) == "torch"
    with pytest.raises(InputError, match=r"cuda:0: it is broken\. Choose kernels='auto'"):
        kernels_for(GPU, "triton")
    assert checked == ["triton"]


def test_a_back_end_that_cannot_run_is_refused_with_the_reason(monkeypatch):
    assert [kernels_for(CPU, name).name for name in ("auto", "torch")] == ["numba", "torch"]
    for device, name, reason in [
        (CPU, "cuda", "Choose from: 'auto', 'torch', 'numba', 'triton'"),
        (CPU, "triton", "TRITON_INTERPRET=1"),
        (GPU, "numba", "only on the CPU"),
    ]:
        with pytest.raises(InputError, match=reason):
            kernels_for(device, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(InputError, match="needs the triton package"):
        kernels_for(GPU, "triton")


def test_doctor_checks_and_times_the_cpus_back_ends(cli):
    printed = cli("doctor", "--device", "cpu", "--json")
    found = json.loads(printed.out)
    assert (printed.code, found["ok"]) == (0, True)
    assert found["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    (cpu,) = found["devices"]
    assert cpu["auto"] == "numba"
    assert [(c["name"], c["outcome"], bool(c["milliseconds"])) for c in cpu["checks"]] == [
        ("torch", "agrees", True),
        ("numba", "agrees", True),
        ("triton", "unavailable", False),
    ]


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [
        (lambda *given: -RIGHT.decode(*given), "gives wrong results in decode"),
        (lambda *given: 1 / 0, "fails with ZeroDivisionError"),
    ],
)
def test_doctor_fails_on_a_broken_back_end(cli, monkeypatch, wrong, problem):
    back_ends = {"torch": RIGHT, "numba": with_fault("decode", wrong)}
    monkeypatch.setattr(choice, "_load", back_ends.get)
    monkeypatch.setattr(choice, "_ON_A_CPU", SMALL)
    assert not hl.doctor("cpu").ok
    printed = cli("doctor", "--device", "cpu")
    assert printed.code == 1
    assert "agrees with the plain version" in printed.out
    assert f"On cpu, the numba back end {problem}" in printed.err


def test_doctor_lists_a_macs_gpu_without_training_on_it(cli, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    printed = cli("doctor", "--device", "mps:0")
    assert printed.code == 0
    assert "training uses the CPU" in printed.out


@pytest.mark.gpu
def test_both_gpu_back_ends_pass_the_check():
    (gpu,) = hl.doctor("cuda").devices
    assert [(one.name, one.problem) for one in gpu.checks if one.name != "numba"] == [
        ("torch", None),
        ("triton", None),
    ]
    assert kernels_for(torch.device("cuda"), "triton").name == "triton"

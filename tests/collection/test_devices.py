"""Collecting in other precisions, on a device without float64, and with too little memory."""

import shutil
import warnings

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import hookline as hl
from hookline.collection.runner import weights_fingerprint
from hookline.errors import HooklineError, HooklineWarning, InputError
from tests import tiny
from tests.stores import reseal


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A folder whose weights are saved in bf16, as most large models' are."""
    folder = tiny.gpt2(tmp_path_factory.mktemp("gpt2"), layers=1)
    hl.load_model(folder, dtype="bf16").module.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("data"), 6)


@pytest.mark.parametrize("hashed_as_run", [False, True])
def test_a_store_made_in_bf16_is_known_in_float32(checkpoint, data, tmp_path, hashed_as_run):
    narrow, wide = (hl.load_model(checkpoint, dtype=dtype) for dtype in ("bf16", "fp32"))
    hl.collect_from(narrow, data, out=tmp_path)
    if hashed_as_run:  # As release 0.1 wrote it.
        weights = weights_fingerprint(narrow.module)
        reseal(tmp_path / "manifest.json", lambda m: m["provenance"].update(weights=weights))
    rows = hl.open_store(tmp_path)["transformer.h.0"][:]
    for model in (narrow, wide):
        hl.collect_from(model, data, out=tmp_path)
    assert torch.equal(hl.open_store(tmp_path)["transformer.h.0"][:], rows)

    shutil.rmtree(next(tmp_path.glob("columns/0-*")))
    hl.collect_from(wide, data, out=tmp_path)
    rebuilt = hl.open_store(tmp_path)["transformer.h.0"][:]
    torch.testing.assert_close(rebuilt, rows, atol=0.05, rtol=0.05)

    # The change is too small for bf16 to hold.
    wide.module.transformer.h[0].ln_1.weight.data[0] += 1e-5
    with pytest.raises(InputError, match="weights have changed"):
        hl.collect_from(wide, data, out=tmp_path)


def test_the_models_dtype_can_be_chosen(checkpoint, data, tmp_path, cli):
    command = ("collect", "--model", checkpoint, "--data", data, "--out", tmp_path)
    assert cli(*command, "--dtype", "fp32", "--model-dtype", "bf16").code == 0
    rows = hl.open_store(tmp_path)["transformer.h.0"][:]
    assert torch.equal(rows, rows.bfloat16().float())
    assert "model_dtype was" in cli(*command, "--dtype", "fp32", "--model-dtype", "fp32").err
    assert "Cannot run a model in int8" in cli(*command, "--model-dtype", "int8").err
    with pytest.raises(InputError, match="already loaded in float32"):
        hl.collect_from(hl.load_model(checkpoint), data, out=tmp_path, model_dtype="bf16")


def test_values_past_fp16_name_the_option_to_change(tmp_path):
    model, batch = nn.Sequential(nn.Identity()), torch.full((2, 3), 1e5)
    with pytest.raises(InputError, match="--dtype bf16"):
        hl.collect(model, "0", [batch], tmp_path, "stored", dtype="fp16")
    with pytest.raises(InputError, match="--model-dtype bf16"):
        hl.collect(model, "0", [batch.half()], tmp_path, "computed")


def test_running_out_of_memory_names_the_option_to_lower(checkpoint, data, tmp_path):
    model = hl.load_model(checkpoint)
    greedy = {"transformer.wte": lambda x: x + torch.empty(2**58)[0]}
    with pytest.raises(HooklineError, match="--batch-tokens"), hl.edit(model, greedy):
        hl.collect_from(model, data, out=tmp_path / "text")
    with pytest.raises(torch.OutOfMemoryError, match="batch_size"), hl.edit(model, greedy):
        hl.collect(model, "transformer.h.0", [torch.tensor([[1, 2]])], tmp_path)


class OnMps(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("mps")


class LikeMps(TorchFunctionMode):
    """Follows which tensors would be on a Mac's GPU, and refuses what that cannot do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, given = function.__name__, (args, kwargs or {})
        devices = {one.type for one in tree_leaves(given) if isinstance(one, torch.device)}
        leaves_it = name == "cpu" or "cpu" in devices
        is_there = "mps" in devices or any(isinstance(one, OnMps) for one in tree_leaves(given))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), given)
        result = function(*args, **kwargs)
        if not is_there or isinstance(result, torch.Size):
            return result

        def place(tensor):
            assert leaves_it or tensor.dtype != torch.float64, f"{name} gave float64"
            return tensor.as_subclass(torch.Tensor if leaves_it else OnMps)

        assert name not in ("take", "linalg_eigh", "numpy")
        return tree_map_only(torch.Tensor, place, result)


@pytest.mark.parametrize(
    "options", [{"dtype": "int8", "max_norm": 1.0}, {"dtype": "fp16", "pool": "mean"}]
)
def test_a_model_on_mps_meets_no_float64(tmp_path, options):
    # Values this small make the statistics leave float32.
    model, rows = nn.Sequential(nn.Identity()), torch.randn(4, 5, 3) * 1e-7
    model.register_buffer("anchor", torch.zeros(1).as_subclass(OnMps))
    arguments = (model, "0", [(rows, torch.rand(4, dtype=torch.float64))], tmp_path)
    seen = []
    model[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].device.type))
    with LikeMps(), warnings.catch_warnings(action="ignore", category=HooklineWarning):
        path = hl.collect(*arguments, rows="tokens", save_target=True, **options)
        with pytest.raises(AssertionError, match="float64"):
            model.anchor.double()
    assert seen == ["mps"]
    assert hl.open_store(path)["0"].statistics.count == (4 if "pool" in options else 20)

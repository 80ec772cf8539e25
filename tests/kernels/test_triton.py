"""The Triton kernels against dense autograd: in Triton's interpreter, or on a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

import hookline as hl
from hookline.kernels import Adam, Code, Weight, torch_backend
from tests.training import planted

triton = pytest.importorskip("triton")

from hookline.kernels import triton_backend, triton_largest, triton_sparse  # noqa: E402

kernels = triton_backend.TritonKernels()
# The interpreter computes with NumPy, which warns of the NaN and infinity that are meant here.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:(triton|numpy)")
interpreted = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="not interpreting")


@pytest.fixture(
    params=[pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    with torch.device(request.param):
        yield request.param


def assert_selects(x, encoder, bias, slots):
    code = kernels.select(x, encoder, bias, slots)
    pre = (x.double() @ encoder.double().T + bias).float().relu()
    expected = torch.cat([pre, torch.zeros(len(x), slots)], 1).topk(slots).values
    close = {"rtol": 1e-5, "atol": 1e-5 * float(pre.max())}
    torch.testing.assert_close(code.values.sort(descending=True).values, expected, **close)
    # A latent that was named twice would have twice its value here.
    dense = code.to_dense()
    torch.testing.assert_close(dense, pre * (dense > 0), **close)
    return code


def skewed_code(rows, latents, slots):
    """Latents 1 and 2 fire on nearly every row, the last on none, and row 0 is empty."""
    odds = torch.rand(rows, latents - 1)
    odds[:, 1:3] += 1
    indices = odds.topk(slots).indices.gather(1, torch.rand(rows, slots).argsort(1))
    values = torch.rand(rows, slots) * (torch.rand(rows, slots) < 0.9)
    values[0] = 0
    return Code(indices, values, latents)


@pytest.mark.parametrize(
    ("rows", "width", "latents", "slots"),
    [(1, 1, 1, 1), (5, 7, 3, 8), (9, 33, 45, 45), (7, 300, 130, 5), (3, 20, 5001, 37)],
)
def test_select_equals_sorting_the_dense_product(device, rows, width, latents, slots):
    assert_selects(
        torch.randn(rows, width), torch.randn(latents, width), torch.randn(latents), slots
    )


def test_select_joins_its_tiles_and_finds_winners_that_are_neighbours(device, monkeypatch):
    monkeypatch.setattr(torch_backend, "TILE_ELEMENTS", 1)
    bias = torch.zeros(1003)
    bias[-12:] = 30
    code = assert_selects(torch.randn(7, 3), torch.randn(1003, 3), bias, 12)
    assert code.indices.min() == 1003 - 12


def test_select_orders_values_that_bfloat16_cannot_tell_apart(device):
    bias = torch.zeros(400)
    bias[100:108] = 1 + 1e-4 * torch.arange(8)
    code = assert_selects(torch.zeros(2, 4), torch.randn(400, 4), bias, 2)
    assert code.indices.tolist() == [[106, 107]] * 2


def test_select_keeps_a_small_value_that_bfloat16_makes_negative(device):
    encoder, bias = torch.tensor([[1.003], [1.0]]), torch.tensor([-1.0045, 0])
    x = torch.tensor([[1.003]])
    assert torch.addmm(bias.bfloat16(), x.bfloat16(), encoder.bfloat16().T)[0, 0] < 0
    assert (assert_selects(x, encoder, bias, 2).values > 0).all()


@pytest.mark.parametrize("latents", [20, 900])
def test_select_gives_ties_to_the_first_latents(device, latents):
    code = assert_selects(torch.ones(3, 4), torch.ones(latents, 4), torch.zeros(latents), 6)
    assert code.indices.tolist() == [list(range(6))] * 3


@pytest.mark.parametrize("allowed", [0, 3])
def test_select_leaves_out_latents_whose_bias_is_minus_infinity(device, allowed):
    bias = torch.full((700,), -torch.inf)
    bias[40 : 40 + allowed] = 20
    code = assert_selects(torch.randn(4, 8), torch.randn(700, 8), bias, 16)
    assert (code.values > 0).sum(1).tolist() == [allowed] * 4


@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_nan_shows_in_the_code_and_in_what_is_decoded(device, nan):
    x, encoder, bias = torch.randn(3, 8), torch.randn(600, 8), torch.zeros(600)
    x[1, 2] = nan
    decoded = kernels.decode(kernels.select(x, encoder, bias, 4), encoder)
    assert decoded.isnan().any(1).tolist() == [False, True, False]
    encoder[555, 0] = nan
    code = kernels.select(x[::2].contiguous(), encoder, bias, 4)
    assert code.indices[code.values.isnan()].tolist() == [555, 555]


@pytest.mark.parametrize(("rows", "width", "latents", "slots"), [(2, 1, 4, 1), (6, 531, 40, 19)])
def test_decode_and_slopes_equal_dense_autograd(device, rows, width, latents, slots):
    code, decoder = skewed_code(rows, latents, slots), torch.randn(latents, width)
    errors, values = torch.randn(rows, width), code.values.double().requires_grad_()
    decoded = code.with_values(values).to_dense() @ decoder.double()
    decoded.backward(errors.double())
    torch.testing.assert_close(kernels.decode(code, decoder), decoded.float())
    slopes = values.grad.float() * (values != 0)
    torch.testing.assert_close(kernels.slopes(code, errors, decoder), slopes, rtol=1e-5, atol=1e-4)


def test_totals_equal_the_dense_codes_sums(device):
    code = skewed_code(700, 11, 3)
    totals = kernels.totals(kernels.by_latent(code), code.values)
    torch.testing.assert_close(totals, code.to_dense().double().sum(0).float())


def assert_updates(code, width, unit_norm, steps=2):
    start = torch.nn.functional.normalize(torch.randn(code.n_latents, width), dim=1)
    weight, expected = Weight.of(start.clone()), start.double().requires_grad_()
    # So large an epsilon keeps the rounding of a gradient near zero from deciding its step.
    eps = 0.01 * len(code.values)
    optimizer = torch.optim.Adam([expected], 0.01, (0.8, 0.99), eps)
    for step in range(1, steps + 1):
        rows, root = torch.randn(len(code.values), width), (1 - 0.99**step) ** 0.5
        rate, epsilon = torch.tensor(0.01 * root / (1 - 0.8**step)), torch.tensor(eps * root)
        adam = Adam(rate, epsilon, 0.8, 0.99)
        kernels.update(
            weight, kernels.by_latent(code), code.values, rows, adam, unit_norm=unit_norm
        )

        optimizer.zero_grad()
        used = torch.nn.functional.normalize(expected, dim=1) if unit_norm else expected
        (code.to_dense().double() @ used).backward(rows.double())
        optimizer.step()
        if unit_norm:
            expected.data /= expected.data.norm(dim=1, keepdim=True)
        # In the next step other latents are idle, and must still move.
        code = Code((code.indices + 1) % code.n_latents, code.values, code.n_latents)
    state = optimizer.state[expected]
    for found, wanted in zip(
        weight, (expected, state["exp_avg"], state["exp_avg_sq"]), strict=True
    ):
        wanted = wanted.detach().float()
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5 * float(wanted.abs().max()))


@pytest.mark.parametrize("unit_norm", [False, True])
@pytest.mark.parametrize(("rows", "width", "latents", "slots"), [(2, 2, 4, 1), (9, 37, 13, 5)])
def test_update_equals_adam_on_the_dense_gradient(device, rows, width, latents, slots, unit_norm):
    assert_updates(skewed_code(rows, latents, slots), width, unit_norm)


@pytest.mark.parametrize("counts", [(64, 0, 128), (3, 200, 63)])
def test_update_adds_up_latents_that_fire_on_many_rows(device, counts):
    """With the rows in the latents' order, even a run that spans two latents has rising places."""
    indices = torch.arange(3).repeat_interleave(torch.tensor(counts))[:, None]
    assert_updates(Code(indices, torch.rand(sum(counts), 1), 3), 260, unit_norm=True, steps=1)


def test_rows_too_wide_for_registers_give_the_same(device, monkeypatch):
    monkeypatch.setattr(triton_backend, "WIDEST", 8)
    assert_selects(torch.randn(3, 9), torch.randn(500, 9), torch.randn(500), 5)
    assert_updates(skewed_code(5, 7, 2), 9, unit_norm=True)


def test_tensors_need_not_be_contiguous(device):
    code, decoder, rows = skewed_code(3, 5, 2), torch.randn(4, 5).T, torch.randn(4, 3).T
    torch.testing.assert_close(kernels.decode(code, decoder), code.to_dense() @ decoder)
    weight, adam = Weight.of(decoder), Adam(torch.tensor(0.1), torch.tensor(1.0), 0.0, 0.0)
    kernels.update(weight, kernels.by_latent(code), code.values, rows, adam)
    torch.testing.assert_close(weight.first, code.to_dense().T @ rows)


@pytest.mark.parametrize(
    "on", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("architecture", "prefixes"), [("topk", ()), ("batchtopk", (4,))])
def test_triton_trains_the_same_sae_as_the_other_back_ends(on, architecture, prefixes):
    config, x = planted.config(architecture, 14, k=2, prefixes=prefixes), planted.rows(200)
    tuning = hl.Tuning(epsilon=1e-3, start="random", start_choices=1, sample_rows=12)
    options = {"config": config, "rows": 24, "batch_size": 8, "tuning": tuning, "device": on}
    found = hl.train_sae(x, kernels="triton", **options)
    for other in ["torch", "numba"] if on == "cpu" else ["torch"]:
        planted.assert_same(found, hl.train_sae(x, kernels=other, **options), 1e-4)


@pytest.mark.parametrize(
    "on", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_triton_trains_the_same_cross_layer_transcoder(on):
    rows = dict(zip("abcd", planted.rows(200).split([9, 5, 11, 7], 1), strict=True))
    tuning = hl.Tuning(epsilon=1e-3, start="random", start_choices=1, sample_rows=24)
    options = {"latents": 4, "k": 2, "rows": 16, "batch_size": 8, "tuning": tuning, "device": on}
    options |= {"pairs": [("a", "b"), ("c", "d")], "cross_layer": True, "skip": True}
    found, expected = (
        hl.train_transcoders(rows, kernels=k, **options) for k in ("triton", "torch")
    )
    planted.assert_same(found, expected, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "latents", "slots"), [(768, 24_576, 32), (1000, 70_001, 104)])
def test_full_batches_agree_and_always_give_the_same_bits(width, latents, slots):
    with torch.device("cuda"):
        x, encoder = torch.randn(4099, width), torch.randn(latents, width) / width**0.5
        bias = 6 / (1 + torch.arange(latents) / 8)
        code = kernels.select(x, encoder, bias, slots)
        pre = torch.addmm(bias.double(), x.double(), encoder.double().T)
        torch.testing.assert_close(code.values, pre.gather(1, code.indices).float())
        assert (code.values < pre.topk(slots).values[:, -1:] - 1e-4).float().mean() < 1e-3
        assert_updates(code, width, unit_norm=True)

        def step():
            code, weight = kernels.select(x, encoder, bias, slots), Weight.of(encoder.clone())
            errors, listed = kernels.decode(code, encoder) - x, kernels.by_latent(code)
            slopes = kernels.slopes(code, errors, encoder)
            kernels.update(weight, listed, slopes, x, Adam(bias[9], bias[99], 0.9, 0.99))
            return *weight, kernels.totals(listed, slopes)

        assert all(map(torch.equal, step(), step()))


@pytest.mark.gpu
def test_a_weight_may_have_more_elements_than_int32_counts():
    width, latents = 4096, 2**19 + 8
    if torch.cuda.mem_get_info()[0] < 36e9:
        pytest.skip("needs 36 GB of device memory")
    with torch.device("cuda"):
        weight, x = Weight.of(torch.zeros(latents, width)), torch.ones(1, width)
        weight.value[-1] = 1
        code = kernels.select(x, weight.value, torch.zeros(latents), 1)
        assert (code.indices.item(), code.values.item()) == (latents - 1, width)
        assert (kernels.decode(code, weight.value) == width).all()
        adam = Adam(torch.tensor(0.5), torch.tensor(1e-8), 0.0, 0.0)
        kernels.update(weight, kernels.by_latent(code), code.values, x, adam)
        torch.testing.assert_close(weight.value[-2:].mean(1), torch.tensor([0, 0.5]))
    del weight
    torch.cuda.empty_cache()


def test_every_kernel_compiles_for_the_a100_and_the_h100_and_fits_their_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_triton"]
    found = json.loads(subprocess.check_output(command, env=environment))
    names = {
        name
        for module in (triton_largest, triton_sparse)
        for name, value in vars(module).items()
        if hasattr(value, "arg_names") and not name.startswith("_")
    }
    limits = {80: 163 * 1024, 90: 227 * 1024}
    assert {(name, card) for name, card, _, _ in found} == {(n, c) for n in names for c in limits}
    assert all(size > 0 and shared <= limits[card] for _, card, size, shared in found)

import multiprocessing
import threading

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hookline.kernels import Adam, Code, Weight, integers, loops, numba_backend
from hookline.kernels.numba_backend import NumbaKernels
from hookline.kernels.torch_backend import TorchKernels

both = pytest.mark.parametrize(
    ("kernels", "device"),
    [
        pytest.param(NumbaKernels(), "cpu", id="numba"),
        pytest.param(TorchKernels(), "cpu", id="torch"),
        pytest.param(TorchKernels(), "cuda", id="torch on a GPU", marks=pytest.mark.gpu),
    ],
)
needs_screening = pytest.mark.skipif(not integers.has_avx2(), reason="needs AVX2")


def assert_top_k(found, x, encoder, bias, k):
    values, latents = found.values, found.indices
    pre = (x.double() @ encoder.double().T + bias).float()
    expected = torch.cat([pre, pre.new_zeros(len(x), k)], 1).topk(k).values
    close = {"rtol": 1e-5, "atol": 1e-5 * float(pre.abs().max())}
    torch.testing.assert_close(values.sort(descending=True).values, expected, **close)
    torch.testing.assert_close(pre.gather(1, latents) * (values > 0), values, **close)
    assert all(
        len(set(row[v > 0].tolist())) == (v > 0).sum()
        for v, row in zip(values, latents, strict=True)
    )


def problem(rows, width, latents, device="cpu"):
    torch.manual_seed(rows + width + latents)
    return [torch.randn(shape).to(device) for shape in ((rows, width), (latents, width), latents)]


shapes = given(
    rows=st.integers(1, 40),
    width=st.integers(1, 70),
    latents=st.integers(1, 2500),
    k=st.integers(1, 40),
)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@both
@shapes
def test_select_equals_sorting_the_dense_product(kernels, device, rows, width, latents, k):
    arguments = problem(rows, width, latents, device)
    assert_top_k(kernels.select(*arguments, k), *arguments, k)


def screen(x, encoder, bias, k):
    found = numba_backend._top_k_by_screening(x.numpy(), encoder.numpy(), bias.numpy(), k)
    return Code(*map(torch.from_numpy, found[::-1]), len(encoder))


@needs_screening
@shapes
def test_screening_finds_the_same_latents(rows, width, latents, k):
    arguments = problem(rows, width, latents)
    assert_top_k(screen(*arguments, k), *arguments, k)


@needs_screening
def test_screening_holds_where_eight_bits_cannot_tell_latents_apart():
    x, encoder, bias = problem(50, 128, 600)
    x[0], x[1, 5], x[2], encoder[3] = 0, 1e5, 1e-25 * x[2], 0
    assert_top_k(screen(x, encoder, bias, 8), x, encoder, bias, 8)
    # One enormous channel leaves every other a few bits, and they alone decide.
    x, encoder, bias = problem(50, 128, 600)
    x[:, 0], encoder[:, 0], x[:, 1], encoder[:, 1] = 3e4, 0, 0, 3e4
    assert_top_k(screen(x, encoder, bias, 8), x, encoder, bias, 8)


def rounded_product(x, encoder):
    """The 8-bit product's error, in its own units."""
    sides = []
    for vectors, format in ((x, integers.ROWS), (encoder, integers.LATENTS)):
        sides.append(integers.Rounded.space_for(vectors, format))
        dither = integers.dithers(x.shape[1])
        integers.round_vectors(0, len(vectors), vectors.numpy(), format, dither, sides[-1])
    rows, latents = sides
    sums = np.empty((len(x), len(encoder)), np.int32)
    integers.multiply(rows, latents, sums)
    exact = (x.double() @ encoder.double().T).numpy() / rows.scales[:, None] / latents.scales
    return sums + rows.offsets[:, None] + latents.offsets - exact


@needs_screening
@pytest.mark.parametrize(
    "shape",
    [
        lambda x: x,
        torch.sign,
        torch.ones_like,
        torch.relu,
        lambda x: x**5,
        lambda x: torch.cat([torch.full((len(x), 1), 300.0), x[:, 1:]], 1),
    ],
    ids=["normal", "signs", "constant", "half zeros", "heavy tails", "one loud channel"],
)
@pytest.mark.parametrize("width", [128, 300, 768])
def test_the_rounding_error_keeps_to_its_bound_whatever_the_vectors(shape, width):
    x, encoder = shape(torch.randn(192, width)), shape(torch.randn(192, width))
    # Vectors that are alike or opposite give the largest sums, which must not overflow.
    for other in (encoder, x, -x):
        error = rounded_product(x, other) / integers.error_deviation(width)
        assert np.abs(error).max() < 6
    if shape is not torch.ones_like:
        assert rounded_product(x, encoder).std() < 1.05 * integers.error_deviation(width)


@both
@shapes
def test_the_sparse_products_and_the_update_equal_dense_autograd(
    kernels, device, rows, width, latents, k
):
    errors, decoder, _ = problem(rows, width, latents, device)
    decoder = torch.nn.functional.normalize(decoder).requires_grad_()
    values = (torch.randn(rows, k) * (torch.rand(rows, k) < 0.6)).to(device).requires_grad_()
    # Latent 0 is on every row, and a row may name a latent twice.
    indices = (torch.randint(latents, (rows, k)) * (torch.arange(k) > 0)).to(device)
    decoded = Code(indices, values, latents).to_dense() @ decoder
    decoded.backward(errors)

    code, table = Code(indices, values.detach(), latents), decoder.detach()
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(kernels.decode(code, table), decoded.detach(), **close)
    slopes = kernels.slopes(code, errors, table)
    torch.testing.assert_close(slopes, values.grad * (code.values != 0), **close)
    slots = kernels.by_latent(code)
    torch.testing.assert_close(kernels.totals(slots, code.values), code.to_dense().sum(0), **close)

    # So large an epsilon keeps the rounding of a gradient near zero from deciding its step.
    adam = Adam(*table.new_tensor([0.1, 0.5]), 0.7, 0.99)
    for unit_norm in (False, True):
        weight, gradient = Weight.of(table.clone()), decoder.grad
        kernels.update(weight, slots, code.values, errors, adam, unit_norm=unit_norm)
        if unit_norm:
            gradient = gradient - (gradient * table).sum(1, keepdim=True) * table
        moved = table - 0.1 * 0.3 * gradient / (0.1 * gradient.abs() + 0.5)
        expected = torch.nn.functional.normalize(moved) if unit_norm else moved
        torch.testing.assert_close(
            weight, Weight(expected, 0.3 * gradient, 0.01 * gradient**2), **close
        )


@pytest.mark.parametrize("count", [1, 3])
def test_the_kernels_use_as_many_threads_as_pytorch(threads, monkeypatch, count):
    threads(count)
    seen, meeting, keep_largest = set(), threading.Barrier(count, timeout=20), loops.keep_largest

    def spy(*arguments):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            meeting.wait()
        keep_largest(*arguments)

    monkeypatch.setattr(loops, "keep_largest", spy)
    arguments = problem(600, 100, 2000)
    assert_top_k(NumbaKernels().select(*arguments, 4), *arguments, 4)
    assert len(seen) == count


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_kernels_run_before_within_and_after_forked_workers(threads):
    threads(2)
    arguments = problem(600, 100, 2000)
    expected = NumbaKernels().select(*arguments, 4).values

    def in_worker(_):
        torch.set_num_threads(2)
        return NumbaKernels().select(*arguments, 4).values.numpy()

    fork = multiprocessing.get_context("fork")
    workers = torch.utils.data.DataLoader(
        range(2), num_workers=1, collate_fn=in_worker, multiprocessing_context=fork, timeout=60
    )
    for values in workers:
        assert (values == expected.numpy()).all()
        assert torch.equal(NumbaKernels().select(*arguments, 4).values, expected)


def test_a_loop_still_runs_where_no_cache_can_be_written():
    namespace = {}
    exec("def double(x):\n    return 2 * x", namespace)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(namespace["double"])
    assert loops.compiled(namespace["double"])(4) == 8
    assert loops.keep_largest.stats.cache_path


@needs_screening
def test_screening_keeps_an_infinity():
    x, encoder, bias = problem(8, 128, 600)
    x[0, 3], encoder[7, 2], x[1:, 2] = torch.inf, torch.inf, 1
    code = screen(x, encoder, bias, 4)
    assert code.values[0].isinf().all()
    assert (code.indices[1:] == 7).any(1).all()

import multiprocessing
import threading

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hookline.coders.selection import Selector
from hookline.kernels import integers, loops, numba_backend
from hookline.kernels.numba_backend import NumbaKernels
from hookline.kernels.torch_backend import TorchKernels
from hookline.parallel import Communicator

both = pytest.mark.parametrize("kernels", [NumbaKernels(), TorchKernels()], ids=["numba", "torch"])
needs_screening = pytest.mark.skipif(not integers.has_avx2(), reason="needs AVX2")


def assert_top_k(found, x, encoder, bias, k):
    values, latents = map(torch.as_tensor, found)
    pre = (x.double() @ encoder.double().T + bias).float()
    expected = torch.cat([pre, torch.zeros(len(x), k)], 1).topk(k).values
    close = {"rtol": 1e-5, "atol": 1e-5 * float(pre.abs().max())}
    torch.testing.assert_close(values.sort(descending=True).values, expected, **close)
    torch.testing.assert_close(pre.gather(1, latents) * (values > 0), values, **close)
    assert all(
        len(set(row[v > 0].tolist())) == (v > 0).sum()
        for v, row in zip(values, latents, strict=True)
    )


def problem(rows, width, latents):
    torch.manual_seed(rows + width + latents)
    return torch.randn(rows, width), torch.randn(latents, width), torch.randn(latents)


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
def test_top_k_equals_sorting_the_dense_product(kernels, rows, width, latents, k):
    arguments = problem(rows, width, latents)
    assert_top_k(kernels.top_k(*arguments, k), *arguments, k)


def screen(x, encoder, bias, k):
    return numba_backend._top_k_by_screening(x.numpy(), encoder.numpy(), bias.numpy(), k)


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
@pytest.mark.parametrize("shift", [0, -14], ids=["plenty", "too few are positive"])
def test_batch_selection_is_exact_however_uneven_the_rows(kernels, shift):
    x, encoder, bias = problem(60, 16, 200)
    x[0] *= 2 if shift else 30
    entries, cutoff = Selector(x, encoder, bias + shift, kernels, Communicator.alone()).per_batch(4)
    pre = x @ encoder.T + bias + shift
    expected = pre.flatten().topk(240).values[-1].relu()
    chosen = torch.zeros_like(pre).index_put_(entries[:2], entries.values, accumulate=True)
    torch.testing.assert_close(chosen, pre * (pre >= expected))
    assert cutoff == pytest.approx(float(expected), rel=1e-5)
    assert len(entries.rows) < 240 if shift else (entries.rows == 0).sum() > 32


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
    assert_top_k(NumbaKernels().top_k(*arguments, 4), *arguments, 4)
    assert len(seen) == count


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_kernels_run_before_within_and_after_forked_workers(threads):
    threads(2)
    arguments = problem(600, 100, 2000)
    expected = NumbaKernels().top_k(*arguments, 4)[0]

    def in_worker(_):
        torch.set_num_threads(2)
        return NumbaKernels().top_k(*arguments, 4)[0].numpy()

    fork = multiprocessing.get_context("fork")
    workers = torch.utils.data.DataLoader(
        range(2), num_workers=1, collate_fn=in_worker, multiprocessing_context=fork, timeout=60
    )
    for values in workers:
        assert (values == expected.numpy()).all()
        assert torch.equal(NumbaKernels().top_k(*arguments, 4)[0], expected)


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
    values, latents = screen(x, encoder, bias, 4)
    assert np.isinf(values[0]).all()
    assert (latents[1:] == 7).any(1).all()

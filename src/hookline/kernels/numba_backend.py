"""The kernels on the CPU: NumPy's BLAS and Numba's loops, on as many threads as PyTorch has.

The threads are plain Python ones. Numba's own would bring in OpenMP, which aborts forked children.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, reduce

import numpy as np
import torch
from numpy import ndarray
from threadpoolctl import ThreadpoolController
from torch import Tensor

from hookline.kernels import integers, loops, screening
from hookline.kernels.interface import Adam, ByLatent, Code, Weight

# A tile of pre-activations is small enough for the cache, and large enough for BLAS to be fast.
_TILE_ROWS = 1024
_TILE_LATENTS = 1024
_SCREENED_ROWS = 96
# Below this many multiplications, waking another thread costs more than it saves.
_WORK_PER_THREAD = 1 << 21

_taken_threads: ContextVar[int | None] = ContextVar("taken_threads", default=None)


class NumbaKernels:
    name = "numba"

    def taking_cores(self) -> AbstractContextManager[object]:
        return _taking_cores()

    def multiply(self, *matrices: Tensor) -> Tensor:
        out = matrices[0].new_empty(len(matrices[0]), matrices[-1].shape[1])
        left, *middle, right, product = (matrix.numpy() for matrix in (*matrices, out))

        def rows(first: int, last: int) -> None:
            np.matmul(reduce(np.matmul, middle, left[first:last]), right, out=product[first:last])

        _share_products(rows, len(left), len(left) * sum(m.numel() for m in matrices[1:]))
        return out

    def select(self, inputs: Tensor, encoder: Tensor, bias: Tensor, slots: int) -> Code:
        screens = _screening_pays(inputs, len(encoder), slots)
        find = _top_k_by_screening if screens else _top_k_by_blas
        values, latents = find(inputs.numpy(), encoder.numpy(), bias.numpy(), slots)
        return Code(torch.from_numpy(latents), torch.from_numpy(values), len(encoder))

    def decode(self, code: Code, decoder: Tensor) -> Tensor:
        out = decoder.new_empty(len(code.values), decoder.shape[1])
        _share_rows(loops.decode_rows, code, decoder, out)
        return out

    def slopes(self, code: Code, errors: Tensor, decoder: Tensor) -> Tensor:
        out = torch.zeros_like(code.values)
        _share_rows(loops.slope_rows, code, errors, decoder, out)
        return out

    def by_latent(self, code: Code) -> ByLatent:
        starts = np.zeros(code.n_latents + 2, np.int64)
        places = np.empty(code.values.numel(), np.int64)
        indices, values = code.indices.numpy().ravel(), code.values.numpy().ravel()
        loops.list_by_latent(indices, values, starts, places)
        return ByLatent(torch.from_numpy(starts[:-1]), torch.from_numpy(places))

    def totals(self, slots: ByLatent, values: Tensor) -> Tensor:
        totals = np.zeros(len(slots.starts) - 1, np.float32)
        starts, places = slots.starts.numpy(), slots.places.numpy()
        loops.add_by_latent(starts, places, values.numpy().ravel(), totals)
        return torch.from_numpy(totals)

    def update(
        self,
        weight: Weight,
        slots: ByLatent,
        values: Tensor,
        rows: Tensor,
        adam: Adam,
        *,
        unit_norm: bool = False,
    ) -> None:
        settings = [adam.rate.numpy(), adam.epsilon.numpy(), 1 - adam.beta1, 1 - adam.beta2]
        arguments = (
            tuple(tensor.numpy() for tensor in weight),
            *(tensor.numpy() for tensor in (*slots, values, rows)),
            np.array(settings, np.float32),
            unit_norm,
        )

        def latents(first: int, last: int) -> None:
            loops.update_latents(first, last, *arguments)

        n_latents, width = weight.value.shape
        threads = _threads_for((values.numel() + 8 * n_latents) * width)
        # Many more pieces than threads, since some latents fire far more often than others.
        _share(latents, n_latents, 16 * threads - 15, threads)


def _share_rows(loop: Callable[..., None], code: Code, *tensors: Tensor) -> None:
    """Run a loop over the code's rows. The first of `tensors` is as wide as the decoder."""
    arrays = [tensor.numpy() for tensor in (code.indices, code.values, *tensors)]
    threads = _threads_for(code.values.numel() * tensors[0].shape[1])
    _share(lambda *span: loop(*span, *arrays), len(code.values), 8 * threads - 7, threads)


def _screening_pays(inputs: Tensor, n_latents: int, k: int) -> bool:
    return min(inputs.shape) >= 128 and n_latents >= 16 * k and integers.has_avx2()


def _empty_heaps(n_rows: int, k: int) -> tuple[ndarray, ndarray]:
    return np.zeros((n_rows, k), np.float32), np.zeros((n_rows, k), np.int64)


def _top_k_by_blas(x: ndarray, encoder: ndarray, bias: ndarray, k: int) -> tuple[ndarray, ndarray]:
    values, latents = _empty_heaps(len(x), k)

    def rows(first: int, last: int) -> None:
        tile = np.empty((last - first, min(_TILE_LATENTS, len(encoder))), np.float32)
        for start in range(0, len(encoder), _TILE_LATENTS):
            part = slice(start, start + _TILE_LATENTS)
            np.matmul(x[first:last], encoder[part].T, out=tile[:, : len(bias[part])])
            loops.keep_largest(tile, bias[part], start, values[first:last], latents[first:last])

    _share_products(rows, len(x), x.size * len(encoder))
    return values, latents


def _top_k_by_screening(
    x: ndarray, encoder: ndarray, bias: ndarray, k: int
) -> tuple[ndarray, ndarray]:
    values, latents = _empty_heaps(len(x), k)
    threads = _threads_for(x.size * len(encoder) // 8)
    rounded = integers.Rounded.space_for(encoder, integers.LATENTS)

    def round_latents(first: int, last: int) -> None:
        screening.round_latents(first, last, encoder, rounded)

    def rows(first: int, last: int) -> None:
        own = slice(first, last)
        screening.select(x[own], encoder, rounded, bias, values[own], latents[own])

    _share(round_latents, len(encoder), threads, threads)
    _share(rows, len(x), threads * -(-len(x) // (threads * _SCREENED_ROWS)), threads)
    return values, latents


def _threads_for(multiplications: int) -> int:
    threads = _taken_threads.get() or torch.get_num_threads()
    return max(1, min(threads, multiplications // _WORK_PER_THREAD))


@contextmanager
def _taking_cores() -> Iterator[None]:
    """Limit BLAS and PyTorch to one thread, as their idle threads would spin on our cores."""
    if _taken_threads.get() is not None:
        yield
        return
    token = _taken_threads.set(torch.get_num_threads())
    try:
        with _other_pools().limit(limits=1):
            yield
    finally:
        _taken_threads.reset(token)


def _share_products(work: Callable[[int, int], None], n_rows: int, multiplications: int) -> None:
    threads = _threads_for(multiplications // 8)
    rounds = -(-n_rows // (threads * _TILE_ROWS))
    with _taking_cores():
        _share(work, n_rows, rounds * threads, threads)


def _share(work: Callable[[int, int], None], total: int, pieces: int, threads: int) -> None:
    """Call `work(first, last)` on pieces of a range, from this thread and from its helpers."""
    pieces = min(pieces, total)
    # Taking from a list's iterator is atomic, so each piece goes to exactly one thread.
    queue = iter([(total * i // pieces, total * (i + 1) // pieces) for i in range(pieces)])

    def drain() -> None:
        # The trainer reports an overflow itself, with its cause.
        with np.errstate(all="ignore"):
            for first, last in queue:
                work(first, last)

    helpers = [_helpers(os.getpid()).submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="hookline-kernels")


@cache
def _other_pools() -> ThreadpoolController:
    return ThreadpoolController()

"""The kernels on the CPU: NumPy's BLAS and Numba's loops, on as many threads as PyTorch has.

The threads are plain Python ones. Numba's own would bring in OpenMP, which aborts forked children.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
import torch
from numpy import ndarray
from threadpoolctl import ThreadpoolController
from torch import Tensor

from hookline.kernels import integers, loops, screening
from hookline.kernels.interface import Adam, Entries, Weight

# A tile of pre-activations stays in the cache, yet is large enough to repay BLAS for packing.
_TILE_ROWS = 1024
_TILE_LATENTS = 1024
_SCREENED_ROWS = 96
# Below this many multiplications, waking another thread costs more than it saves.
_WORK_PER_THREAD = 1 << 21

_taken_threads: ContextVar[int | None] = ContextVar("taken_threads", default=None)


class NumbaKernels:
    def taking_cores(self) -> AbstractContextManager[object]:
        return _taking_cores()

    def multiply(self, left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
        out = left.new_empty(len(left), right.shape[1])
        a, b, c, product = left.numpy(), middle.numpy(), right.numpy(), out.numpy()

        def rows(first: int, last: int) -> None:
            np.matmul(a[first:last] @ b, c, out=product[first:last])

        _share_products(rows, len(a), len(a) * (b.size + c.size))
        return out

    def top_k(self, inputs: Tensor, encoder: Tensor, bias: Tensor, k: int) -> tuple[Tensor, Tensor]:
        screens = _screening_pays(inputs, len(encoder), k)
        find = _top_k_by_screening if screens else _top_k_by_blas
        values, latents = find(inputs.numpy(), encoder.numpy(), bias.numpy(), k)
        return torch.from_numpy(values), torch.from_numpy(latents)

    def decode(self, entries: Entries, decoder: Tensor, n_rows: int) -> Tensor:
        out = decoder.new_empty(n_rows, decoder.shape[1])
        by_row = _grouped(entries.rows, n_rows, entries.latents, entries.values)

        def rows(first: int, last: int) -> None:
            loops.decode_rows(first, last, *by_row, decoder.numpy(), out.numpy())

        threads = _threads_for(len(entries.rows) * decoder.shape[1])
        _share(rows, n_rows, 8 * threads - 7, threads)
        return out

    def update(
        self,
        entries: Entries,
        inputs: Tensor,
        errors: Tensor,
        encoder: Weight,
        decoder: Weight,
        adam: Adam,
    ) -> Tensor:
        n_latents, width = decoder.value.shape
        bias_gradient = np.empty(n_latents, np.float32)
        arguments = (
            *_grouped(entries.latents, n_latents, entries.rows, entries.values),
            inputs.numpy(),
            errors.numpy(),
            tuple(tensor.numpy() for tensor in encoder),
            tuple(tensor.numpy() for tensor in decoder),
            np.array([*adam.corrected(), 1 - adam.beta1, 1 - adam.beta2], np.float32),
            bias_gradient,
        )

        def latents(first: int, last: int) -> None:
            loops.update_latents(first, last, *arguments, *np.empty((2, width), np.float32))

        threads = _threads_for((3 * len(entries.rows) + 16 * n_latents) * width)
        # Many more pieces than threads, since some latents fire far more often than others.
        _share(latents, n_latents, 16 * threads - 15, threads)
        return torch.from_numpy(bias_gradient)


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


def _grouped(keys: Tensor, n_keys: int, others: Tensor, values: Tensor) -> tuple[ndarray, ...]:
    """Where each key's run starts, then `others` and `values` sorted by key."""
    starts = np.zeros(n_keys + 2, np.int64)
    result = starts, np.empty(len(keys), np.int64), np.empty(len(keys), np.float32)
    loops.group(keys.numpy(), others.numpy(), values.numpy(), *result)
    return result


def _threads_for(multiplications: int) -> int:
    threads = _taken_threads.get() or torch.get_num_threads()
    return max(1, min(threads, multiplications // _WORK_PER_THREAD))


@contextmanager
def _taking_cores() -> Iterator[None]:
    """After each operation, BLAS's and PyTorch's threads spin for milliseconds on our cores."""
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

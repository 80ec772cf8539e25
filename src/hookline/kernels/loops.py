"""The CPU's inner loops, compiled by Numba. Each works on a range and releases the GIL."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray

# Sums may be reordered into vector instructions, but NaN must stay NaN so that divergence shows.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
_BLOCK = 32
# An idle latent's moments decay for ever, and many processors crawl on subnormal numbers.
_NEGLIGIBLE = np.float32(1e-30)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cached beside the source, else in the user's cache folder, else compiled in each process."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


@compiled
def push(values: ndarray, latents: ndarray, row: int, value: float, latent: int) -> None:
    """Offer an entry to a row's heap, whose root is the smallest value kept."""
    if not value > values[row, 0]:
        return
    one, k = np.uint64(1), np.uint64(values.shape[1])
    place, child = np.uint64(0), one
    while child < k:
        sibling = min(child + one, k - one)
        child += np.uint64(values[row, sibling] < values[row, child])
        if values[row, child] >= value:
            break
        values[row, place] = values[row, child]
        latents[row, place] = latents[row, child]
        place, child = child, child + child + one
    values[row, place] = value
    latents[row, place] = latent


@compiled
def keep_largest(
    tile: ndarray, bias: ndarray, first_latent: int, values: ndarray, latents: ndarray
) -> None:
    """Offer `tile + bias` to each row's heap. The tile may have spare columns."""
    # Unsigned indices spare Numba's check for negative ones, which would stop vectorisation.
    width = np.uint64(len(bias))
    for row in range(len(values)):
        start = np.uint64(0)
        while start < width:
            stop = min(start + np.uint64(_BLOCK), width)
            floor = values[row, 0]
            larger = np.uint32(0)
            for i in range(start, stop):
                bit = np.uint32(tile[row, i] + bias[i] > floor)
                larger = np.uint32(larger | np.uint32(bit << np.uint32(i - start)))
            while larger:
                column = start + np.uint64(trailing_zeros(larger))
                larger = np.uint32(larger & (larger - np.uint32(1)))
                value = tile[row, column] + bias[column]
                push(values, latents, row, value, first_latent + np.int64(column))
            start = stop


@compiled
def group(
    keys: ndarray,
    others: ndarray,
    values: ndarray,
    starts: ndarray,
    sorted_others: ndarray,
    sorted_values: ndarray,
) -> None:
    """A stable counting sort. `starts`, a zero for each key and two more, gets the runs' starts."""
    for entry in range(len(keys)):
        starts[keys[entry] + 2] += 1
    for key in range(2, len(starts)):
        starts[key] += starts[key - 1]
    for entry in range(len(keys)):
        place = starts[keys[entry] + 1]
        starts[keys[entry] + 1] = place + 1
        sorted_others[place] = others[entry]
        sorted_values[place] = values[entry]


@compiled
def _four(indices: ndarray, values: ndarray, entry: int, stop: int) -> Any:
    """Four entries, since reading four rows at once hides the wait for memory.

    Past `stop` the last is repeated, with the value 0.
    """
    b, c, d = min(entry + 1, stop - 1), min(entry + 2, stop - 1), min(entry + 3, stop - 1)
    return (indices[entry], indices[b], indices[c], indices[d]), (
        values[entry],
        values[b] * np.float32(b > entry),
        values[c] * np.float32(c > b),
        values[d] * np.float32(d > c),
    )


@compiled
def dot_rows(vector: ndarray, table: ndarray, rows: Any) -> Any:
    a, b, c, d = rows
    p = q = r = s = np.float32(0)
    for i in range(len(vector)):
        p += vector[i] * table[a, i]
        q += vector[i] * table[b, i]
        r += vector[i] * table[c, i]
        s += vector[i] * table[d, i]
    return p, q, r, s


@compiled
def _add_rows(total: ndarray, table: ndarray, rows: Any, weights: Any) -> None:
    (a, b, c, d), (p, q, r, s) = rows, weights
    for i in range(len(total)):
        total[i] += p * table[a, i] + q * table[b, i] + r * table[c, i] + s * table[d, i]


@compiled
def decode_rows(
    first: int,
    last: int,
    starts: ndarray,
    latents: ndarray,
    values: ndarray,
    decoder: ndarray,
    out: ndarray,
) -> None:
    for row in range(first, last):
        total = out[row]
        for i in range(len(total)):
            total[i] = 0
        for entry in range(starts[row], starts[row + 1], 4):
            chosen, weights = _four(latents, values, entry, starts[row + 1])
            _add_rows(total, decoder, chosen, weights)


@compiled
def _descend(weight: Any, row: int, gradient: ndarray, adam: ndarray) -> None:
    value, first, second = weight
    rate, epsilon, gain1, gain2 = adam[0], adam[1], adam[2], adam[3]
    zero = np.float32(0)
    for i in range(len(gradient)):
        mean = first[row, i] + gain1 * (gradient[i] - first[row, i])
        square = second[row, i] + gain2 * (gradient[i] * gradient[i] - second[row, i])
        first[row, i] = zero if abs(mean) < _NEGLIGIBLE else mean
        second[row, i] = zero if square < _NEGLIGIBLE else square
        value[row, i] -= rate * mean / (np.sqrt(square) + epsilon)


@compiled
def update_latents(
    first: int,
    last: int,
    starts: ndarray,
    rows: ndarray,
    values: ndarray,
    inputs: ndarray,
    errors: ndarray,
    encoder: Any,
    decoder: Any,
    adam: ndarray,
    bias_gradient: ndarray,
    for_encoder: ndarray,
    for_decoder: ndarray,
) -> None:
    """Build each latent's two gradient rows in the cache and apply them there and then."""
    directions = decoder[0]
    n_inputs, width = inputs.shape
    for latent in range(first, last):
        for i in range(width):
            for_encoder[i] = for_decoder[i] = 0
        total = parallel = np.float32(0)
        for entry in range(starts[latent], starts[latent + 1], 4):
            (a, b, c, d), (p, q, r, s) = _four(rows, values, entry, starts[latent + 1])
            # The loss's slope for each of the four values.
            e, f, g, h = dot_rows(directions[latent], errors, (a, b, c, d))
            f, g, h = f * np.float32(q != 0), g * np.float32(r != 0), h * np.float32(s != 0)
            sources = a % n_inputs, b % n_inputs, c % n_inputs, d % n_inputs
            _add_rows(for_encoder, inputs, sources, (e, f, g, h))
            _add_rows(for_decoder, errors, (a, b, c, d), (p, q, r, s))
            total += e + f + g + h
            parallel += e * p + f * q + g * r + h * s
        bias_gradient[latent] = total
        _descend(encoder, latent, for_encoder, adam)

        for i in range(width):
            for_decoder[i] -= parallel * directions[latent, i]
        _descend(decoder, latent, for_decoder, adam)
        square = np.float32(0)
        for i in range(width):
            square += directions[latent, i] * directions[latent, i]
        shrink = np.float32(1) / np.sqrt(square)
        for i in range(width):
            directions[latent, i] *= shrink

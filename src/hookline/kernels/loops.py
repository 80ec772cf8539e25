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
# Moments below this become zero. An idle latent's would otherwise decay into subnormal numbers,
# on which many processors are very slow.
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
def list_by_latent(indices: ndarray, values: ndarray, starts: ndarray, places: ndarray) -> None:
    """A stable counting sort of the used slots. `starts` comes with n_latents + 2 zeros."""
    for place in range(len(indices)):
        starts[indices[place] + 2] += values[place] != 0
    for latent in range(2, len(starts)):
        starts[latent] += starts[latent - 1]
    for place in range(len(indices)):
        if values[place] != 0:
            places[starts[indices[place] + 1]] = place
            starts[indices[place] + 1] += 1


@compiled
def add_by_latent(starts: ndarray, places: ndarray, values: ndarray, totals: ndarray) -> None:
    for latent in range(len(totals)):
        for entry in range(starts[latent], starts[latent + 1]):
            totals[latent] += values[places[entry]]


@compiled
def _list_used(values: ndarray, used: ndarray) -> int:
    """Put the numbers of a row's used slots at the front of `used`, and count them."""
    count = 0
    for slot in range(len(values)):
        used[count] = slot
        count += values[slot] != 0
    return count


@compiled
def _four(places: ndarray, values: ndarray, entry: int, stop: int) -> Any:
    """The next four places and their values: reading four rows at once hides the wait for memory.

    Past `stop` the last place is repeated, with the value 0.
    """
    a, b = places[entry], places[min(entry + 1, stop - 1)]
    c, d = places[min(entry + 2, stop - 1)], places[min(entry + 3, stop - 1)]
    return (a, b, c, d), (
        values[a],
        values[b] * np.float32(b != a),
        values[c] * np.float32(c != b),
        values[d] * np.float32(d != c),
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
    first: int, last: int, indices: ndarray, values: ndarray, decoder: ndarray, out: ndarray
) -> None:
    used = np.empty(values.shape[1], np.int64)
    for row in range(first, last):
        total, latents, count = out[row], indices[row], _list_used(values[row], used)
        for i in range(len(total)):
            total[i] = 0
        for entry in range(0, count, 4):
            (a, b, c, d), weights = _four(used, values[row], entry, count)
            _add_rows(total, decoder, (latents[a], latents[b], latents[c], latents[d]), weights)


@compiled
def slope_rows(
    first: int,
    last: int,
    indices: ndarray,
    values: ndarray,
    errors: ndarray,
    decoder: ndarray,
    out: ndarray,
) -> None:
    used = np.empty(values.shape[1], np.int64)
    for row in range(first, last):
        latents, count = indices[row], _list_used(values[row], used)
        for entry in range(0, count, 4):
            (a, b, c, d), _ = _four(used, values[row], entry, count)
            four = latents[a], latents[b], latents[c], latents[d]
            out[row, a], out[row, b], out[row, c], out[row, d] = dot_rows(
                errors[row], decoder, four
            )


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
def _dot(first: ndarray, second: ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@compiled
def update_latents(
    first: int,
    last: int,
    weight: Any,
    starts: ndarray,
    places: ndarray,
    values: ndarray,
    rows: ndarray,
    adam: ndarray,
    unit_norm: bool,
) -> None:
    """Build each latent's gradient while it fits the cache, and apply it at once."""
    gradient, slots, flat = np.empty(rows.shape[1], np.float32), values.shape[1], values.ravel()
    for latent in range(first, last):
        own = weight[0][latent]
        for i in range(len(gradient)):
            gradient[i] = 0
        for entry in range(starts[latent], starts[latent + 1], 4):
            (a, b, c, d), factors = _four(places, flat, entry, starts[latent + 1])
            _add_rows(gradient, rows, (a // slots, b // slots, c // slots, d // slots), factors)
        if unit_norm:
            along = _dot(gradient, own)
            for i in range(len(gradient)):
                gradient[i] -= along * own[i]
        _descend(weight, latent, gradient, adam)
        if unit_norm:
            shrink = np.float32(1) / np.sqrt(_dot(own, own))
            for i in range(len(own)):
                own[i] *= shrink

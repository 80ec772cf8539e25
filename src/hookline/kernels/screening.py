"""Each row's largest pre-activations, without computing most of them in float32.

An 8-bit product, plus a margin for its error, gives a bound on every pre-activation. Only a latent
whose bound is above the row's k-th value is computed in float32, so every value that is kept is
exact. The choice is approximate: unless the data was built against the dither, the chance that a
latent exceeds its bound, and so may be passed over, is below 2 in 10^8.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray

from hookline.kernels import integers
from hookline.kernels.integers import LATENTS, ROWS, Rounded
from hookline.kernels.loops import compiled, dot_rows, push

# A sum of uniform errors is this many deviations high with a chance below exp(-6**2 / 2).
_DEVIATIONS = 6
_GROUPS_PER_KEPT = 4


def round_latents(first: int, last: int, encoder: ndarray, out: Rounded) -> None:
    integers.round_vectors(first, last, encoder, LATENTS, integers.dithers(encoder.shape[1]), out)


def select(
    x: ndarray, encoder: ndarray, rounded: Rounded, bias: ndarray, values: ndarray, latents: ndarray
) -> None:
    """Fill each row's heap, which starts as zeros. `rounded` is from `round_latents`."""
    rows, width = Rounded.space_for(x, ROWS), x.shape[1]
    integers.round_vectors(0, len(x), x, ROWS, integers.dithers(width), rows)
    sums = np.empty((len(rows.pairs) * ROWS.block, len(rounded.pairs) * LATENTS.block), np.int32)
    integers.multiply(rows, rounded, sums)
    rows.offsets[:] += _DEVIATIONS * integers.error_deviation(width)
    _rescore(sums, rows, rounded, x, encoder, bias, values, latents)


@compiled
def _rescore(
    sums: ndarray,
    rows: Rounded,
    rounded: Rounded,
    x: ndarray,
    encoder: ndarray,
    bias: ndarray,
    values: ndarray,
    latents: ndarray,
) -> None:
    k, offsets, scales = values.shape[1], rounded.offsets, rounded.scales
    n_groups = -(-_GROUPS_PER_KEPT * k // 32) * 32
    by_group = np.zeros((-(-len(bias) // n_groups), n_groups), np.float32)
    bounds, maxima = by_group.reshape(-1), np.empty(n_groups, np.float32)
    flags = np.empty(len(bounds), np.uint8)
    found = np.zeros(len(bounds) + 3, np.int64)
    for row in range(len(x)):
        offset, scale = rows.offsets[row], rows.scales[row]
        for i in range(len(bias)):
            product = np.float32(sums[row, i]) + offset + offsets[i]
            bounds[i] = product * scale * scales[i] + bias[i]
        # Try the latents with the highest bounds first. Their exact values then rule out most
        # of the others, which the second round would otherwise compute.
        floor = _kth_largest_or_less(by_group, k, maxima)
        for _ in range(2):
            count = _take_above(bounds, floor, flags, found)
            for first in range(0, count, 4):
                four = found[first], found[first + 1], found[first + 2], found[first + 3]
                products = dot_rows(x[row], encoder, four)
                for i in range(min(4, count - first)):
                    push(values, latents, row, products[i] + bias[four[i]], four[i])
            floor = values[row, 0]


@compiled
def _kth_largest_or_less(values: ndarray, k: int, maxima: ndarray) -> np.float32:
    """A level, 0 or more, that the largest values of k columns exceed, and so k values do."""
    maxima[:] = 0
    for line in range(len(values)):
        for i in range(len(maxima)):
            value, largest = values[line, i], maxima[i]
            maxima[i] = value if value > largest else largest
    # Positive floats sort as their bits do, so the level is found one bit after another.
    bits, level = maxima.view(np.int32), np.int32(0)
    for shift in range(30, 15, -1):
        trial, above = np.int32(level | (1 << shift)), np.int32(0)
        for i in range(len(bits)):
            above = np.int32(above + np.int32(bits[i] > trial))
        level = trial if above >= k else level
    return np.int32(level).view(np.float32)


@compiled
def _take_above(bounds: ndarray, floor: np.float32, flags: ndarray, found: ndarray) -> int:
    """List the latents whose bounds are above `floor`, and zero those bounds."""
    for i in range(len(bounds)):
        flags[i] = not bounds[i] <= floor  # A vector that holds infinity has NaN for a bound.
    count, words = 0, flags.view(np.uint64)
    for word in range(len(words)):
        above = words[word]
        while above:
            latent = 8 * word + np.int64(trailing_zeros(above)) // 8
            above &= above - np.uint64(1)
            found[count], bounds[latent] = latent, 0
            count += 1
    return count

"""Screening latents with a 16-bit product, which AVX2 multiplies twice as fast as float32.

Rows and latents are scaled to one norm and rounded. Rounding moves their product by at most a known
amount, so adding that gives an upper bound on every pre-activation. The few latents with the
highest bounds are then computed in float32. If a row's k-th value is no less than the best bound
left out, the row is proved exact; the caller recomputes any other.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy import ndarray

from hookline.sae.kernels.loops import compiled, dot_rows, keep_largest

# A block of 6 rows by 16 latents keeps its sums in 12 of the 16 vector registers.
BLOCK_ROWS, BLOCK_LATENTS, _LANES = 6, 16, 8
_TILE_LATENTS = 16 * BLOCK_LATENTS
# No element of a vector this long leaves int16, and no product of two leaves int32.
_NORM = 32_000


@cache
def _features() -> list[str]:
    return cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def has_avx2() -> bool:
    return "+avx2" in _features()


def suits_processor() -> bool:
    """With AVX-512, BLAS is as wide in float32 as this is in 16 bits."""
    return has_avx2() and "+avx512f" not in _features()


def space_for(vectors: ndarray, block: int) -> tuple[ndarray, ndarray]:
    """Room for the rounded `vectors` in whole blocks, and for their scales."""
    count, width = vectors.shape
    padded = -(-count // block) * block
    return np.empty((padded // block, -(-width // 2), block), np.int32), np.empty(
        padded, np.float32
    )


@compiled
def round_vectors(first: int, last: int, vectors: ndarray, out: ndarray, scales: ndarray) -> None:
    """`out[g, p, v]` gets elements 2p and 2p + 1 of the v-th vector of block g, as two int16."""
    count, width = vectors.shape
    _, n_pairs, group = out.shape
    pairs = np.empty(n_pairs, np.int32)
    rounded = pairs.view(np.int16)
    rounded[-1] = 0
    for row in range(first, last):
        source = min(row, count - 1)  # padding repeats the last vector
        square = np.float32(1e-30)
        for i in range(width):
            square += vectors[source, i] * vectors[source, i]
        scales[row] = np.sqrt(square) / np.float32(_NORM)
        gain = np.float32(1) / scales[row]
        for i in range(width):
            rounded[i] = np.int16(np.int32(np.rint(vectors[source, i] * gain)))
        block, place = row // group, row % group
        for pair in range(n_pairs):
            out[block, pair, place] = pairs[pair]


@intrinsic
def _multiply_block(_: Any, rows: Any, latents: Any, start: Any, out: Any) -> Any:
    """`out = start + rows.T @ latents` for one block. Numba cannot vectorise this by itself."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, latents, out = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 1, 3)
        )
        words, halves = ir.VectorType(ir.IntType(32), _LANES), ir.VectorType(ir.IntType(16), 16)
        multiply_pairs = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(words, [halves, halves]), "llvm.x86.avx2.pmadd.wd"
        )

        def at(array: Any, line: Any, length: int, column: int) -> Any:
            offset = builder.add(builder.mul(line, line.type(length)), line.type(column))
            return builder.gep(array.data, [offset])

        def spread(word: Any) -> Any:
            one = builder.insert_element(words(None), word, word.type(0))
            return builder.shuffle_vector(one, one, words(None))

        columns = range(0, BLOCK_LATENTS, _LANES)
        sums = {
            (row, column): cgutils.alloca_once_value(builder, spread(arguments[2]))
            for row in range(BLOCK_ROWS)
            for column in columns
        }
        with cgutils.for_range(builder, builder.extract_value(rows.shape, 0)) as loop:
            weights = {
                column: builder.load(
                    at(latents, loop.index, BLOCK_LATENTS, column), align=4, typ=halves
                )
                for column in columns
            }
            for (row, column), total in sums.items():
                pair = spread(builder.load(at(rows, loop.index, BLOCK_ROWS, row)))
                product = builder.call(
                    multiply_pairs, [builder.bitcast(pair, halves), weights[column]]
                )
                builder.store(builder.add(builder.load(total), product), total)
        for (row, column), total in sums.items():
            place = at(out, cgutils.intp_t(row), _TILE_LATENTS, column)
            builder.store(builder.load(total), builder.bitcast(place, words.as_pointer()), align=4)

    return types.void(rows, latents, types.int32, out), emit


@compiled
def keep_highest_bounds(
    rows: ndarray,
    row_scales: ndarray,
    encoder: ndarray,
    encoder_scales: ndarray,
    bias: ndarray,
    bounds: ndarray,
    latents: ndarray,
) -> None:
    """Fill each row's heap with the latents whose pre-activations may be largest."""
    # Rounding moves a vector by at most half the root of its width. The rest is for float32's own.
    slack = np.int32(1.05 * _NORM * np.sqrt(2 * rows.shape[1]))
    sums = np.empty((len(row_scales), _TILE_LATENTS), np.int32)
    tile = np.empty(sums.shape, np.float32)
    for start in range(0, len(bias), _TILE_LATENTS):
        stop = min(start + _TILE_LATENTS, len(bias))
        for latent in range(start, stop, BLOCK_LATENTS):
            for block in range(len(rows)):
                corner = sums[block * BLOCK_ROWS :, latent - start :]
                _multiply_block(rows[block], encoder[latent // BLOCK_LATENTS], slack, corner)
        scales = encoder_scales[start:stop]
        for row in range(len(bounds)):
            for i in range(len(scales)):
                tile[row, i] = np.float32(sums[row, i]) * row_scales[row] * scales[i]
        keep_largest(tile, bias[start:stop], start, bounds, latents)


@compiled
def rescore(
    inputs: ndarray, encoder: ndarray, bias: ndarray, bounds: ndarray, latents: ndarray
) -> None:
    """Replace the bounds with the pre-activations themselves. A row has a multiple of four."""
    for row in range(len(bounds)):
        for first in range(0, bounds.shape[1], 4):
            own = latents[row, first:]
            products = dot_rows(inputs[row], encoder, (own[0], own[1], own[2], own[3]))
            for i in range(4):
                if bounds[row, first + i] > 0:
                    bounds[row, first + i] = products[i] + bias[own[i]]

"""Products of vectors that are rounded to bytes, which AVX2 multiplies twice as fast as float32.

Before rounding, each element is moved by a fixed random amount that the product takes off again.
With such a dither the rounding errors are uniform and independent, for any vectors that are
themselves independent of it.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy import ndarray

from hookline.kernels.loops import compiled

# Sums stay in 16 bits for this many elements, and then move to 32.
_CHUNK = 128
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
# AVX-512 has the same instruction at twice the width, which gives the same sums.
_LANES, _MULTIPLY_PAIRS = (
    (32, "llvm.x86.avx512.pmaddubs.w.512")
    if "+avx512bw" in _FEATURES
    else (16, "llvm.x86.avx2.pmadd.ub.sw")
)


class Format(NamedTuple):
    """How one side of the product is rounded and laid out."""

    side: int
    block: int
    """Vectors that are multiplied together. The sums of two blocks fill 12 vector registers."""
    largest: int
    chunk_norm: int
    zero: int
    """The instruction reads one side's bytes as unsigned."""


# These limits keep the product of two pairs, and that of two chunks, within int16, even if every
# element rounds up.
ROWS = Format(side=0, block=6, largest=126, chunk_norm=204, zero=0)
LATENTS = Format(side=1, block=2 * _LANES, largest=62, chunk_norm=140, zero=64)


class Rounded(NamedTuple):
    """A row's product with a latent is about `(sum + both offsets) * both scales`."""

    pairs: ndarray
    """(blocks, chunks, pairs, block): two neighbouring bytes of a vector, as one int16."""
    starts: ndarray
    """(blocks, chunks, block): where a row's sum starts, to cancel the latents' zero."""
    scales: ndarray
    offsets: ndarray

    @classmethod
    def space_for(cls, vectors: ndarray, format: Format) -> "Rounded":
        blocks, chunks = -(-len(vectors) // format.block), -(-vectors.shape[1] // _CHUNK)
        return cls(
            np.zeros((blocks, chunks, _CHUNK // 2, format.block), np.int16),
            np.zeros((blocks, chunks, format.block), np.int16),
            *np.empty((2, len(vectors)), np.float32),
        )


def has_avx2() -> bool:
    return "+avx2" in _FEATURES


@cache
def dithers(width: int) -> ndarray:
    return np.random.default_rng(0).uniform(-0.5, 0.5, (2, width)).astype(np.float32)


def error_deviation(width: int) -> float:
    """An upper bound on the standard deviation of a product's error, before it is scaled."""
    norms = np.array([ROWS.chunk_norm, LATENTS.chunk_norm + np.sqrt(_CHUNK) / 2])
    return float(np.sqrt(-(-width // _CHUNK) * np.square(norms).sum() / 12))


@compiled
def _scale(vector: ndarray, format: Format) -> np.float32:
    # The bits of positive floats sort as they do, and a maximum of integers is vectorised.
    bits, largest_bits = vector.view(np.int32), np.int32(0)
    for i in range(len(bits)):
        largest_bits = max(largest_bits, np.int32(bits[i] & np.int32(0x7FFFFFFF)))
    longest = np.float32(1e-30)
    for start in range(0, len(vector), _CHUNK):
        chunk, square = vector[start : start + _CHUNK], np.float32(0)
        for i in range(len(chunk)):
            square += chunk[i] * chunk[i]
        longest = max(longest, square)
    largest = np.int32(largest_bits).view(np.float32)
    return np.float32(max(largest / format.largest, np.sqrt(longest) / format.chunk_norm))


@compiled
def round_vectors(
    first: int, last: int, vectors: ndarray, format: Format, dither: ndarray, out: Rounded
) -> None:
    own, other = dither[format.side], dither[1 - format.side]
    _, n_chunks, n_pairs, _ = out.pairs.shape
    pairs = np.zeros((n_chunks, n_pairs), np.int16)
    by_chunk = pairs.view(np.int8)
    rounded, zero = by_chunk.reshape(-1), np.int32(format.zero)
    for number in range(first, last):
        vector = vectors[number]
        out.scales[number] = _scale(vector, format)
        gain, offset = np.float32(1) / out.scales[number], np.float32(0)
        for i in range(len(vector)):
            whole = np.rint(vector[i] * gain + own[i])
            offset += (np.float32(0.5) * own[i] - whole) * other[i]
            rounded[i] = np.int8(np.int32(np.int32(whole) + zero))
        out.offsets[number] = offset
        block, place = divmod(number, format.block)
        for chunk in range(n_chunks):
            total = np.int16(0)
            for i in range(_CHUNK):
                total = np.int16(total + by_chunk[chunk, i])
            out.starts[block, chunk, place] = np.int16(-LATENTS.zero * total)
            for pair in range(n_pairs):
                out.pairs[block, chunk, pair, place] = pairs[chunk, pair]


@compiled
def multiply(rows: Rounded, latents: Rounded, sums: ndarray) -> None:
    """`sums` is int32, with a place for every row and latent of their whole blocks."""
    for latent in range(len(latents.pairs)):
        for row in range(len(rows.pairs)):
            _multiply_block(rows.pairs, rows.starts, latents.pairs, sums, row, latent)


@intrinsic
def _multiply_block(
    _: Any, rows: Any, starts: Any, latents: Any, out: Any, row_block: Any, latent_block: Any
) -> Any:
    """One block of `multiply`, in LLVM's own terms: Numba cannot vectorise this by itself."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, starts, latents, out = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(4)
        )
        row_block, latent_block = arguments[4:]
        octets = ir.VectorType(ir.IntType(8), 2 * _LANES)
        halves, words = (ir.VectorType(ir.IntType(bits), _LANES) for bits in (16, 32))
        multiply_pairs = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(halves, [octets, octets]), _MULTIPLY_PAIRS
        )
        number = cgutils.intp_t

        def at(array: Any, *indices: Any) -> Any:
            shape = cgutils.unpack_tuple(builder, array.shape)
            return cgutils.get_item_pointer2(
                context, builder, array.data, shape, shape, "C", indices
            )

        def as_vector(pointer: Any, kind: Any) -> Any:
            return builder.bitcast(pointer, kind.as_pointer())

        def spread(pointer: Any) -> Any:
            one = builder.insert_element(halves(None), builder.load(pointer), cgutils.int32_t(0))
            return builder.shuffle_vector(one, one, words(None))

        def add(total: Any, more: Any) -> None:
            builder.store(builder.add(builder.load(total), more), total)

        columns = range(0, LATENTS.block, _LANES)
        places = [(row, column) for row in range(ROWS.block) for column in columns]
        totals = {place: cgutils.alloca_once_value(builder, words(None)) for place in places}
        with cgutils.for_range(builder, builder.extract_value(rows.shape, 1)) as chunk:
            sums = {
                (row, column): cgutils.alloca_once_value(
                    builder, spread(at(starts, row_block, chunk.index, number(row)))
                )
                for row, column in places
            }
            row_pairs = at(rows, row_block, chunk.index, number(0), number(0))
            latent_pairs = at(latents, latent_block, chunk.index, number(0), number(0))
            with cgutils.for_range(builder, number(_CHUNK // 2)) as pair:
                values = builder.gep(row_pairs, [builder.mul(pair.index, number(ROWS.block))])
                line = builder.gep(latent_pairs, [builder.mul(pair.index, number(LATENTS.block))])
                for row, column in places:
                    weights = builder.load(
                        as_vector(builder.gep(line, [number(column)]), octets), align=2
                    )
                    value = builder.bitcast(spread(builder.gep(values, [number(row)])), octets)
                    add(sums[row, column], builder.call(multiply_pairs, [weights, value]))
            for place in places:
                add(totals[place], builder.sext(builder.load(sums[place]), words))
        top = builder.mul(row_block, number(ROWS.block))
        left = builder.mul(latent_block, number(LATENTS.block))
        for row, column in places:
            target = at(out, builder.add(top, number(row)), builder.add(left, number(column)))
            total = builder.load(totals[row, column])
            builder.store(total, as_vector(target, words), align=4)

    return types.void(rows, starts, latents, out, types.intp, types.intp), emit

"""A keyed permutation of any length, evaluated only where it is asked for."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from hookline.store.splits import mix_bits

Indices = NDArray[np.int64]

# A Feistel network over halves of a few bits reaches few of the possible permutations.
_SORTED_UP_TO = 4096
_ROUNDS = 6


def derive_key(*parts: int | str) -> int:
    """64 bits that depend on every part. NumPy's generators may change; saved orders may not."""
    return xxhash.xxh3_64_intdigest(":".join(map(str, parts)).encode())


def scramble(values: Indices, key: int) -> Indices:
    """A non-negative pseudo-random number for each value (the SplitMix64 generator)."""
    bits = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    return (mix_bits(bits) >> 1).view(np.int64)


class Permutation:
    """A bijection of `range(length)`, for any length below 2**60, in constant memory.

    A Feistel network permutes the cells of a near-square grid. The grid's height is any integer,
    so it overshoots `length` by less than one line and cycle walking is rare.
    """

    def __init__(self, length: int, key: int) -> None:
        self._length = length
        self._width_bits = length.bit_length() // 2
        self._height = -(-length >> self._width_bits)
        self._keys = [np.uint32(derive_key(key, number) >> 32) for number in range(_ROUNDS)]
        self._table = None
        if length <= _SORTED_UP_TO:
            self._table = np.argsort(scramble(np.arange(length), key), kind="stable")

    def __call__(self, indices: Indices) -> Indices:
        if self._table is not None:
            return self._table[indices]
        result = self._permute_grid(indices)
        outside = np.flatnonzero(result >= self._length)
        while len(outside):
            result[outside] = self._permute_grid(result[outside])
            outside = outside[result[outside] >= self._length]
        return result

    def _permute_grid(self, cells: Indices) -> Indices:
        bits, height = self._width_bits, np.uint32(self._height)
        x = (cells & ((1 << bits) - 1)).astype(np.uint32)
        y = (cells >> bits).astype(np.uint32)
        for x_key, y_key in zip(self._keys[::2], self._keys[1::2], strict=True):
            x ^= _hash(y, x_key) >> (32 - bits)
            shift = _hash(x, y_key)
            y += shift - shift // height * height  # NumPy vectorises // by a scalar, but not %
            np.minimum(y, y - height, out=y)  # modulo the height: unsigned, so a negative is huge
        return (y.astype(np.int64) << bits) | x


def _hash(values: NDArray[np.uint32], key: np.uint32) -> NDArray[np.uint32]:
    mixed = values ^ key
    mixed *= np.uint32(0x9E3779B1)
    mixed ^= mixed >> 15
    mixed *= np.uint32(0x85EBCA6B)
    return mixed

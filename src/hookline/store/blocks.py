"""Checksums of blocks of rows, which let any part of a shard be checked without the rest."""

import struct
from itertools import starmap

import numpy as np
import xxhash

# Part of the format. It is so small that a row of activations is usually a block by itself, and
# a shuffled read then fetches nothing that it does not need.
BLOCK_BYTES = 512
CHECKSUM = np.dtype("<u4")
# Hashing holds the GIL, so other threads get a turn after this much.
_HASHED_AT_ONCE = 4 << 20


def block_rows(row_bytes: int) -> int:
    return -(-BLOCK_BYTES // row_bytes)


def block_count(rows: int, row_bytes: int) -> int:
    return -(-rows // block_rows(row_bytes))


def hash_blocks(blocks: np.ndarray) -> np.ndarray:
    """The low 32 bits of the XXH3 of each row of `blocks`, a contiguous (n, bytes) array."""
    found = np.empty(len(blocks), CHECKSUM)
    cutter, step = struct.Struct(f"{blocks.shape[1]}s"), -(-_HASHED_AT_ONCE // blocks.shape[1])
    for start in range(0, len(blocks), step):
        # `struct` cuts an array into rows in half the time that NumPy takes.
        some = blocks[start : start + step]
        hashes = starmap(xxhash.xxh3_64_intdigest, cutter.iter_unpack(some.data))
        found[start : start + step] = np.fromiter(hashes, np.uint64, len(some))
    return found


def salt(file_checksum: str) -> int:
    """Ties a file's block checksums to the manifest: those of another store then fit nothing."""
    return xxhash.xxh3_64_intdigest(file_checksum.encode()) & 0xFFFFFFFF


class FileHash:
    """The checksum of a file and those of its blocks, from its bytes in pieces of any size."""

    def __init__(self, block_bytes: int) -> None:
        self._size, self._whole = block_bytes, xxhash.xxh3_64()
        self._hashes: list[np.ndarray] = []
        self._rest = np.empty(0, np.uint8)

    def update(self, content: bytes | memoryview) -> None:
        self._whole.update(content)
        data = np.frombuffer(content, np.uint8)
        if len(self._rest):
            data = np.concatenate([self._rest, data])
        cut = len(data) - len(data) % self._size
        self._hashes.append(hash_blocks(data[:cut].reshape(-1, self._size)))
        self._rest = data[cut:].copy()

    def hexdigest(self) -> str:
        return self._whole.hexdigest()

    def block_checksums(self) -> np.ndarray:
        """As the format keeps them. A short last block is filled up with zeros."""
        last = np.pad(self._rest, (0, -len(self._rest) % self._size)).reshape(-1, self._size)
        hashes = np.concatenate([*self._hashes, hash_blocks(last)])
        return (hashes ^ salt(self.hexdigest())).astype(CHECKSUM)

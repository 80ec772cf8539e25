"""A column's rows, each compared with its block's checksum every time that it is read."""

import os
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hookline._buckets import side_by_side
from hookline.errors import DamagedFileError
from hookline.store.blocks import CHECKSUM, FileHash, hash_blocks, salt
from hookline.store.integrity import content_problem, damaged
from hookline.store.manifest import ShardFile
from hookline.store.ranges import BucketFiles
from hookline.store.units import UnitFiles, spans

# Bytes can be altered on their way from a bucket, so wrong ones are read this many times in all.
_READS = 6
_HASHED_AT_ONCE = 4 << 20


class SavedChecksums(NamedTuple):
    """The store's files of block checksums, which all its columns share."""

    files: UnitFiles
    firsts: np.ndarray  # Where each shard's part for this column starts in them; -1 if it has none.


class BlockChecksums:
    """What each block of a column should hash to.

    With `hold`, a shard's checksums stay in memory once it has been touched. Otherwise they are
    read along with their blocks. A shard of version 1 has none, so it is read whole and compared
    with the manifest, and the checksums of its blocks are taken from that reading.
    """

    def __init__(
        self, blocks: UnitFiles, of_files: Sequence[str], saved: SavedChecksums, hold: bool
    ) -> None:
        self._blocks, self._of_files, self._saved, self._hold = blocks, of_files, saved, hold
        self._salts = np.array([salt(checksum) for checksum in of_files], CHECKSUM)
        self._shifts = saved.firsts - blocks.starts[:-1]
        self._held = np.empty(blocks.starts[-1] if hold else 0, CHECKSUM)
        self._is_held = np.zeros(len(of_files), bool)
        self._locks: dict[tuple[int, int], threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockChecksums, (self._blocks, self._of_files, self._saved, self._hold)

    def of(self, indices: np.ndarray, mapped: bool) -> np.ndarray:
        shards = self._blocks.shards_of(indices)
        if not self._hold:
            return self._read(indices + self._shifts[shards], mapped) ^ self._salts[shards]
        if missing := set(shards[~self._is_held[shards]].tolist()):
            side_by_side(self._load, sorted(missing), self._blocks.at_once)
        return self._held[indices] ^ self._salts[shards]

    def read_again(self, indices: np.ndarray) -> None:
        """Held checksums may have been altered on their way, like the blocks themselves."""
        if self._hold:
            shards = self._blocks.shards_of(indices)
            if (saved := self._saved.firsts[shards] >= 0).any():
                self._held[indices[saved]] = self._read((indices + self._shifts[shards])[saved])

    def blame(self, shard: int) -> DamagedFileError:
        """The error for a shard whose blocks do not fit, which names the file that is at fault."""
        path, first = self._blocks.path(shard), self._saved.firsts[shard : shard + 1]
        file = ShardFile(path, int(self._blocks.sizes[shard]), self._of_files[shard])
        problem = content_problem(file)
        if not problem and first[0] >= 0:
            other = self._saved.files.path(int(self._saved.files.shards_of(first)[0]))
            problem = f"{other} does not fit {path}: it is damaged, or reads of them are unreliable"
        return damaged([problem or f"{path} reads differently each time"])

    def _read(self, places: np.ndarray, mapped: bool = False) -> np.ndarray:
        found, files = np.empty((len(places), CHECKSUM.itemsize), np.uint8), self._saved.files
        (files.gather if mapped else files.read)(places, found)
        return found.view(CHECKSUM)[:, 0]

    def _load(self, shard: int) -> None:
        start, stop = self._blocks.starts[shard : shard + 2]
        # A lock for each process, since a forked worker could inherit one that is held.
        with self._locks.setdefault((os.getpid(), shard), threading.Lock()):
            if self._is_held[shard]:
                return
            if self._saved.firsts[shard] >= 0:
                self._held[start:stop] = self._read(np.arange(start, stop) + self._shifts[shard])
            else:
                self._held[start:stop] = self._compute(shard)
            self._is_held[shard] = True

    def _compute(self, shard: int) -> np.ndarray:
        blocks, size = self._blocks, int(self._blocks.sizes[shard])
        start, stop = blocks.starts[shard : shard + 2].tolist()
        step = -(-_HASHED_AT_ONCE // blocks.unit_bytes)
        buffer = np.empty((min(step, stop - start), blocks.unit_bytes), np.uint8)
        for _ in range(_READS):
            hashed = FileHash(blocks.unit_bytes)
            for first in range(start, stop, step):
                piece = buffer[: stop - first]
                blocks.read(np.arange(first, first + len(piece)), piece)
                hashed.update(piece.reshape(-1)[: size - (first - start) * blocks.unit_bytes].data)
            if hashed.hexdigest() == self._of_files[shard]:
                return hashed.block_checksums()
        raise self.blame(shard)


class CheckedRows:
    """`starts` has each shard's first row, and a unit of `blocks` is a whole number of rows."""

    def __init__(
        self, blocks: UnitFiles, checksums: BlockChecksums, starts: np.ndarray, row_bytes: int
    ) -> None:
        self._blocks, self._checksums = blocks, checksums
        self.is_remote = isinstance(blocks, BucketFiles)
        self._starts, self._row_bytes = starts, row_bytes
        self._block_rows = blocks.unit_bytes // row_bytes
        self._blocks_at_once = -(-blocks.piece_bytes // blocks.unit_bytes)
        # Added to a row's number, this counts the rows that fill up earlier shards' last blocks.
        self._padding = blocks.starts * self._block_rows - starts

    @cached_property
    def files(self) -> list[Path]:
        return [self._blocks.path(shard) for shard in range(len(self._starts) - 1)]

    def read(self, start: int, stop: int, out: torch.Tensor) -> None:
        size, step = self._block_rows, self._blocks_at_once * self._block_rows
        for first in range(start, stop, step):
            end = min(first + step, stop)
            target = out.numpy()[first - start : end - start]
            if size == 1:
                self._fetch(np.arange(first, end), target, mapped=False)
                continue
            low, high = (self._padded(np.array([first, end - 1])) // size).tolist()
            found = self._rows_of(np.arange(low, high + 1), mapped=False)
            for shard, within, place in spans(self._starts, first, end):
                base = (int(self._blocks.starts[shard]) - low) * size
                target[place] = found[base + within.start : base + within.stop]

    def gather(self, indices: np.ndarray, out: torch.Tensor, mapped: bool) -> None:
        target, size = out.numpy(), self._block_rows
        if size == 1:
            self._fetch(indices, target, mapped)
            return
        rising = np.argsort(indices, kind="stable")
        blocks, offsets = np.divmod(self._padded(indices[rising]), size)
        is_new = np.append(True, blocks[1:] != blocks[:-1])
        wanted, shelves = blocks[is_new], np.cumsum(is_new) - 1
        for first in range(0, len(wanted), self._blocks_at_once):
            found = self._rows_of(wanted[first : first + self._blocks_at_once], mapped)
            part = slice(*np.searchsorted(shelves, [first, first + self._blocks_at_once]))
            target[rising[part]] = found.take((shelves[part] - first) * size + offsets[part], 0)

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        return rows + self._padding[np.searchsorted(self._starts[1:], rows, side="right")]

    def _rows_of(self, blocks: np.ndarray, mapped: bool) -> np.ndarray:
        found = np.empty((len(blocks), self._blocks.unit_bytes), np.uint8)
        self._fetch(blocks, found, mapped)
        return found.reshape(-1, self._row_bytes)

    def _fetch(self, blocks: np.ndarray, out: np.ndarray, mapped: bool) -> None:
        (self._blocks.gather if mapped else self._blocks.read)(blocks, out)
        wrong = np.flatnonzero(hash_blocks(out) != self._checksums.of(blocks, mapped))
        for _ in range(_READS - 1):
            if len(wrong):
                again, found = blocks[wrong], out[wrong]
                self._checksums.read_again(again)
                self._blocks.read(again, found)
                out[wrong] = found
                wrong = wrong[hash_blocks(found) != self._checksums.of(again, mapped=False)]
        if len(wrong):
            raise self._checksums.blame(int(self._blocks.shards_of(blocks[wrong])[0]))

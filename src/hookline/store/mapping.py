"""A column's shard files, read as one array of bytes."""

import ctypes
import math
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hookline.errors import DamagedFileError
from hookline.store.integrity import raise_problems, size_problem
from hookline.store.manifest import REPAIR

# Linux allows a process 65,530 mappings by default. A shard takes up to two, in each column.
MOST_MAPPED_SHARDS = 4096
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


def spans(starts: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
    """Cut rows `start` to `stop` by shard: (shard, rows within it, rows within the range)."""
    first = int(np.searchsorted(starts, start, side="right")) - 1
    for shard in range(first, int(np.searchsorted(starts, stop))):
        base = int(starts[shard])
        low, high = max(start, base), min(stop, int(starts[shard + 1]))
        yield shard, slice(low - base, high - base), slice(low - start, high - start)


class ShardFiles:
    """Ranges are read with `pread`, and scattered rows through one flat mapping of all shards.

    The mapping is a reserved range of addresses. Each shard is mapped into it, on first use, at an
    offset that is a whole number of both pages and rows. So a gather over any number of shards is
    a single `index_select`, and no file stays open.
    """

    def __init__(self, files: Sequence[Path], starts: np.ndarray, row_bytes: int) -> None:
        self.files, self._starts, self._row_bytes = list(files), starts, row_bytes
        self._names = [os.fsencode(file) for file in files]
        self._sizes: list[int] = (np.diff(starts) * row_bytes).tolist()
        alignment = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, row_bytes)
        self._slots = np.cumsum([0, *(-(-np.diff(starts) // alignment) * alignment)])
        self._shifts = self._slots - starts
        self._flat: torch.Tensor | None = None
        self._mapped = [False] * len(files)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardFiles, (self.files, self._starts, self._row_bytes)

    def read(self, start: int, stop: int, out: torch.Tensor) -> None:
        for shard, within, target in spans(self._starts, start, stop):
            with self._opened(shard) as descriptor:
                self._fill(descriptor, within.start, out.numpy()[target])

    def gather(self, indices: np.ndarray, out: torch.Tensor) -> None:
        shards = np.searchsorted(self._starts, indices, side="right") - 1
        touched = np.flatnonzero(np.bincount(shards)).tolist()
        if len(self.files) > MOST_MAPPED_SHARDS:
            return self._gather_unmapped(indices - self._starts[shards], shards, touched, out)
        flat = self._map(touched)
        torch.index_select(flat, 0, torch.from_numpy(indices + self._shifts[shards]), out=out)
        return None

    def _gather_unmapped(
        self, rows: np.ndarray, shards: np.ndarray, touched: list[int], out: torch.Tensor
    ) -> None:
        for shard in touched:
            with self._opened(shard) as descriptor:
                for place in np.flatnonzero(shards == shard):
                    self._fill(descriptor, int(rows[place]), out.numpy()[place])

    def _map(self, shards: list[int]) -> torch.Tensor:
        with self._lock:
            if self._flat is None:
                self._flat = _reserve(int(self._slots[-1]), self._row_bytes)
            for shard in shards:
                # Touching a mapped file that has since been cut short kills the process.
                if not (self._mapped[shard] and self._whole(shard)):
                    self._map_shard(self._flat, shard)
            return self._flat

    def _whole(self, shard: int) -> bool:
        try:
            return os.stat(self._names[shard]).st_size == self._sizes[shard]  # noqa: PTH116
        except OSError:
            return False

    def _map_shard(self, flat: torch.Tensor, shard: int) -> None:
        address = flat.data_ptr() + int(self._slots[shard]) * self._row_bytes
        flags = mmap.MAP_SHARED | _MAP_FIXED
        with self._opened(shard) as file:
            if _libc.mmap(address, self._sizes[shard], mmap.PROT_READ, flags, file, 0) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._mapped[shard] = True

    @contextmanager
    def _opened(self, shard: int) -> Iterator[int]:
        path = self.files[shard]
        raise_problems([size_problem(path, self._sizes[shard])])
        try:
            with path.open("rb", buffering=0) as file:
                yield file.fileno()
        except (OSError, EOFError) as error:
            raise DamagedFileError(f"Cannot read {path}: {error}. {REPAIR}") from error

    def _fill(self, descriptor: int, row: int, target: np.ndarray) -> None:
        rest, offset = target.reshape(-1).data, row * self._row_bytes
        while rest:
            count = os.preadv(descriptor, [rest], offset)
            if not count:
                raise EOFError("it ends early")
            rest, offset = rest[count:], offset + count


def _reserve(rows: int, row_bytes: int) -> torch.Tensor:
    """A (rows, row_bytes) range of addresses, unmapped with all in it when the tensor goes."""
    area = mmap.mmap(-1, rows * row_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANON, mmap.PROT_READ)
    # Through ctypes, because torch warns of a read-only buffer.
    address = np.frombuffer(area, np.uint8).ctypes.data
    buffer: Any = (ctypes.c_uint8 * len(area)).from_address(address)
    buffer.owner = area
    return torch.frombuffer(buffer, dtype=torch.uint8).view(rows, row_bytes)

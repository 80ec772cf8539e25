"""A column's shard files, read as one array of bytes."""

import ctypes
import math
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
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
_HUGE_PAGE = 2 << 20
_GUARDED_BYTES = 1 << 20
_FEW_SHARDS = 16
_MOST_VECTORS = 1024
# Rows this close are read in one call with what lies between them, up to a bounded length.
_GAP_BYTES = 32 << 10
_RUN_BYTES = 512 << 10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


def spans(starts: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
    """Cut rows `start` to `stop` by shard: (shard, rows within it, rows within the range)."""
    first = int(np.searchsorted(starts, start, side="right")) - 1
    for shard in range(first, int(np.searchsorted(starts, stop))):
        base = int(starts[shard])
        low, high = max(start, base), min(stop, int(starts[shard + 1]))
        if low < high:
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
        # Where the page cache holds a file in huge pages, an aligned mapping gets them too.
        huge = math.lcm(_HUGE_PAGE, row_bytes) <= 256 * _HUGE_PAGE
        alignment = math.lcm(_HUGE_PAGE if huge else mmap.PAGESIZE, row_bytes) // row_bytes
        self._slots = np.cumsum([0, *(-(-np.diff(starts) // alignment) * alignment)])
        self._shifts = self._slots - starts
        self._last_bytes = (self._slots[:-1] + np.diff(starts)) * row_bytes - 1
        self._last_pages = starts[1:] - (mmap.PAGESIZE // row_bytes + 1)
        self._reserved: list[torch.Tensor] = []
        self._mapped = [False] * len(files)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardFiles, (self.files, self._starts, self._row_bytes)

    def read(self, start: int, stop: int, out: torch.Tensor) -> None:
        for shard, within, target in spans(self._starts, start, stop):
            with self._opened(shard) as descriptor:
                self._fill(descriptor, within.start, out.numpy()[target])

    def read_rows(self, indices: np.ndarray, out: torch.Tensor) -> None:
        """As `gather`, with `pread`: neighbours are read together, and nothing stays mapped."""
        target = out.numpy()
        if (indices[1:] < indices[:-1]).any():
            rising = np.argsort(indices)
            found = torch.empty_like(out)
            self.read_rows(indices[rising], found)
            target[rising] = found.numpy()
            return
        cuts = np.searchsorted(indices, self._starts)
        for shard in np.flatnonzero(np.diff(cuts)).tolist():
            part = slice(cuts[shard], cuts[shard + 1])
            with self._opened(shard) as descriptor:
                self._read_runs(descriptor, indices[part] - self._starts[shard], target[part])

    def _read_runs(self, descriptor: int, rows: np.ndarray, target: np.ndarray) -> None:
        size, steps = self._row_bytes, np.diff(rows)
        apart = ((steps - 1) * size > _GAP_BYTES) | (np.diff(rows * size // _RUN_BYTES) > 0)
        edges = np.concatenate([[0], np.flatnonzero(apart) + 1, [len(rows)]])
        starts, stops = rows[edges[:-1]].tolist(), (rows[edges[1:] - 1] + 1).tolist()
        # Announcing all runs first fills the disk's queue, and keeps the kernel from guessing.
        if hasattr(os, "posix_fadvise"):
            for start, stop in zip(starts, stops, strict=True):
                length = (stop - start) * size
                os.posix_fadvise(descriptor, start * size, length, os.POSIX_FADV_WILLNEED)
        irregular = np.concatenate([[0], np.cumsum(steps != 1)])
        for (first, last), start, stop in zip(pairwise(edges.tolist()), starts, stops, strict=True):
            if irregular[first] == irregular[last - 1]:
                self._fill(descriptor, start, target[first:last])
            else:
                run = np.empty((stop - start, size), np.uint8)
                self._fill(descriptor, start, run)
                run.take(rows[first:last] - start, 0, target[first:last], "clip")

    def gather(self, indices: np.ndarray, out: torch.Tensor) -> None:
        if len(self.files) > MOST_MAPPED_SHARDS:
            return self.read_rows(indices, out)
        # Few calls: each hands the GIL to another reader thread, which costs more than the call.
        shards = np.searchsorted(self._starts[1:], indices, side="right")
        touched = np.flatnonzero(np.bincount(shards))
        flat, rows = self._map(touched.tolist()), self._shifts[shards]
        rows += indices
        # Touching a mapped file that has since been cut short kills the process. The kernel's copy
        # is safe from that, but slower, so a large gather relies on a check just before it.
        copied = out.nbytes <= _GUARDED_BYTES and _copy_in_kernel(flat, rows, out)
        # One call shows that each shard's last page is there. A cut within that page reads as
        # zeros, so of many shards only those with a chosen row in it need a `stat`.
        ends = self._last_bytes[touched]
        many = len(touched) > _FEW_SHARDS
        if many and _copy_in_kernel(flat.view(-1, 1), ends, out.new_empty(len(ends))):
            touched = shards[indices >= self._last_pages[shards]]
        self._check_sizes(touched)
        if not copied:
            torch.index_select(flat, 0, torch.from_numpy(rows), out=out)
        return None

    def _map(self, shards: list[int]) -> torch.Tensor:
        # No lock, which a forked worker could inherit held. Racing threads all take the first
        # range, and mapping a shard again changes nothing.
        if not self._reserved:
            self._reserved.append(_reserve(int(self._slots[-1]), self._row_bytes))
        flat = self._reserved[0]
        for shard in shards:
            if not self._mapped[shard]:
                self._map_shard(flat, shard)
        return flat

    def _check_sizes(self, shards: np.ndarray) -> None:
        for shard in sorted(set(shards.tolist())):
            if not self._whole(shard):
                self._mapped[shard] = False  # it may be replaced by a new file
                raise_problems([size_problem(self.files[shard], self._sizes[shard])])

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


def _copy_in_kernel(flat: torch.Tensor, rows: np.ndarray, out: torch.Tensor) -> bool:
    """`out = flat[rows]`; False if a row cannot be read, or the system does not offer the call."""
    if not hasattr(_libc, "process_vm_writev"):
        return False
    size, word = flat.shape[1], ctypes.c_size_t
    for first in range(0, len(rows), _MOST_VECTORS):
        some = rows[first : first + _MOST_VECTORS]
        sources = np.full((len(some), 2), size, np.intp)
        sources[:, 0] = flat.data_ptr() + some * size
        target = (word * 2)(out.data_ptr() + first * size, len(some) * size)
        vectors = word(sources.ctypes.data), word(len(some)), target, word(1)
        if _libc.process_vm_writev(os.getpid(), *vectors, word(0)) != target[1]:
            return False
    return True


def _reserve(rows: int, row_bytes: int) -> torch.Tensor:
    """A (rows, row_bytes) range of addresses, unmapped with all in it when the tensor goes."""
    size = rows * row_bytes
    area = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANON, mmap.PROT_READ)
    # Through ctypes, because torch warns of a read-only buffer.
    address = np.frombuffer(area, np.uint8).ctypes.data
    buffer: Any = (ctypes.c_uint8 * size).from_address(address + -address % _HUGE_PAGE)
    buffer.owner = area
    return torch.frombuffer(buffer, dtype=torch.uint8).view(rows, row_bytes)

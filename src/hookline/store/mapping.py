"""Shard files on a disk."""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from hookline.errors import DamagedFileError
from hookline.store.integrity import raise_problems, size_problem
from hookline.store.manifest import REPAIR
from hookline.store.units import UnitFiles

# Linux allows a process 65,530 mappings by default. A shard takes up to two, in each column.
MOST_MAPPED_SHARDS = 4096
_MAP_FIXED = 0x10
_HUGE_PAGE = 2 << 20
_MOST_VECTORS = 1024

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


class DiskFiles(UnitFiles):
    """Runs are read with `pread`, and scattered units through one flat mapping of all shards.

    The mapping is a reserved range of addresses, into which each shard is mapped on first use, so
    no file stays open. Only the kernel ever reads it. If this process did, a failing disk or a
    file that was cut short would kill it with SIGBUS.
    """

    gap_bytes, run_bytes, piece_bytes = 32 << 10, 512 << 10, 8 << 20
    at_once = 1

    def __init__(self, path: Callable[[int], Path], sizes: np.ndarray, unit_bytes: int) -> None:
        super().__init__(path, sizes, unit_bytes)
        # Where the page cache holds a file in huge pages, an aligned mapping gets them too.
        pages = -(-np.diff(self.starts) * unit_bytes // _HUGE_PAGE)
        self._slots = np.append(0, np.cumsum(pages)) * _HUGE_PAGE
        self._shifts = self._slots - self.starts * unit_bytes
        self._reserved: list[np.ndarray] = []
        self._mapped = np.zeros(len(sizes), bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskFiles, (self.path, self.sizes, self.unit_bytes)

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        runs = self.runs(indices)
        # Announcing all runs first fills the disk's queue, and keeps the kernel from guessing.
        if hasattr(os, "posix_fadvise"):
            for shard, some in groupby(runs, attrgetter("shard")):
                with self._opened(shard) as file:
                    for run in some:
                        os.posix_fadvise(file, run.offset, run.size, os.POSIX_FADV_WILLNEED)
        for shard, some in groupby(runs, attrgetter("shard")):
            with self._opened(shard) as file:
                for run in some:
                    with self.filling(run, out) as content:
                        _fill(file, run.offset, content)

    def gather(self, indices: np.ndarray, out: np.ndarray) -> None:
        if len(self.sizes) <= MOST_MAPPED_SHARDS and hasattr(_libc, "process_vm_writev"):
            shards = self.shards_of(indices)
            with suppress(OSError):
                offsets = self._shifts[shards] + indices * self.unit_bytes
                _copy_in_kernel(self._map(shards) + offsets, out)
                return
        # If a file is at fault, this names it.
        self.read(indices, out)

    def _map(self, shards: np.ndarray) -> int:
        """The address of the mapping, once it holds `shards`."""
        # No lock, which a forked worker could inherit held. Racing threads all take the first
        # range, and mapping a shard again changes nothing.
        if not self._reserved:
            private = mmap.MAP_PRIVATE | mmap.MAP_ANON
            area = mmap.mmap(-1, int(self._slots[-1]) + _HUGE_PAGE, private, mmap.PROT_READ)
            self._reserved.append(np.frombuffer(area, np.uint8))
        base = -(-self._reserved[0].ctypes.data // _HUGE_PAGE) * _HUGE_PAGE
        for shard in set(shards[~self._mapped[shards]].tolist()):
            address, size = base + int(self._slots[shard]), int(self.sizes[shard])
            flags = mmap.MAP_SHARED | _MAP_FIXED
            with self._opened(shard) as file:
                mapped = _libc.mmap(address, size, mmap.PROT_READ, flags, file, 0)
            if mapped != address:
                raise OSError(ctypes.get_errno(), "mmap failed")
            self._mapped[shard] = True
        return base

    @contextmanager
    def _opened(self, shard: int) -> Iterator[int]:
        path = self.path(shard)
        raise_problems([size_problem(path, int(self.sizes[shard]))])
        try:
            with path.open("rb", buffering=0) as file:
                yield file.fileno()
        except (OSError, EOFError) as error:
            raise DamagedFileError(f"Cannot read {path}: {error}. {REPAIR}") from error


def _fill(file: int, offset: int, rest: memoryview) -> None:
    while rest:
        if not (count := os.preadv(file, [rest], offset)):
            raise EOFError("it ends early")
        rest, offset = rest[count:], offset + count


def _copy_in_kernel(addresses: np.ndarray, out: np.ndarray) -> None:
    """Fill each row of `out` from its address. A page that cannot be read is an OSError."""
    size, word = out.shape[1], ctypes.c_size_t
    sources = np.stack([addresses, np.full_like(addresses, size)], 1)
    for first in range(0, len(out), _MOST_VECTORS):
        some = sources[first : first + _MOST_VECTORS]
        target = (word * 2)(out.ctypes.data + first * size, len(some) * size)
        vectors = word(some.ctypes.data), word(len(some)), target, word(1)
        if _libc.process_vm_writev(os.getpid(), *vectors, word(0)) != target[1]:
            raise OSError(ctypes.get_errno(), "process_vm_writev failed")

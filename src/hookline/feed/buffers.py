"""Memory for batches, used again only once nothing refers to it."""

import math
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch

from hookline.feed.threads import BATCHES_AHEAD

_WORTH_KEEPING = 128 << 10
_ALIGNMENT = 64  # JAX adopts a buffer without copying only if it is aligned like this


class Buffers:
    """`malloc` returns large blocks to the system, and faulting them in again is slow."""

    def __init__(self) -> None:
        self._free: dict[int, deque[np.ndarray]] = defaultdict(
            lambda: deque(maxlen=BATCHES_AHEAD + 2)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, ()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_KEEPING:
            return torch.empty(shape, dtype=dtype, device="cpu")
        free = self._free[size]
        try:
            block = free.pop()
        except IndexError:
            block = np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        # The tensor's storage keeps `lease` alive for every view, NumPy array and JAX array of it.
        lease = block[start : start + size]
        weakref.finalize(lease, free.append, block).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape)

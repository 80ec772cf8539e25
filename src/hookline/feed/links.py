"""Copying tensors from the host to a device, on a GPU without waiting for its computation."""

import functools
from collections import deque

import torch
from torch import Tensor

from hookline.feed.permutation import Indices

# Each unfinished copy holds a pinned buffer. Only a bus slower than the reading reaches this many.
_MOST_COPIES_UNDER_WAY = 16


class Link:
    """The way to a device that takes plain copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory to fill, from any thread, and then `send`."""
        with torch.inference_mode(False):  # Else a thread outside that mode could not write to it.
            return self._empty(shape, dtype)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def send(self, buffer: Tensor) -> Tensor:
        """`buffer` on the device. Do not write to it afterwards."""
        return buffer.to(self.device)

    def send_indices(self, indices: Indices) -> Tensor:
        buffer = self.buffer(indices.shape, torch.int64)
        buffer.numpy()[:] = indices
        return self.send(buffer)


class CudaLink(Link):
    """Copies from pinned memory on a stream of their own, beside the caller's computation.

    PyTorch's allocator of pinned memory does the reuse: it hands a buffer out again once the
    buffer has been dropped and the copy from it has ended.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        self._copies: deque[torch.cuda.Event] = deque()

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with torch.cuda.device(self.device):  # Else pinning would open a context on GPU 0.
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def send(self, buffer: Tensor) -> Tensor:
        if len(self._copies) >= _MOST_COPIES_UNDER_WAY:
            self._copies.popleft().synchronize()
        caller = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._stream):
            arrived = buffer.to(self.device, non_blocking=True)
        copied = self._stream.record_event()
        self._copies.append(copied)
        caller.wait_event(copied)
        # Else the next copy could reuse this memory while the caller's kernels still read it.
        arrived.record_stream(caller)
        return arrived


@functools.cache
def link_to(device: torch.device) -> Link:
    """One for each device, since PyTorch caches device memory separately for every stream."""
    return CudaLink(device) if device.type == "cuda" else Link(device)

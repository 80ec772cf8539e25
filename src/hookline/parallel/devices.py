"""Which device a process computes on, and what to say when its memory runs out."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hookline._console import first_line
from hookline.errors import HooklineError, InputError

# The CPU's and MPS's allocators raise a plain RuntimeError, so only the words tell.
_ALLOCATION_FAILED = re.compile("out of memory|DefaultCPUAllocator")


class OutOfMemoryError(HooklineError, torch.OutOfMemoryError):
    """Memory ran out. Code that catches PyTorch's error to try a smaller batch catches this too."""


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or the best one present. Under `torchrun` each rank gets its own GPU."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        name = "cpu" if present is None else present.type
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"{name!r} is not a device. Use cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if present is None or device.type != present.type:
        others = "cpu" if present is None else f"cpu or {present.type}"
        raise InputError(f"PyTorch finds no {device.type} device on this machine. Use {others}.")
    index = device.index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    count = torch.accelerator.device_count()
    if index >= count:
        raise InputError(
            f"There is no {device.type}:{index}: this machine has {count}, numbered from 0. "
            "Choose one of them, and start at most one rank per device."
        )
    return torch.device(device.type, index)


def training_device(name: str | torch.device | None = None) -> torch.device:
    """Where coders and probes train, given the device that the model runs on.

    That is the same device, except on a Mac: MPS lacks float64 and other operations that
    training needs, so there it is the CPU.
    """
    device = choose_device(name)
    return torch.device("cpu") if device.type == "mps" else device


@contextmanager
def explain_out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    """Turn a failed allocation in the block into an error that names the option to lower.

    For example, `doing` is "training" and `remedy` is "Lower batch_size (--batch-size)."
    """
    try:
        yield
    except HooklineError:
        raise
    except (RuntimeError, MemoryError) as error:
        typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (typed or _ALLOCATION_FAILED.search(str(error))):
            raise
        # The first two sentences give the device and the size. Allocator statistics follow.
        cause = ". ".join(first_line(error).rpartition("] ")[2].split(". ")[:2])
        raise OutOfMemoryError(f"Memory ran out while {doing} ({cause}). {remedy}") from error

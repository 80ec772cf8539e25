"""How much memory this process can still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def available_memory(device: torch.device | None = None) -> int:
    """Bytes that this process can still take without swapping, within any limit set on it."""
    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_room_in_cgroups(), *_room_in_ulimits()])


def _room_in_ulimits() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave. Only Linux enforces them."""
    if not psutil.LINUX:
        return
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken in [(psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)]:
        limit, _ = process.rlimit(kind)
        if limit != psutil.RLIM_INFINITY:
            yield max(limit - taken, 0)


def _room_in_cgroups() -> Iterator[int]:
    """What each enclosing control group leaves, counting its page cache as free."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers == "":
                top, limit, usage, key = _CGROUPS, "max", "current", ""
            elif controllers == "memory":
                top, key = _CGROUPS / "memory", "total_"
                limit, usage = "limit_in_bytes", "usage_in_bytes"
            else:
                continue
            group = Path(name.lstrip("/"))
            for folder in (top / part for part in (group, *group.parents)):
                with suppress(OSError, ValueError, KeyError):  # No such group, or no limit.
                    words = (folder / "memory.stat").read_text().split()
                    counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                    cache = counts[f"{key}active_file"] + counts[f"{key}inactive_file"]
                    used = int((folder / f"memory.{usage}").read_text()) - cache
                    yield max(int((folder / f"memory.{limit}").read_text()) - used, 0)

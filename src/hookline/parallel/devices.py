"""Which device a process computes on."""

import os

import torch

from hookline.errors import InputError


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

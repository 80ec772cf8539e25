"""`doctor`: this machine's versions and devices, and whether the kernels work on them."""

import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import psutil
import torch

from hookline import __version__
from hookline._console import say
from hookline.kernels.checking import Sizes
from hookline.kernels.choice import BACK_ENDS, Check, check, preferred, sizes_on
from hookline.parallel import choose_device, training_device

_PACKAGES = ("torch", "triton", "numba", "numpy", "transformers", "huggingface-hub", "safetensors")


@dataclass(frozen=True)
class DeviceDiagnosis:
    """`auto` is the back end that training takes here. It is None on MPS, where nothing trains."""

    device: str
    description: str
    memory: int
    timed_sizes: Sizes | None
    checks: list[Check]
    auto: str | None
    reason: str

    @property
    def faults(self) -> list[Check]:
        """Triton's failing to run is no fault, since `auto` then takes torch."""
        return [
            one
            for one in self.checks
            if one.outcome == "disagrees" or (one.outcome == "fails" and one.name != "triton")
        ]


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` found. A version is None where the package is not installed."""

    versions: dict[str, str | None]
    devices: list[DeviceDiagnosis]

    @property
    def ok(self) -> bool:
        """Whether no back end gives wrong results, and none but Triton fails to run."""
        return not any(device.faults for device in self.devices)

    def as_dict(self) -> dict[str, Any]:
        """What `hookline doctor --json` prints."""
        devices = [
            vars(device)
            | {
                "timed_sizes": device.timed_sizes and device.timed_sizes._asdict(),
                "checks": [one._asdict() for one in device.checks],
            }
            for device in self.devices
        ]
        return {"ok": self.ok, "versions": self.versions, "devices": devices}


def doctor(device: str | torch.device | None = None) -> Diagnosis:
    """Check every back end against the plain version, and time it, on `device` or on all devices.

    It downloads nothing. A wrong result does not raise: see the result's `ok`.
    """
    devices = _every_device() if device is None else [choose_device(device)]
    versions = {"hookline": __version__, "python": platform.python_version()}
    packages = {name: _version(name) for name in _PACKAGES}
    return Diagnosis(
        {**versions, **packages, "cuda": torch.version.cuda}, [_examine(one) for one in devices]
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _every_device() -> list[torch.device]:
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None:
        return [torch.device("cpu")]
    numbers = range(torch.accelerator.device_count())
    return [torch.device("cpu"), *(torch.device(present.type, number) for number in numbers)]


def _examine(device: torch.device) -> DeviceDiagnosis:
    facts = (str(device), *_describe(device))
    if training_device(device) != device:
        return DeviceDiagnosis(*facts, None, [], None, "Models run here, and training uses the CPU")
    say(f"Checking {device}. The first time, compiling the kernels can take a minute.")
    checks = {name: check(device, name) for name in BACK_ENDS}
    auto, reason = preferred(device, checks.__getitem__)
    return DeviceDiagnosis(*facts, sizes_on(device), list(checks.values()), auto, reason)


def _describe(device: torch.device) -> tuple[str, int]:
    """What the device is, and the bytes of its memory."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, compute capability {card.major}.{card.minor}", card.total_memory
    description = f"{platform.system()} {platform.machine()}"
    if device.type == "cpu":
        description += f", {torch.get_num_threads()} thread(s)"
    return description, psutil.virtual_memory().total

"""Which back ends work on a device, and which of them `auto` takes."""

import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch

from hookline._arguments import check_choice
from hookline._console import first_line, say
from hookline.errors import HooklineWarning, InputError
from hookline.kernels.checking import Problem, Sizes, disagreements, milliseconds
from hookline.kernels.interface import Kernels
from hookline.kernels.torch_backend import TorchKernels

BACK_ENDS = ("torch", "numba", "triton")

# A GPU needs a real step's sizes, or the time would be that of launching its kernels.
_ON_A_GPU = Sizes(rows=4096, width=768, latents=24_576, k=32)
_ON_A_CPU = Sizes(rows=512, width=256, latents=2048, k=16)
_INTERPRETED = Sizes(rows=9, width=20, latents=37, k=3)


class Check(NamedTuple):
    """How one back end did on one device. Unless it agrees, `problem` says what is wrong."""

    name: str
    outcome: Literal["agrees", "disagrees", "fails", "unavailable"]
    problem: str | None = None
    milliseconds: float | None = None


def kernels_for(device: torch.device, name: str = "auto") -> Kernels:
    """The named back end, or the best one for `device`. Triton is checked once on each GPU."""
    check_choice("kernels", name, ["auto", *BACK_ENDS])
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if name == "auto":
        return _load(_automatic(device))
    problem = _why_unavailable(name, device)
    if problem is None and name == "triton" and not _is_interpreted(name):
        problem = _check_once(device, name).problem
    if problem is not None:
        raise InputError(
            f"The {name} back end cannot be used on {device}: it {problem}. "
            "Choose kernels='auto' (--kernels auto)."
        )
    return _load(name)


def check(device: torch.device, name: str) -> Check:
    """Compare a back end with the plain version on `device`, and time it if it agrees."""
    if reason := _why_unavailable(name, device):
        return Check(name, "unavailable", reason)
    interpreted = _is_interpreted(name)
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            kernels = _load(name)
            problem = Problem(_INTERPRETED if interpreted else sizes_on(device), device)
            if wrong := disagreements(kernels, problem):
                return Check(name, "disagrees", f"gives wrong results in {', '.join(wrong)}")
            return Check(
                name, "agrees", None, None if interpreted else milliseconds(kernels, problem)
            )
    except Exception as error:  # Compilers and drivers raise errors of every kind.
        return Check(name, "fails", f"fails with {type(error).__name__}: {first_line(error)}")


_check_once = cache(check)


def sizes_on(device: torch.device) -> Sizes:
    return _ON_A_CPU if device.type == "cpu" else _ON_A_GPU


def preferred(device: torch.device, checked: Callable[[str], Check]) -> tuple[str, str]:
    """The back end that `auto` takes, and why. `checked` is called only for what that needs."""
    if device.type == "cpu":
        return "numba", "it is the one tuned for CPUs"
    triton = checked("triton")
    if triton.outcome != "agrees":
        return "torch", f"triton {triton.problem}"
    if triton.milliseconds is None:
        return "torch", "TRITON_INTERPRET is set, which makes triton very slow"
    plain = checked("torch")
    if plain.milliseconds is None:
        return "triton", f"torch {plain.problem}"
    times = f"triton took {triton.milliseconds:.2f} ms and torch {plain.milliseconds:.2f} ms"
    return "triton" if triton.milliseconds < plain.milliseconds else "torch", times


@cache
def _automatic(device: torch.device) -> str:
    name, reason = preferred(device, partial(_check_once, device))
    if name == "torch":
        message = f"Using the torch back end on {device}: {reason}. `hookline doctor` says more."
        if _check_once(device, "triton").outcome in ("disagrees", "fails"):
            warnings.warn(message, HooklineWarning, stacklevel=3)
        else:
            say(message)
    return name


def _is_interpreted(name: str) -> bool:
    return name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def _why_unavailable(name: str, device: torch.device) -> str | None:
    if name == "numba" and device.type != "cpu":
        return "runs only on the CPU"
    if name != "triton":
        return None
    if device.type != "cuda" and not (device.type == "cpu" and _is_interpreted(name)):
        return "needs a CUDA device, or TRITON_INTERPRET=1 on the CPU"
    if find_spec("triton") is None:
        return "needs the triton package, which PyTorch's CUDA builds for Linux bring"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "needs a GPU with bfloat16 (compute capability 8.0 or later)"
    return None


def _load(name: str) -> Kernels:
    # Imported here, so that using a trained SAE loads neither Numba nor Triton.
    if name == "numba":
        from hookline.kernels.numba_backend import NumbaKernels

        return NumbaKernels()
    if name == "triton":
        from hookline.kernels.triton_backend import TritonKernels

        return TritonKernels()
    return TorchKernels()

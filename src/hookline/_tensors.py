"""What several layers do with tensors: load them, view their bytes, and check a conversion."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from hookline.errors import InputError


def pickles_are_safe() -> bool:
    """Before PyTorch 2.10, a crafted file could run code even under `weights_only=True`."""
    return tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 10)


def load_pickled(
    path: Path | BinaryIO, *, mmap: bool = False, stand_ins: Mapping[str, type] | None = None
) -> Any:
    """What `torch.save` wrote, on the CPU, if it is only tensors in plain containers.

    It may also name the classes that `stand_ins` has, whose objects become those of the stand-in.
    """
    if not pickles_are_safe():
        raise InputError(
            f"{path} was not opened: it is a pickle, which PyTorch {torch.__version__} cannot load "
            "safely. Upgrade to PyTorch 2.10 or later, or run `hookline convert` on a machine "
            "that has it."
        )
    with torch.serialization.safe_globals(
        [(kind, name) for name, kind in (stand_ins or {}).items()]
    ):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def as_tensor(given: Any, what: str) -> Tensor:
    """A tensor as it is, or one of an array, a nested list or a store's column. Only read it."""
    if isinstance(given, Tensor):
        return given
    try:
        rows = given[:]
        if min(getattr(rows, "strides", None) or [0]) < 0:
            rows = rows.copy()
        with warnings.catch_warnings(action="ignore"):  # about arrays that are read-only
            return torch.as_tensor(rows)
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise InputError(
            f"Cannot read a {type(given).__name__} as {what} ({error}). Give a tensor or an array."
        ) from None


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's values in row-major order, as flat uint8: a view, if it is contiguous."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    # An axis of length 1 counts as contiguous with any stride, which `view` would refuse.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def first_lost(values: Tensor, result: Tensor) -> float | None:
    """A value that overflowed or wrapped as `values` became `result`. Rounding loses none."""
    if result.dtype == values.dtype or not values.numel():
        return None
    if not result.is_floating_point():
        whole = values.double().trunc() if values.is_floating_point() else values.long()
        lost = values[result.to(whole.dtype) != whole]
    elif _is_wider(result, values) or torch.stack(result.aminmax()).isfinite().all():
        return None
    else:
        lost = values[result.isinf() & values.isfinite()]
    return float(lost[0]) if len(lost) else None


def _is_wider(floats: Tensor, other: Tensor) -> bool:
    largest = torch.finfo(other.dtype).max if other.is_floating_point() else 2.0**64
    return torch.finfo(floats.dtype).max >= largest

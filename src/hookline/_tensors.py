"""What several layers do to any tensor: view its bytes, and see what a conversion lost."""

import torch
from torch import Tensor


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

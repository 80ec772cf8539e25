"""Reading and writing rows by index in memory that this process can address."""

import numpy as np
import torch
from torch import Tensor

from hookline._tensors import as_bytes, first_lost
from hookline.errors import InputError
from hookline.memory.allocation import empty
from hookline.memory.layout import Layout

_INDEX_DTYPES = (torch.int32, torch.int64)


def checked_indices(indice: Tensor, rows: int) -> Tensor:
    if isinstance(indice, np.ndarray) and indice.dtype in (np.int32, np.int64):
        indice = torch.from_numpy(indice.copy())
    if not isinstance(indice, Tensor) or indice.dim() != 1 or indice.dtype not in _INDEX_DTYPES:
        raise InputError(f"The indices are {_describe(indice)}. Give a 1-D int32 or int64 tensor.")
    if len(indice) and (highest := int(indice.max())) >= rows:
        raise InputError(
            f"Index {highest:,} is past the end of a tensor of {rows:,} rows. "
            "Keep indices below that; a negative one is skipped."
        )
    return indice


def checked_values(values: Tensor, count: int, layout: Layout) -> Tensor:
    """`count` rows in the layout's dtype. Floats may round, but no value may overflow."""
    shape = (count, *layout.shape[1:])
    if not isinstance(values, Tensor) or values.shape != shape:
        raise InputError(
            f"The rows to scatter are {_describe(values)}. Give a tensor of shape {shape}: "
            "one row per index."
        )
    values = values.detach()
    if values.dtype == layout.dtype:
        return values
    if values.is_complex() or values.is_floating_point() != layout.dtype.is_floating_point:
        raise InputError(
            f"Cannot scatter {values.dtype} rows into a {layout.dtype} tensor. Convert them first."
        )
    return converted(values, layout.dtype)


def converted(values: Tensor, dtype: torch.dtype) -> Tensor:
    result = values.to(dtype)
    if (lost := first_lost(values, result)) is not None:
        raise InputError(f"The value {lost:g} does not fit in {dtype}. Choose a wider dtype.")
    return result


def select(held: Tensor, indices: Tensor, out: Tensor | None = None) -> Tensor:
    """The rows of `held` at `indices`, with zeros for the negative ones."""
    indices = indices.to(held.device)
    found = empty((len(indices), *held.shape[1:]), held.dtype, held.device) if out is None else out
    if not len(indices) or (len(held) and int(indices.min()) >= 0):
        return torch.index_select(held, 0, indices, out=found)
    if len(held):
        torch.index_select(held, 0, indices.clamp_min(0), out=found)
    return found.index_fill_(0, (indices < 0).nonzero().squeeze(1), 0)


def place(found: Tensor, places: np.ndarray, values: Tensor) -> None:
    """`found[places] = values`, for contiguous tensors and distinct places."""
    if not found.is_cpu:
        found.index_copy_(0, torch.from_numpy(places).to(found.device), values)
    elif len(places):
        # PyTorch would copy value by value, five times slower than NumPy copies whole rows.
        row = np.dtype((np.void, values[0].nbytes))
        as_bytes(found).numpy().view(row)[places] = as_bytes(values).numpy().view(row)


def assign(held: Tensor, indices: Tensor, values: Tensor) -> None:
    """Write `values` to the rows at `indices`, skipping negative ones. The last repeat wins."""
    ordered, order = indices.to(held.device, torch.int64).sort(stable=True)
    wanted = ordered >= 0
    wanted[:-1] &= ordered[:-1] != ordered[1:]
    # Selecting also copies the values, which may be a view of `held` itself.
    held.index_copy_(0, ordered[wanted], values.to(held.device).index_select(0, order[wanted]))


def _describe(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"of type {type(value).__name__}"

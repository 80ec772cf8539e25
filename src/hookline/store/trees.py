"""Nested dicts, lists and tuples of tensors, as models take and give them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

from hookline._tensors import as_bytes


def is_texts(value: Any) -> bool:
    """Whether this is a batch of strings, the way a `DataLoader` collates them."""
    return (
        isinstance(value, list | tuple) and bool(value) and all(isinstance(v, str) for v in value)
    )


def map_leaves(tree: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """`tree` in plain dicts and lists, with `change(dotted name, leaf)` at each leaf but None."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(item, change, f"{name}.{key}") for key, item in tree.items()}
    if isinstance(tree, list | tuple) and not is_texts(tree):
        return [map_leaves(item, change, f"{name}.{i}") for i, item in enumerate(tree)]
    return None if tree is None else change(name, tree)


def leaves(tree: Any, name: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(tree, found.__setitem__, name)
    return found


def digest(tree: Any, seed: int = 0, floats_as: torch.dtype | None = None) -> int:
    """A 64-bit hash of the names, shapes, dtypes and values in `tree`.

    A floating-point tensor is hashed in the dtype `floats_as`, if that holds its values exactly. A
    `partial` stands for the tensor that it loads, so that only one of those is held at a time.
    """
    hashed = xxhash.xxh3_64(seed=seed)
    for name, leaf in leaves(tree).items():
        leaf = leaf() if isinstance(leaf, partial) else leaf
        if isinstance(leaf, np.ndarray):
            hashed.update(repr((name, leaf.shape, leaf.tolist())).encode())
        elif isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf):
            values = leaf if leaf.is_meta else _recast(leaf.detach().to_dense().cpu(), floats_as)
            hashed.update(f"{name} {values.dtype} {list(values.shape)}".encode())
            if not values.is_meta:
                hashed.update(as_bytes(values).numpy().data)
        # Other objects may print their address, which differs from run to run.
        elif isinstance(leaf, str | bytes | int | float) or is_texts(leaf):
            hashed.update(ascii((name, leaf)).encode())
    return hashed.intdigest()


def _recast(values: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype in (None, values.dtype) or not values.is_floating_point() or values.itemsize < 2:
        return values
    cast = values.to(dtype)
    exact = cast.itemsize > values.itemsize or torch.equal(cast.to(values.dtype), values)
    return cast if exact else values

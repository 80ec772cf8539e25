"""Nested dicts, lists and tuples of tensors, as models take and give them."""

from collections.abc import Callable, Mapping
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


def digest(tree: Any, seed: int = 0) -> int:
    """A 64-bit hash of the names, shapes, dtypes and values in `tree`."""
    hashed = xxhash.xxh3_64(seed=seed)
    for name, leaf in leaves(tree).items():
        if isinstance(leaf, np.ndarray):
            hashed.update(repr((name, leaf.shape, leaf.tolist())).encode())
        elif isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf):
            hashed.update(f"{name} {leaf.dtype} {list(leaf.shape)}".encode())
            if not leaf.is_meta:
                hashed.update(as_bytes(leaf.detach().to_dense().cpu()).numpy().data)
        # Other objects may print their address, which differs from run to run.
        elif isinstance(leaf, str | bytes | int | float) or is_texts(leaf):
            hashed.update(ascii((name, leaf)).encode())
    return hashed.intdigest()

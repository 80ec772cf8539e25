"""`Batch`: the arguments of one call of a model, and what is known of its samples."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One call of a model, `model(*args, **kwargs)`, on B samples of T positions."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    documents: Tensor
    """(B,) int64: the document that each sample comes from."""
    mask: Tensor | None = None
    """(B, T) bool: the positions that are not padding. None if samples have no positions."""
    exclude: dict[str, Tensor] = field(default_factory=dict)
    """Reason -> (B, T) bool: positions that give no row, padding aside. Masks never overlap."""
    tokens: Tensor | None = None
    """(B, T) int64: token ids."""
    sequences: Tensor | None = None
    """(B,) int64: each sequence's number in the data, in reading order."""
    targets: Tensor | None = None
    """(B, ...): each sample's label."""
    columns: dict[str, Tensor] = field(default_factory=dict)
    """Name -> (B,) or (B, T): what else is known of each sample or position, such as its role."""
    cut: int = 0
    """How many tokens were cut off the samples' ends, to fit the context."""

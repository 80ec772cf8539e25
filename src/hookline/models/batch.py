"""What a source of data gives to collection. Importing this needs only PyTorch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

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
    """Reason -> (B, T) bool: real positions to leave out. No position has two reasons."""
    tokens: Tensor | None = None
    """(B, T) int64: token ids."""
    sequences: Tensor | None = None
    """(B,) int64: each sequence's number in the data, in reading order."""
    targets: Tensor | None = None
    """(B, ...): each sample's label."""


class Source(Protocol):
    """Data that has been surveyed: the same batches every time, and any one of them on its own."""

    @property
    def rows(self) -> int:
        """The exact number of kept positions (of images, for a model without positions)."""

    @property
    def samples(self) -> int:
        """The number of sequences or images."""

    @property
    def description(self) -> str:
        """What the data is, for people."""

    @property
    def options(self) -> Mapping[str, Any]:
        """Every choice that shapes the batches, as JSON."""

    @property
    def fingerprint(self) -> str:
        """A hash of the tokens or images, and of their labels."""

    @property
    def labels(self) -> list[str] | None:
        """The names of the ids in `Batch.targets`, where labels are not numbers."""

    @property
    def items(self) -> list[str] | None:
        """The image file of each document."""

    @property
    def exhausted(self) -> bool:
        """Whether the data ran out before the number of tokens that was asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Batch: ...

    def __iter__(self) -> Iterator[Batch]: ...

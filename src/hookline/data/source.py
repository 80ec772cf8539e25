"""`Source`: what any kind of data gives to collection."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from hookline.models import Batch


class Source(Protocol):
    """Numbered batches. They are the same every time, and each can be built without the others."""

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

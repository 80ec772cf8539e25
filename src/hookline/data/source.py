"""`Source`: what any kind of data gives to collection."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from hookline.models import Batch

# A fingerprint that starts with this covers only what was read ahead.
PARTIAL = "start:"

Later = tuple[str, Callable[[], Batch]]
"""A hash of the data as far as a batch, and what builds that batch."""


class Source(Protocol):
    """Numbered batches. They are the same every time, and each can be built without the others.

    The length, the counts and the fingerprint are of those that are known so far.
    """

    @property
    def is_whole(self) -> bool:
        """Whether every batch is known from the start, so that `later` has none."""

    def later(self, multiple: int) -> Iterator[list[Later]]:
        """The other batches, in stretches that end at multiples of `multiple`. Collective."""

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

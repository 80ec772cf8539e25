"""Places in the data from which reading can start again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

Item = TypeVar("Item")


class Bookmark(NamedTuple):
    """A token of one source. It holds only plain values, so that a checkpoint can keep it."""

    document: int = 0
    """The document's number in its source."""
    part: int = 0
    """The number of the file that holds it."""
    record: int = 0
    """Its number in that file."""
    spot: Any = None
    """The nearest place before it to which the file's reader can seek: a `Cursor.spot`."""
    at: int = 0
    """The characters or ids of the document before the piece that the token is in."""
    overlap: str = ""
    """The end of the text before that piece."""
    tokens: int = 0
    """The tokens of that piece before this one."""


@dataclass
class Cursor:
    """How one file's reader tells where it could start again, and learns where it should.

    A reader that cannot seek ignores this. It is then read from its start up to the bookmark.
    """

    record: int = 0
    """The number of the record that the reader gives next."""
    start: Any = None
    """A place that the reader once noted, or None for the start of its file."""
    spot: tuple[int, Any] | None = None
    """The latest place that it noted, with the number of the record there."""

    @classmethod
    def at(cls, spot: Any) -> "Cursor":
        return cls() if spot is None else cls(spot[0], spot[1], spot)

    def note(self, place: Any) -> None:
        """Say that the next record is the first one after `place`, which holds plain values."""
        if self.record:  # Some readers take in many items to make their first and only record.
            self.spot = self.record, place

    def numbered(self, items: Iterable[Item]) -> Iterator[tuple[int, Item]]:
        """`items`, which begin at number `start` and can begin at any number."""
        for number, item in enumerate(items, self.start or 0):
            self.note(number)
            yield number, item

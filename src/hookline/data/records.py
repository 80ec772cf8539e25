"""What the readers of data take and give: the user's choices, records and documents."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hookline.data.bookmarks import Bookmark
from hookline.errors import InputError

RECORD_LIMIT = 16_000_000  # Characters.

# The record's place, such as "a.csv, line 3", for messages; and its columns, or a bare value.
Record = tuple[str, Any]

_START = Bookmark()


@dataclass(frozen=True, eq=False)
class Document:
    """A text, a conversation or token ids: exactly one of `chunks`, `messages` and `ids`."""

    where: str
    chunks: Iterable[str] = ()  # Its text, read only when it is needed, and only once.
    label: str | None = None
    messages: list[dict[str, Any]] | None = None  # Each has a "role" and a "content", both strings.
    ids: Iterable[np.ndarray] | None = None  # One-dimensional integer pieces, read only once.
    mark: Bookmark = _START  # Where it starts, or where what is left of it does.
    # For a file of plain text: the `Bookmark.spot` of one of its characters.
    spot_of: Callable[[int], Any] | None = None


@dataclass(frozen=True)
class Reading:
    """The user's choices of how data is read, and the size of the model's vocabulary."""

    text_column: str | None = None
    label_column: str | None = None
    encoding: str | None = None
    token_dtype: str | None = None
    vocabulary: int | None = None


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: this record is longer than the limit of {RECORD_LIMIT:,} characters. Look for a "
        "quote that is never closed, split the record, or save it as a plain text file."
    )

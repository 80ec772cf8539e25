"""What the readers of data take and give: the user's choices, records and documents."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hookline.errors import InputError

RECORD_LIMIT = 16_000_000  # Characters.

# The record's place, such as "a.csv, line 3", for messages; and its columns, or a bare value.
Record = tuple[str, Any]


@dataclass(frozen=True, eq=False)
class Document:
    """A text, a conversation or token ids: exactly one of `chunks`, `messages` and `ids`."""

    where: str
    chunks: Iterable[str] = ()  # Its text, read only when it is needed, and only once.
    label: str | None = None
    messages: list[dict[str, Any]] | None = None  # Each has a "role" and a "content", both strings.
    ids: Iterable[np.ndarray] | None = None  # One-dimensional integer pieces, read only once.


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

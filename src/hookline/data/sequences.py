"""A sequence of tokens as the model reads it, and which of its positions give rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hookline.data.bookmarks import Bookmark

Ids = NDArray[np.int32]
Mask = NDArray[np.bool_]

# Every store of conversations numbers these alike. Other roles follow, as they appear.
ROLES = ("text", "template", "system", "user", "assistant")
TEXT, TEMPLATE = 0, 1


class Sequence(NamedTuple):
    """`documents` and `roles` have an entry for each token."""

    ids: Ids
    documents: NDArray[np.int64]
    roles: Ids
    label: str | None = None
    suffix: int = 0
    """How many closing special tokens it ends with."""
    cut: int = 0
    """How many more tokens its conversation has than fit."""
    source: int = 0
    number: int = 0
    """Its place in the order of reading."""
    mark: Bookmark | None = None
    """Its first token, not counting those that wrap every sequence."""

    def shortened(self, kept: Mask, rows: int) -> "Sequence":
        """Truncated to `rows` of its `kept` positions, but still with its closing tokens."""
        places, body_end = np.flatnonzero(kept), len(self.ids) - self.suffix
        before_suffix = rows - int(kept[body_end:].sum())
        if before_suffix < 1:
            taken = np.arange(places[rows - 1] + 1)
        else:
            taken = np.r_[: places[before_suffix - 1] + 1, body_end : len(self.ids)]
        return self._replace(
            ids=self.ids[taken], documents=self.documents[taken], roles=self.roles[taken]
        )


@dataclass(frozen=True)
class Selection:
    """Which positions give rows."""

    special: Mask
    """By token id."""
    starts: list[int]
    """The tokens that begin a text. In a conversation only these count as special, since the
    others mark its turns, and much of what sets a chat model apart happens on those."""
    keep_first: bool
    keep_special: bool
    roles: list[str] | None

    def exclude(self, ids: NDArray[np.integer], roles: Ids, names: list[str]) -> dict[str, Mask]:
        """Reason -> the positions of `ids` (..., T) that it leaves out. `names` are the roles'."""
        reasons, gone = {}, np.zeros(ids.shape, dtype=bool)
        if not self.keep_first:
            gone[..., 0] = True
            reasons["first_position"] = gone
        if not self.keep_special:
            special = self.special[ids]
            if roles.any():
                special = np.where(roles == TEXT, special, np.isin(ids, self.starts))
            reasons["special"], gone = special & ~gone, special | gone
        if self.roles is not None:
            reasons["role"] = np.array([name not in self.roles for name in names])[roles] & ~gone
        return reasons

    def kept(self, sequence: Sequence, names: list[str]) -> Mask:
        kept = np.ones(len(sequence.ids), dtype=bool)
        for excluded in self.exclude(sequence.ids, sequence.roles, names).values():
            kept &= ~excluded
        return kept

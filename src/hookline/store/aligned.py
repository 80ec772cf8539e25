"""Columns of one store or of several, whose rows are the same tokens, read side by side."""

from collections.abc import Sequence
from typing import Any

import torch

from hookline.errors import InputError
from hookline.store.column import Column
from hookline.store.reader import Store, has_text

_ROWS_AT_ONCE, _SEQUENCES_AT_ONCE = 1 << 20, 4096


class SideBySide:
    """Indexes like one column, whose rows are those of `columns` joined along their last axis."""

    def __init__(self, columns: Sequence[Column | torch.Tensor]) -> None:
        self.columns = columns
        self.shape = torch.Size([*columns[0].shape[:-1], sum(one.shape[-1] for one in columns)])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> torch.Tensor:
        return joined([column[rows] for column in self.columns])


def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.cat` along the last axis, without a copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def check_aligned(stores: Sequence[Store]) -> None:
    """Refuse stores whose rows are not the same tokens, as far as they record that."""
    for other in stores[1:]:
        if difference := _first_difference(stores[0], other):
            raise InputError(
                f"The rows of {stores[0].path} and {other.path} are not the same tokens: "
                f"{difference}. Collect both from the same data with the same tokenizer and "
                "options, and without --max-norm, which drops different rows of each."
            )


def _first_difference(first: Store, second: Store) -> str | None:
    if ("token" in first) != ("token" in second):
        return "only one of them records each row's token"
    # One model's tokenizer may add a BOS where the other's does not, which shifts the positions.
    names = ["token" if "token" in first else "position", "document"]
    names = [name for name in names if name in first and name in second]
    shared = min(len(first), len(second))
    for start in range(0, shared, _ROWS_AT_ONCE):
        rows, found = slice(start, min(start + _ROWS_AT_ONCE, shared)), []
        for name in names:
            ours, theirs = first[name][rows], second[name][rows]
            if ours.shape != theirs.shape:
                return f"their columns {name!r} differ in shape"
            for at in (ours != theirs).nonzero()[:1].tolist():
                values = f"{int(ours[tuple(at)])} in the first and {int(theirs[tuple(at)])}"
                found.append((at[0], f"row {start + at[0]:,} has {name} {values} in the second"))
        if found:
            return min(found, key=lambda one: one[0])[1]
    if len(first) != len(second):
        return f"the first has {len(first):,} rows and the second {len(second):,}"
    if "token" not in first and has_text(first) and has_text(second):
        return _other_sequence(first, second)
    for number, files in enumerate(zip(first.items or (), second.items or (), strict=False)):
        if files[0] != files[1]:
            return f"document {number:,} is {files[0]} in the first and {files[1]} in the second"
    return None


def _other_sequence(first: Store, second: Store) -> str | None:
    """A pooled row stands for a whole sequence, so those are compared."""
    for start in range(0, len(first), _SEQUENCES_AT_ONCE):
        ours, theirs = (
            store.sequences(store["sequence"][start : start + _SEQUENCES_AT_ONCE].tolist())
            for store in (first, second)
        )
        for row, pair in enumerate(zip(ours, theirs, strict=True), start):
            if pair[0].tolist() != pair[1].tolist():
                return f"row {row:,} comes from other tokens in each"
    return None

"""Which rows a coder is measured on: by default, those that its training held out."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hookline.coders.coder import Coder
from hookline.coders.fitting import Fitted
from hookline.errors import HooklineWarning, InputError
from hookline.store import Rows, Store
from hookline.store.column import Indices
from hookline.store.rows import as_rows


class Chosen(NamedTuple):
    rows: Rows
    """All those that count."""
    sample: np.ndarray
    """Some of them, evenly spread."""
    held_out: bool


def choose_rows(
    blocks: Sequence[Coder],
    fitted: Fitted,
    most: int,
    verb: str,
    subset: Rows | Indices | None = None,
    *,
    warn: bool = True,
) -> Chosen:
    """`subset`, or else the held-out rows, or else all; and a sample of at most `most` of them.

    With `warn`, it says so if the coder has been trained on the rows.
    """
    store, total = fitted.store if subset is None else None, len(fitted.inputs)
    held_out = None if store is None else _held_out(blocks, store, warn)
    if not (rows := held_out or as_rows(range(total) if subset is None else subset, total)):
        remedy = "Give some." if subset is None else "Choose a subset that has some."
        raise InputError(f"There are no rows to {verb} on. {remedy}")
    count = min(most, len(rows))
    return Chosen(rows, rows.take(np.arange(count) * len(rows) // count), bool(held_out))


def _held_out(blocks: Sequence[Coder], store: Store, warn: bool) -> Rows | None:
    origins = [one.provenance for one in blocks if one.provenance.trained_on(store.fingerprint)]
    if not origins:
        return None
    # A holdout of 1 names a store that was set aside whole, so that coder has seen no row of it.
    splits = {(origin.holdout, origin.seed or 0) for origin in origins if origin.holdout != 1}
    if not splits:
        return as_rows(range(len(store)), len(store))
    holdout, seed = splits.pop()
    if holdout and not splits:
        return store.split(holdout, seed)[1]
    if warn:
        warnings.warn(
            "These transcoders held out different rows of the store, so these figures flatter "
            "them. Train all with one holdout and seed, or evaluate on another store."
            if splits
            else f"This {blocks[0].config.kind} was trained on every row of the store, so these "
            "figures flatter it. Train with a holdout above 0, or evaluate on another store.",
            HooklineWarning,
            stacklevel=4,
        )
    return None

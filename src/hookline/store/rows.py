"""`Rows`: a subset of a store's rows that costs memory per run, not per row."""

import numpy as np
from torch import Tensor

from hookline.errors import InputError
from hookline.store.column import Indices, row_numbers


class Rows:
    """Rows `starts[i]` to `stops[i]` for each i, in rising order."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        starts, stops = starts[starts < stops], stops[starts < stops]
        gaps = starts[1:] != stops[:-1]
        self.starts = np.concatenate([starts[:1], starts[1:][gaps]])
        self.stops = np.concatenate([stops[:-1][gaps], stops[-1:]])
        self._before = np.concatenate([[0], np.cumsum(self.stops - self.starts)])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __repr__(self) -> str:
        return f"Rows({len(self):,} rows in {len(self.starts):,} runs)"

    def take(self, positions: Indices) -> np.ndarray:
        """The store's row numbers at these positions of the subset, in the same shape.

        Negative positions count from the end.
        """
        given = positions.cpu().numpy() if isinstance(positions, Tensor) else np.asarray(positions)
        places = row_numbers(given.ravel(), len(self))
        return self._take(places).reshape(-1 if given.dtype == bool else given.shape)

    def _take(self, positions: np.ndarray) -> np.ndarray:
        if len(self.starts) == 1:
            return positions + self.starts[0]
        runs = np.searchsorted(self._before, positions, side="right") - 1
        return self.starts[runs] + (positions - self._before[runs])


def as_rows(chosen: Rows | Indices | slice, length: int) -> Rows:
    """The subset of `length` rows that a mask, indices, a range or a slice picks."""
    if isinstance(chosen, slice):
        chosen = range(length)[chosen]
    if isinstance(chosen, range) and chosen.step == 1 and chosen.start >= 0:
        chosen = Rows(np.array([chosen.start]), np.array([chosen.stop]))
    if isinstance(chosen, Rows):
        row_numbers(chosen.stops[-1:] - 1, length)
        return chosen
    rows = np.sort(row_numbers(chosen, length))
    if len(repeats := rows[1:][rows[1:] == rows[:-1]]):
        raise InputError(f"Row {repeats[0]} is chosen twice. A subset holds each row once.")
    return Rows(rows, rows + 1)


def in_both(first: Rows, second: Rows) -> Rows:
    edges = np.unique(np.concatenate([first.starts, first.stops, second.starts, second.stops]))
    inside = np.ones(len(edges), bool)
    for rows in (first, second):
        inside &= rows.starts.searchsorted(edges, "right") > rows.stops.searchsorted(edges, "right")
    return Rows(edges[inside], edges[1:][inside[:-1]])

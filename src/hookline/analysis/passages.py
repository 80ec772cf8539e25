"""The text around examples, from the token sequences that a store keeps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from hookline.analysis.picks import AFTER, BEFORE
from hookline.data import token_texts
from hookline.store import Store

_MARGIN = 8  # Tokens decoded beyond a window, so that its edges never cut a character in two.
_SEQUENCES_AT_ONCE = 4096


@dataclass(frozen=True)
class Passages:
    """Decoded passages, laid end to end on one tape. Those that overlap share their tokens.

    For the i-th row that was asked for, the passage is `tape[start[i]:stop[i]]`, and the row's own
    token is `tape[focus[i]]`.
    """

    pieces: list[str]
    tape: ndarray  # Indices into `pieces`, one per token.
    start: ndarray
    focus: ndarray
    stop: ndarray

    def text(self, start: int, stop: int) -> str:
        return "".join(self.pieces[piece] for piece in self.tape[start:stop])

    def around(self, index: int) -> tuple[str, str, str]:
        """The text before a row's token, the token, and the text after it."""
        start, focus, stop = self.start[index], self.focus[index], self.stop[index]
        # Where a character spans several tokens, only the last has text. Go on to that one.
        end = next((n + 1 for n in range(focus, stop) if self.pieces[self.tape[n]]), stop)
        return self.text(start, focus), self.text(focus, end), self.text(end, stop)


def read_passages(store: Store, rows: ndarray, tokenizer: Any) -> Passages:
    """The passage around each of `rows`; for a pooled row, its sequence's opening.

    Without a tokenizer, tokens are shown by their ids.
    """
    distinct, inverse = np.unique(rows, return_inverse=True)
    sequences = store["sequence"].gather(distinct).numpy()
    positions = np.full(len(distinct), BEFORE)
    if "position" in store:
        positions = store["position"].gather(distinct).numpy().astype(np.int64)
    places = np.zeros((3, len(distinct)), np.int64)
    numbers: dict[str, int] = {}
    tape: list[int] = []
    for members, ids in _runs(store, sequences, positions):
        focus = np.minimum(positions[members], len(ids) - 1)
        start, stop = np.maximum(focus - BEFORE, 0), np.minimum(focus + AFTER + 1, len(ids))
        first = max(start[0] - _MARGIN, 0)
        texts = _texts(tokenizer, ids[first : stop[-1] + _MARGIN])
        places[:, members] = np.array([start, focus, stop]) - start[0] + len(tape)
        kept = texts[start[0] - first : stop[-1] - first]
        tape += [numbers.setdefault(text, len(numbers)) for text in kept]
    return Passages(list(numbers), np.array(tape, np.int64), *places[:, inverse])


def _texts(tokenizer: Any, ids: list[int]) -> list[str]:
    return [f"<{id}>" for id in ids] if tokenizer is None else token_texts(tokenizer, ids)


def _runs(store: Store, sequences: ndarray, positions: ndarray) -> Iterator[tuple[ndarray, list]]:
    """Groups of rows that lie close together, in reading order, each with its sequence's ids."""
    if not len(sequences):
        return
    order = np.lexsort((positions, sequences))
    far = np.diff(positions[order]) > BEFORE + AFTER + 2 * _MARGIN
    runs = np.split(order, np.flatnonzero((np.diff(sequences[order]) != 0) | far) + 1)
    for first in range(0, len(runs), _SEQUENCES_AT_ONCE):
        some = runs[first : first + _SEQUENCES_AT_ONCE]
        held = store.sequences(sequences[members[0]] for members in some)
        yield from zip(some, (ids.tolist() for ids in held), strict=True)


def by_token(store: Store, rows: ndarray, windows: ndarray) -> ndarray:
    """Line up `windows` (n, W), the activations on the rows around `rows`, with their tokens.

    The next row is not always the next token: collection leaves some tokens out, and sequences
    end. A token that has no row gets NaN.
    """
    near = (rows[:, None] + np.arange(-BEFORE, AFTER + 1)).clip(0, len(store) - 1)
    sequences, positions = (
        store[name].gather(near.ravel()).numpy().reshape(near.shape)
        for name in ("sequence", "position")
    )
    places = positions - positions[:, BEFORE, None] + BEFORE
    keep = (sequences == sequences[:, BEFORE, None]) & (places >= 0) & (places <= BEFORE + AFTER)
    keep &= near - rows[:, None] == np.arange(-BEFORE, AFTER + 1)
    result = np.full(windows.shape, np.nan, np.float32)
    result[keep.nonzero()[0], places[keep]] = windows[keep]
    return result

"""Grouping sequences of like length into batches."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from hookline.data.sequences import Sequence

# Sequences are sorted by length within windows of at most this many tokens, or sequences.
_WINDOW_TOKENS = 1 << 19
_WINDOW_SEQUENCES = 1 << 14
# A batch closes when padding exceeds this share of its token budget. Beyond that, the padding costs
# more time than another call of the model would.
_PADDING_SHARE = 1 / 32


def group(
    sequences: Iterable[Sequence], batch_size: int | None, batch_tokens: int, *, padded: bool = True
) -> Iterator[list[Sequence]]:
    """Batches of `batch_size` sequences or, without one, of up to `batch_tokens` positions.

    Unless they may be `padded`, a batch also ends wherever the length changes.
    """
    for window in _windows(sequences, batch_size or 1):
        window.sort(key=lambda sequence: -len(sequence.ids))
        for _, members in groupby(window, key=lambda sequence: padded or len(sequence.ids)):
            run = list(members)
            if batch_size:
                yield from (run[at : at + batch_size] for at in range(0, len(run), batch_size))
            else:
                yield from _fill(run, batch_tokens)


def _windows(sequences: Iterable[Sequence], multiple: int) -> Iterator[list[Sequence]]:
    window: list[Sequence] = []
    tokens = 0
    for sequence in sequences:
        window.append(sequence)
        tokens += len(sequence.ids)
        full = tokens >= _WINDOW_TOKENS or len(window) >= _WINDOW_SEQUENCES
        if full and len(window) % multiple == 0:
            yield window
            window, tokens = [], 0
    if window:
        yield window


def _fill(longest_first: list[Sequence], budget: int) -> Iterator[list[Sequence]]:
    batch, padding = longest_first[:1], 0
    for sequence in longest_first[1:]:
        width = len(batch[0].ids)
        padding += width - len(sequence.ids)
        if (len(batch) + 1) * width > budget or padding > budget * _PADDING_SHARE:
            yield batch
            batch, padding = [], 0
        batch.append(sequence)
    yield batch

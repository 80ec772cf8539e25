"""The text around examples, from the token sequences that a store keeps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from hookline.analysis.examples import AFTER, BEFORE, Examples
from hookline.sources import token_texts
from hookline.store import Store

_MARGIN = 8  # Tokens decoded beyond a window, so that its edges never cut a character in two.
_SEQUENCES_AT_ONCE = 4096
_CANDIDATES = 200


@dataclass(frozen=True)
class Passages:
    """Decoded text, in which passages that overlap share their tokens.

    `start`, `focus` and `stop` have one place in `tape` for each row that was asked for.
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
        # A token that holds part of a character has no text: the character's last token has it.
        end = next((n + 1 for n in range(focus, stop) if self.pieces[self.tape[n]]), stop)
        return self.text(start, focus), self.text(focus, end), self.text(end, stop)


def has_text(store: Store) -> bool:
    return "sequence" in store and any(shard.sequences for shard in store.manifest.shards)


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
    """Windows (n, W) over neighbouring rows, as windows over neighbouring tokens.

    The two differ where a token has no row, or a sequence ends. There the result is NaN.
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


class Highlight(NamedTuple):
    latent: int
    density: float
    contexts: list[tuple[str, str, str]]
    """The text before a top token, the token, and the text after it."""


def highlights(
    examples: Examples, tokenizer: Any, count: int = 5, each: int = 3
) -> list[Highlight]:
    """A few latents that are worth a first look, each with `each` of its top tokens in context.

    They are strong, neither rare nor dense, and fire on several words rather than on one token.
    A store without a row per token of text has none.
    """
    store = examples.store
    if not has_text(store) or "token" not in store:
        return []
    density, top = examples.density[examples.latents], examples.top
    usual = (density > 5 * top.rows.shape[1] / len(store)) & (density < 0.02)
    ranked = np.lexsort((-top.values.mean(1), ~usual))[:_CANDIDATES]
    which, places = np.nonzero(top.rows[ranked] >= 0)
    passages = read_passages(store, top.rows[ranked[which], places], tokenizer)
    found = []
    for number in np.unique(which):
        contexts = [passages.around(index) for index in np.flatnonzero(which == number).tolist()]
        latent = ranked[number]
        found.append(Highlight(int(examples.latents[latent]), float(density[latent]), contexts))
    found.sort(key=lambda highlight: -min(len(_words(highlight.contexts)), each))
    return [one._replace(contexts=_varied(one.contexts)[:each]) for one in found[:count]]


def _words(contexts: list[tuple[str, str, str]]) -> set[str]:
    """The different whole words, as far as their first letters tell, that a latent fires on."""
    whole = (token.strip() for _, token, after in contexts if _is_word(token, after))
    return {word.lower()[:4] for word in whole}


def _is_word(token: str, after: str) -> bool:
    return token[:1] == " " and len(token) > 3 and token[1:].isalpha() and not after[:1].isalnum()


def _varied(contexts: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
    """Without repeated passages, and with each token's first passage ahead of the rest."""
    distinct = list(dict.fromkeys(contexts))
    tokens = [token.strip().lower() for _, token, _ in distinct]
    order = sorted(range(len(distinct)), key=lambda index: tokens[:index].count(tokens[index]))
    return [distinct[index] for index in order]

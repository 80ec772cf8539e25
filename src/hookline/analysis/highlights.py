"""Choosing the few latents that are worth a first look."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from hookline._display import one_line
from hookline.analysis.examples import Examples
from hookline.analysis.numbering import Latent
from hookline.analysis.passages import read_passages
from hookline.store.reader import has_text

_CANDIDATES = 200


class Unlabelled(NamedTuple):
    latent: Latent
    """Its number; in a set, (layer, number)."""
    density: float
    contexts: list[tuple[str, str, str]]
    """The text before a top token, the token, and the text after it."""


class Highlight(Unlabelled):
    """It unpacks into three values. The label is beside those."""

    label: str | None = None

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | ({"label": self.label} if self.label else {})

    def __repr__(self) -> str:
        return one_line("Highlight", **self._asdict())


def with_labels(found: Iterable[Unlabelled], labels: Mapping[Any, str]) -> list[Highlight]:
    result = [Highlight(*one) for one in found]
    for one in result:
        one.label = labels.get(one.latent)
    return result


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
    # Activations differ in size from layer to layer, so the layers of a set take turns.
    layers = examples.numbering.layers_of(examples.latents)
    ranked = np.lexsort((-top.values.mean(1), ~usual, layers))
    turns = np.arange(len(ranked)) - np.searchsorted(layers, layers)
    ranked = ranked[np.lexsort((turns, ~usual[ranked]))][:_CANDIDATES]
    which, places = np.nonzero(top.rows[ranked] >= 0)
    passages = read_passages(store, top.rows[ranked[which], places], tokenizer)
    found = []
    for number in np.unique(which):
        contexts = [passages.around(index) for index in np.flatnonzero(which == number).tolist()]
        name = examples.numbering.name(examples.latents[ranked[number]])
        found.append(Unlabelled(name, float(density[ranked[number]]), contexts))
    found.sort(key=lambda highlight: -min(len(_words(highlight.contexts)), each))
    best = (one._replace(contexts=_varied(one.contexts)[:each]) for one in repeats_last(found))
    return with_labels(islice(best, count), examples.numbering.labels)


def repeats_last(found: list[Unlabelled]) -> list[Unlabelled]:
    """Put off latents that share a passage with an earlier one, as all those of huge rows do."""
    seen: set[tuple[str, str, str]] = set()
    fresh: list[Unlabelled] = []
    repeats: list[Unlabelled] = []
    for one in found:
        (fresh if seen.isdisjoint(one.contexts) else repeats).append(one)
        seen.update(one.contexts)
    return fresh + repeats


def _words(contexts: list[tuple[str, str, str]]) -> set[str]:
    """The whole words that a latent fires on, cut to four letters so that inflections match."""
    whole = (token.strip() for _, token, after in contexts if _is_word(token, after))
    return {word.lower()[:4] for word in whole}


def _is_word(token: str, after: str) -> bool:
    return token[:1] == " " and len(token) > 3 and token[1:].isalpha() and not after[:1].isalnum()


def _varied(contexts: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
    """Drop repeated passages, and show each token once before showing any token again."""
    distinct = list(dict.fromkeys(contexts))
    tokens = [token.strip().lower() for _, token, _ in distinct]
    order = sorted(range(len(distinct)), key=lambda index: tokens[:index].count(tokens[index]))
    return [distinct[index] for index in order]

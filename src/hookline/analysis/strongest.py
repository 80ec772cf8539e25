"""`top_examples`: the rows on which a few latents fire hardest, each in its context."""

import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from hookline._arguments import whole_number
from hookline._files import PathLike
from hookline.analysis.examples import Stores, find_examples, stored_inputs
from hookline.analysis.numbering import Latent, Numbering
from hookline.analysis.passages import by_token, read_passages
from hookline.analysis.picks import BEFORE
from hookline.analysis.store_models import tokenizer_of
from hookline.coders import AnyCoder
from hookline.coders.applying import as_coder
from hookline.coders.fitting import verify_parts
from hookline.errors import HooklineError, HooklineWarning
from hookline.store import Store
from hookline.store.reader import has_text


class Example(NamedTuple):
    """One row of a store. What the store does not keep is None or empty."""

    row: int
    activation: float
    document: int | None = None
    position: int | None = None
    before: str = ""
    """The text before the row's token. For a pooled row, the opening of its document."""
    token: str = ""
    after: str = ""
    tokens: tuple[str, ...] = ()
    """The same text, token by token."""
    activations: tuple[float | None, ...] = ()
    """The latent's on each of `tokens`; None where the store has no row for one."""
    focus: int | None = None
    """The place of the row's own token in `tokens`."""

    @property
    def text(self) -> str:
        return self.before + self.token + self.after

    def __repr__(self) -> str:
        text = f"{self.before}«{self.token}»{self.after}" if self.token else self.text
        return f"Example(row={self.row}, activation={self.activation:.3g}" + (
            f", {text!r})" if text else ")"
        )


def top_examples(
    coder: AnyCoder | PathLike,
    store: Stores,
    latents: Latent | Iterable[Latent],
    n: int = 20,
    *,
    site: str | None = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
) -> dict[Latent, list[Example]]:
    """For each of `latents`, the `n` rows where it is largest, strongest first, from one pass.

    A latent that is above zero on fewer rows gets fewer.

    Args:
        store: For a crosscoder, also a list of its stores or of (store, site) pairs.
        latents: In a set, each is (layer, number), or a number to take in every layer.
        tokenizer: The store's, if it is already loaded or cannot be found by the model's name.
    """
    found, n = as_coder(coder), whole_number("n", n)
    numbering = Numbering(found)
    numbers = numbering.in_order(numbering.as_list(latents))
    first, reads = stored_inputs(found, store, site)
    layers = np.unique(numbering.layers_of(numbers))
    verify_parts([reads[layer] for layer in layers] if numbering.is_set else reads)
    names = list(map(numbering.name, numbers))
    search = find_examples(
        found, store, site, latents=names, top=min(n, len(first)), every_layer=False, device=device
    )
    used = search.top.rows >= 0
    rows = search.top.rows[used]
    fields = [rows.tolist(), search.top.values[used].tolist()]
    fields += [_numbers_in(first, column, rows) for column in ("document", "position")]
    contexts = _contexts(first, rows, search.top.windows[used], tokenizer)
    examples: dict[Latent, list[Example]] = {name: [] for name in names}
    owners = search.latents[used.nonzero()[0]]
    for latent, context, *facts in zip(owners, contexts, *fields, strict=True):
        examples[numbering.name(latent)].append(Example(*facts, *context))
    return examples


def _numbers_in(store: Store, column: str, rows: ndarray) -> list[Any]:
    if column not in store or len(store[column].shape) != 1:
        return [None] * len(rows)
    return store[column].gather(rows).tolist()


def _contexts(store: Store, rows: ndarray, windows: ndarray, tokenizer: Any) -> list[tuple]:
    """For each row, an `Example`'s fields from `before` on."""
    if not has_text(store) or not len(rows):
        return [()] * len(rows)
    try:
        tokenizer = tokenizer_of(store, tokenizer)
    except HooklineError as error:
        warnings.warn(f"Tokens are shown by their ids. {error}", HooklineWarning, stacklevel=3)
    passages = read_passages(store, rows, tokenizer)
    aligned = by_token(store, rows, windows) if "token" in store else None
    contexts: list[tuple] = []
    ends = zip(passages.start, passages.focus, passages.stop, strict=True)
    for index, (start, focus, stop) in enumerate(ends):
        tokens = tuple(passages.pieces[piece] for piece in passages.tape[start:stop])
        if aligned is None:
            contexts.append(("".join(tokens), "", "", tokens, (None,) * len(tokens)))
            continue
        values = aligned[index, BEFORE + start - focus : BEFORE + stop - focus].tolist()
        known = tuple(None if math.isnan(value) else value for value in values)
        contexts.append((*passages.around(index), tokens, known, int(focus - start)))
    return contexts

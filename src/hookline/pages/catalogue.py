"""What is known of a latent beyond the prompt. It is looked up when it is first shown."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hookline import models
from hookline.analysis.examples import stored_inputs
from hookline.analysis.numbering import Latent, Numbering
from hookline.analysis.strongest import Example, top_examples
from hookline.coders import AnyCoder
from hookline.coders.kinds import blocks_of
from hookline.errors import InputError
from hookline.pages.promoted import promoted
from hookline.parallel import training_device

Key = tuple[int, Latent]
"""A coder's place among those that were given, and one of its latents."""
EXAMPLES = 6


class About(NamedTuple):
    label: str | None
    promotes: list[tuple[str, float]]
    """The tokens whose logits its direction raises most, directly, and by how much."""
    suppresses: list[tuple[str, float]]
    examples: list[Example] | None
    """Its strongest rows in the store. None without a store."""


class Catalogue:
    """`store` is one for all the coders, or if there are several, a list with one for each."""

    def __init__(
        self, model: "models.LoadedModel", coders: Sequence[AnyCoder], store: Any, site: str | None
    ) -> None:
        self._model, self._coders, self._site = model, coders, site
        self._stores = [store] * len(coders)
        if len(coders) > 1 and isinstance(store, list | tuple):
            self._stores = list(store)
        if len(self._stores) != len(coders):
            raise InputError(
                f"store lists {len(self._stores)} for {len(coders)} coders. Give one store for "
                "all, or one for each, with None where there is none."
            )
        for coder, own in zip(coders, self._stores, strict=True):
            if own is not None:
                stored_inputs(coder, own, site)  # A wrong store is refused now, not when shown.
        self._known: dict[Key, About] = {}

    def describe(self, keys: Iterable[Key]) -> dict[Key, About]:
        """All the new ones of a coder share one pass over its store."""
        keys = list(keys)
        for number in range(len(self._coders)):
            new = [key[1] for key in keys if key[0] == number and key not in self._known]
            if new:
                self._look_up(number, new)
        return {key: self._known[key]._replace(label=self.label(key)) for key in keys}

    def label(self, key: Key) -> str | None:
        """Read afresh, since users write labels while they look."""
        labels: Any = self._coders[key[0]].labels
        return labels.get(key[1])

    def _look_up(self, number: int, latents: list[Latent]) -> None:
        coder, store, model = self._coders[number], self._stores[number], self._model
        numbering, device = Numbering(coder), training_device(model.device)
        numbers = numbering.choose(latents)
        found = promoted(coder, numbers, [model] * len(blocks_of(coder)[0].reads), device)
        examples = {}
        if store is not None:
            options = {"site": self._site, "tokenizer": model.tokenizer, "device": device}
            examples = top_examples(coder, store, latents, EXAMPLES, **options)
        for row, name in enumerate(map(numbering.name, numbers)):
            tokens = []
            if found is not None:
                texts = [found["pieces"][piece] for piece in found["tokens"][row]]
                tokens = list(zip(texts, found["logits"][row].tolist(), strict=True))
            half = len(tokens) // 2
            self._known[number, name] = About(
                None, tokens[:half], tokens[half:], examples.get(name)
            )

"""The tokens whose logits a latent's direction raises and lowers most, which every page shows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookline import models
from hookline.analysis.numbering import Numbering
from hookline.analysis.prompts import token_text
from hookline.coders import AnyCoder, Coder, Crosscoder
from hookline.coders.kinds import blocks_of
from hookline.models import cpu, language
from hookline.pages.page import note

TOKENS = 8
_NUMBERS_AT_ONCE = 1 << 24


@torch.no_grad()
def promoted(
    coder: AnyCoder,
    latents: np.ndarray,
    site_models: "Sequence[models.LoadedModel | None]",
    device: torch.device,
) -> dict[str, Any] | None:
    """For `latents`, which are numbers in rising order. `site_models` has each read site's model.

    `tokens` (indices into `pieces`) and `logits` are both (latents, 2 * `each`), with the promoted
    first and then the suppressed. None if there is no head that the directions fit.
    """
    effects, done = _Effects(site_models, len(latents), device), 0
    for block, own in zip(blocks_of(coder), Numbering(coder).by_layer(latents), strict=True):
        directions = block.directions.flatten(0, -2)[torch.from_numpy(own)]
        sites = directions.to(device, torch.float32).split(list(block.config.output_widths), 1)
        for site, which, written in _for_the_head(block, sites):
            effects.add(site, done + which, written)
        done += len(own)
    return effects.describe()


def _for_the_head(
    block: Coder, sites: Sequence[Tensor]
) -> Iterator[tuple[int, Tensor, Sequence[Tensor]]]:
    """A site whose model has the head, some of the latents, and what they write toward it."""
    if not isinstance(block, Crosscoder):
        # All that a cross-layer latent writes is added to one residual stream.
        yield 0, torch.arange(len(sites[0])), sites
        return
    # A crosscoder's sites are views of one feature, so they are not added. The strongest speaks.
    strongest = torch.stack([site.norm(dim=1) for site in sites], 1).argmax(1).cpu()
    for number, site in enumerate(sites):
        which = (strongest == number).nonzero()[:, 0]
        yield number, which, [site[which]]


class _Effects:
    """For each latent, the tokens whose logits it raises most, then those that it lowers most."""

    def __init__(
        self, site_models: "Sequence[models.LoadedModel | None]", latents: int, device: torch.device
    ) -> None:
        self._models = site_models
        distinct = {id(model): model for model in site_models}
        self._tables = {key: _head(model, device) for key, model in distinct.items()}
        tables = [table for table in self._tables.values() if table is not None]
        self._known = len(tables) == len(distinct)
        self._count = min([TOKENS, *map(len, tables)])
        self._logits = np.zeros((latents, 2 * self._count), np.float32)
        self._tokens = np.zeros(self._logits.shape, np.int64)
        self._pieces: dict[tuple[int, int], int] = {}

    def add(self, site: int, places: Tensor, written: Sequence[Tensor]) -> None:
        table = self._tables[id(self._models[site])]
        if not self._known or table is None or not len(places):
            return
        if any(part.shape[1] != table.shape[1] for part in written):
            self._known = False
            _note_the_width()
            return
        size = max(_NUMBERS_AT_ONCE // len(table), 1)
        directions = sum(written[1:], written[0])
        for some, rows in zip(directions.split(size), places.split(size), strict=True):
            logits = cpu.linear(some, table)
            ends = [logits.topk(self._count, largest=largest) for largest in (True, False)]
            values, ids = (torch.cat(pair, 1).cpu() for pair in zip(*ends, strict=True))
            used, inverse = ids.unique(return_inverse=True)
            pieces = [
                self._pieces.setdefault((site, id), len(self._pieces)) for id in used.tolist()
            ]
            self._logits[rows.numpy()] = values.numpy()
            self._tokens[rows.numpy()] = np.array(pieces)[inverse.numpy()]

    def describe(self) -> dict[str, Any] | None:
        if not self._known:
            return None
        known = {site: model for site, model in enumerate(self._models) if model is not None}
        return {
            "each": self._count,
            "pieces": [token_text(known[site], id) for site, id in self._pieces],
            "tokens": self._tokens,
            "logits": self._logits,
        }


def _head(model: "models.LoadedModel | None", device: torch.device) -> Tensor | None:
    """(tokens, width): what a direction adds to each token's logit."""
    if model is None or not model.causal or model.tokenizer is None:
        return None
    if (table := language.unembedding(model)) is None:
        _note_the_width()
        return None
    # Some heads are padded with rows that stand for no token.
    table = table[: len(model.tokenizer)].to(device)
    # Raising all logits alike changes no probability, so that part of an effect is removed.
    return table.sub_(table.mean(0))


def _note_the_width() -> None:
    note(
        "The tokens that latents promote are missing, since the site is not as wide as the "
        "input of the model's head. They are shown for sites such as a block's output."
    )

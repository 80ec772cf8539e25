"""What the decoder says of a latent: where it writes, its nearest latents, its effect on tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookline import models
from hookline.analysis.examples import Examples
from hookline.coders import AnyCoder, Coder, Crosscoder
from hookline.coders.kinds import blocks_of
from hookline.data import token_texts
from hookline.models import cpu, language
from hookline.pages.page import note

NEIGHBOURS = 6
TOKENS = 8
_NUMBERS_AT_ONCE = 1 << 24


@torch.no_grad()
def describe(
    coder: AnyCoder,
    examples: Examples,
    site_models: "Sequence[models.LoadedModel | None]",
    device: torch.device,
) -> dict[str, Any]:
    """`site_models` has the model of each site that the coder reads."""
    numbering, blocks = examples.numbering, blocks_of(coder)
    count = min(NEIGHBOURS, min(numbering.sizes) - 1)
    effects = _Effects(site_models, len(examples.latents), device)
    cosines, others, norms, done = [], [], [], 0
    for layer, own in enumerate(numbering.by_layer(examples.latents)):
        block, chosen = blocks[layer], torch.from_numpy(own).to(device)
        directions = block.directions.flatten(0, -2).to(device, torch.float32).contiguous()
        for found in _nearest(directions, chosen, count):
            cosines.append(found.values.cpu())
            others.append(found.indices.cpu() + numbering.starts[layer])
        sites = directions[chosen].split(list(block.config.output_widths), 1)
        own_norms = torch.stack([site.norm(dim=1) for site in sites], 1).cpu()
        # A cross-layer latent writes nothing to the layers before its own.
        earlier = block.config.cross_layer * layer
        norms.append(np.pad(own_norms.numpy(), [(0, 0), (earlier, 0)], constant_values=np.nan))
        for site, which, written in _for_the_head(block, sites, own_norms):
            effects.add(site, done + which, written)
        done += len(own)
    nearest = {"latents": torch.cat(others).numpy(), "cosines": torch.cat(cosines).numpy()}
    return {
        "nearest": {"each": count, **nearest},
        "effects": effects.describe(),
        "norms": np.concatenate(norms) if len(blocks[0].config.output_widths) > 1 else None,
    }


def _nearest(directions: Tensor, latents: Tensor, count: int) -> Iterator[Any]:
    units = torch.nn.functional.normalize(directions, dim=1)
    for some in latents.split(max(_NUMBERS_AT_ONCE // len(units), 1)) if len(latents) else ():
        yield cpu.linear(units[some], units).scatter_(1, some[:, None], -2).topk(count)


def _for_the_head(
    block: Coder, sites: Sequence[Tensor], norms: Tensor
) -> Iterator[tuple[int, Tensor, Sequence[Tensor]]]:
    """A site whose model has the head, some of the latents, and what they write toward it."""
    if not isinstance(block, Crosscoder):
        # All that a cross-layer latent writes is added to one residual stream.
        yield 0, torch.arange(len(norms)), sites
        return
    # A crosscoder's sites are views of one feature, so they are not added. The strongest speaks.
    for number, site in enumerate(sites):
        which = (norms.argmax(1) == number).nonzero()[:, 0]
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
        tokenizers = [model and model.tokenizer for model in self._models]
        return {
            "each": self._count,
            "pieces": [_token_text(tokenizers[site], id) for site, id in self._pieces],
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


def _token_text(tokenizer: Any, id: int) -> str:
    """The token's text, or its id if it holds only part of a character."""
    # Some tokenizers drop the first token's leading space, so this one is decoded second.
    text = token_texts(tokenizer, [id, id])[1]
    return text if text and "\ufffd" not in text else f"<{id}>"

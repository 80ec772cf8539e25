"""What the decoder says of a latent: its nearest latents, and its direct effect on tokens."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from hookline import models
from hookline.coders import SparseAutoencoder
from hookline.data import token_texts
from hookline.models import cpu, language
from hookline.pages.report.page import note

NEIGHBOURS = 6
TOKENS = 8
_NUMBERS_AT_ONCE = 1 << 24


@torch.no_grad()
def describe(
    sae: SparseAutoencoder,
    latents: ndarray,
    model: "models.LoadedModel | None",
    device: torch.device,
) -> dict[str, Any]:
    directions = sae.directions.flatten(0, -2).to(device, torch.float32).contiguous()
    chosen = torch.from_numpy(latents).to(device)
    has_words = model is not None and model.causal and model.tokenizer is not None
    effects = _effects(directions[chosen], model) if model and has_words else None
    return {"nearest": _nearest(directions, chosen), "effects": effects}


def _nearest(directions: Tensor, latents: Tensor) -> dict[str, Any]:
    units = torch.nn.functional.normalize(directions, dim=1)
    count, found = min(NEIGHBOURS, len(units) - 1), []
    for some in latents.split(max(_NUMBERS_AT_ONCE // len(units), 1)):
        found.append(cpu.linear(units[some], units).scatter_(1, some[:, None], -2).topk(count))
    cosines, others = _joined(found)
    return {"each": count, "latents": others.numpy(), "cosines": cosines.numpy()}


def _effects(directions: Tensor, model: "models.LoadedModel") -> dict[str, Any] | None:
    """The tokens whose logits a direction raises most, then those that it lowers most."""
    table = language.unembedding(model)
    if table is None or table.shape[1] != directions.shape[1]:
        note(
            "The tokens that latents promote are missing, since the site is not as wide as the "
            "input of the model's head. They are shown for sites such as a block's output."
        )
        return None
    # Some heads are padded with rows that stand for no token.
    table = table[: len(model.tokenizer)].to(directions.device)
    # Raising all logits alike changes no probability, so that part of an effect is removed.
    table -= table.mean(0)
    count, raised, lowered = min(TOKENS, len(table)), [], []
    for some in directions.split(max(_NUMBERS_AT_ONCE // len(table), 1)):
        logits = cpu.linear(some, table)
        raised.append(logits.topk(count))
        lowered.append(logits.topk(count, largest=False))
    logits, ids = (
        torch.cat(pair, 1) for pair in zip(*map(_joined, (raised, lowered)), strict=True)
    )
    used, tokens = ids.unique(return_inverse=True)
    pieces = [_token_text(model.tokenizer, id) for id in used.tolist()]
    return {"each": count, "pieces": pieces, "tokens": tokens.numpy(), "logits": logits.numpy()}


def _joined(parts: list[Any]) -> tuple[Tensor, ...]:
    return tuple(torch.cat(field).cpu() for field in zip(*parts, strict=True))


def _token_text(tokenizer: Any, id: int) -> str:
    """The token's text, or its id if it holds only part of a character."""
    # Some tokenizers drop the first token's leading space, so this one is decoded second.
    text = token_texts(tokenizer, [id, id])[1]
    return text if text and "\ufffd" not in text else f"<{id}>"

"""What the page says of each latent in a graph: the tokens that it promotes, and its examples."""

from typing import Any

import numpy as np

from hookline.pages.catalogue import About, Catalogue
from hookline.pages.examples import packed_examples


def describe(latents: list[tuple[int, int]], catalogue: Catalogue | None) -> dict[str, Any]:
    effects = examples = None
    if latents and catalogue is not None:
        known = list(catalogue.describe((0, latent) for latent in latents).values())
        if known[0].promotes:
            effects = _packed_effects(known)
        if known[0].examples is not None:
            examples = packed_examples([one.examples or [] for one in known])
    return {"effects": effects, "examples": examples}


def _packed_effects(known: list[About]) -> dict[str, Any]:
    """In the layout of `promoted`, which the pages' scripts read."""
    rows = [one.promotes + one.suppresses for one in known]
    pieces: dict[str, int] = {}
    tokens = [[pieces.setdefault(text, len(pieces)) for text, _ in row] for row in rows]
    return {
        "each": len(known[0].promotes),
        "pieces": list(pieces),
        "tokens": np.array(tokens),
        "logits": np.array([[logit for _, logit in row] for row in rows]),
    }

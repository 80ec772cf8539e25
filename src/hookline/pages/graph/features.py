"""What the page says of each latent in a graph: the tokens that it promotes, and its examples."""

from typing import Any

import numpy as np

from hookline import models
from hookline._files import PathLike
from hookline.analysis.numbering import Numbering
from hookline.analysis.strongest import Example, top_examples
from hookline.coders import Transcoders
from hookline.pages.promoted import promoted
from hookline.parallel import training_device
from hookline.store import Store

EXAMPLES = 8


def describe(
    latents: list[tuple[int, int]],
    coders: Transcoders | None,
    model: "models.LoadedModel | None",
    store: Store | PathLike | None,
) -> dict[str, Any]:
    effects = examples = None
    if latents and coders is not None and model is not None:
        numbers = Numbering(coders).choose(latents)
        effects = promoted(coders, numbers, [model], training_device(model.device))
    if latents and coders is not None and store is not None:
        found = top_examples(coders, store, latents, EXAMPLES, tokenizer=model and model.tokenizer)
        examples = _packed([found[latent] for latent in latents])
    return {"effects": effects, "examples": examples}


def _packed(by_latent: list[list[Example]]) -> dict[str, Any]:
    """All examples end to end, and all their tokens. A token that has no row gets NaN."""
    examples = [example for own in by_latent for example in own]
    pieces: dict[str, int] = {}
    tape = [pieces.setdefault(token, len(pieces)) for one in examples for token in one.tokens]
    return {
        "firsts": np.cumsum([0, *map(len, by_latent)]),
        "rows": np.array([one.row for one in examples], np.int64),
        "peaks": np.array([one.activation for one in examples]),
        "focus": np.array([-1 if one.focus is None else one.focus for one in examples], np.int64),
        "starts": np.cumsum([0, *(len(one.tokens) for one in examples)]),
        "pieces": list(pieces),
        "tape": np.array(tape, np.int64),
        "values": np.array([value for one in examples for value in one.activations], np.float32),
    }

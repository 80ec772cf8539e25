"""What the page says of each latent in a graph: the tokens that it promotes, and its examples."""

from typing import Any

from hookline import models
from hookline._files import PathLike
from hookline.analysis.numbering import Numbering
from hookline.analysis.strongest import top_examples
from hookline.coders import Transcoders
from hookline.pages.examples import packed_examples
from hookline.pages.promoted import promoted
from hookline.parallel import training_device
from hookline.store import Store

EXAMPLES = 6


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
        examples = packed_examples([found[latent] for latent in latents])
    return {"effects": effects, "examples": examples}

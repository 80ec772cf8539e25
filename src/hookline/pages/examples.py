"""Top examples as a page holds them. `unpackExamples` in assets/latents.js reads them."""

from typing import Any

import numpy as np

from hookline.analysis.strongest import Example


def packed_examples(by_latent: list[list[Example]]) -> dict[str, Any]:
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

"""An attribution graph.

1,000 features on a prompt of 12 tokens in pythia-70m, with a TopK transcoder of 2,048 latents and
k 32 for each MLP, trained on 512,000 tokens. The command's time and memory include starting Python,
loading the model and writing the page.

The other times are of `trace` alone, in turns. With a backward pass for each node it has
`batch_size=1`, and still shares one forward pass and starts each backward pass at the node's own
layer. That is timed with Hookline's linear layers and with PyTorch's, and the faster one counts.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

from torch.nn.functional import linear

import hookline as hl
from benchmarks.harness import CACHE, Figure, activations, median_seconds, peak_megabytes

MODEL, FEATURES = "EleutherAI/pythia-70m", 1000
PROMPT = "If the key is not in the dictionary, raise a Key"


def transcoders() -> Path:
    """Trained once and kept."""
    folder = CACHE / "pythia-70m-transcoders"
    hl.train_transcoders(activations(MODEL, "mlps"), latents=2048, k=32, out=folder)
    return folder


def measure(folder: Path, rounds: int = 5) -> list[Figure]:
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        options = ["--prompt", PROMPT, "--max-features", FEATURES, "--out", f"{out}/graph.html"]
        megabytes = peak_megabytes("-m", "hookline", "trace", folder, *options)
        whole = time.perf_counter() - started

    model, coders = hl.load_model(MODEL), hl.load_coder(folder)
    trace = partial(hl.trace, model, coders, PROMPT, max_features=FEATURES)
    graph = trace()
    assert (len(graph.tokens), len(graph.places("feature"))) == (12, FEATURES)

    def with_plain_layers() -> None:
        with patch("hookline.models.freezing._linear", linear):
            trace(batch_size=1)

    contenders = {
        "`trace`": trace,
        "A backward pass for each node": partial(trace, batch_size=1),
        "The same, with PyTorch's linear layers": with_plain_layers,
    }
    seconds = median_seconds(contenders, rounds=rounds)
    batched, *single = seconds.values()
    return [
        Figure("`hookline trace`", whole, "s", at_most=60),
        Figure("Its peak memory", megabytes, "MB", at_most=3000),
        *(Figure(name, value, "s") for name, value in seconds.items()),
        Figure("Faster than a pass for each node", min(single) / batched, "x", at_least=3),
        Figure("Replacement score", graph.replacement),
        Figure("Completeness score", graph.completeness),
        Figure("20 ablations, predicted against measured: Spearman", graph.validate(20).spearman),
    ]


def run() -> list[Figure]:
    return measure(transcoders())

"""A transcoder's step.

TopK from the input of pythia-70m's fourth MLP to its output, both 512 wide, with 8,192 latents, k
32 and batches of 4,096, timed in turns. Hookline's steps include reading their batch from the
store, and sparsify is handed its own. The SAE has the same shape, on the MLP's output. A skip needs
two products, one forward and one for its gradient, which are timed alone by `torch.mm`.
"""

from functools import partial

import torch

import hookline as hl
from benchmarks import sae_peers
from benchmarks.harness import Figure, activations, median_seconds
from benchmarks.training_step import K, hookline_step
from benchmarks.transcoder_quality import MODEL
from hookline.training.loader_rows import rows_of
from hookline.training.shapes import Shape

LATENTS, BATCH = 8192, 4096
READS, WRITES = "gpt_neox.layers.3.mlp:input", "gpt_neox.layers.3.mlp"


def run() -> list[Figure]:
    store = hl.open_store(activations(MODEL, "mlps"))
    x, y = next(iter(hl.Loader(store, [READS, WRITES], BATCH, dtype=torch.float32))).values()
    matrix, rows = torch.randn(512, 512), rows_of(store, [READS], [WRITES])
    steps = {
        "Hookline's SAE": hookline_step(rows_of(store, [WRITES]), BATCH, Shape("topk", LATENTS, K)),
        "A skip's two products": lambda: (torch.mm(x, matrix.T), torch.mm(y.T, x)),
    }
    for skip, name in enumerate(("transcoder", "skip transcoder")):
        steps[f"Hookline's {name}"] = hookline_step(
            rows, BATCH, Shape("topk", LATENTS, K, skip=bool(skip))
        )
        for mode, rate in (("Signum", 5e-3), ("Adam", 2e-4)):
            peer = sae_peers.sparsify(x, LATENTS, K, 100, mode.lower(), rate, y, bool(skip))
            steps[f"sparsify's {name}, {mode}"] = partial(peer.step, x, y)
    seconds = median_seconds(steps, rounds=21, warm_up=3)
    sae, products, plain, *peers, skipping, signum, adam = seconds.values()
    return [
        *(Figure(name, value, "s") for name, value in seconds.items()),
        Figure("Faster than sparsify's faster mode", min(peers) / plain, "x", at_least=2.5),
        Figure("The same, with a skip", min(signum, adam) / skipping, "x", at_least=2.5),
        Figure("Over the SAE's step", plain / sae, "x", at_most=1.1),
        Figure(
            "The same, with a skip, less its products",
            (skipping - products) / sae,
            "x",
            at_most=1.1,
        ),
    ]

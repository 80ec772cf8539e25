"""One training step.

TopK, 768 to 12,288 latents, k 32, batches of 4,096 float32 rows of distilgpt2, timed in turns.
Hookline's step includes reading its batch from the store; the others are handed theirs. The product
is `torch.mm` into a buffer that already exists. For the auxiliary loss, a tenth of the latents are
shrunk until they cannot fire and marked as dead.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from hookline.training.learner import Learner

import hookline as hl
from benchmarks import sae_peers
from benchmarks.harness import Figure, activations, median_seconds
from hookline.parallel import Communicator
from hookline.training.planning import make_recipe

K = 32


def hookline_step(store, latents: int, batch_size: int, dead: int = 0) -> Callable[[], None]:
    site, rows = store.sites[0], store.split()[0]
    plan = site, hl.choose_config(store, site, latents=latents, k=K)
    options = {"rows": None, "learning_rate": None, "seed": 0, "holdout": 0.05}
    recipe = make_recipe(store, plan, len(rows), batch_size=batch_size, **options)
    learner = Learner(recipe, store[site], rows, torch.device("cpu"), Communicator.alone())
    batches = enumerate(hl.Loader(store, site, batch_size, subset=rows, dtype=torch.float32), 1)
    (state,) = learner.states
    silenced = 0.01 * state.encoder.value[:dead]

    def step() -> None:
        state.encoder.value[:dead], state.idle[:dead] = silenced, recipe.dead_after
        number, batch = next(batches)
        figures = learner.learn(batch, number)
        assert round(figures["dead_fraction"] * latents) >= dead

    return step


def run(path: Path | None = None, latents: int = 12_288, batch_size: int = 4096) -> list[Figure]:
    store = hl.open_store(path or activations())
    batch = next(iter(hl.Loader(store, store.sites[0], batch_size, dtype=torch.float32)))
    encoder, product = torch.randn(latents, batch.shape[1]), torch.empty(batch_size, latents)
    peers = {
        "sparsify, Signum": sae_peers.sparsify(batch, latents, K, 100, "signum", 5e-3),
        "sparsify, Adam": sae_peers.sparsify(batch, latents, K, 100, "adam", 2e-4),
        "SAELens, sparse": sae_peers.saelens(batch, latents, K, 100, True, 3e-4),
        "SAELens, dense": sae_peers.saelens(batch, latents, K, 100, False, 3e-4),
    }
    seconds = median_seconds(
        {
            "The encoder's product alone": lambda: torch.mm(batch, encoder.T, out=product),
            "Hookline": hookline_step(store, latents, batch_size),
            "Hookline, 10% dead": hookline_step(store, latents, batch_size, latents // 10),
            **{name: lambda peer=peer: peer.step(batch) for name, peer in peers.items()},
        }
    )
    alone, ours, with_dead, signum, adam, sparse, dense = seconds.values()
    return [
        *(Figure(name, value, "s") for name, value in seconds.items()),
        Figure("Step over the product", ours / alone, "x", at_most=1.25),
        Figure("With 10% dead, over the product", with_dead / alone, "x", at_most=2),
        Figure("Faster than sparsify's faster mode", min(signum, adam) / ours, "x", at_least=1.8),
        Figure("Faster than SAELens's faster mode", min(sparse, dense) / ours, "x", at_least=4.5),
    ]

"""One training step.

768 to 12,288 latents, k 32, batches of 4,096 float32 rows of distilgpt2, timed in turns. TopK,
unless another architecture is named. Hookline's step includes reading its batch from the store; the
others are handed theirs. The product is `torch.mm` into a buffer that already exists. For "10%
dead", a tenth of the latents are shrunk until they cannot fire, and marked as dead. Restarts come
between steps, and are part of the whole pass that the quality benchmark times. The ratios depend on
the processor: on Intel's Skylake the step takes 1.29 times the product, which misses the target.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

import hookline as hl
from benchmarks import sae_peers
from benchmarks.harness import Figure, activations, median_seconds
from hookline.parallel import Communicator
from hookline.training.graphs import Graphs
from hookline.training.loader_rows import rows_of
from hookline.training.planning import Options, make_recipe
from hookline.training.rows import RowSource
from hookline.training.run import Job, Run
from hookline.training.run_folder import Record
from hookline.training.shapes import Shape

K = 32


def hookline_step(
    source: RowSource, batch_size: int, shape: Shape, dead: int = 0
) -> Callable[[], None]:
    options, device, comm = (
        Options(batch_size=batch_size),
        torch.device("cpu"),
        Communicator.alone(),
    )
    job = Job(source, make_recipe(source, None, options, shape), None)
    run = Run(job, Record(recipe=job.recipe), options, device, comm, ExitStack())
    batches = source.batches(job.recipe, run.position, device, 0, comm)
    (state,) = run.states
    silenced = 0.01 * state.encoder.value[:dead]

    def step() -> None:
        state.encoder.value[:dead], state.idle[:dead] = silenced, job.recipe.dead_after
        run.advance(Graphs(), *next(batches))
        assert (state.idle >= job.recipe.dead_after).sum() >= dead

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

    def ours_with(architecture: str, dead: int = 0) -> Callable[[], None]:
        shape = Shape(architecture, latents, K)
        return hookline_step(rows_of(store, [None]), batch_size, shape, dead)

    seconds = median_seconds(
        {
            "The encoder's product alone": lambda: torch.mm(batch, encoder.T, out=product),
            "Hookline": ours_with("topk"),
            "Hookline, 10% dead": ours_with("topk", dead=latents // 10),
            **{name: lambda peer=peer: peer.step(batch) for name, peer in peers.items()},
            **{
                f"Hookline, {name}": ours_with(name.lower())
                for name in ("BatchTopK", "JumpReLU", "ReLU")
            },
        }
    )
    alone, ours, with_dead, signum, adam, sparse, dense, *_ = seconds.values()
    return [
        *(Figure(name, value, "s") for name, value in seconds.items()),
        Figure("Step over the product", ours / alone, "x", at_most=1.25),
        Figure("With 10% dead, over the step", with_dead / ours, "x", at_most=1.2),
        Figure("Faster than sparsify's faster mode", min(signum, adam) / ours, "x", at_least=1.8),
        Figure("Faster than SAELens's faster mode", min(sparse, dense) / ours, "x", at_least=4.5),
    ]

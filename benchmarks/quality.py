"""Quality without tuning.

TopK with k 32 at four times the input's width, trained for one pass over the same rows and measured
on the same held-out documents. Hookline runs `train_sae` with no other setting, and its time is the
whole call. sparsify (Adam, and its default Signum) and SAELens (its faster, sparse mode) each get
three learning rates at batches of 1,024, centred rows of unit variance, and a clock that runs only
during their steps. A latent is unused if it fires on no held-out row. To time reaching SAELens's
best FVU, Hookline trains on a growing share of the rows until it gets there. The other three
settings are compared with sparsify as it did best in the first. The images are random crops of
scikit-learn's two sample photographs, so held-out crops overlap those trained on.
"""

import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import hookline as hl
from benchmarks import sae_peers
from benchmarks.harness import CACHE, Figure, activations

K, PEER_BATCH = 32, 1024
SWEEP = {
    "sparsify, Adam": (sae_peers.sparsify, "adam", (5e-4, 2e-3, 6e-3)),
    "sparsify, Signum": (sae_peers.sparsify, "signum", (1e-3, 3e-3, 1e-2)),
    "SAELens": (sae_peers.saelens, True, (3e-4, 2e-3, 6e-3)),
}


class Result(NamedTuple):
    fvu: float
    unused: float
    seconds: float


class Task:
    def __init__(self, path: Path, expansion: int = 4) -> None:
        self.store = hl.open_store(path)
        self.site = self.store.sites[0]
        self.train, self.held_out = self.store.split()
        self.latents = expansion * self.store[self.site].shape[1]

    def _rows(self, subset) -> hl.Loader:
        return hl.Loader(self.store, self.site, PEER_BATCH, subset=subset, dtype=torch.float32)

    @torch.no_grad()
    def _measure(self, run: Callable, prepare: Callable, seconds: float) -> Result:
        rows = prepare(torch.cat(list(self._rows(self.held_out))))
        error, unused = 0.0, torch.ones(self.latents, dtype=torch.bool)
        for batch in rows.split(PEER_BATCH):
            fired, decoded = run(batch)
            unused[fired] = False
            error += float((decoded - batch).square().sum())
        variance = float((rows - rows.mean(0)).square().sum())
        return Result(error / variance, float(unused.float().mean()), seconds)

    def hookline(self, rows: int | None = None) -> Result:
        """With `rows` left at its default a small store gets several passes, so callers give it."""
        config = hl.choose_config(self.store, self.site, latents=self.latents, k=K)
        started = time.perf_counter()
        sae = hl.train_sae(self.store, self.site, config, rows=rows or len(self.train))
        seconds = time.perf_counter() - started

        def run(batch):
            latents, decoded = sae(batch)
            return latents.nonzero()[:, 1], decoded

        return self._measure(run, lambda rows: rows, seconds)

    def peer(self, name: str, rate: float) -> Result:
        torch.manual_seed(0)
        statistics = self.store[self.site].statistics
        mean = torch.as_tensor(statistics.mean).float()
        scale = torch.as_tensor(statistics.variance).mean().sqrt().float()

        def prepare(rows):
            return (rows - mean) / scale

        loader, (build, mode, _) = self._rows(self.train), SWEEP[name]
        peer, seconds = None, 0.0
        for batch in map(prepare, loader):
            peer = peer or build(batch, self.latents, K, len(loader), mode, rate)
            started = time.perf_counter()
            peer.step(batch)
            seconds += time.perf_counter() - started
        return self._measure(peer.run, prepare, seconds)


def _lines(name: str, result: Result, fvu_target=None, unused_target=None) -> list[Figure]:
    return [
        Figure(f"{name}: FVU, after {result.seconds:.0f} s", result.fvu, at_most=fvu_target),
        Figure(f"{name}: unused", 100 * result.unused, "%", at_most=unused_target),
    ]


def _time_to(task: Task, fvu: float) -> float:
    for tenths in range(1, 11):
        result = task.hookline(len(task.train) * tenths // 10)
        if result.fvu <= fvu:
            return result.seconds
    return float("inf")


def _image_patches(count: int = 500) -> Path:
    from PIL import Image
    from sklearn.datasets import load_sample_images

    folder, store = CACHE / f"crops-{count}", CACHE / f"dinov2-small-crops-{count}"
    folder.mkdir(parents=True, exist_ok=True)
    photographs, generator = load_sample_images().images, random.Random(0)
    for number in range(count):
        pixels, side = generator.choice(photographs), generator.randrange(64, 320)
        top, left = (generator.randrange(extent - side) for extent in pixels.shape[:2])
        Image.fromarray(pixels[top : top + side, left : left + side]).save(folder / f"{number}.png")
    return Path(hl.collect_from("facebook/dinov2-small", folder, out=store))


def _other_tasks() -> dict[str, Task]:
    return {
        "pythia-70m": Task(activations("EleutherAI/pythia-70m", "gpt_neox.layers.2", 256_000)),
        "dinov2-small": Task(_image_patches()),
        "distilgpt2, 12,288 latents": Task(activations(), expansion=16),
    }


def run(first: Task | None = None, others: dict[str, Task] | None = None) -> list[Figure]:
    task = first or Task(activations())
    task.hookline(4 * PEER_BATCH)  # Numba compiles once for each installation
    sweep = {(name, r): task.peer(name, r) for name, (*_, rates) in SWEEP.items() for r in rates}
    figures = [f for (name, r), result in sweep.items() for f in _lines(f"{name}, {r:g}", result)]
    figures += _lines("Hookline", task.hookline(), min(sweep.values()).fvu, 6)

    saelens = min(result for (name, _), result in sweep.items() if name == "SAELens")
    share = _time_to(task, saelens.fvu) / saelens.seconds
    figures.append(Figure("Time to SAELens's best FVU, over that run's", share, "x", at_most=0.2))

    best = min((entry for entry in sweep if entry[0] != "SAELens"), key=sweep.__getitem__)
    for name, other in (_other_tasks() if others is None else others).items():
        peer = other.peer(*best)
        figures += _lines(f"{name}, sparsify", peer)
        figures += _lines(f"{name}, Hookline", other.hookline(), peer.fvu)
    return figures

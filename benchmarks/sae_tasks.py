"""A store and a width to train at, and one way of measuring whoever trained on them."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hookline as hl
from benchmarks import sae_peers
from benchmarks.harness import Figure

K, PEER_BATCH = 32, 1024
TYPICAL_NORMS = 5
SWEEP = {
    "sparsify, Adam": (sae_peers.sparsify, "adam", (2e-3, 6e-3, 1.5e-2)),
    "sparsify, Signum": (sae_peers.sparsify, "signum", (1e-3, 3e-3, 1e-2)),
    "SAELens": (sae_peers.saelens, True, (3e-4, 2e-3, 6e-3)),
}


class Result(NamedTuple):
    fvu: float
    fvu_typical: float
    unused: float
    seconds: float

    def figures(self, name: str, to_beat: float | None = None) -> list[Figure]:
        return [
            Figure(f"{name}: FVU", self.fvu, at_most=to_beat),
            Figure(f"{name}: unused", 100 * self.unused, "%"),
        ]


class Task:
    def __init__(self, path: Path, expansion: int = 4) -> None:
        self.store = hl.open_store(path)
        self.site = self.store.sites[0]
        self.train, self.held_out = self.store.split()
        self.latents = expansion * self.store[self.site].shape[1]

    def train_sae(self, rows: int | None = None, **options: Any) -> hl.SparseAutoencoder:
        """One pass unless `rows` is given, though by default a small store would get several."""
        shape = {"latents": self.latents, "k": K}
        # The split goes by the seed, so another seed is handed this one's training rows.
        if "seed" in options:
            options |= {"subset": self.train, "holdout": 0}
        return hl.train_sae(self.store, rows=rows or len(self.train), **shape, **options)

    def hookline(self, rows: int | None = None) -> Result:
        started = time.perf_counter()
        sae = self.train_sae(rows)
        seconds = time.perf_counter() - started
        return self.measure_sae(sae)._replace(seconds=seconds)

    def measure_sae(self, sae: hl.SparseAutoencoder) -> Result:
        def run(batch: Tensor) -> tuple[Tensor, Tensor]:
            latents, decoded = sae(batch)
            return latents.nonzero()[:, 1], decoded

        return self.measure(run)

    def peer(self, name: str, rate: float) -> Result:
        torch.manual_seed(0)
        statistics = self.store[self.site].statistics
        mean = torch.as_tensor(statistics.mean).float()
        scale = torch.as_tensor(statistics.variance).mean().sqrt().float()

        def prepare(rows: Tensor) -> Tensor:
            return (rows - mean) / scale

        loader, (build, mode, _) = self.batches(self.train), SWEEP[name]
        peer, seconds = None, 0.0
        for batch in map(prepare, loader):
            peer = peer or build(batch, self.latents, K, len(loader), mode, rate)
            started = time.perf_counter()
            peer.step(batch)
            seconds += time.perf_counter() - started
        return self.measure(peer.run, prepare)._replace(seconds=seconds)

    def batches(self, subset: object) -> hl.Loader:
        return hl.Loader(self.store, self.site, PEER_BATCH, subset=subset, dtype=torch.float32)

    @torch.no_grad()
    def measure(self, run: Callable, prepare: Callable = torch.as_tensor) -> Result:
        """`run` gives the latents that fired on a prepared batch, and its reconstruction."""
        rows = torch.cat(list(self.batches(self.held_out)))
        is_typical = rows.norm(dim=1) < TYPICAL_NORMS * rows.norm(dim=1).median()
        rows, errors, unused = prepare(rows), [], torch.ones(self.latents, dtype=torch.bool)
        for batch in rows.split(PEER_BATCH):
            fired, decoded = run(batch)
            unused[fired] = False
            errors.append((decoded - batch).square().sum(1))

        def fvu(chosen: Tensor | slice) -> float:
            variance = (rows[chosen] - rows[chosen].mean(0)).square().sum()
            return float(torch.cat(errors)[chosen].sum() / variance)

        return Result(fvu(slice(None)), fvu(is_typical), float(unused.float().mean()), seconds=0)

"""A store and a width to train at, and one way of measuring whoever trained on them."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import hookline as hl
from benchmarks import sae_peers
from benchmarks.harness import Figure

K, PEER_BATCH = 32, 1024
MOST_UNUSED_PERCENT = 6
SWEEP = {
    "sparsify, Adam": (sae_peers.sparsify, "adam", (2e-3, 6e-3, 1.5e-2)),
    "sparsify, Signum": (sae_peers.sparsify, "signum", (1e-3, 3e-3, 1e-2)),
    "SAELens": (sae_peers.saelens, True, (3e-4, 2e-3, 6e-3)),
}


class Result(NamedTuple):
    fvu: float
    unused: float
    seconds: float

    def figures(self, name: str, to_beat: float | None = None) -> list[Figure]:
        """With an FVU `to_beat`, these are Hookline's figures, which have targets."""
        most_unused = None if to_beat is None else MOST_UNUSED_PERCENT
        return [
            Figure(f"{name}: FVU", self.fvu, at_most=to_beat),
            Figure(f"{name}: unused", 100 * self.unused, "%", at_most=most_unused),
        ]


class Task:
    def __init__(self, path: Path, expansion: int = 4) -> None:
        self.store = hl.open_store(path)
        self.site = self.store.sites[0]
        self.train, self.held_out = self.store.split()
        self.latents = expansion * self.store[self.site].shape[1]

    def hookline(self, rows: int | None = None) -> Result:
        """One pass unless `rows` is given, though by default a small store would get several."""
        config = hl.choose_config(self.store, self.site, latents=self.latents, k=K)
        started = time.perf_counter()
        sae = hl.train_sae(self.store, self.site, config, rows=rows or len(self.train))
        seconds = time.perf_counter() - started

        def run(batch: Tensor) -> tuple[Tensor, Tensor]:
            latents, decoded = sae(batch)
            return latents.nonzero()[:, 1], decoded

        return self._measure(run, lambda rows: rows, seconds)

    def peer(self, name: str, rate: float) -> Result:
        torch.manual_seed(0)
        statistics = self.store[self.site].statistics
        mean = torch.as_tensor(statistics.mean).float()
        scale = torch.as_tensor(statistics.variance).mean().sqrt().float()

        def prepare(rows: Tensor) -> Tensor:
            return (rows - mean) / scale

        loader, (build, mode, _) = self._rows(self.train), SWEEP[name]
        peer, seconds = None, 0.0
        for batch in map(prepare, loader):
            peer = peer or build(batch, self.latents, K, len(loader), mode, rate)
            started = time.perf_counter()
            peer.step(batch)
            seconds += time.perf_counter() - started
        return self._measure(peer.run, prepare, seconds)

    def _rows(self, subset: object) -> hl.Loader:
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

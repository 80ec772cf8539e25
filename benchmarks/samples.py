"""Shuffled samples through `CollectedDataset`.

65,536 real activations, 768 wide in float32, collected with their targets in batches of 1,024 and
read through a shuffling `DataLoader` in batches of 256, from the page cache. The time includes
starting the workers. Hookline reads a whole epoch; pytorch_probing, which loads a chunk for each
item, reads 4,096 samples.
"""

import itertools
import tempfile
import time
from typing import Any

import pytorch_probing
import torch
from torch.utils.data import DataLoader

import hookline as hl
from benchmarks.harness import CACHE, SITE, Figure, activations

SAMPLES, CHUNK, BATCH = 65_536, 1024, 256


def samples_per_second(dataset: Any, workers: int, samples: int) -> float:
    started = time.perf_counter()
    loader = DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
    count = sum(len(target) for _, target in itertools.islice(loader, samples // BATCH))
    return count / (time.perf_counter() - started)


def run() -> list[Figure]:
    rows = hl.open_store(activations())[SITE][:SAMPLES].float()
    batches = list(zip(rows.split(CHUNK), torch.arange(SAMPLES).split(CHUNK), strict=True))
    model, figures = torch.nn.Sequential(torch.nn.Identity()), []
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        paths = {
            form: hl.collect(model, "0", batches, scratch, form, save_target=True, format=form)
            for form in ("store", "pt")
        }
        for workers in (0, 2):
            peer = pytorch_probing.CollectedDataset(paths["pt"], get_target=True)
            theirs = samples_per_second(peer, workers, 4096)
            figures.append(Figure(f"pytorch_probing, {workers} workers", theirs, "samples/s"))
            for form, label in (("store", "a store"), ("pt", "the same `.pt` folder")):
                dataset = hl.CollectedDataset(paths[form], get_target=True)
                ratio = samples_per_second(dataset, workers, SAMPLES) / theirs
                figures.append(Figure(f"Hookline on {label}, over that", ratio, at_least=20))
    return figures

"""Training memory.

A fresh process runs `train_sae` (TopK, 768 wide, k 32, batches of 4,096) for four steps with
checkpoints, with a tenth of the latents dead from the second step on. The figure is its peak
resident memory, Python and PyTorch included, less the weights, Adam's two moments and the store's
mapped pages.
"""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.harness import Figure, activations

BATCH, STEPS = 4096, 4


def _mapped_bytes(folder: Path) -> int:
    mappings = re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text())
    ours = (text for text in mappings if str(folder) in text)
    return sum(1024 * int(re.search(r"Rss:\s+(\d+)", text)[1]) for text in ours)


def _excess_bytes(path: Path, latents: int) -> int:
    from hookline.training.learner import Learner

    import hookline as hl

    store, learn, mapped = hl.open_store(path), Learner.learn, []

    def learn_then_silence(learner, *arguments):
        figures, (state,) = learn(learner, *arguments), learner.states
        state.encoder.value[: latents // 10] *= 0.01
        state.idle[: latents // 10] = 2**40
        mapped.append(_mapped_bytes(store.path))
        return figures

    config = hl.choose_config(store, latents=latents, k=32)
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(Learner, "learn", learn_then_silence),
    ):
        sae = hl.train_sae(
            store, None, config, rows=STEPS * BATCH, batch_size=BATCH, out=out, checkpoint_every=2
        )
    peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    return peak - 3 * sum(weight.nbytes for weight in sae.parameters()) - mapped[0]


def run(path: Path | None = None, widths: tuple[int, ...] = (12_288, 65_536)) -> list[Figure]:
    path, figures = path or activations(), []
    for latents in widths:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            excess = process.submit(_excess_bytes, path, latents).result()
        name = f"Beyond the weights and the optimiser, {latents:,} latents"
        figures.append(Figure(name, excess / 1e9, "GB", at_most=1))
    return figures

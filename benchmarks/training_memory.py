"""Training memory.

Fresh processes run `train_sae` (TopK, 768 wide, k 32, batches of 4,096) for four steps, with a
checkpoint, a round of restarts and the export. Memory is the peak of a rank's anonymous memory,
sampled every 5 ms: mapped files are left out, since the system can take them back. The rise during
the call, on the rank where it is largest, stands beside the
[formula](training.md#memory) by which a run is refused.
"""

import json
import re
import sys
import tempfile
import threading
from pathlib import Path

import torch

import hookline as hl
from benchmarks.harness import Figure, activations
from hookline.training.planning import Options, make_recipe
from hookline.training.room import memory_needed
from tests.processes import torchrun

BATCH, STEPS = 4096, 4
CASES = [(12_288, 1, "numba"), (65_536, 1, "numba"), (65_536, 1, "torch"), (131_072, 8, "numba")]


def _anonymous_bytes() -> int:
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _measure(store: str, out: str, latents: int, kernels: str) -> dict[str, int]:
    comm, config = hl.get_global_communicator(), hl.choose_config(store, latents=latents, k=32)
    tuning = hl.Tuning(restart_every=2)
    options = {"rows": STEPS * BATCH, "batch_size": BATCH, "kernels": kernels, "tuning": tuning}
    # The kernels are loaded by then, as they are when the check looks at the free memory.
    hl.train_sae(
        torch.randn(1024, 128), latents=512, k=4, rows=512, batch_size=256, kernels=kernels
    )
    before = peak = _anonymous_bytes()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, _anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    hl.train_sae(store, None, config, out=out, checkpoint_every=2, device="cpu", **options)
    done.set()
    settings = Options(**options)
    held, added = memory_needed(
        make_recipe(settings.open_rows(store, None), config, settings), comm.get_size()
    )
    peak, rise = max(comm.all_gather_object(peak)), max(comm.all_gather_object(peak - before))
    return {"beyond": peak - held, "rise": rise, "formula": held + added}


def run() -> list[Figure]:
    figures = []
    for latents, ranks, kernels in CASES:
        with tempfile.TemporaryDirectory() as out:
            arguments = activations(), out, latents, kernels
            job = torchrun(ranks, "-m", __name__, *arguments, timeout=900)
        if job.returncode:
            raise RuntimeError(job.stderr)
        found, name = json.loads(job.stdout), f"{latents:,} latents, {ranks} rank(s), `{kernels}`"
        figures.append(
            Figure(f"{name}: rise", found["rise"] / 1e9, "GB", None, found["formula"] / 1e9)
        )
        if (ranks, kernels) == (1, "numba"):
            label = f"{name}: all but the weights and the optimiser"
            figures.append(Figure(label, found["beyond"] / 1e9, "GB", at_most=1))
    return figures


if __name__ == "__main__":
    measured = _measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
    if hl.get_global_communicator().get_rank() == 0:
        print(json.dumps(measured))

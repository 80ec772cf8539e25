"""Training memory.

Fresh processes run `train_sae` (TopK, 768 wide, k 32, batches of 4,096) for four steps, with a
checkpoint, a round of restarts and the export. Memory is the peak of a rank's anonymous memory,
sampled every 5 ms: mapped files are left out, since the system can take them back. The rise during
the call, on the rank where it is largest, stands beside the [formula](training.md#memory) by which
a run is refused.

The other kinds train on pythia-70m's MLPs, which are 512 wide: a transcoder with a skip, a
cross-layer transcoder of all six layers with skips, and a crosscoder of two sites. The cross-layer
one's latents are each layer's. Its 6 GB of rows get the blocked order by default, whose window of
about 2 GiB the formula leaves to the `Loader`'s own check. All the other cases have the exact
order, which reads mapped files.
"""

import json
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import hookline as hl
from benchmarks.harness import Figure, activations
from benchmarks.transcoder_quality import MODEL
from hookline._sealed import read_sealed
from hookline.training.room import memory_needed
from hookline.training.run_folder import RUN_RECORD, VERSION, Record
from tests.processes import torchrun

BATCH, STEPS = 4096, 4
CASES = [
    ("SAE", 12_288, 1, "numba"),
    ("SAE", 65_536, 1, "numba"),
    ("SAE", 65_536, 1, "torch"),
    ("SAE", 131_072, 8, "numba"),
    ("Transcoder", 65_536, 1, "numba"),
    ("Cross-layer, exact order", 12_288, 1, "numba"),
    ("Cross-layer, blocked order", 12_288, 1, "numba"),
    ("Crosscoder", 65_536, 1, "numba"),
]


def _anonymous_bytes() -> int:
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _trainer(kind: str, store: str) -> Callable[..., object]:
    sites = hl.open_store(store).sites
    return {
        "SAE": partial(hl.train_sae, store),
        "Transcoder": partial(hl.train_transcoder, store, *sites[:2], skip=True),
        "Crosscoder": partial(hl.train_crosscoder, [(store, site) for site in sites[:2]]),
    }.get(kind, partial(hl.train_transcoders, store, cross_layer=True, skip=True))


def _measure(kind: str, store: str, out: str, latents: int, kernels: str) -> dict[str, int]:
    comm, train = hl.get_global_communicator(), _trainer(kind, store)
    tuning = hl.Tuning(restart_every=2, order="blocked" if "blocked" in kind else "exact")
    options = {"rows": STEPS * BATCH, "batch_size": BATCH, "kernels": kernels, "tuning": tuning}
    torch.manual_seed(0)  # Every rank must make the same rows.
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
    train(latents=latents, k=32, out=out, checkpoint_every=2, device="cpu", **options)
    done.set()
    recipe = read_sealed(Path(out, RUN_RECORD), Record, version=VERSION, remedy="").recipe
    held, added = memory_needed(recipe, comm.get_size())
    peak, rise = max(comm.all_gather_object(peak)), max(comm.all_gather_object(peak - before))
    return {"beyond": peak - held, "rise": rise, "formula": held + added}


def run() -> list[Figure]:
    figures = []
    for kind, latents, ranks, kernels in CASES:
        with tempfile.TemporaryDirectory() as out:
            store = activations() if kind == "SAE" else activations(MODEL, "mlps")
            arguments = kind, store, out, latents, kernels
            job = torchrun(ranks, "-m", __name__, *arguments, timeout=900)
        if job.returncode:
            raise RuntimeError(job.stderr)
        found, name = json.loads(job.stdout), f"{kind}: {latents:,} latents"
        name += f", {ranks} rank(s), `{kernels}`"
        figures.append(
            Figure(f"{name}: rise", found["rise"] / 1e9, "GB", None, found["formula"] / 1e9)
        )
        if (ranks, kernels) == (1, "numba"):
            label = f"{name}: all but the weights and the optimiser"
            figures.append(Figure(label, found["beyond"] / 1e9, "GB", at_most=1))
    return figures


if __name__ == "__main__":
    measured = _measure(*sys.argv[1:4], int(sys.argv[4]), sys.argv[5])
    if hl.get_global_communicator().get_rank() == 0:
        print(json.dumps(measured))

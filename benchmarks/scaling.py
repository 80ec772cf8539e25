"""Two ranks against one.

Each rank has one thread, and the two talk through gloo on the loopback interface. Jobs run in the
order one, two, two, one, so that drift cancels. Two busy cores may each be slower than one alone,
so each job also times a bare matrix product on every rank: its ratio is what the machine allows.

Collection is 24,000 tokens of Python's prose through distilgpt2 to `transformer.h.2`, with
tokenising and writing: the time of a `collect_from` call, less that of a call for 100 tokens. That
leaves out what any call costs once (hashing the weights, a trial pass, making the folder), and
starting Python and loading the model are left out too.

Training is TopK from 768 to 12,288 latents, k 32, at a global batch of 4,096 real activations:
steps 21 to 40 of `train_sae`, loader included. Its set-up, the earlier steps and the export are
left out, no checkpoint is written, and no latent is restarted. The bytes are those
that rank 0 passed to the kernel's write calls over the same steps, beside the formula in
[Many processes](distributed.md).
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import psutil
import torch

import hookline as hl
from benchmarks.harness import MODEL, SITE, Figure, activations
from hookline.models import load_model
from tests.processes import torchrun

TOKENS, BATCH, WARM_UP_STEPS, STEPS = 24_000, 4096, 20, 20
WIDTH, K, PRODUCTS = 768, 32, 80
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}


def measure_multiplying() -> dict[str, float]:
    """`PRODUCTS` products, divided between the ranks."""
    comm = hl.get_global_communicator()
    left, right, out = torch.randn(512, WIDTH), torch.randn(WIDTH, 3072), torch.zeros(512, 3072)
    comm.barrier()
    started = time.perf_counter()
    for _ in range(PRODUCTS // comm.get_size()):
        torch.mm(left, right, out=out)
    comm.barrier()
    return {"Multiplying": time.perf_counter() - started}


def measure_collecting(folder: Path) -> dict[str, float]:
    model = load_model(MODEL, device="cpu")
    seconds = {}
    for name, tokens in {"warm-up": 100, "short": 100, "long": 100 + TOKENS}.items():
        started = time.perf_counter()
        hl.collect_from(model, sites=SITE, tokens=tokens, out=folder / name)
        seconds[name] = time.perf_counter() - started
    return {"Collecting": seconds["long"] - seconds["short"]}


def measure_training(store: Path) -> dict[str, float]:
    """Only rank 0 logs, so the others measure nothing."""
    marks: list[tuple[float, int]] = []
    process = psutil.Process()
    hl.train_sae(
        store,
        SITE,
        hl.SparseAutoencoderConfig(WIDTH, 12_288, architecture="topk", k=K),
        rows=(WARM_UP_STEPS + STEPS) * BATCH,
        batch_size=BATCH,
        device="cpu",
        tuning=hl.Tuning(restarts=False),
        log_to=lambda _: marks.append((time.perf_counter(), process.io_counters().write_chars)),
    )
    if not marks:
        return {}
    (started, before), (ended, after) = marks[-1 - STEPS], marks[-1]
    return {"Training": ended - started, "bytes": (after - before) / STEPS}


def measure_job(ranks: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", "benchmarks.scaling", folder, activations()]
        job = torchrun(ranks, *arguments, env=ONE_THREAD, timeout=600)
    if job.returncode:
        raise RuntimeError(job.stderr)
    return json.loads(job.stdout)


def run() -> list[Figure]:
    first, *pairs, last = map(measure_job, (1, 2, 2, 1))
    alone, paired = (
        {name: fmean(job[name] for job in jobs) for name in first}
        for jobs in ([first, last], pairs)
    )
    figures = []
    for stage, amount, unit, target in [
        ("Collecting", TOKENS, "tokens/s", 1.7),
        ("Training", STEPS * BATCH, "rows/s", 1.5),
    ]:
        one, two = amount / alone[stage], amount / paired[stage]
        figures += [
            Figure(f"{stage}, one rank", one, unit),
            Figure(f"{stage}, two ranks", two, unit),
            Figure(f"{stage}, two ÷ one", two / one, at_least=target),
        ]
    return [
        *figures,
        Figure("A bare product, two ÷ one", alone["Multiplying"] / paired["Multiplying"]),
        Figure("Sent per step by one of two ranks", paired["bytes"] / 1e6, "MB"),
        Figure("The same by the formula", BATCH * (12 * WIDTH + 8 * K + 12) / 2 / 1e6, "MB"),
    ]


if __name__ == "__main__":
    scratch, source = map(Path, sys.argv[1:])
    measured = measure_collecting(scratch) | measure_multiplying() | measure_training(source)
    if hl.get_global_communicator().get_rank() == 0:
        print(json.dumps(measured))

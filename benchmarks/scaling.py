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

The SAE from those steps is then applied to the collected tokens. Evaluating is all of `evaluate`
on 20,000 rows, without the loss. The loss is all of `evaluate` on 4,096 tokens and 256 rows, with
the model loaded beforehand. The report's pass finds every latent's examples in all the rows.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

import psutil
import torch

import hookline as hl
from benchmarks.harness import MODEL, SITE, Figure, activations, median_seconds
from hookline.analysis.examples import find_examples
from hookline.models import LoadedModel, load_model
from tests.processes import torchrun

TOKENS, BATCH, WARM_UP_STEPS, STEPS = 24_000, 4096, 20, 20
WIDTH, K, PRODUCTS = 768, 32, 80
EVALUATED_ROWS, LOSS_TOKENS = 20_000, 4096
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


def measure_collecting(model: LoadedModel, folder: Path) -> dict[str, float]:
    seconds = {}
    for name, tokens in {"warm-up": 100, "short": 100, "long": 100 + TOKENS}.items():
        started = time.perf_counter()
        hl.collect_from(model, sites=SITE, tokens=tokens, out=folder / name)
        seconds[name] = time.perf_counter() - started
    return {"Collecting": seconds["long"] - seconds["short"]}


def measure_training(store: Path) -> tuple[hl.SparseAutoencoder, dict[str, float]]:
    """Only rank 0 logs, so the others measure nothing."""
    marks: list[tuple[float, int]] = []
    process = psutil.Process()
    sae = hl.train_sae(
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
        return sae, {}
    (started, before), (ended, after) = marks[-1 - STEPS], marks[-1]
    return sae, {"Training": ended - started, "bytes": (after - before) / STEPS}


def measure_analysing(
    sae: hl.SparseAutoencoder, model: LoadedModel, store: Path
) -> dict[str, float]:
    comm = hl.get_global_communicator()
    evaluate = partial(hl.evaluate, sae, store, model=model, comm=comm)
    stages = {
        "Evaluating": partial(evaluate, rows=EVALUATED_ROWS, loss_tokens=0),
        "The loss": partial(evaluate, rows=256, loss_tokens=LOSS_TOKENS),
        "The report's pass": partial(find_examples, sae, store, device="cpu", comm=comm),
    }
    comm.barrier()
    return median_seconds(stages, rounds=1, warm_up=0)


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
        ("Evaluating", EVALUATED_ROWS, "rows/s", None),
        ("The loss", LOSS_TOKENS, "tokens/s", None),
        ("The report's pass", 100 + TOKENS, "rows/s", None),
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
    loaded = load_model(MODEL, device="cpu")
    measured = measure_collecting(loaded, scratch) | measure_multiplying()
    trained, steps = measure_training(source)
    measured |= steps | measure_analysing(trained, loaded, scratch / "long")
    if hl.get_global_communicator().get_rank() == 0:
        print(json.dumps(measured))

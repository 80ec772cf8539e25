"""Kill collection and training at random moments, and count the rows lost and repeated.

Usage: `python -m scripts.random_kills [KILLS]`. Half of the kills go to each. A job is killed again
and again until it finishes, and is then compared with an unbroken one.
"""

import json
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

import hookline as hl
from hookline.store import shard

ROWS, STEPS, BATCH = 40_000, 150, 128
Job = Callable[[Path, Path], None]


def collect(_: Path, out: Path) -> None:
    # Short shards, so that many kills land inside a commit.
    shard.SHARD_SECONDS = 0.01
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(ROWS, 64)
    batches = list(zip(x.split(100), torch.arange(ROWS).split(100), strict=True))
    hl.collect(model, "0", batches, out.parent, out.name, save_target=True)


def train(store: Path, out: Path) -> None:
    hl.train_sae(store, rows=STEPS * BATCH, batch_size=BATCH, out=out, checkpoint_every=1)


def collected(out: Path) -> Counter[object]:
    store = hl.open_store(out)
    store.verify()
    return Counter(
        zip(store["target"][:].tolist(), map(tuple, store["0"][:].tolist()), strict=True)
    )


def trained(out: Path) -> Counter[object]:
    """Each logged step stands for its rows. Its error shows whether they were the same ones."""
    steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return Counter((step["step"], step["fvu"], row) for step in steps for row in range(BATCH))


def attempt(job: Job, store: Path, out: Path, seconds: float | None) -> bool:
    """Run `job` for `seconds`, and return whether it had to be killed."""
    process = multiprocessing.get_context("forkserver").Process(target=job, args=(store, out))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode not in (0, -9):
        sys.exit(f"{job.__name__} failed by itself in {out}.")
    return process.exitcode == -9


def main(kills: int) -> None:
    multiprocessing.set_forkserver_preload(["hookline.pipeline"])
    generator, failed = random.Random(0), False
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "collect")
        for job, rows_of in ((collect, collected), (train, trained)):
            unbroken = Path(scratch, job.__name__)
            attempt(job, store, unbroken, None)
            started = time.monotonic()
            attempt(job, store, Path(scratch, f"{job.__name__}-timed"), None)
            duration, expected = time.monotonic() - started, rows_of(unbroken)
            killed = runs = lost = repeated = differing = 0
            while killed < kills // 2:
                out = Path(scratch, f"{job.__name__}-{runs}")
                while attempt(
                    job, store, out, generator.uniform(0, duration) if killed < kills // 2 else None
                ):
                    killed += 1
                found = rows_of(out)
                runs += 1
                lost += (expected - found).total()
                repeated += (found - expected).total()
                differing += list(found) != list(expected) or not same_weights(out, unbroken)
            print(
                f"{job.__name__}: {killed} kills in {runs} runs; {lost} rows lost, {repeated} "
                f"repeated; {differing} runs differ from the unbroken one."
            )
            failed |= bool(lost or repeated or differing)
    sys.exit(failed)


def same_weights(first: Path, second: Path) -> bool:
    files = [folder / "weights.safetensors" for folder in (first, second)]
    return not files[1].exists() or files[0].read_bytes() == files[1].read_bytes()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)

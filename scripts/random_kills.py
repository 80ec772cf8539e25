"""Kill collection and training at random moments, and count the rows lost and repeated.

Usage: `python -m scripts.random_kills [KILLS]`, or `make kills`. The kills are divided evenly among
collection, training from a store and live training, each on a disk and in a bucket on the loopback
interface. A job is killed again and again until it finishes, and is then compared with an unbroken
one.
"""

import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import hookline as hl
from hookline._files import as_path, remove_tree
from hookline.store import shard
from tests import buckets, tiny

BATCH = 128
PRELOADED = [
    *("hookline.pipeline", "hookline.kernels.numba_backend", "s3fs", "aiobotocore.client"),
    *("transformers.models.gpt2.modeling_gpt2", "transformers.models.auto.tokenization_auto"),
]


class Setting(NamedTuple):
    """Where the inputs and outputs are. A bucket's commits are slower, so its jobs are shorter."""

    model: Path
    data: Path
    root: str
    steps: int


Job = Callable[[Setting, str], None]


def collect(setting: Setting, out: str) -> None:
    # Short shards, so that many kills land inside a commit, and data that is mostly streamed.
    shard.SHARD_SECONDS = 0.01
    tiny.read_little_ahead(setattr)
    hl.collect_from(setting.model, setting.data, out=out, tokens=4 * setting.steps * BATCH)


def train(setting: Setting, out: str) -> None:
    store, rows = f"{setting.root}/collect", setting.steps * BATCH
    hl.train_sae(store, rows=rows, batch_size=BATCH, out=out, checkpoint_every=1)


def live(setting: Setting, out: str) -> None:
    tiny.read_little_ahead(setattr)
    tokens = setting.steps * BATCH
    stream = hl.stream(setting.model, setting.data, tokens=tokens, buffer=3 * BATCH, held_out=200)
    hl.train_sae(stream, batch_size=BATCH, out=out, checkpoint_every=1)


def collected(out: str) -> Counter[object]:
    store = hl.open_store(out)
    store.verify()
    rows = (store[name][:].reshape(len(store), -1).tolist() for name in store.columns)
    return Counter(zip(*(map(tuple, column) for column in rows), strict=True))


def trained(out: str) -> Counter[object]:
    """Each logged step stands for its rows. Its error shows whether they were the same ones."""
    steps = map(json.loads, as_path(f"{out}/metrics.jsonl").read_bytes().splitlines())
    return Counter((step["step"], step["fvu"], row) for step in steps for row in range(BATCH))


def weights(job: Job, out: str) -> bytes | None:
    return None if job is collect else as_path(f"{out}/weights.safetensors").read_bytes()


def attempt(job: Job, setting: Setting, out: str, seconds: float | None) -> bool:
    """Run `job` for `seconds`, and return whether it had to be killed."""
    process = multiprocessing.get_context("forkserver").Process(target=job, args=(setting, out))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode not in (0, -9):
        raise RuntimeError(f"{job.__name__} failed by itself in {out}.")
    return process.exitcode == -9


def harass(job: Job, setting: Setting, kills: int) -> bool:
    """Print what `kills` kills did to `job`, and return whether they did no harm."""
    generator, unbroken = random.Random(0), f"{setting.root}/{job.__name__}"
    rows_of = collected if job is collect else trained
    attempt(job, setting, unbroken, None)
    started = time.monotonic()
    attempt(job, setting, f"{unbroken}-timed", None)
    duration, expected = time.monotonic() - started, rows_of(unbroken)
    killed = begun = runs = lost = repeated = differing = 0
    while killed < kills:
        out = f"{unbroken}-{runs}"
        while attempt(
            job, setting, out, generator.uniform(0, duration) if killed < kills else None
        ):
            killed, begun = killed + 1, begun + as_path(out).is_dir()
        found, runs = rows_of(out), runs + 1
        lost += (expected - found).total()
        repeated += (found - expected).total()
        differing += list(found) != list(expected) or weights(job, out) != weights(job, unbroken)
        remove_tree(as_path(out))
    place = "a bucket" if setting.root.startswith("s3:") else "a disk"
    print(
        f"{job.__name__} to {place}: {killed} kills in {runs} runs, {begun} of them after the "
        f"first write; {lost} rows lost, {repeated} repeated; {differing} runs differ from the "
        "unbroken one.",
        flush=True,
    )
    return not (lost or repeated or differing)


def main(kills: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as scratch, buckets.in_background() as bucket:
        inputs = tiny.gpt2(Path(scratch, "model"), layers=1), tiny.corpus(scratch, 1000)

        def harass_all(place: int) -> list[bool]:
            setting = Setting(*inputs, *[(scratch, 90), (bucket, 12)][place])
            shares = (len(range(3 * place + number, kills, 6)) for number in range(3))
            return list(map(harass, (collect, train, live), [setting] * 3, shares))

        with ThreadPoolExecutor(2) as pool:
            harmless = [one for results in pool.map(harass_all, range(2)) for one in results]
    sys.exit(not all(harmless))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)

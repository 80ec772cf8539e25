"""Blocked shuffle from a cold cache.

One epoch over distilgpt2 rows (768 wide, fp16, shards of 34 MB) in batches of 4,096, on a store
four times the memory budget: 8.7 GB for the default budget, and 3.2 GB of it for a tight one, which
forces the smallest blocks. The shards are dropped from the page cache before each of three passes.
The disk's sequential rate is that of reading the same files in order, 1 MiB at a time. The bare
blocks are blocks of the Loader's size, announced and read by four threads in a random order, and
neither checked, kept nor shuffled into batches. On a virtual disk the sequential rate can differ
threefold between runs, and the ratios with it. Memory is the rise in the peak resident size of a
fresh process, mapped files included. Mixing counts the different documents in a batch, for 10⁹ rows
in documents of 128, with the default budget.
"""

import math
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil

import hookline as hl
from benchmarks import harness
from benchmarks.feeding import BATCH, drain, write_store
from benchmarks.harness import Figure
from hookline.feed.budget import DEFAULT_BUDGET
from hookline.feed.order import Strategy

ROWS = 5_632_000
SHARDS = 256
ROUNDS = 3
TIGHT_BUDGET = 800_000_000


def _drop_from_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_in_order(files: list[Path]) -> None:
    buffer = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _read_blocks(files: list[Path], size: int) -> None:
    def read(blocks: list[tuple[int, int]]) -> None:
        buffer = bytearray(size)
        for file, at in blocks:
            os.posix_fadvise(file, at, size, os.POSIX_FADV_WILLNEED)
        for file, at in blocks:
            os.preadv(file, [buffer], at)

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        opened = [stack.enter_context(path.open("rb", buffering=0)).fileno() for path in files]
        blocks = [(file, at) for file in opened for at in range(0, os.fstat(file).st_size, size)]
        random.Random(0).shuffle(blocks)
        drain(pool.map(read, (blocks[first : first + 64] for first in range(0, len(blocks), 64))))


def _peak_resident() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def _measure(path: Path, budget: int, target: float, rounds: int) -> list[Figure]:
    column = hl.open_store(path)["x"]
    shards = math.ceil(4 * budget / column.nbytes * SHARDS)
    files, rows = column.files[:shards], shards * ROWS // SHARDS
    size = rows * column.row_bytes
    loader = hl.Loader(path, "x", BATCH, subset=range(rows), memory_budget=budget)
    block = loader.state_dict()["block_rows"] * column.row_bytes
    contenders = {
        "disk": lambda: _read_in_order(files),
        "blocks": lambda: _read_blocks(files, block),
        "loader": lambda: drain(loader),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    resident = psutil.Process().memory_info().rss
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    for _ in range(rounds):
        for name, work in contenders.items():
            _drop_from_cache(files)
            started = time.perf_counter()
            work()
            rates[name].append(size / 1e6 / (time.perf_counter() - started))
    used = _peak_resident() - resident
    from_disk = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks) * 512
    disk, bare, ours = (statistics.median(rates[name]) for name in contenders)
    case = f"Budget of {budget / 1e9:.1f} GB"
    cold = from_disk / (len(contenders) * rounds * size)
    return [
        Figure(f"{case}: sequential read", disk, "MB/s"),
        Figure(f"{case}: Loader, {loader.order} order", ours, "MB/s"),
        Figure(f"{case}: Loader over sequential read", ours / disk, at_least=target),
        Figure(f"{case}: bare blocks over sequential read", bare / disk),
        Figure(f"{case}: memory used", used / 1e6, "MB", at_most=budget / 1e6),
        Figure(f"{case}: share of the bytes that came from the disk", cold, at_least=0.99),
    ]


def mixing(path: Path | str, batch: int, target: float | None = 0.9) -> Figure:
    state = hl.Loader(path, "x", batch, order="blocked").state_dict()

    def documents(strategy: Strategy) -> float:
        order = strategy.order_of(10**9, batch, seed=0, epoch=0)
        starts = np.arange(0, 10**9 - batch, batch * 4999)
        return statistics.mean(len(np.unique(order(s + np.arange(batch)) // 128)) for s in starts)

    blocked = Strategy("blocked", state["block_rows"], state["window_steps"])
    ratio = documents(blocked) / documents(Strategy("exact"))
    return Figure(f"Documents in a batch of {batch:,}, blocked over exact", ratio, at_least=target)


def run() -> list[Figure]:
    harness.CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=harness.CACHE) as folder:
        path = write_store(Path(folder), ROWS, SHARDS).path
        figures = []
        for budget, target in {DEFAULT_BUDGET: 0.85, TIGHT_BUDGET: 0.7}.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                figures += fresh.submit(_measure, path, budget, target, ROUNDS).result()
        return figures + [mixing(path, batch) for batch in (256, BATCH)]

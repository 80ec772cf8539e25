"""A shuffled epoch from a bucket.

2.1 GB of distilgpt2 rows (768 wide, fp16) lie in SeaweedFS on the loopback interface, behind the
tests' proxy, which adds 30 ms to each request. The server, the proxy and the reader share the
cores. The plain download fetches the same shards with s3fs, all at once, whole or in ranges of
8 MiB, and checks nothing; the faster of the two counts. The Loader checks every row, and gives
batches of 4,096 in the blocked order. The median of 3 rounds counts. Mixing is counted as for a
cold cache. This benchmark needs `weed` on the `PATH`.
"""

import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import s3fs

import hookline as hl
from benchmarks import harness
from benchmarks.cold_feeding import mixing
from benchmarks.feeding import BATCH, drain, write_store
from benchmarks.harness import Figure, median_seconds
from hookline._files import as_path
from hookline._replacing import files_under
from tests import buckets

ROWS, SHARDS, DELAY, RANGE = 1_376_256, 16, 0.03, 8 << 20
BUDGETS = (800_000_000, None)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((buckets.HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


@contextmanager
def seaweedfs(folder: Path) -> Iterator[int]:
    """Yield the port of an S3 server with its data in `folder`, and the tests' dummy keys."""
    if not (weed := shutil.which("weed")):
        sys.exit("This benchmark needs SeaweedFS's `weed` on the PATH. conda-forge has it.")
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = _free_ports(len(names))
    options = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    options += ["-s3", "-s3.port.iceberg=0", "-master.telemetry=false", f"-ip={buckets.HOST}"]
    folder.mkdir()
    command = [weed, "server", "-dir=.", "-volume.max=100", *options]
    keys = {"AWS_ACCESS_KEY_ID": buckets.KEY, "AWS_SECRET_ACCESS_KEY": buckets.SECRET}
    with subprocess.Popen(command, cwd=folder, env=keys, stderr=subprocess.DEVNULL) as server:
        try:
            while not _answers(ports[0]):
                if server.poll() is not None:
                    sys.exit(f"SeaweedFS did not start: {' '.join(command)}")
                time.sleep(0.2)
            yield ports[0]
        finally:
            server.kill()


def _answers(port: int) -> bool:
    with suppress(OSError), socket.create_connection((buckets.HOST, port)):
        return True
    return False


def measure(url: str) -> list[Figure]:
    column = hl.open_store(url)["x"]
    plain = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 128})
    files, size = list(map(str, column.files)), column.nbytes // SHARDS
    ranges = [(f, at, min(at + RANGE, size)) for f in files for at in range(0, size, RANGE)]
    loaders = [hl.Loader(url, "x", BATCH, order="blocked", memory_budget=one) for one in BUDGETS]
    contenders = {
        "Plain download, whole": partial(plain.cat, files),
        "Plain download, in ranges": partial(
            plain.cat_ranges, *map(list, zip(*ranges, strict=True))
        ),
        "Loader, budget of 0.8 GB": partial(drain, loaders[0]),
        "Loader, default budget": partial(drain, loaders[1]),
    }
    rates = {n: column.nbytes / 1e6 / s for n, s in median_seconds(contenders, rounds=3).items()}
    whole, ranged, tight, usual = rates.values()
    return [
        *(Figure(name, rate, "MB/s") for name, rate in rates.items()),
        Figure("Loader over the plain download", usual / max(whole, ranged), at_least=0.8),
        Figure("The same, with a budget of 0.8 GB", tight / max(whole, ranged)),
        mixing(url, BATCH, target=None),
    ]


def run() -> list[Figure]:
    harness.CACHE.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=harness.CACHE) as scratch,
        seaweedfs(Path(scratch, "server")) as port,
        buckets.in_background("--upstream", port, "--delay", DELAY) as bucket,
    ):
        s3fs.S3FileSystem().mkdir(bucket)
        store = write_store(Path(scratch, "store"), ROWS, SHARDS).path
        for file in files_under(store):
            as_path(f"{bucket}/{file.relative_to(store)}").upload(file)
        shutil.rmtree(store)
        return measure(bucket)

"""The command line.

Wall time of fresh processes, with the model downloaded already. `hookline run` has all its
defaults and an empty kernel cache, as after installation.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.harness import CACHE, Figure, median_seconds


def run() -> list[Figure]:
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        environment = {**os.environ, "NUMBA_CACHE_DIR": f"{scratch}/kernels"}

        def seconds(*arguments: str, rounds: int = 1) -> float:
            command = [sys.executable, "-m", "hookline", *arguments]
            call = partial(
                subprocess.run, command, env=environment, check=True, capture_output=True
            )
            return median_seconds({"call": call}, rounds=rounds, warm_up=0)["call"]

        job = ("run", "--out", f"{scratch}/run")
        return [
            Figure("`hookline --help`", seconds("--help", rounds=9), "s", at_most=0.5),
            Figure("`hookline run`", seconds(*job), "s", at_most=300),
            Figure("The same again, with every stage finished", seconds(*job), "s"),
        ]

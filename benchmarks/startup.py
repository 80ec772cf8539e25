"""The command line.

Wall time of fresh processes, with the model downloaded already. `hookline run` has all its
defaults and an empty kernel cache, as after installation. Its parts are timed from inside: the
model's passes, Numba's compiler, and what is left of each stage without those. The rest is starting
Python, importing and loading the model. The last release, commit 7f6621e, runs the same command
straight afterwards, from an empty kernel cache too. The ratio to it depends on the processor: it is
1.02 on Intel's Emerald Rapids, and 1.25 on a Skylake whose timings are noisy.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import CACHE, Figure, median_seconds

LAST_RELEASE = "7f6621e"


class Clock:
    """Seconds spent in wrapped functions, each without those that it calls."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def wrap(self, name: str, function: Callable) -> Callable:
        def timed(*args: Any, **kwargs: Any) -> Any:
            started, before = time.perf_counter(), self.seconds.total()
            try:
                return function(*args, **kwargs)
            finally:
                inside = self.seconds.total() - before
                self.seconds[name] += time.perf_counter() - started - inside

        return timed


def profile_run(out: str) -> dict[str, float]:
    from numba.core import event

    from hookline import cli, pipeline
    from hookline.collection.runner import Runner
    from hookline.models import language

    clock = Clock()
    for name, (owner, attribute) in {
        "The model, while collecting": (Runner, "_pass"),
        "The model, for the four losses": (language, "logits"),
        "Tokenising and storing": (pipeline, "collect_from"),
        "Training": (pipeline, "train_sae"),
        "Evaluating": (pipeline, "evaluate"),
        "The report": (pipeline, "write_report"),
    }.items():
        setattr(owner, attribute, clock.wrap(name, getattr(owner, attribute)))
    compiling: list[float] = []
    with event.install_timer("numba:compile", compiling.append), suppress(SystemExit):
        cli.main(["run", "--out", out, "--json"])
    clock.seconds["Training"] -= sum(compiling)
    return {**clock.seconds, "Compiling the kernels, once": sum(compiling)}


def last_release() -> Path:
    """The last release's source, unpacked afresh from this repository's history."""
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE, "src"], cwd=CACHE.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(CACHE / LAST_RELEASE, filter="data")
    return CACHE / LAST_RELEASE / "src"


def run() -> list[Figure]:
    CACHE.mkdir(exist_ok=True)
    released = last_release()
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        environment = {**os.environ, "NUMBA_CACHE_DIR": f"{scratch}/kernels"}

        def python(*arguments: str, **variables: str) -> str:
            return subprocess.check_output(
                [sys.executable, "-m", *arguments], env=environment | variables, text=True
            )

        def seconds(*arguments: str, rounds: int, **variables: str) -> float:
            call = partial(python, "hookline", *arguments, **variables)
            return median_seconds({"call": call}, rounds=rounds, warm_up=0)["call"]

        started = time.perf_counter()
        _, profile = python("benchmarks.startup", f"{scratch}/run").splitlines()
        whole, parts = time.perf_counter() - started, json.loads(profile)
        old = {"PYTHONPATH": str(released), "NUMBA_CACHE_DIR": f"{scratch}/old-kernels"}
        before = seconds("run", "--out", f"{scratch}/old-run", rounds=1, **old)
        again = seconds("run", "--out", f"{scratch}/run", rounds=1)
        return [
            Figure("`hookline --help`", seconds("--help", rounds=9), "s", at_most=0.5),
            Figure("`hookline run`", whole, "s", at_most=300),
            *(Figure(f"↳ {name}", taken, "s") for name, taken in parts.items()),
            Figure("↳ The rest", whole - sum(parts.values()), "s"),
            Figure("The last release's `hookline run`", before, "s"),
            Figure("Time against the last release", whole / before, at_most=0.9),
            Figure("`hookline run` again, with every stage finished", again, "s"),
        ]


if __name__ == "__main__":
    print(json.dumps(profile_run(sys.argv[1])))

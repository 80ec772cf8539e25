"""What the benchmarks share: timing, the form of a result, and real activations."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(__file__).parent.parent / ".bench"
MODEL = "distilbert/distilgpt2"
SITE = "transformer.h.2"


@dataclass(frozen=True)
class Figure:
    """One line of the performance page. `at_least` or `at_most` is its target, if it has one."""

    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        too_low = self.at_least is not None and not self.value >= self.at_least
        too_high = self.at_most is not None and not self.value <= self.at_most
        return not (too_low or too_high)


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 5, warm_up: int = 1
) -> dict[str, float]:
    """Time the contenders in turns, so that the machine's drift falls on all of them alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in times.items()}


def peak_megabytes(*arguments: object) -> float:
    """The largest resident memory of `python ARGUMENTS`."""
    # Through a small parent: a child's peak starts at that of the process that forked it.
    parent = (
        "import resource, subprocess, sys;"
        "subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return (
        int(subprocess.check_output([sys.executable, "-c", parent, *map(str, arguments)]))
        * 1024
        / 1e6
    )


def activations(model: str = MODEL, site: str = SITE, tokens: int = 512_000) -> Path:
    """A store of `site`, or of all "mlps", on Python's own prose, collected once and kept."""
    import hookline as hl

    folder = CACHE / f"{model.replace('/', '--')}-{site}-{tokens}"
    try:
        hl.open_store(folder)
    except hl.HooklineError:
        sites = hl.load_model(model).mlp_sites() if site == "mlps" else [site]
        hl.collect_from(model, sites=sites, tokens=tokens, out=folder)
    return folder

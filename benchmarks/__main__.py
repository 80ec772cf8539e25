"""`python -m benchmarks [NAME...]` runs benchmarks and rewrites their sections of the page.

A benchmark is a module with `run() -> list[Figure]`. Its docstring is a title and the method.
"""

import importlib
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from llvmlite.binding import get_host_cpu_name

from benchmarks.harness import Figure

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
NAMES = [
    "training_step",
    "training_memory",
    "true_features",
    "quality",
    "quality_elsewhere",
    "baselines",
    "transcoder_step",
    "transcoder_quality",
    "transcoder_features",
    "attribution",
    "graphs",
    "graph_page",
    "collection",
    "live",
    "samples",
    "feeding",
    "cold_feeding",
    "bucket_feeding",
    "int8",
    "gather",
    "scaling",
    "probes",
    "startup",
    "gpu",
]
INTRODUCTION = """# Performance

`make bench` regenerates this page, and `make bench ONLY=name` one section. Times drift between
runs, so only figures within one table compare. A table was measured on a CPU unless the line under
it names a GPU. `make gpu` writes that one.
"""


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _row(figure: Figure) -> str:
    bounds = {"≥": figure.at_least, "≤": figure.at_most}
    target = ", ".join(
        f"{sign} {_number(bound)}" for sign, bound in bounds.items() if bound is not None
    )
    if not figure.met:
        target += " (**missed**)"
    measured = f"{_number(figure.value)} {figure.unit}".strip()
    return f"| {figure.name} | {measured} | {target} |"


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    # A virtual machine's name hides the generation, on which the ratios depend.
    processor = f"{found[1] if found else platform.processor()} ({get_host_cpu_name()})"
    return f"{os.cpu_count()} cores of {processor}, PyTorch {version('torch')}"


def _provenance(name: str) -> str:
    if name == "gpu":
        software = f"PyTorch {version('torch')}, Triton {version('triton')}"
        return f"`make gpu`, on one {torch.cuda.get_device_name()}, {software}."
    return f"`make bench ONLY={name}`, on {_machine()}."


def _section(name: str) -> str:
    module = importlib.import_module(f"benchmarks.{name}")
    title, _, method = (module.__doc__ or name).strip().partition("\n")
    table = ["| | Measured | Target |", "|---|---|---|", *map(_row, module.run())]
    parts = [f"## {title.rstrip('.')}", method.strip(), "\n".join(table)]
    return "\n\n".join([*parts, _provenance(name) + "\n"])


def _publish(name: str, section: str) -> None:
    old = re.split(r"\n(?=## )", PAGE.read_text())[1:] if PAGE.exists() else []
    command = re.compile(r"^`make (?:bench ONLY=)?(\w+)`, on ", re.MULTILINE)
    sections = {found[1]: text for text in old if (found := command.search(text))}
    sections[name] = section
    PAGE.write_text("\n".join([INTRODUCTION, *(sections[n] for n in NAMES if n in sections)]))


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"No benchmark is called {unknown.pop()}. Choose from: {', '.join(NAMES)}.")
    if "gpu" in names and not torch.cuda.is_available():
        sys.exit("The gpu benchmark needs an NVIDIA GPU, and this PyTorch finds none.")
    if len(names) == 1:
        section = _section(names[0])
        print(section)
        _publish(names[0], section)
        return
    # A process each, so that one benchmark's threads and memory never weigh on the next.
    for name in names:
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [name for name in NAMES if name != "gpu"])

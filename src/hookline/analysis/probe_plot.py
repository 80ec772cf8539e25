"""Probes by layer: a plot, and a folder that holds it with the probes."""

import re
from collections.abc import Mapping
from pathlib import Path

from hookline._files import TEMPORARY_SUFFIX, PathLike, as_path, write_atomically
from hookline.analysis.plots import line_plot
from hookline.errors import InputError
from hookline.training.probes import Probe
from hookline.training.probes.probe import CONFIG

PLOT = "probes.svg"


def plot_probes(probes: Mapping[str, Probe]) -> str:
    """SVG text: each site's test figure, beside its shuffled-label control and the baseline."""
    if not isinstance(probes, Mapping) or not probes:
        raise InputError("Give one probe or more, by site, as train_probes returns them.")
    first = next(iter(probes.values()))
    lines = (
        {
            "Probe": "accuracy",
            "Probe, balanced accuracy": "balanced_accuracy",
            "Shuffled labels": "control",
            "Majority baseline": "baseline",
        }
        if first.labels
        else {"Probe": "r2", "Shuffled labels": "control", "Mean baseline": "baseline"}
    )
    # The path that all sites share is said once, under the axis.
    shared = next(iter(probes))[: next(iter(probes)).rfind(".") + 1]
    while not all(site.startswith(shared) for site in probes):
        shared = shared[: shared.rfind(".", 0, -1) + 1]
    return line_plot(
        {
            name: [(x, getattr(probe, figure)) for x, probe in enumerate(probes.values())]
            for name, figure in lines.items()
        },
        title=f"Probes by layer ({first.method})",
        x_label=f"Site: {shared}*" if shared else "Site",
        y_label="Test accuracy" if first.labels else "Test R²",
        x_names=[site.removeprefix(shared) for site in probes],
    )


def check_probe_folder(folder: PathLike, *, overwrite: bool = False) -> None:
    """Refuse a folder that `save_probes` may not write to, before any time is spent on probes."""
    path = as_path(folder)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, and probes need a folder. Choose another path.")
    entries = [
        entry for entry in sorted(path.glob("*")) if not entry.name.endswith(TEMPORARY_SUFFIX)
    ]
    probes = [entry for entry in entries if (entry / CONFIG).exists()]
    if others := [entry for entry in entries if entry not in probes and entry.name != PLOT]:
        raise InputError(
            f"{path} already holds other files (such as {others[0].name!r}). Choose a new or "
            "empty folder for the probes."
        )
    if entries and not overwrite:
        raise InputError(
            f"{path} already holds probes. Choose a new folder, or replace those of the same "
            "sites with overwrite=True (--overwrite)."
        )


def save_probes(
    probes: Mapping[str, Probe], folder: PathLike, *, overwrite: bool = False
) -> dict[str, Path]:
    """Write the plot, and each probe in a folder named after its site. Gives those folders."""
    path, plot = as_path(folder), plot_probes(probes)
    check_probe_folder(path, overwrite=overwrite)
    folders: dict[str, Path] = {}
    for site, probe in probes.items():
        # A site's name is anyone's text, and must not lead out of the folder.
        name = re.sub(r"[^\w.@-]|^\.|^$", "_", site, flags=re.ASCII)[:200]
        while name.lower() in {PLOT, *(other.name.lower() for other in folders.values())}:
            name += "_"
        folders[site] = path / name
        probe.save(folders[site], overwrite=overwrite)
    write_atomically(path / PLOT, plot.encode())
    return folders

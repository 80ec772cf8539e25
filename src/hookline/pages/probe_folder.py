"""A folder of probes, one for each site, with their plot."""

import re
from collections.abc import Mapping
from pathlib import Path

from hookline._files import PathLike, as_path, check_folder, write_atomically
from hookline.errors import InputError
from hookline.pages.probe_plot import plot_probes
from hookline.probes import Probe
from hookline.probes.probe import CONFIG

PLOT = "probes.svg"


def check_probe_folder(folder: PathLike, *, overwrite: bool = False) -> None:
    """Refuse a folder that `save_probes` may not write to, before any time is spent on probes."""
    path = as_path(folder)
    entries = check_folder(
        path, "the set of probes", lambda entry: entry.name == PLOT or (entry / CONFIG).exists()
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

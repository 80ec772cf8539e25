"""The plot of probes by layer."""

from collections.abc import Mapping

from hookline.errors import InputError
from hookline.pages.plots import line_plot
from hookline.probes import Probe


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
    # The prefix that all sites share goes in the axis label, which keeps the ticks short.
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

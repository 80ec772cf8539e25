"""Linear probes, fitted by streaming over a store."""

from hookline.probes.probe import Probe
from hookline.probes.train import train_probe, train_probes

__all__ = ["Probe", "train_probe", "train_probes"]

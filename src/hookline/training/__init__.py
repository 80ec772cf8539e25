"""Trainers for autoencoders and probes."""

from hookline.training.autoencoders import train_sae, train_saes
from hookline.training.choices import choose_config
from hookline.training.planning import plan_sweep
from hookline.training.probes import Probe, train_probe, train_probes

__all__ = [
    "Probe",
    "choose_config",
    "plan_sweep",
    "train_probe",
    "train_probes",
    "train_sae",
    "train_saes",
]

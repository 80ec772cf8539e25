"""Trainers for autoencoders and probes."""

from hookline.training.autoencoders import train_sae, train_saes
from hookline.training.planning import plan_sweep
from hookline.training.probes import Probe, train_probe, train_probes
from hookline.training.recipe import choose_config

__all__ = [
    "Probe",
    "choose_config",
    "plan_sweep",
    "train_probe",
    "train_probes",
    "train_sae",
    "train_saes",
]

"""Trainers for autoencoders and probes."""

from hookline.training.autoencoders import train_sae, train_saes
from hookline.training.planning import plan_sweep
from hookline.training.recipe import choose_config

__all__ = ["choose_config", "plan_sweep", "train_sae", "train_saes"]

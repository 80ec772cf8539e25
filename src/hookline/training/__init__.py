"""Training coders. `step.py` has the algorithm, and `loop.py` runs it."""

from hookline.training.autoencoders import train_sae, train_saes
from hookline.training.planning import choose_config, plan_sweep
from hookline.training.settings import Tuning

__all__ = ["Tuning", "choose_config", "plan_sweep", "train_sae", "train_saes"]

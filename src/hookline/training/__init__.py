"""Training coders. `step.py` has the algorithm, and `loop.py` runs it."""

from hookline.training.autoencoders import train_sae, train_saes
from hookline.training.crosscoders import train_crosscoder
from hookline.training.settings import Tuning
from hookline.training.shapes import choose_config, plan_sweep
from hookline.training.transcoders import train_transcoder, train_transcoders

__all__ = [
    "Tuning",
    "choose_config",
    "plan_sweep",
    "train_crosscoder",
    "train_sae",
    "train_saes",
    "train_transcoder",
    "train_transcoders",
]

from hookline.training.autoencoders import train_sae, train_saes
from hookline.training.choices import choose_config
from hookline.training.planning import plan_sweep

__all__ = [
    "choose_config",
    "plan_sweep",
    "train_sae",
    "train_saes",
]

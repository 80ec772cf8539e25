"""The training step's heavy operations, on several back ends behind one interface."""

from hookline.kernels.choice import kernels_for
from hookline.kernels.interface import Adam, ByLatent, Code, Kernels, Weight

__all__ = ["Adam", "ByLatent", "Code", "Kernels", "Weight", "kernels_for"]

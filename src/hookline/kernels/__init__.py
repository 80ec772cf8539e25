"""The training step's heavy operations, on several back ends behind one interface."""

import torch

from hookline._arguments import check_choice
from hookline.errors import InputError
from hookline.kernels.interface import Adam, ByLatent, Code, Kernels, Weight

__all__ = ["Adam", "ByLatent", "Code", "Kernels", "Weight", "kernels_for"]


def kernels_for(device: torch.device, name: str = "auto") -> Kernels:
    check_choice("kernels", name, ["auto", "torch", "numba"])
    if name == "numba" and device.type != "cpu":
        raise InputError(f"The numba kernels run on the CPU, not on {device}. Choose 'auto'.")
    # Imported here, so that using a trained SAE never loads Numba.
    if name != "torch" and device.type == "cpu":
        from hookline.kernels.numba_backend import NumbaKernels

        return NumbaKernels()
    from hookline.kernels.torch_backend import TorchKernels

    return TorchKernels()

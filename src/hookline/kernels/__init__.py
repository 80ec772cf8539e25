"""The sparse training step's three heavy operations, on two back ends."""

import torch

from hookline.kernels.interface import Adam, Entries, Kernels, Weight

__all__ = ["Adam", "Entries", "Kernels", "Weight", "kernels_for"]


def kernels_for(device: torch.device) -> Kernels:
    # Imported here, so that using a trained SAE never loads Numba.
    if device.type == "cpu":
        from hookline.kernels.numba_backend import NumbaKernels

        return NumbaKernels()
    from hookline.kernels.torch_backend import TorchKernels

    return TorchKernels()

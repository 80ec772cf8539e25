"""Where a new autoencoder's weights start."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hookline.kernels import Kernels
from hookline.training.scaling import Scaling

_CALIBRATION_ROWS = 256

_ROUNDS = 16
_ROWS_PER_LATENT = 4
_PICKINESS = 8
_NOISE = 0.8


def first_directions(
    sample: Tensor, scaling: Scaling, n_latents: int, seed: int, kernels: Kernels
) -> Tensor:
    """Rows of the data, which already point where latents are needed, plus noise to part them.

    As in k-means++, each round prefers rows unlike those chosen so far. Otherwise the commonest
    tokens would each get many latents, most of which would lose out.
    """
    generator = torch.Generator().manual_seed(seed)
    directions = scaling.mean.new_empty(n_latents, sample.shape[1])
    offered = max(n_latents, min(_ROWS_PER_LATENT * n_latents, len(sample)))
    order = torch.randperm(max(len(sample), offered), generator=generator)[:offered] % len(sample)
    rounds, done = min(_ROUNDS, n_latents), 0
    for some, out in zip(order.tensor_split(rounds), directions.tensor_split(rounds), strict=True):
        rows = normalize(scaling.whiten(scaling.targets(sample[some].to(out)), kernels))
        if done and len(rows) > len(out):
            likeness, _ = kernels.top_k(rows, directions[:done], out.new_zeros(done), 1)
            chances = (1 - likeness[:, 0].cpu()).clamp(min=1e-3) ** _PICKINESS
            # Sorted, since the order of the draws turns on rounding far more often than their set.
            rows = rows[torch.multinomial(chances, len(out), generator=generator).sort().values]
        noise = normalize(torch.randn(out.shape, generator=generator)).to(out)
        normalize(rows[: len(out)] + _NOISE * noise, out=out)
        done += len(out)
    # Early rounds fire most, and ranks take runs of latents, so in this order one would work most.
    return directions[torch.randperm(n_latents, generator=generator)]


def calibrate(
    directions: Tensor, sample: Tensor, scaling: Scaling, k: int, kernels: Kernels
) -> tuple[float, float]:
    """The encoder's gain at which k latents a row reconstruct best, and then their cutoff."""
    targets = scaling.targets(sample[:_CALIBRATION_ROWS].to(directions))
    pre = scaling.whiten(targets, kernels) @ directions.T
    largest = pre.flatten().topk(k * len(pre), sorted=False).values
    cutoff = largest.amin().clamp(min=0.1 * largest.abs().mean())
    decoded = pre.mul_(pre >= cutoff) @ directions
    gain = ((decoded * targets).sum() / decoded.square().sum()).nan_to_num(1).clamp(min=1e-3)
    return float(gain), max(float(gain * cutoff), 1e-3)

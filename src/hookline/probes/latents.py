"""Choosing the few latents of a coder that say most about a target."""

import torch

from hookline._console import progress
from hookline.errors import InputError
from hookline.probes.features import Reader
from hookline.probes.targets import Task


def choose_latents(encode: Reader, task: Task, latents: int, k: int) -> list[int]:
    """The `k` latents that correlate best with the target on the training rows, best first.

    Each label ranks the latents by their correlation with it. The labels then take turns to pick
    their next best, so that a rare label gets latents too. Latents that never change are left
    out, even if that leaves fewer than `k`.
    """
    rows, answers = task.train.rows, task.train.answers
    total, squares = torch.zeros(2, latents, dtype=torch.float64)
    products = torch.zeros(task.outputs, latents, dtype=torch.float64)
    means = answers.bincount().double() / len(rows) if task.labels else answers.mean(0)
    with progress("Ranking latents", len(rows)) as advance:
        for place in encode.places(len(rows)):
            block, some = encode(rows[place]), answers[place]
            wanted = torch.nn.functional.one_hot(some, task.outputs) if task.labels else some
            products += ((wanted - means).to(block).T @ block).cpu()
            total += block.sum(0).cpu()
            squares += block.square_().sum(0).cpu()
            advance(len(block))
    spread = squares - total**2 / len(rows)
    # Rounding leaves a constant latent a tiny spread, so the test is not against zero.
    live = (spread > 1e-6 * squares).nonzero()[:, 0]
    if not len(live):
        raise InputError(
            f"No latent of this coder changes on {encode.name!r}, so there is nothing to "
            "probe. Use one that was trained on this site."
        )
    strength = products[:, live].abs() / spread[live].sqrt()
    turns = live[strength.argsort(dim=1, descending=True, stable=True)[:, :k].T]
    return list(dict.fromkeys(turns.flatten().tolist()))[:k]

"""Beside simple baselines.

The distilgpt2 SAE of "Quality without tuning", beside PCA and an SAE of the same size whose decoder
is random and frozen. PCA's FVU is with 32 components, as many as the SAEs have active latents.

A latent is shared by two seeds if the best one-to-one matchings of their encoders and of their
decoders give it the same partner, with a cosine of 0.7 or more in both.

Probing is the mean test AUC over eight binary tasks of sae-probes 0.4.2, drawn with a fixed seed
from those whose median text has at most 64 characters. Each has 512 training texts and 256 others,
balanced and without repeats, and is read at the last token. A sparse probe is L1 logistic
regression on the latents, or on those of all 768 principal components, whose class means differ
most. The probe on whole rows is L2 logistic regression. The SAEs and the PCA saw only Python's own
prose, and the tasks are about other things.
"""

import statistics
from collections.abc import Callable

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

import hookline as hl
from benchmarks import probing_tasks
from benchmarks.harness import Figure, activations
from benchmarks.sae_tasks import K, Task

SHARED_COSINE = 0.7


def _principal_axes(task: Task) -> tuple[Tensor, Tensor]:
    """The training rows' mean, and their principal axes as columns, the strongest first."""
    total, products = 0, 0
    for rows in task.batches(task.train):
        total, products = total + rows.sum(0).double(), products + (rows.T @ rows).double()
    mean = total / len(task.train)
    axes = torch.linalg.eigh(products / len(task.train) - mean.outer(mean)).eigenvectors
    return mean.float(), axes.flip(1).float()


def _shared(first: hl.SparseAutoencoder, second: hl.SparseAutoencoder) -> float:
    def partners(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        cosines = normalize(ours) @ normalize(theirs).T
        rows, columns = linear_sum_assignment(cosines.numpy(), maximize=True)
        return torch.from_numpy(columns), cosines[rows, columns] >= SHARED_COSINE

    by_encoder, reads_alike = partners(first.encoder.weight, second.encoder.weight)
    by_decoder, writes_alike = partners(first.directions, second.directions)
    return float(((by_encoder == by_decoder) & reads_alike & writes_alike).float().mean())


@torch.no_grad()
def run() -> list[Figure]:
    task, texts = Task(activations()), probing_tasks.last_tokens()
    sae, other = task.train_sae(), task.train_sae(seed=1)
    frozen = task.train_sae(tuning=hl.Tuning(start="random", freeze_decoder=True))
    mean, axes = _principal_axes(task)

    def components(rows: Tensor) -> Tensor:
        return (rows - mean) @ axes

    def by_pca(rows: Tensor) -> tuple[Tensor, Tensor]:
        return torch.arange(K), components(rows)[:, :K] @ axes[:, :K].T + mean

    def auc(encode: Callable[[Tensor], Tensor], k: int | None = None) -> float:
        return statistics.mean(probing_tasks.auc(encode(rows), k) for rows in texts)

    encoders = {"SAE": sae.encode, "frozen random decoder": frozen.encode, "PCA": components}
    return [
        Figure("FVU, SAE", task.measure_sae(sae).fvu),
        Figure("FVU, frozen random decoder", task.measure_sae(frozen).fvu),
        Figure("FVU, PCA", task.measure(by_pca).fvu),
        Figure("Latents that two seeds share", 100 * _shared(sae, other), "%"),
        *(
            Figure(f"Probing AUC from the top {k}, {name}", auc(encode, k))
            for k in (1, 5)
            for name, encode in encoders.items()
        ),
        Figure("Probing AUC from whole rows", auc(lambda rows: rows)),
    ]

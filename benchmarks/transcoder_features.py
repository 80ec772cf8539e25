"""True features of transcoders and crosscoders.

Both cases take the 1,024 features in 256 dimensions of [True features](#true-features), and one
pass over 2²⁰ rows, with 1,024 latents, k 3, BatchTopK and default settings. Figures are medians
over seeds 0 to 2.

The planted MLP has a ReLU neuron for each feature. It reads that feature's direction, with a bias
of -0.5 against the other features' interference, and writes a random direction in 384 dimensions.
MCC is the mean cosine of latents with those directions, matched one to one.

For two models, a random tenth of the features is left out of the first model, and another tenth out
of the second. Each model's rows have noise of their own, of norm 0.1. Features are matched one to
one with latents, and `compare_models` says which kind each latent is. A feature counts as missed if
its latent is of another kind, unclear, or has a cosine below 0.7. A latent of a kind counts as
false unless it was matched to a feature of that kind.
"""

import statistics
from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

import hookline as hl
from benchmarks.harness import Figure
from benchmarks.planted import LATENTS, Planted
from benchmarks.true_features import MAIN

KINDS = {"shared": "shared", "first": "only in the first", "second": "only in the second"}
SHAPE = {"latents": LATENTS, "k": 3, "architecture": "batchtopk"}


def _planted(seed: int) -> tuple[list[Tensor], Tensor]:
    """Batches of the features' sparse activations, and their directions."""
    planted = Planted("main", replace(MAIN, seed=seed), 3)
    codes, directions = planted.codes, planted.model.feature_dict.feature_vectors.detach()
    torch.manual_seed(seed)
    return codes, directions


def _matched(true: Tensor, learned: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's latent, and their cosine."""
    cosines = normalize(true) @ normalize(learned.detach()).T
    features, latents = map(torch.from_numpy, linear_sum_assignment(cosines, maximize=True))
    return latents, cosines[features, latents]


def through_an_mlp(seed: int, skip: bool) -> tuple[float, float]:
    """The MCC of what latents write, and that of what they read."""
    codes, reads = _planted(seed)
    writes = normalize(torch.randn(len(reads), 384))
    x = [code @ reads for code in codes]
    rows = {
        "y": torch.cat([(part @ reads.T - 0.5).relu() @ writes for part in x]),
        "x": torch.cat(x),
    }
    coder = hl.train_transcoder(rows, "x", "y", skip=skip, seed=seed, **SHAPE)
    latents, cosines = _matched(writes, coder.directions)
    read = (normalize(coder.encoder.weight.detach()[latents]) * normalize(reads)).sum(1)
    return float(cosines.mean()), float(read.mean())


def in_two_models(seed: int) -> dict[str, float]:
    """The F1 of each kind."""
    codes, directions = _planted(seed)
    tenth, true = torch.randperm(len(directions)) % 10, torch.zeros(len(directions)).long()
    true[tenth == 0], true[tenth == 1] = 1, 2
    models = [directions * (true != lacking)[:, None] for lacking in (2, 1)]
    rows = [torch.cat([code @ own for code in codes]) for own in models]
    for own in rows:
        own += 0.1 / 16 * torch.randn_like(own)
    cross = hl.train_crosscoder(rows, seed=seed, **SHAPE)
    found = hl.compare_models(cross, rows).kinds
    latents, cosines = _matched(torch.cat(models, 1), cross.directions)
    scores = {}
    for number, kind in enumerate(KINDS):
        said = torch.tensor([one == kind for one in found])
        right = (said[latents] & (true == number) & (cosines >= 0.7)).sum()
        scores[kind] = float(2 * right / (said.sum() + (true == number).sum()))
    return scores


def run() -> list[Figure]:
    figures = []
    for skip, name in ((False, "Planted MLP"), (True, "Planted MLP, with a skip")):
        written, read = map(
            statistics.median, zip(*(through_an_mlp(seed, skip) for seed in range(3)), strict=True)
        )
        figures.append(Figure(f"{name}: MCC", written, at_least=0.95))
        figures.append(
            Figure(f"{name}: the same latents' encoders against the directions read", read)
        )
    scores = [in_two_models(seed) for seed in range(3)]
    for kind, name in KINDS.items():
        median = statistics.median(score[kind] for score in scores)
        figures.append(Figure(f"Two models: F1 of features that are {name}", median, at_least=0.9))
    return figures

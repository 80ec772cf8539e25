"""True features.

Rows are sums of known features, from `sae_lens.synthetic`. The main case has 1,024 features in 256
dimensions, with Zipf firing rates from 0.4 down to 0.0002 and magnitudes of 1 ± 0.2. A BatchTopK
SAE with 1,024 latents and k 3 makes one pass over 2²⁰ rows. Each other case changes what it names.
That of lower rates has a Zipf exponent of 1.2 and k 2; the correlations have rank 32 and scale 0.1;
the hierarchy has 32 trees, two deep with four branches.

`eval_sae_on_synthetic_data` scores each SAE on 100,000 new rows. MCC is the mean cosine of latents
and features, matched one to one. F1 says how well a latent's firing tells its feature's, averaged
over all latents, dead ones too.

Hookline has its default settings. "From the truth" fine-tunes the 1,024 commonest features
themselves with `start_from=`. That is the limit for MCC, but not for F1, where training from
scratch is often higher.

SAELens's own trainer has batches of 1,024, as Hookline does, and the best of three learning rates
on the main case (0.001, 0.003 and 0.01), decaying over the last fifth. Its auxiliary loss takes
latents that were idle for 100 steps. Its JumpReLU has the quadratic penalty around an L0 of 3, with
the best of four settings on shorter runs. Its runs are kept in `.bench/`.

The main case's median is over seeds 0 to 2, and all else has seed 0. A seed sets the features, the
rows and the start. Hookline's recipe was tuned on features of seed 100 (the main, narrow,
hierarchical, TopK and a denser case), and on the distilgpt2 and dinov2 stores below.
"""

import statistics
from dataclasses import replace

from sae_lens.synthetic import (
    HierarchyConfig,
    LowRankCorrelationConfig,
    SyntheticModelConfig,
    ZipfianFiringProbabilityConfig,
)

from benchmarks.harness import Figure
from benchmarks.planted import Planted, Score

RATES = (1e-3, 3e-3, 1e-2)
MAIN = SyntheticModelConfig(
    1024,
    256,
    firing_probability=ZipfianFiringProbabilityConfig(1.0, 0.4, 2e-4),
    std_firing_magnitudes=0.2,
    seed=0,
)


def _planted(name: str = "main", k: int = 3, **changes: object) -> Planted:
    return Planted(name, replace(MAIN, **changes), k)


def cases() -> dict[str, tuple[Planted, str]]:
    rare = ZipfianFiringProbabilityConfig(1.2, 0.4, 1e-4)
    trees = HierarchyConfig(32, branching_factor=4, max_depth=2, compensate_probabilities=True)
    return {
        "Main case": (_planted(), "batchtopk"),
        "Width 64": (_planted("narrow", hidden_dim=64), "batchtopk"),
        "Rates down to 0.0001": (_planted("rare", k=2, firing_probability=rare), "batchtopk"),
        "2,048 features": (_planted("many", num_features=2048), "batchtopk"),
        "Correlated": (_planted("correlated", correlation=LowRankCorrelationConfig()), "batchtopk"),
        "Hierarchical": (_planted("hierarchical", hierarchy=trees), "batchtopk"),
        "TopK": (_planted(), "topk"),
        "JumpReLU": (_planted(), "jumprelu"),
    }


def _figures(
    name: str, score: Score, mcc: float | None = None, f1: float | None = None
) -> list[Figure]:
    return [
        Figure(f"{name}: MCC", score.mcc, at_least=mcc),
        Figure(f"{name}: F1", score.f1, at_least=f1),
    ]


def run() -> list[Figure]:
    _, rate = max((_planted().saelens("batchtopk", rate), rate) for rate in RATES)
    figures, seeds = [], [_planted(seed=seed).hookline("batchtopk") for seed in (1, 2)]
    for name, (planted, architecture) in cases().items():
        theirs, ours = planted.saelens(architecture, rate), planted.hookline(architecture)
        figures += _figures(f"{name}, SAELens", theirs)
        figures += _figures(f"{name}, Hookline", ours, theirs.mcc, theirs.f1)
        figures += _figures(f"{name}, from the truth", planted.hookline(architecture, True))
        if name == "Main case":
            seeds.append(ours)
    median = Score(*map(statistics.median, zip(*seeds, strict=True)))
    return [
        *_figures("Main case, Hookline, median of three seeds", median, 0.98, 0.9),
        Figure("The same: explained variance", median.explained_variance),
        Figure("SAELens's learning rate", rate),
        *figures,
    ]

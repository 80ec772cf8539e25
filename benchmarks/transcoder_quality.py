"""Transcoders without tuning.

TopK with 2,048 latents and k 32 for each MLP of pythia-70m, on 512,000 tokens: one pass over the
same 95% of the documents, and FVU on the rest. Hookline has its default settings. sparsify trains
on the fourth MLP with Adam and with its default Signum, each at three learning rates, in batches of
1,024 centred rows of unit variance. Typical rows are those under five times the median norm.

The sets have all six MLPs, with the same latents and k in each layer, and their FVU is the mean
over the layers. A cross-layer set has 3.5 times the decoder weights. The replacement model has all
six MLPs replaced at once.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import hookline as hl
from benchmarks import sae_peers
from benchmarks.harness import Figure, activations
from benchmarks.sae_tasks import PEER_BATCH, TYPICAL_NORMS, K

MODEL, LATENTS, LAYER = "EleutherAI/pythia-70m", 2048, 3
RATES = {"Adam": (2e-3, 6e-3, 1.5e-2), "Signum": (1e-3, 3e-3, 1e-2)}


class Fvu(NamedTuple):
    of_all: float
    typical: float


def _batches(store: hl.Store, sites: list[str], subset: object) -> Iterator[list[Tensor]]:
    loader = hl.Loader(store, sites, PEER_BATCH, subset=subset, dtype=torch.float32)
    return ([batch[site] for site in sites] for batch in loader)


@torch.no_grad()
def _fvu(store: hl.Store, sites: list[str], predict: Callable[[Tensor], Tensor]) -> Fvu:
    pairs = [(predict(x), y) for x, y in _batches(store, sites, store.split()[1])]
    predicted, true = map(torch.cat, zip(*pairs, strict=True))
    errors, norms = (predicted - true).square().sum(1), true.norm(dim=1)

    def among(rows: Tensor) -> float:
        return float(errors[rows].sum() / (true[rows] - true[rows].mean(0)).square().sum())

    return Fvu(among(norms >= 0), among(norms < TYPICAL_NORMS * norms.median()))


def sparsify_fvu(store: hl.Store, sites: list[str], skip: bool, mode: str, rate: float) -> Fvu:
    torch.manual_seed(0)
    statistics = [store[site].statistics for site in sites]
    means = [torch.as_tensor(one.mean).float() for one in statistics]
    scales = [torch.as_tensor(one.variance).mean().sqrt().float() for one in statistics]
    train, peer = store.split()[0], None
    steps = -(-len(train) // PEER_BATCH)
    for batch in _batches(store, sites, train):
        x, y = (
            (rows - mean) / scale for rows, mean, scale in zip(batch, means, scales, strict=True)
        )
        peer = peer or sae_peers.sparsify(x, LATENTS, K, steps, mode.lower(), rate, y, skip)
        peer.step(x, y)
    return _fvu(
        store, sites, lambda x: peer.run((x - means[0]) / scales[0])[1] * scales[1] + means[1]
    )


def run() -> list[Figure]:
    store, model = hl.open_store(activations(MODEL, "mlps")), hl.load_model(MODEL)
    sites, figures = model.mlp_sites()[2 * LAYER :][:2], []
    for skip, kind in ((False, "No skip"), (True, "Skip")):
        theirs = {
            f"{kind}: sparsify, {mode}, {rate:g}": sparsify_fvu(store, sites, skip, mode, rate)
            for mode, rates in RATES.items()
            for rate in rates
        }
        shape = {"latents": LATENTS, "k": K, "skip": skip}
        layers = hl.train_transcoders(store, **shape)
        ours = _fvu(store, sites, lambda x, own=layers[LAYER]: own(x).decoded_activations)
        best = Fvu(*map(min, zip(*theirs.values(), strict=True)))
        figures += [Figure(name, fvu.of_all) for name, fvu in theirs.items()]
        figures += [
            Figure(f"{kind}: Hookline", ours.of_all, at_most=best.of_all),
            Figure(f"{kind}: sparsify's best, on typical rows", best.typical),
            Figure(f"{kind}: Hookline, on typical rows", ours.typical, at_most=best.typical),
        ]

        to_beat = None
        for name in ("per-layer", "cross-layer"):
            coders = (
                layers
                if to_beat is None
                else hl.train_transcoders(store, cross_layer=True, **shape)
            )
            result = hl.evaluate(coders, store, model=model)
            fvu = sum(part.fvu for part in result.parts.values()) / len(coders)
            figures += [
                Figure(f"{kind}, {name} set: FVU", fvu, at_most=to_beat),
                Figure(f"{kind}, {name} replacement model: KL", result.kl, "nats"),
                Figure(
                    f"{kind}, {name} replacement model: top token kept",
                    100 * result.top_token_kept,
                    "%",
                ),
            ]
            to_beat = fvu
    return figures

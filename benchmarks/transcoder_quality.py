"""Transcoders without tuning.

TopK with 2,048 latents and k 32 for each MLP of pythia-70m, on 512,000 tokens: one pass over the
same 95% of the documents, and FVU on the rest. Hookline has its default settings, of which the
skip's were chosen on layers 2 and 4. sparsify trains on layer 3 with Adam and with its default
Signum, each at three learning rates, in batches of 1,024 centred rows of unit variance. Its best
setting there then trains the other layers. Typical rows are those under five times the median norm.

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


def _against_sparsify(store: hl.Store, layers: hl.Transcoders, kind: str) -> list[Figure]:
    skip, figures = layers[0].config.skip, []
    sites = [layers.sites[2 * number :][:2] for number in range(len(layers))]
    ours = [
        _fvu(store, pair, lambda x, own=own: own(x).decoded_activations)
        for pair, own in zip(sites, layers, strict=True)
    ]
    sweep = {
        (mode, rate): sparsify_fvu(store, sites[LAYER], skip, mode, rate)
        for mode, rates in RATES.items()
        for rate in rates
    }
    best = min(sweep, key=sweep.__getitem__)
    for (mode, rate), fvu in sweep.items():
        figures.append(Figure(f"{kind}, layer {LAYER}: sparsify, {mode}, {rate:g}", fvu.of_all))
    name = f"{kind}, layer {LAYER}: Hookline"
    figures.append(Figure(name, ours[LAYER].of_all, at_most=sweep[best].of_all))
    theirs = [
        sweep[best] if number == LAYER else sparsify_fvu(store, pair, skip, *best)
        for number, pair in enumerate(sites)
    ]
    for rows, column in (("all", 0), ("typical", 1)):
        ratios = [own[column] / other[column] for own, other in zip(ours, theirs, strict=True)]
        name, worst = f"{kind}, {rows} rows: Hookline's FVU over sparsify's", max(ratios)
        figures.append(
            Figure(f"{name}, mean of the layers", sum(ratios) / len(ratios), "x", None, 1)
        )
        figures.append(Figure(f"{name}, worst layer ({ratios.index(worst)})", worst, "x", None, 1))
    return figures


def run() -> list[Figure]:
    store, model = hl.open_store(activations(MODEL, "mlps")), hl.load_model(MODEL)
    figures = []
    for skip, kind in ((False, "No skip"), (True, "Skip")):
        to_beat = None
        for name in ("per-layer", "cross-layer"):
            shape = {"latents": LATENTS, "k": K, "skip": skip, "cross_layer": name == "cross-layer"}
            coders = hl.train_transcoders(store, **shape)
            if not coders.cross_layer:
                figures += _against_sparsify(store, coders, kind)
            result, name = hl.evaluate(coders, store, model=model), f"{kind}, {name} set"
            figures += [
                Figure(f"{name}: FVU", result.fvu, at_most=to_beat and to_beat.fvu),
                Figure(
                    f"{name}: typical FVU",
                    result.fvu_typical,
                    at_most=to_beat and to_beat.fvu_typical,
                ),
                Figure(f"{name}: KL of the replacement model", result.kl, "nats"),
                Figure(f"{name}: top token kept", 100 * result.top_token_kept, "%"),
            ]
            to_beat = result
    return figures

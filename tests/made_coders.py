"""Transcoders and crosscoders with random weights, and their arithmetic written out plainly."""

import torch

import hookline as hl
from hookline.coders import Provenance
from hookline.coders.config import Source, shapes_of

K = 4


def made(kind, config, provenance=None):
    weights = {name: torch.randn(shape) / 4 for name, shape in shapes_of(config).items()}
    return kind.from_weights(config, weights, provenance).requires_grad_(False)


def transcoder(inputs, outputs, reads=None, writes=(), latents=24, **options):
    options = {"architecture": "topk", "k": K, "skip": True, **options}
    config = hl.TranscoderConfig(inputs, latents, n_output_features=outputs, **options)
    return made(hl.Transcoder, config, Provenance(site=reads, writes=writes))


def transcoders(sites, width, cross_layer=False):
    """For `sites` as `mlp_sites` gives them. Each layer has a different number of latents."""
    layers = []
    for layer, reads in enumerate(sites[::2]):
        writes = sites[2 * layer + 1 :: 2][: None if cross_layer else 1]
        later = [width] * (len(writes) - 1)
        layers.append(transcoder(width, width, reads, writes, 24 + layer, later_widths=later))
    return hl.Transcoders(layers)


def crosscoder(widths, sources=()):
    """`sources` has the fields of a `Source` for each site."""
    config = hl.CrosscoderConfig(sum(widths), 24, widths=widths, architecture="topk", k=K)
    return made(hl.Crosscoder, config, Provenance(sources=[Source(**one) for one in sources]))


def latents_of(coder, x):
    pre = (x @ coder.encoder.weight.T + coder.encoder.bias).relu()
    return pre * (pre >= pre.topk(K).values[..., -1:])


def predicted(layers, inputs, latents):
    """The prediction for the last of `inputs`, which has an entry for each layer up to it."""
    last, total = len(inputs) - 1, 0
    width = layers[last].config.n_output_features
    for layer, a in enumerate(latents):
        start = (last - layer) * width
        decoded = a @ layers[layer].decoder.weight.T + layers[layer].tied_bias
        if start < decoded.shape[-1]:
            total = total + decoded[..., start : start + width]
    return total + inputs[-1] @ layers[last].skip.weight.T


def fvu(y, prediction):
    return float((y - prediction).square().sum() / (y - y.mean(0)).square().sum())

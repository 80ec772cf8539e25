"""Writing circuit-tracer's files, which `circuit_tracer` reads."""

from collections.abc import Sequence
from pathlib import Path

import torch
import yaml
from torch import Tensor

from hookline.coders.coder import Coder
from hookline.coders.formats import foreign, transcoders
from hookline.coders.formats.circuit_tracer import (
    CONFIG,
    DECODER,
    ENCODER,
    LAYER,
    NAMES,
    Config,
    cross_layer_names,
)
from hookline.coders.formats.files import write_tensors
from hookline.errors import InputError
from hookline.models.names import hooks_of_mlp, lens_model

_ELSEWHERE = "Save it in the saelens or hookline format."


def write(given: Coder | Sequence[Coder], folder: Path) -> None:
    """A lone transcoder becomes the file of its layer, and a config for a set of such files."""
    is_set = not isinstance(given, Coder)
    layers = [given] if isinstance(given, Coder) else list(given)
    config, cross_layer = layers[0].config, layers[0].config.cross_layer
    if config.kind != "transcoder":
        raise InputError(f"circuit-tracer's files hold transcoders, not an SAE. {_ELSEWHERE}")
    if not is_set:
        transcoders.check_per_layer(layers[0], "a file of its own")
    _check_alike(layers)
    numbers, hooks = _hooks(layers)
    if is_set and numbers != list(range(len(layers))):
        raise InputError(
            f"circuit-tracer needs a transcoder for every layer from 0, in order, and these are "
            f"for the layers {numbers}. {_ELSEWHERE}"
        )
    is_topk = config.architecture == "linear_topk"
    if cross_layer and (is_topk or config.has_skip):
        raise InputError(
            f"circuit-tracer's files for a cross-layer set cannot hold "
            f"{'a skip' if config.has_skip else 'TopK'}. Save it in the hookline format."
        )
    if cross_layer:
        _write_cross_layer(layers, folder)
    else:
        for number, layer in zip(numbers, layers, strict=True):
            path = folder / LAYER.format(number)
            foreign.write_weights(path, _tensors(layer, NAMES), layer.provenance)
    theirs = Config(
        model_name=lens_model(layers[0].provenance.model),
        model_kind="cross_layer_transcoder" if cross_layer else "transcoder_set",
        feature_input_hook=hooks[0],
        feature_output_hook=hooks[1],
        activation="topk" if is_topk else None,
        k=config.k if is_topk else None,
        n_layers=len(layers) if is_set else None,
    )
    fields = theirs.model_dump(exclude_defaults=True)
    (folder / CONFIG).write_text(yaml.safe_dump(fields, sort_keys=False))


def _check_alike(layers: Sequence[Coder]) -> None:
    """Refuse what circuit-tracer would compute differently, or fail to load."""
    kinds = set()
    for config in (layer.config for layer in layers):
        if config.architecture == "topk":
            raise InputError(
                "circuit-tracer has no TopK with a ReLU, so it would compute other latents than "
                f"this transcoder does. {transcoders.AS_JUMPRELU}"
            )
        if config.architecture not in ("relu", "jumprelu", "batchtopk", "linear_topk"):
            raise InputError(
                f"circuit-tracer has no architecture like {config.architecture!r}. Save it in the "
                "hookline format."
            )
        if set(config.output_widths) != {config.n_input_features}:
            raise InputError(
                f"circuit-tracer's transcoders write the width that they read, and this one reads "
                f"{config.n_input_features} and writes {config.output_widths[0]}. {_ELSEWHERE}"
            )
        rule = config.architecture.replace("batchtopk", "jumprelu")
        k = config.k if rule == "linear_topk" else None
        kinds.add((config.n_input_features, config.n_learned_features, config.has_skip, rule, k))
    if len(kinds) > 1:
        raise InputError(
            "circuit-tracer needs the same width, number of latents, architecture and skip in "
            f"every layer, and this set's differ. {_ELSEWHERE}"
        )


def _hooks(layers: Sequence[Coder]) -> tuple[list[int], tuple[str | None, ...]]:
    """Each transcoder's layer, and TransformerLens's names for what all of them read and write."""
    model, numbers, names = layers[0].provenance.model, [], set()
    for position, layer in enumerate(layers):
        reads = transcoders.input_of(layer)
        found = hooks_of_mlp(reads, layer.writes[0], model)
        # Rows that came from no known model have no hooks, and the config says so.
        if not found and (model or reads.epsilon):
            raise InputError(
                f"circuit-tracer's transcoders replace MLPs, and it has no names for "
                f"{layer.reads[0]!r} to {layer.writes[0]!r}. {_ELSEWHERE}"
            )
        numbers.append(found[0] if found else position)
        names.add(found[1:] if found else (None, None))
    if len(names) > 1 or any(layer.provenance.model != model for layer in layers):
        raise InputError(
            "circuit-tracer needs one model, and the same sites in each of its blocks, and this "
            f"set's differ. {_ELSEWHERE}"
        )
    return numbers, names.pop()


def _tensors(layer: Coder, names: foreign.Names) -> dict[str, Tensor]:
    weights = layer.state_dict()
    weights["decoder.weight"] = weights["decoder.weight"].mT
    if "threshold" in weights:
        # Their JumpReLU has no ReLU. With no negative threshold it needs none.
        weights["threshold"] = weights["threshold"].relu()
    return {theirs: weights[ours] for theirs, ours in names.items() if ours in weights}


def _write_cross_layer(layers: Sequence[Coder], folder: Path) -> None:
    width = layers[0].config.n_input_features
    biases = torch.zeros(len(layers), width, dtype=torch.float64)
    for number, layer in enumerate(layers):
        # Ours has a bias for every site that a layer writes, and theirs has one for each site.
        biases[number:] += layer.tied_bias.detach().cpu().view(-1, width)
        tensors = _tensors(layer, cross_layer_names(number))
        tensors[f"b_dec_{number}"] = biases[number].to(layer.tied_bias.dtype, copy=True)
        decoder = tensors.pop(f"W_dec_{number}").unflatten(1, (-1, width))
        write_tensors(folder / DECODER.format(number), {f"W_dec_{number}": decoder})
        foreign.write_weights(folder / ENCODER.format(number), tensors, layer.provenance)

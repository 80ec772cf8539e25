"""Gemma Scope and Gemma Scope 2: JumpReLU coders that subtract no bias from their input."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pydantic
import torch
from torch import Tensor

from hookline._files import local_copy
from hookline._sealed import read_json
from hookline.coders.coder import Coder
from hookline.coders.config import CoderConfig, CrosscoderConfig, Provenance, Source
from hookline.coders.formats import foreign, saelens, transcoders
from hookline.coders.formats.contents import Content, tensors_in
from hookline.coders.formats.files import layer_files, read_tensors
from hookline.coders.formats.transcoders import Place
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.errors import DamagedFileError, HooklineWarning
from hookline.models.names import mlp_input_of_module, site_of_hook, site_of_module

WEIGHTS, WEIGHTS_2, LAYER = "params.npz", "params.safetensors", "params_layer_{}.safetensors"

_HOOKS = {
    **dict.fromkeys(["res", "resid_post"], "hook_resid_post"),
    **dict.fromkeys(["mlp", "mlp_out"], "hook_mlp_out"),
    **dict.fromkeys(["att", "attn_out"], "attn.hook_z"),
}
# The first release's files hold only arrays, and some of the second's have no config. So the
# model, site and layer are read from the path.
_RELEASE = r"gemma-scope-(\d+b)-(pt|it)-([a-z]+)(?:.*\b(?:layer_(\d+)|(embedding)/))?"
_RELEASE_2 = r"gemma-scope-2-(\d+[mb]-(?:pt|it))\b.*/(\w+?)(?:_all)?/(?:layer_(\d+)_|width_)"
_DAMAGE = (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)
_SKIP = "affine_skip_connection"
_USE_THERE = "Use it with the library that trained it."


class _Config(pydantic.BaseModel, protected_namespaces=()):
    architecture: str = "jump_relu"
    type: str | None = None
    model_name: str | None = None
    hf_hook_point_in: str | None = None
    hf_hook_point_out: str | None = None


def arrays_in(path: Path) -> dict[str, Tensor]:
    try:
        with (
            local_copy(path) as local,
            local.open("rb") as file,
            np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays,
        ):
            return {name: torch.from_numpy(arrays[name]) for name in arrays}
    except _DAMAGE as error:
        raise DamagedFileError(f"{path} is cut short or damaged ({error}). {REMEDY}") from error


def read(path: Path) -> Coder:
    found = foreign.in_path(_RELEASE, path)
    size, tuning, kind, layer, embedding = found.groups() if found else [None] * 5
    model = size and f"google/gemma-2-{size}" + ("-it" if tuning == "it" else "")
    if kind == "transcoders":
        return transcoder(arrays_in(path), path, _at_mlp(model, "ln2.hook_normalized", layer))
    config, weights = _as_ours(arrays_in(path), path)
    hook = f"blocks.{layer}.{_HOOKS[kind]}" if layer and kind in _HOOKS else None
    if embedding:
        # These were trained on the embedding's rows, which Gemma then multiplies by √width.
        foreign.fold_input_scale(weights, config.n_input_features**-0.5)
        hook = "blocks.0.hook_resid_pre"
    return assemble(config, weights, path, Provenance(model=model, site=site_of_hook(hook, model)))


def read_second(content: Content, path: Path) -> Coder:
    theirs, model, kind, layer = _described(path)
    reads, writes = theirs.hf_hook_point_in, theirs.hf_hook_point_out
    if "transcoder" in (theirs.type, kind) or writes not in (None, reads):
        place = _at_mlp(model, "mlp.hook_in", layer)
        if reads and writes:
            place = Place(
                model, mlp_input_of_module(reads, model), (site_of_module(writes, model),)
            )
        return transcoder(tensors_in(content), path, place)
    if theirs.type not in (None, "sae"):
        raise foreign.unsupported(path, f"a coder of the type {theirs.type!r}", _USE_THERE)
    config, weights = _as_ours(tensors_in(content), path)
    hook = f"blocks.{layer}.{_HOOKS[kind]}" if layer and kind in _HOOKS else None
    site = site_of_module(reads, model) if reads else site_of_hook(hook, model)
    return assemble(config, weights, path, Provenance(model=model, site=site))


def read_layers(folder: Path) -> Coder | list[Coder]:
    """A folder with a file for each layer: a cross-layer transcoder or a crosscoder."""
    theirs, model, kind, _ = _described(folder / LAYER.format(0))
    if (kind := theirs.type or kind) not in ("clt", "crosscoder"):
        raise DamagedFileError(
            f'{folder} has no {foreign.COMMON_CONFIG} whose type is "clt" or "crosscoder", and '
            f"their weights look alike. {REMEDY}"
        )
    paths = layer_files(folder, LAYER)
    if kind == "crosscoder":
        return _crosscoder(paths, theirs.hf_hook_point_in, model)
    later = (range(layer, len(paths)) for layer in range(len(paths)))
    places = [Place.of_hooks(model, "mlp.hook_in", "hook_mlp_out", layers) for layers in later]
    return read_cross_layer(paths, places)


def read_cross_layer(paths: Sequence[Path], places: Sequence[Place]) -> list[Coder]:
    layers, ignored = [], []
    for layer, (path, place) in enumerate(zip(paths, places, strict=True)):
        tensors = _layer_of(path, len(paths))
        if tensors["w_dec"][:, :layer].any():
            ignored.append(path)
        tensors["w_dec"] = tensors["w_dec"][:, layer:].contiguous()
        layers.append(transcoder(tensors, path, place, len(paths) - layer))
    if ignored:
        warnings.warn(
            f"{ignored[0]} has decoder weights for earlier layers, which its latents cannot reach "
            "in a model. They are left out, as circuit-tracer leaves them out.",
            HooklineWarning,
            stacklevel=2,
        )
    return layers


def transcoder(
    tensors: Mapping[str, Tensor], path: Path, place: Place, n_written: int = 1
) -> Coder:
    names = {**saelens.NAMES["jumprelu"], _SKIP: "skip.weight"}
    transposed = ("W_enc", "W_dec", _SKIP)
    return transcoders.from_tensors(
        _capitalised(tensors), names, transposed, path, place, n_written, architecture="jumprelu"
    )


def _layer_of(path: Path, n_layers: int) -> dict[str, Tensor]:
    """Each file's decoder has a part for every layer, the earlier ones too."""
    tensors = read_tensors(path, REMEDY)
    if "w_dec" not in tensors or tensors["w_dec"].shape[1:-1] != (n_layers,):
        raise DamagedFileError(
            f"The folder has {n_layers} layers, and {path} lacks a w_dec for that many. {REMEDY}"
        )
    return tensors


def _crosscoder(paths: Sequence[Path], hook: str | None, model: str | None) -> Coder:
    """Each site has latents of its own, which write to all. So our encoder is block-diagonal."""
    parts = []
    for path in paths:
        tensors = _layer_of(path, len(paths))
        if _SKIP in tensors:
            raise foreign.unsupported(path, "a crosscoder with a skip", _USE_THERE)
        parts.append(transcoder(tensors, path, Place(), len(paths)).state_dict())
    widths = tuple(part["encoder.weight"].shape[1] for part in parts)
    weights = {
        "encoder.weight": torch.block_diag(*(part["encoder.weight"] for part in parts)),
        "tied_bias": torch.cat([part["tied_bias"][: widths[0]] for part in parts]),
    }
    for name in ("encoder.bias", "threshold", "decoder.weight"):
        weights[name] = torch.cat([part.pop(name) for part in parts], -1)
    latents = len(weights["threshold"])
    config = CrosscoderConfig(
        n_input_features=sum(widths),
        n_learned_features=latents,
        widths=widths,
        architecture="jumprelu",
    )
    # The config spells all the sites at once, as in model.layers.{5,9}.output.
    found = re.fullmatch(r"(.*)\{([\d, ]+)\}(.*)", hook or "")
    hooks = [found[1] + n.strip() + found[3] for n in found[2].split(",")] if found else []
    sources = tuple(Source(site=site_of_module(one, model), model=model) for one in hooks)
    origin = Provenance(model=model, sources=sources if len(sources) == len(paths) else ())
    return assemble(config, weights, paths[0].parent, origin)


def _at_mlp(model: str | None, reads: str, layer: str | None) -> Place:
    if layer is None:
        return Place(model)
    return Place.of_hooks(model, reads, "hook_mlp_out", range(int(layer), int(layer) + 1))


def _described(path: Path) -> tuple[_Config, str | None, str | None, str | None]:
    """The config beside a file of the second release, and its model, kind and layer."""
    described = path.with_name(foreign.COMMON_CONFIG)
    theirs = read_json(described, _Config, REMEDY) if described.exists() else _Config()
    if theirs.architecture != "jump_relu":
        raise foreign.unsupported(
            described, f"the architecture {theirs.architecture!r}", _USE_THERE
        )
    found = foreign.in_path(_RELEASE_2, path)
    variant, kind, layer = found.groups() if found else [None] * 3
    return theirs, _gemma_3(theirs.model_name or variant), kind, layer


def _gemma_3(name: str | None) -> str | None:
    """The hub name for a spelling such as `gemma-v3-1b-pt`. The smallest base model has no -pt."""
    found = re.fullmatch(r"(?:(?:google/)?gemma-v?3-)?(\d+[mb]-(?:pt|it))", name or "")
    return f"google/gemma-3-{found[1]}".replace("270m-pt", "270m") if found else name


def _capitalised(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The second release writes `w_enc` for the first one's `W_enc`."""
    return {re.sub("^w_", "W_", name): tensor for name, tensor in tensors.items()}


def _as_ours(tensors: Mapping[str, Tensor], path: Path) -> tuple[CoderConfig, dict[str, Tensor]]:
    tensors = _capitalised(tensors)
    sizes = foreign.matrix_shape(tensors, "W_enc", path)
    config = foreign.make_config(path, *sizes, architecture="jumprelu", subtract_bias=False)
    return config, foreign.as_ours(tensors, saelens.NAMES["jumprelu"], config, path)

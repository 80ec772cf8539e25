"""Reading circuit-tracer's files: per-layer and cross-layer sets of transcoders."""

import re
from pathlib import Path, PurePath
from typing import Any, Literal

import pydantic

from hookline._sealed import read_yaml
from hookline.coders.coder import Coder
from hookline.coders.formats import foreign, gemma_scope, hub, transcoders
from hookline.coders.formats.files import layer_files, numbered, read_tensors
from hookline.coders.formats.transcoders import Place
from hookline.coders.formats.weights import REMEDY
from hookline.errors import InputError

CONFIG = "config.yaml"
LAYER, ENCODER, DECODER = "layer_{}.safetensors", "W_enc_{}.safetensors", "W_dec_{}.safetensors"
FILES = (*numbered(LAYER), *numbered(ENCODER), *numbered(DECODER))
NAMES = transcoders.NAMES | transcoders.SKIP | {"activation_function.threshold": "threshold"}
_USE_THERE = "Use it with circuit-tracer."


class Config(pydantic.BaseModel, protected_namespaces=()):
    model_name: str | None = None
    model_kind: Literal["transcoder_set", "cross_layer_transcoder"]
    feature_input_hook: str | None
    feature_output_hook: str | None
    activation: str | None = None
    k: pydantic.PositiveInt | None = None
    transcoders: list[str] | None = pydantic.Field(default=None, min_length=1)
    """Each layer's path or `hf://` address, in place of files beside the config."""
    n_layers: int | None = None
    """Only Hookline writes this. Without it, nothing shows that the last layers are missing."""

    def place(self, layers: range) -> Place:
        reads, writes = self.feature_input_hook, self.feature_output_hook
        return Place.of_hooks(self.model_name, reads or "", writes or "", layers)


def cross_layer_names(layer: int) -> foreign.Names:
    names = transcoders.NAMES | {"threshold": "threshold"}
    return {f"{theirs}_{layer}": ours for theirs, ours in names.items()}


def is_in(folder: Path) -> bool:
    """Many programs write a config.yaml, so its name alone does not settle this."""
    path = folder / CONFIG
    has_weights = any(next(folder.glob(pattern), None) for pattern in FILES)
    if path.is_file():
        return has_weights or b"model_kind" in path.read_bytes()
    return has_weights and _from_name(folder) is not None


def members(folder: Path) -> list[str]:
    """Patterns for the files that `read` needs beside the config."""
    if not is_in(folder) and (_from_name(folder) is None or (folder / CONFIG).exists()):
        return []
    listed = _config(folder).transcoders
    return list(FILES) if listed is None else [one for one in listed if not hub.is_address(one)]


def read(folder: Path, config: str = CONFIG) -> Coder | list[Coder]:
    theirs = _config(folder, config)
    is_cross_layer = theirs.model_kind == "cross_layer_transcoder"
    if theirs.transcoders is not None:
        paths = [_listed(entry, folder) for entry in theirs.transcoders]
    elif not is_cross_layer and theirs.n_layers is None and len(only := _per_layer(folder)) == 1:
        return read_layer(only[0])
    else:
        paths = layer_files(folder, ENCODER if is_cross_layer else LAYER, theirs.n_layers)
    if not is_cross_layer:
        return [_layer(path, layer, theirs) for layer, path in enumerate(paths)]
    if theirs.activation == "topk":
        raise foreign.unsupported(folder / config, "a cross-layer set with TopK", _USE_THERE)
    places = [theirs.place(range(layer, len(paths))) for layer in range(len(paths))]
    if theirs.transcoders is not None:
        return gemma_scope.read_cross_layer(paths, places)
    return [_cross_layer(path, layer, places[layer]) for layer, path in enumerate(paths)]


def is_layer(path: PurePath) -> bool:
    return any(map(path.match, numbered(LAYER)))


def read_layer(path: Path) -> Coder:
    """One file of a per-layer set."""
    return _layer(path, int(re.findall(r"\d+", path.name)[0]), _config(path.parent))


def _per_layer(folder: Path) -> list[Path]:
    return list(filter(is_layer, folder.iterdir()))


def _config(folder: Path, name: str = CONFIG) -> Config:
    known = None if (folder / name).exists() else _from_name(folder)
    return known or read_yaml(folder / name, Config, REMEDY)


def _from_name(folder: Path) -> Config | None:
    """The repositories of Qwen3 14B's transcoders lack the config that the other sizes' have."""
    if found := foreign.in_path(r"\bqwen3-([\d.]+)b-transcoders", folder):
        return Config(
            model_name=f"Qwen/Qwen3-{found[1]}B",
            model_kind="transcoder_set",
            feature_input_hook="mlp.hook_in",
            feature_output_hook="mlp.hook_out",
        )
    return None


def _listed(entry: str, folder: Path) -> Path:
    if hub.is_address(entry):
        return hub.download_address(entry)
    # circuit-tracer takes a relative path from the working directory.
    return folder / entry if (folder / entry).exists() or not Path(entry).exists() else Path(entry)


def _layer(path: Path, layer: int, theirs: Config) -> Coder:
    place = theirs.place(range(layer, layer + 1))
    if path.suffix == ".npz":
        return gemma_scope.transcoder(gemma_scope.arrays_in(path), path, place)
    tensors = read_tensors(path, REMEDY)
    if "w_enc" in tensors:
        return gemma_scope.transcoder(tensors, path, place)
    k: Any = tensors.pop("k").tolist() if "k" in tensors else None
    options: dict[str, Any] = {}
    if theirs.activation == "topk" or k is not None:
        if not (k := theirs.k or k):
            raise InputError(f"{path} is a TopK transcoder without its k. Add k to {CONFIG}.")
        options = {"architecture": "linear_topk", "k": k}
    elif theirs.activation == "relu":
        options = {"architecture": "relu"}
    elif theirs.activation and "activation_function.threshold" not in tensors:
        what = f"the activation {theirs.activation!r} with no thresholds"
        raise foreign.unsupported(path, what, f"Correct {CONFIG}: it knows relu and topk.")
    coder = transcoders.from_tensors(tensors, NAMES, ["W_dec"], path, place, **options)
    return _finished(coder, path, place)


def _cross_layer(path: Path, layer: int, place: Place) -> Coder:
    decoder = path.with_name(DECODER.format(layer))
    tensors = read_tensors(path, REMEDY) | read_tensors(decoder, REMEDY)
    names, count = cross_layer_names(layer), len(place.writes)
    coder = transcoders.from_tensors(tensors, names, [f"W_dec_{layer}"], path, place, count)
    return _finished(coder, path, place)


def _finished(coder: Coder, path: Path, place: Place) -> Coder:
    # circuit-tracer's JumpReLU has no ReLU, so a negative threshold lets negative values through.
    if coder.config.architecture == "jumprelu" and coder.state_dict()["threshold"].min() < 0:
        raise foreign.unsupported(path, "a JumpReLU with negative thresholds", _USE_THERE)
    coder.provenance = place.origin_of(path)
    return coder

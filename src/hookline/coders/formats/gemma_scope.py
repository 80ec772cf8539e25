"""Gemma Scope and Gemma Scope 2: JumpReLU SAEs that subtract no bias from their input."""

import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pydantic
import torch
from torch import Tensor

from hookline._sealed import read_json
from hookline.coders.coder import Coder
from hookline.coders.config import Provenance, SparseAutoencoderConfig
from hookline.coders.formats import foreign, saelens
from hookline.coders.formats.contents import Content, tensors_in
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.errors import DamagedFileError
from hookline.models.names import site_of_hook, site_of_module

WEIGHTS, WEIGHTS_2 = "params.npz", "params.safetensors"

_HOOKS = {
    **dict.fromkeys(["res", "resid_post"], "hook_resid_post"),
    **dict.fromkeys(["mlp", "mlp_out"], "hook_mlp_out"),
    **dict.fromkeys(["att", "attn_out"], "attn.hook_z"),
}
# The first release's files hold only arrays, and some of the second's have no config. So the
# model, site and layer are read from the path.
_RELEASE = r"gemma-scope-(\d+b)-(pt|it)-([a-z]+)(?:.*\b(?:layer_(\d+)|(embedding)/))?"
_RELEASE_2 = r"gemma-scope-2-(\d+[mb]-(?:pt|it))\b.*/(\w+?)(?:_all)?/layer_(\d+)_"
_DAMAGE = (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)


class _Config(pydantic.BaseModel, protected_namespaces=()):
    architecture: str = "jump_relu"
    type: str = "sae"
    model_name: str | None = None
    hf_hook_point_in: str | None = None
    hf_hook_point_out: str | None = None


def read(path: Path) -> Coder:
    found = foreign.in_path(_RELEASE, path)
    size, tuning, kind, layer, embedding = found.groups() if found else [None] * 5
    if kind == "transcoders":
        raise foreign.unsupported(path, "a transcoder", saelens.USE_THERE)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            tensors = {name: torch.from_numpy(arrays[name]) for name in arrays}
    except _DAMAGE as error:
        raise DamagedFileError(f"{path} is cut short or damaged ({error}). {REMEDY}") from error
    config, weights = _as_ours(tensors, path)
    model = size and f"google/gemma-2-{size}" + ("-it" if tuning == "it" else "")
    hook = f"blocks.{layer}.{_HOOKS[kind]}" if layer and kind in _HOOKS else None
    if embedding:
        # These were trained on the embedding's rows, which Gemma then multiplies by √width.
        foreign.fold_input_scale(weights, config.n_input_features**-0.5)
        hook = "blocks.0.hook_resid_pre"
    return assemble(config, weights, path, Provenance(model=model, site=site_of_hook(hook, model)))


def read_second(content: Content, path: Path) -> Coder:
    described = path.with_name(foreign.COMMON_CONFIG)
    theirs = read_json(described, _Config, REMEDY) if described.exists() else _Config()
    found = foreign.in_path(_RELEASE_2, path)
    variant, kind, layer = found.groups() if found else [None] * 3
    reads, writes = theirs.hf_hook_point_in, theirs.hf_hook_point_out
    if theirs.type != "sae" or kind == "transcoder" or writes not in (None, reads):
        raise foreign.unsupported(path, "a transcoder or a crosscoder", saelens.USE_THERE)
    if theirs.architecture != "jump_relu":
        what = f"the architecture {theirs.architecture!r}"
        raise foreign.unsupported(described, what, "Use it with the library that trained it.")
    config, weights = _as_ours(tensors_in(content), path)
    model = _gemma_3(theirs.model_name or variant)
    hook = f"blocks.{layer}.{_HOOKS[kind]}" if kind in _HOOKS else None
    site = site_of_module(reads, model) if reads else site_of_hook(hook, model)
    return assemble(config, weights, path, Provenance(model=model, site=site))


def _gemma_3(name: str | None) -> str | None:
    """The hub name for a spelling such as `gemma-v3-1b-pt`. The smallest base model has no -pt."""
    found = re.fullmatch(r"(?:(?:google/)?gemma-v?3-)?(\d+[mb]-(?:pt|it))", name or "")
    return f"google/gemma-3-{found[1]}".replace("270m-pt", "270m") if found else name


def _as_ours(
    tensors: Mapping[str, Tensor], path: Path
) -> tuple[SparseAutoencoderConfig, dict[str, Tensor]]:
    tensors = {re.sub("^w_", "W_", name): tensor for name, tensor in tensors.items()}
    sizes = foreign.matrix_shape(tensors, "W_enc", path)
    config = foreign.make_config(path, *sizes, architecture="jumprelu", subtract_bias=False)
    return config, foreign.as_ours(tensors, saelens.NAMES["jumprelu"], config, path)

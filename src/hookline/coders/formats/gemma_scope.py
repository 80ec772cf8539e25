"""Gemma Scope's `params.npz`: a JumpReLU that subtracts no bias from its input."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from hookline.coders.coder import Coder
from hookline.coders.config import Provenance
from hookline.coders.formats import foreign, saelens
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.errors import DamagedFileError
from hookline.models.names import site_of_hook

WEIGHTS = "params.npz"

_HOOKS = {"res": "hook_resid_post", "mlp": "hook_mlp_out", "att": "attn.hook_z"}
# The file holds only arrays, so the model, site and layer are read from its path.
_RELEASE = re.compile(r"gemma-scope-(\d+b)-(pt|it)-([a-z]+)(?:.*\blayer_(\d+))?")
_DAMAGE = (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)


def read(path: Path) -> Coder:
    provenance = _provenance(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            tensors = {re.sub("^w_", "W_", name): torch.from_numpy(arrays[name]) for name in arrays}
    except _DAMAGE as error:
        raise DamagedFileError(f"{path} is cut short or damaged ({error}). {REMEDY}") from error
    if "W_enc" not in tensors or tensors["W_enc"].ndim != 2:
        raise DamagedFileError(f"{path} lacks the matrix W_enc of a Gemma Scope SAE. {REMEDY}")
    sizes = tensors["W_enc"].shape
    config = foreign.make_config(path, *sizes, architecture="jumprelu", subtract_bias=False)
    weights = foreign.as_ours(tensors, saelens.NAMES["jumprelu"], config, path)
    return assemble(config, weights, path, provenance)


def _provenance(path: Path) -> Provenance:
    if not (found := _RELEASE.search(str(path.absolute()))):
        return Provenance()
    size, tuning, kind, layer = found.groups()
    if kind == "transcoders":
        raise foreign.unsupported(path, "a transcoder", "Use it with SAELens.")
    model = f"google/gemma-2-{size}" + ("-it" if tuning == "it" else "")
    hook = f"blocks.{layer}.{_HOOKS[kind]}" if layer and kind in _HOOKS else None
    return Provenance(model=model, site=site_of_hook(hook, model))

"""A state dict of the sparse_autoencoder library, from `torch.save` or safetensors."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from hookline._tensors import load_pickled
from hookline.coders.coder import BIAS_REPEATS, Coder
from hookline.coders.formats import foreign
from hookline.coders.formats.files import read_tensors
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.errors import DamagedFileError, InputError

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


def read(path: Path) -> Coder:
    weights = read_tensors(path, REMEDY) if path.suffix == ".safetensors" else _unpickle(path)
    # The library saves its tied bias again under two more names. They identify its state dicts, and
    # show any prefix that DataParallel or Lightning put before every name.
    repeat = next((name for name in weights if name.endswith(BIAS_REPEATS)), None)
    if repeat is None:
        # The other names prove nothing: other architectures, Hookline's included, have them too.
        raise InputError(
            f"{path} is not a state dict of the sparse_autoencoder library: it lacks "
            f"{BIAS_REPEATS[0]}, so its architecture is unknown. Give the folder that holds its "
            "config, or call load_state_dict on a SparseAutoencoder with the right config."
        )
    prefix = repeat.removesuffix(BIAS_REPEATS[0]).removesuffix(BIAS_REPEATS[1])
    weights = {
        name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)
    }
    for bias in [weights.pop(name) for name in BIAS_REPEATS if name in weights]:
        if not torch.equal(weights.setdefault("tied_bias", bias), bias):
            raise foreign.unsupported(
                path, "different biases before and after", "Use it with sparse_autoencoder."
            )
    if "encoder.weight" not in weights or weights["encoder.weight"].ndim not in (2, 3):
        raise DamagedFileError(f"{path} lacks the matrix encoder.weight. {REMEDY}")
    config = foreign.make_config(path, *reversed(weights["encoder.weight"].shape))
    return assemble(config, weights, path)


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = load_pickled(path)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects, which could run code when loaded. "
            "Save only the tensors, with torch.save(sae.state_dict(), path)."
        ) from error
    except Exception as error:  # What a damaged pickle raises depends on where it breaks.
        raise DamagedFileError(f"{path} is cut short or damaged ({error}). {REMEDY}") from error
    if isinstance(content, Mapping):
        content = content.get("state_dict", content)
    items = content.items() if isinstance(content, Mapping) else ()
    return {str(name): value.detach() for name, value in items if isinstance(value, Tensor)}

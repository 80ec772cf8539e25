"""The sparse_autoencoder library's files: a config with its state dict, or a state dict alone."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import pydantic
import torch
from torch import Tensor

from hookline._console import first_line
from hookline._files import atomic_path, writing
from hookline._tensors import load_pickled, pickles_are_safe
from hookline.coders.coder import BIAS_REPEATS, Coder, without_repeats
from hookline.coders.config import Provenance, SparseAutoencoderConfig
from hookline.coders.formats import foreign
from hookline.coders.formats.files import read_tensors
from hookline.coders.formats.weights import REMEDY, assemble, check_finite
from hookline.errors import DamagedFileError, HooklineError, InputError
from hookline.store.trees import digest

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
WRITTEN_SUFFIXES = (".pt", ".pth")


class SparseAutoencoderState(pydantic.BaseModel, arbitrary_types_allowed=True):
    """What a `.pt` file from `save` holds. The tied bias is in `state_dict` once."""

    config: SparseAutoencoderConfig
    state_dict: dict[str, Tensor]

    @pydantic.field_validator("state_dict")
    @classmethod
    def _tied(cls, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return without_repeats(weights)


class _Fields:
    """Stands in for a pickled pydantic model, so that none of its own code is needed or run."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.fields = state["__dict__"]


_STAND_INS = {
    f"sparse_autoencoder.autoencoder.model.SparseAutoencoder{name}": _Fields
    for name in ("State", "Config")
}


def write(sae: Coder, path: Path) -> None:
    """Plain containers, which the library itself loads. Like its `save`, this replaces an SAE."""
    check_finite(sae)
    if path.exists() and not _is_state(path):
        raise InputError(
            f"{path} exists and is not a saved SAE, so it was left as it is. Choose another name."
        )
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in sae.state_dict().items()}
    content: dict[str, Any] = {
        "config": sae.config.model_dump(),
        "state_dict": dict(weights),
        "provenance": sae.provenance.model_dump(),
        "checksum": f"{digest(weights):016x}",
    }
    # The library would take any SAE for its own kind. It refuses those that lack these names.
    if sae.config.architecture == "relu" and sae.config.subtract_bias:
        content["state_dict"] |= dict.fromkeys(BIAS_REPEATS, weights["tied_bias"])
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    # Through a Python file, which reports a full disk as an OSError.
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        torch.save(content, file)


def _is_state(path: Path) -> bool:
    if not pickles_are_safe():
        load_pickled(path)  # This says why the file cannot be looked at.
    try:
        return _has_config(_unpickle(path, path))
    except HooklineError:
        return False


def _has_config(content: Mapping[str, Any]) -> bool:
    config = content.get("config")
    return isinstance(config, Mapping) and "n_learned_features" in config


def read(source: Path | BinaryIO) -> Coder:
    path = source if isinstance(source, Path) else Path(str(getattr(source, "name", "The file")))
    if path is source and path.suffix == ".safetensors":
        return _from_weights(read_tensors(path, REMEDY), path)
    content = _unpickle(source, path)
    found = content.get("state_dict", content)
    items = found.items() if isinstance(found, Mapping) else ()
    weights = {str(name): value.detach() for name, value in items if isinstance(value, Tensor)}
    if not (_has_config(content) and "checksum" in content):
        return _from_weights(weights, path)
    try:
        state = SparseAutoencoderState(config=content["config"], state_dict=weights)
        provenance = Provenance.model_validate(content.get("provenance"))
    except ValueError as error:
        raise DamagedFileError(f"{path} is inconsistent ({first_line(error)}). {REMEDY}") from error
    if content["checksum"] != f"{digest(state.state_dict):016x}":
        raise DamagedFileError(f"{path} does not match its checksum. {REMEDY}")
    return assemble(state.config, state.state_dict, path, provenance)


def _from_weights(weights: dict[str, Tensor], path: Path) -> Coder:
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
    try:
        weights = without_repeats(weights)
    except InputError:
        raise foreign.unsupported(
            path, "different biases before and after", "Use it with sparse_autoencoder."
        ) from None
    if "encoder.weight" not in weights or weights["encoder.weight"].ndim not in (2, 3):
        raise DamagedFileError(f"{path} lacks the matrix encoder.weight. {REMEDY}")
    config = foreign.make_config(path, *reversed(weights["encoder.weight"].shape))
    return assemble(config, weights, path)


def _unpickle(source: Path | BinaryIO, path: Path) -> Mapping[str, Any]:
    try:
        content = load_pickled(source, stand_ins=_STAND_INS)
        if isinstance(content, _Fields):
            content = content.fields | {"config": content.fields["config"].fields}
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects, which could run code when loaded. "
            "Save only the tensors, with torch.save(sae.state_dict(), path)."
        ) from error
    except Exception as error:  # What a damaged pickle raises depends on where it breaks.
        raise DamagedFileError(f"{path} is cut short or damaged ({error}). {REMEDY}") from error
    return content if isinstance(content, Mapping) else {}

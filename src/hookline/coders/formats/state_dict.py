"""The sparse_autoencoder library's files: a config with its state dict, or a state dict alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import torch
from torch import Tensor

from hookline._console import first_few, first_line
from hookline._files import atomic_path, writing
from hookline._tensors import load_pickled, pickles_are_safe
from hookline.coders.coder import BIAS_REPEATS, Coder, without_repeats
from hookline.coders.config import Provenance, SparseAutoencoderConfig
from hookline.coders.formats import foreign
from hookline.coders.formats.contents import Content, read_content, tensors_in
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
    if sae.labels:
        content["labels"] = dict(sae.labels)
    # The library would take any SAE for its own kind. It refuses those that lack these names.
    if sae.config.architecture == "relu" and sae.config.subtract_bias and not sae.config.normalise:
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
        return _has_config(read_content(path))
    except HooklineError:
        return False


def _has_config(content: Content) -> bool:
    config = content.get("config")
    return isinstance(config, Mapping) and "n_learned_features" in config


def recognises(content: Content) -> bool:
    names = tensors_in(content.get("state_dict", content))
    return _has_config(content) or any(name.endswith(BIAS_REPEATS) for name in names)


def parse(content: Content, path: Path) -> Coder:
    weights = tensors_in(content.get("state_dict", content))
    if not (_has_config(content) and "checksum" in content):
        return _from_weights(weights, path)
    try:
        state = SparseAutoencoderState(config=content["config"], state_dict=weights)
        provenance = Provenance.model_validate(content.get("provenance"))
    except ValueError as error:
        raise DamagedFileError(f"{path} is inconsistent ({first_line(error)}). {REMEDY}") from error
    if content["checksum"] != f"{digest(state.state_dict):016x}":
        raise DamagedFileError(f"{path} does not match its checksum. {REMEDY}")
    sae = assemble(state.config, state.state_dict, path, provenance)
    sae.labels = content.get("labels", {})
    return sae


def _from_weights(weights: dict[str, Tensor], path: Path) -> Coder:
    # The library saves its tied bias again under two more names. They identify its state dicts, and
    # show any prefix that DataParallel or Lightning put before every name.
    repeat = next((name for name in weights if name.endswith(BIAS_REPEATS)), None)
    if repeat is None:
        # The other names prove nothing: other architectures, Hookline's included, have them too.
        raise InputError(
            f"{path} has no config, and its tensors ({first_few(weights, 6, str) or 'none'}) are "
            "not named as in any published SAE, so its architecture is unknown. Give the folder "
            "that holds its config, or call load_state_dict on a SparseAutoencoder with the right "
            "config."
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

"""The files of dictionary_learning, in which SAEBench's SAEs are published."""

from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
import torch

from hookline._sealed import read_json
from hookline.coders.coder import Coder
from hookline.coders.config import Provenance
from hookline.coders.formats import foreign, saelens
from hookline.coders.formats.contents import Content, tensors_in
from hookline.coders.formats.foreign import COMMON_CONFIG, LINEAR
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.errors import DamagedFileError, InputError
from hookline.models.names import hub_model, site_of_hook

WEIGHTS = "ae.pt"
CHECKPOINTS = "checkpoints/ae_*.pt"
_USE_THERE = "Use it with dictionary_learning."


class _Kind(NamedTuple):
    architecture: str
    names: foreign.Names
    subtract_bias: bool = True


_GATED = {
    "encoder.weight": "encoder.weight",
    "decoder.weight": "decoder.weight",
    "decoder_bias": "tied_bias",
    "gate_bias": "encoder.bias",
    "mag_bias": "magnitude_bias",
    "r_mag": "magnitude_log_scale",
}
_KINDS = {
    "AutoEncoder": _Kind("relu", LINEAR | {"bias": "tied_bias"}),
    "AutoEncoderNew": _Kind("relu", LINEAR | {"decoder.bias": "tied_bias"}, False),
    "AutoEncoderTopK": _Kind("topk", LINEAR | {"b_dec": "tied_bias"}),
    "BatchTopKSAE": _Kind("batchtopk", LINEAR | {"b_dec": "tied_bias"}),
    "MatryoshkaBatchTopKSAE": _Kind("batchtopk", saelens.NAMES["standard"]),
    "JumpReluAutoEncoder": _Kind("jumprelu", saelens.NAMES["jumprelu"], False),
    "GatedAutoEncoder": _Kind("gated", _GATED),
}


class _Trainer(pydantic.BaseModel):
    dict_class: str
    activation_dim: int
    dict_size: int
    k: int | None = None
    layer: int | str | None = None
    lm_name: str | None = None
    submodule_name: str | None = None


class _Buffer(pydantic.BaseModel):
    io: str = "out"


class _Config(pydantic.BaseModel):
    trainer: _Trainer
    buffer: _Buffer = _Buffer()


def config_of(path: Path) -> Path | None:
    """The config of these weights, if they lie as the library leaves them."""
    path = path.absolute()
    config = (path.parent if path.match(CHECKPOINTS) else path).with_name(COMMON_CONFIG)
    is_named_so = path.name == WEIGHTS or path.match(CHECKPOINTS)
    return config if is_named_so and config.exists() else None


def read(content: Content, path: Path, described: Path) -> Coder:
    theirs = read_json(described, _Config, REMEDY)
    trainer = theirs.trainer
    if trainer.dict_class not in _KINDS:
        raise foreign.unsupported(described, f"the class {trainer.dict_class!r}", _USE_THERE)
    if theirs.buffer.io not in ("in", "out"):
        raise foreign.unsupported(described, "a transcoder", _USE_THERE)
    if "norm_factor" in content:
        raise InputError(
            f"{path} is the backup of an unfinished run, whose weights are for scaled rows. "
            "Finish the run, or load a file from its checkpoints folder."
        )
    kind, tensors = _KINDS[trainer.dict_class], tensors_in(content)
    sparsity: dict[str, Any] = {}
    if kind.architecture.endswith("topk"):
        k, groups, threshold = (_plain(tensors, n) for n in ("k", "group_sizes", "threshold"))
        prefixes = list(accumulate(groups))[:-1] if isinstance(groups, list) else ()
        sparsity = {"k": k or trainer.k, "prefixes": prefixes}
    config = foreign.make_config(
        described,
        trainer.activation_dim,
        trainer.dict_size,
        architecture=kind.architecture,
        subtract_bias=kind.subtract_bias,
        **sparsity,
    )
    weights = foreign.as_ours(tensors, kind.names, config, path)
    if kind.architecture == "batchtopk":
        weights["threshold"] = torch.full((trainer.dict_size,), _checked(threshold, path))
    return assemble(config, weights, path, _provenance(theirs, path))


def _plain(tensors: dict[str, torch.Tensor], name: str) -> Any:
    """Take out a setting that the library keeps among its weights."""
    return tensors.pop(name).tolist() if name in tensors else None


def _checked(threshold: Any, path: Path) -> float:
    if not isinstance(threshold, float):
        raise DamagedFileError(f"{path} lacks BatchTopK's one threshold. {REMEDY}")
    if threshold < 0:
        raise InputError(
            f"{path} was saved before its BatchTopK threshold was set, so every positive latent "
            "would fire. Load a later checkpoint."
        )
    return threshold


def _provenance(theirs: _Config, path: Path) -> Provenance:
    trainer = theirs.trainer
    model = hub_model(trainer.lm_name)
    # The library hooks any module, and records only a name of the user's choosing.
    name = trainer.submodule_name
    is_residual = "resid_post" in name if name else foreign.in_path("resid_post", path)
    is_block = is_residual and theirs.buffer.io == "out"
    hook = f"blocks.{trainer.layer}.hook_resid_post" if is_block else None
    return Provenance(model=model, site=site_of_hook(hook, model))

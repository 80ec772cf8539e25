"""Reading and writing the files of SAELens 6, and reading those of earlier versions."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import pydantic
from torch import Tensor

from hookline._sealed import read_json
from hookline.coders.coder import Coder
from hookline.coders.config import Provenance, SparseAutoencoderConfig
from hookline.coders.formats import foreign
from hookline.coders.formats.files import read_tensors
from hookline.coders.formats.foreign import CONFIG, unsupported
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.errors import DamagedFileError, HooklineWarning, InputError
from hookline.models.names import hub_model, site_of_hook

WEIGHTS = "sae_weights.safetensors"
SCALER = "activation_scaler.json"

_SHARED = {"W_enc": "encoder.weight", "W_dec": "decoder.weight", "b_dec": "tied_bias"}
_PLAIN = {**_SHARED, "b_enc": "encoder.bias"}
_GATES = {"b_gate": "encoder.bias", "b_mag": "magnitude_bias", "r_mag": "magnitude_log_scale"}
NAMES = {
    "standard": _PLAIN,
    "topk": _PLAIN,
    "jumprelu": {**_PLAIN, "threshold": "threshold"},
    "gated": {**_SHARED, **_GATES},
}
_USE_THERE = "Use it with SAELens."


class _Metadata(pydantic.BaseModel, protected_namespaces=()):
    sae_lens_version: str | None = None
    model_name: str | None = None
    hook_name: str | None = None
    hook_point: str | None = None
    hf_hook_name: str | None = None
    hook_head_index: int | None = None
    model_from_pretrained_kwargs: dict[str, Any] | None = None


class _Config(_Metadata):
    """cfg.json. It extends `_Metadata` because before version 6 those keys were top-level."""

    d_in: int
    d_sae: int
    architecture: str = "standard"
    k: int | None = None
    apply_b_dec_to_input: bool = True
    rescale_acts_by_decoder_norm: bool = False
    normalize_activations: str | bool | None = None
    activation_fn_str: str | None = None
    activation_fn: str | None = None
    activation_fn_kwargs: dict[str, Any] | None = None
    metadata: _Metadata | None = None


class _Scaler(pydantic.BaseModel):
    scaling_factor: Annotated[float, pydantic.Field(gt=0)] | None = None


def read(folder: Path) -> Coder:
    path = folder / WEIGHTS
    theirs = read_json(folder / CONFIG, _Config, REMEDY)
    architecture = _architecture(theirs, folder / CONFIG)
    scale = _input_scale(theirs, folder)
    config = _config(theirs, architecture, folder / CONFIG)
    tensors = read_tensors(path, REMEDY)
    tuning = tensors.pop("scaling_factor", tensors.pop("finetuning_scaling_factor", None))
    weights = foreign.as_ours(tensors, NAMES[architecture], config, path)
    if tuning is not None:
        if tuning.shape != (theirs.d_sae,):
            raise DamagedFileError(f"{path} has a scaling_factor of the wrong shape. {REMEDY}")
        weights["decoder.weight"] *= tuning
    if architecture == "topk" and theirs.rescale_acts_by_decoder_norm:
        _fold_decoder_norms(weights)
    if scale != 1:
        weights["encoder.weight"] *= scale
        weights["decoder.weight"] /= scale
        weights["tied_bias"] /= scale
    provenance = foreign.written_provenance(path) or _provenance(theirs.metadata or theirs, folder)
    return assemble(config, weights, path, provenance)


def _architecture(theirs: _Config, path: Path) -> str:
    name, function = theirs.architecture, theirs.activation_fn_str or theirs.activation_fn
    if name not in NAMES:
        checkpoint = "Save it with SAELens's save_inference_model, and load that."
        remedy = checkpoint if name.endswith("batchtopk") else _USE_THERE
        raise unsupported(path, f"the architecture {name!r}", remedy)
    if function == "topk" and name in ("standard", "topk"):
        return "topk"
    if function not in (None, "relu"):
        raise unsupported(path, f"a {name} SAE with the activation {function!r}", _USE_THERE)
    return name


def _config(theirs: _Config, architecture: str, path: Path) -> SparseAutoencoderConfig:
    options = theirs.activation_fn_kwargs or {}
    k = options.get("k", theirs.k) if architecture == "topk" else None
    if options.get("signed"):
        raise unsupported(path, "a signed TopK", _USE_THERE)
    if architecture == "topk" and k is None:
        raise DamagedFileError(f'{path} describes a TopK SAE without its k. Add "k" to the file.')
    return foreign.make_config(
        path,
        theirs.d_in,
        theirs.d_sae,
        architecture="relu" if architecture == "standard" else architecture,
        k=k,
        subtract_bias=theirs.apply_b_dec_to_input,
    )


def _input_scale(theirs: _Config, folder: Path) -> float:
    """The constant that inputs were multiplied by in training.

    A constant can be folded into the weights. A scale for each row cannot, and is refused.
    """
    how = theirs.normalize_activations
    if how in (None, False, "none"):
        return 1
    if how not in (True, "expected_average_only_in"):
        raise unsupported(folder / CONFIG, f"normalize_activations={how!r}", _USE_THERE)
    if (folder / SCALER).exists() and (
        scale := read_json(folder / SCALER, _Scaler, REMEDY).scaling_factor
    ):
        return scale
    raise InputError(
        f"{folder / CONFIG} has normalize_activations={how!r}, but the folder does not say what "
        "the inputs were scaled by. Load it with SAELens's from_pretrained, or call its "
        "fold_activation_norm_scaling_factor, and save it again."
    )


def _fold_decoder_norms(weights: dict[str, Tensor]) -> None:
    norms = weights["decoder.weight"].norm(dim=0)
    weights["encoder.weight"] *= norms[:, None]
    weights["encoder.bias"] *= norms
    weights["decoder.weight"] /= norms.masked_fill(norms == 0, 1)


def _provenance(metadata: _Metadata, folder: Path) -> Provenance:
    if (metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights"):
        warnings.warn(
            f"{folder} was trained with TransformerLens's center_writing_weights. Subtract each "
            "row's own mean from a Hugging Face model's activations before encoding them.",
            HooklineWarning,
            stacklevel=2,
        )
    model = hub_model(metadata.model_name)
    site = metadata.hf_hook_name or site_of_hook(metadata.hook_name or metadata.hook_point, model)
    return Provenance(
        model=model,
        site=site.removesuffix(".output") if site and metadata.hook_head_index is None else None,
    )


def write(sae: Coder, folder: Path) -> None:
    config, origin = sae.config, sae.provenance
    # At inference a BatchTopK SAE is a JumpReLU, and SAELens saves its own as that too.
    renamed = {"relu": "standard", "batchtopk": "jumprelu"}
    architecture = renamed.get(config.architecture, config.architecture)
    if architecture not in NAMES:
        raise InputError(
            f"SAELens has no architecture like {architecture!r}. Save it in the hookline format."
        )
    theirs = {
        "d_in": config.n_input_features,
        "d_sae": config.n_learned_features,
        "dtype": str(sae.tied_bias.dtype).removeprefix("torch."),
        "device": "cpu",
        "architecture": architecture,
        **({"k": config.k} if architecture == "topk" else {}),
        "apply_b_dec_to_input": config.subtract_bias,
        "normalize_activations": "none",
        "metadata": {
            "sae_lens_version": "6.0.0",
            "sae_lens_training_version": None,
            "model_name": origin.model,
            # With this class SAELens hooks Hugging Face's modules by their paths, as we do.
            "model_class_name": "AutoModelForCausalLM",
            "hook_name": origin.site,
            "hf_hook_name": origin.site,
        },
    }
    tensors = foreign.as_theirs(sae, NAMES[architecture], "SAELens")
    foreign.write_pair(folder / WEIGHTS, tensors, theirs, origin)

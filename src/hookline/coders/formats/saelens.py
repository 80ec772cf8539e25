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
from hookline.coders.normalising import Normalise
from hookline.errors import DamagedFileError, HooklineWarning, InputError
from hookline.models.names import (
    can_be_centred,
    hook_of_site,
    hub_model,
    lens_model,
    site_of_hook,
    site_of_module,
)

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
USE_THERE = "Use it with SAELens."

_BY_ROW: dict[Any, Normalise] = {"constant_norm_rescale": "rescale", "layer_norm": "standardise"}
# These repositories' files leave out how their rows were normalised. SAELens's registry has it.
_CORRECTIONS: dict[str, Normalise] = {
    "GPT2-Small-SAEs-Reformatted": "centre",
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8": "centre",
    "gpt2-small-mlp-out-saes": "centre",
    "Mistral-7B-Residual-Stream-SAEs": "rescale",
}


class UnknownCentringWarning(HooklineWarning):
    """The files do not settle whether the SAE expects centred rows."""


class _Metadata(pydantic.BaseModel, protected_namespaces=()):
    sae_lens_version: str | None = None
    model_name: str | None = None
    hook_name: str | None = None
    hook_point: str | None = None
    hf_hook_name: str | None = None
    hook_head_index: int | None = None
    model_from_pretrained_kwargs: dict[str, Any] | None = None

    @property
    def hook(self) -> str | None:
        return self.hook_name or self.hook_point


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
    tensors = read_tensors(path, REMEDY)
    config = _config(theirs, architecture, _normalise(theirs, folder), folder / CONFIG)
    tuning = tensors.pop("scaling_factor", tensors.pop("finetuning_scaling_factor", None))
    weights = foreign.as_ours(tensors, NAMES[architecture], config, path)
    if tuning is not None:
        if tuning.shape != (theirs.d_sae,):
            raise DamagedFileError(f"{path} has a scaling_factor of the wrong shape. {REMEDY}")
        weights["decoder.weight"] *= tuning
    if architecture == "topk" and theirs.rescale_acts_by_decoder_norm:
        _fold_decoder_norms(weights)
    if scale != 1:
        foreign.fold_input_scale(weights, scale)
    provenance = foreign.written_provenance(path) or _provenance(theirs.metadata or theirs)
    return assemble(config, weights, path, provenance)


def _architecture(theirs: _Config, path: Path) -> str:
    name, function = theirs.architecture, theirs.activation_fn_str or theirs.activation_fn
    if name not in NAMES:
        checkpoint = "Save it with SAELens's save_inference_model, and load that."
        remedy = checkpoint if name.endswith("batchtopk") else USE_THERE
        raise unsupported(path, f"the architecture {name!r}", remedy)
    if function == "topk" and name in ("standard", "topk"):
        return "topk"
    if function not in (None, "relu"):
        raise unsupported(path, f"a {name} SAE with the activation {function!r}", USE_THERE)
    return name


def _config(
    theirs: _Config, architecture: str, normalise: Normalise | None, path: Path
) -> SparseAutoencoderConfig:
    options = theirs.activation_fn_kwargs or {}
    k = options.get("k", theirs.k) if architecture == "topk" else None
    if options.get("signed"):
        raise unsupported(path, "a signed TopK", USE_THERE)
    if architecture == "topk" and k is None:
        raise DamagedFileError(f'{path} describes a TopK SAE without its k. Add "k" to the file.')
    return foreign.make_config(
        path,
        theirs.d_in,
        theirs.d_sae,
        architecture="relu" if architecture == "standard" else architecture,
        k=k,
        subtract_bias=theirs.apply_b_dec_to_input,
        normalise=normalise,
    )


def _normalise(theirs: _Config, folder: Path) -> Normalise | None:
    """What was done to each row in training, by SAELens or by TransformerLens before it."""
    metadata, by_row = theirs.metadata or theirs, _BY_ROW.get(theirs.normalize_activations)
    asked = (metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights")
    if not (by_row or foreign.written_provenance(folder / WEIGHTS)):
        for repository, how in _CORRECTIONS.items():
            is_settled = how == "centre" and asked is not None
            if not is_settled and foreign.in_path(rf"\b{repository}/", folder / WEIGHTS):
                return how
    possible = can_be_centred(metadata.hook, hub_model(metadata.model_name))
    if by_row == "standardise" or possible is False:
        return by_row
    if asked and by_row:
        raise unsupported(folder / CONFIG, "rows that were centred and then rescaled", USE_THERE)
    if asked and possible:
        return "centre"
    if asked or (possible and asked is None and theirs.metadata is None):
        warnings.warn(
            f"{folder} may have been trained on centred rows, which TransformerLens's "
            "center_writing_weights gives in a model with LayerNorm. Its files do not settle that. "
            'Load it with normalise="centre" or "none" (hookline convert --normalise), and keep '
            "the one whose FVU is lower.",
            UnknownCentringWarning,
            stacklevel=2,
        )
    return by_row


def _input_scale(theirs: _Config, folder: Path) -> float:
    """The constant that inputs were multiplied by in training."""
    how = theirs.normalize_activations
    if how in (None, False, "none", *_BY_ROW):
        return 1
    if how not in (True, "expected_average_only_in"):
        raise unsupported(folder / CONFIG, f"normalize_activations={how!r}", USE_THERE)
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


def _provenance(metadata: _Metadata) -> Provenance:
    model, module = hub_model(metadata.model_name), metadata.hf_hook_name
    site = site_of_module(module, model) if module else site_of_hook(metadata.hook, model)
    return Provenance(model=model, site=site if metadata.hook_head_index is None else None)


def write(sae: Coder, folder: Path) -> None:
    config, origin = sae.config, sae.provenance
    # At inference a BatchTopK SAE is a JumpReLU, and SAELens saves its own as that too.
    renamed = {"relu": "standard", "batchtopk": "jumprelu"}
    architecture = renamed.get(config.architecture, config.architecture)
    if architecture not in NAMES:
        raise InputError(
            f"SAELens has no architecture like {architecture!r}. Save it in the hookline format."
        )
    hook = hook_of_site(origin.site, origin.model)
    if config.normalise == "centre" and not can_be_centred(hook, origin.model):
        raise InputError(
            "This SAE centres each row, which SAELens's files can say only of the residual stream "
            "of GPT-2 or Pythia, and of what is added to it. Save it in the hookline format."
        )
    by_row = next((name for name, how in _BY_ROW.items() if how == config.normalise), "none")
    theirs = {
        "d_in": config.n_input_features,
        "d_sae": config.n_learned_features,
        "dtype": str(sae.tied_bias.dtype).removeprefix("torch."),
        "device": "cpu",
        "architecture": architecture,
        **({"k": config.k} if architecture == "topk" else {}),
        "apply_b_dec_to_input": config.subtract_bias,
        "normalize_activations": by_row,
        "reshape_activations": "hook_z" if hook and hook.endswith("hook_z") else "none",
        "metadata": {
            "sae_lens_version": "6.0.0",
            "sae_lens_training_version": None,
            "model_name": lens_model(origin.model) if hook else origin.model,
            # With the second class SAELens hooks Hugging Face's modules by their paths, as we do.
            "model_class_name": "TransformerBridge" if hook else "AutoModelForCausalLM",
            "model_from_pretrained_kwargs": (
                {"center_writing_weights": True} if config.normalise == "centre" else {}
            ),
            "hook_name": hook or origin.site,
            "hf_hook_name": origin.site,
        },
    }
    tensors = foreign.as_theirs(sae, NAMES[architecture], "SAELens")
    foreign.write_pair(folder / WEIGHTS, tensors, theirs, origin)

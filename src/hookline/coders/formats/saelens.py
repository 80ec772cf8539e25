"""Reading the files of SAELens, from before version 6 too."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import pydantic
from torch import Tensor

from hookline._sealed import read_json
from hookline.coders.coder import Coder
from hookline.coders.config import CoderConfig, Provenance
from hookline.coders.formats import foreign, transcoders
from hookline.coders.formats.files import read_tensors
from hookline.coders.formats.foreign import CONFIG, unsupported
from hookline.coders.formats.transcoders import Place
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.coders.normalising import Normalise
from hookline.errors import DamagedFileError, HooklineWarning, InputError
from hookline.models.names import (
    BEFORE_GAIN,
    can_be_centred,
    hub_model,
    mlp_input_of_hook,
    mlp_input_of_module,
    site_of_hook,
    site_of_module,
)

WEIGHTS = "sae_weights.safetensors"
SCALER = "activation_scaler.json"

_SHARED = {"W_enc": "encoder.weight", "W_dec": "decoder.weight", "b_dec": "tied_bias"}
_PLAIN = transcoders.NAMES
_GATES = {"b_gate": "encoder.bias", "b_mag": "magnitude_bias", "r_mag": "magnitude_log_scale"}
NAMES = {
    "standard": _PLAIN,
    "topk": _PLAIN,
    "jumprelu": {**_PLAIN, "threshold": "threshold"},
    "gated": {**_SHARED, **_GATES},
}
TRANSCODERS = {
    f"{prefix}{'skip_' * skip}transcoder": (architecture, skip)
    for architecture, prefix in {"standard": "", "topk": "topk_", "jumprelu": "jumprelu_"}.items()
    for skip in (False, True)
}
"""A transcoder's architecture -> that of the SAE with its rule, and whether it has a skip."""
USE_THERE = "Use it with SAELens."

BY_ROW: dict[Any, Normalise] = {"constant_norm_rescale": "rescale", "layer_norm": "standardise"}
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
    hook_name_out: str | None = None
    hf_hook_name_out: str | None = None
    hook_head_index: int | None = None
    model_from_pretrained_kwargs: dict[str, Any] | None = None

    @property
    def hook(self) -> str | None:
        return self.hook_name or self.hook_point


class _Config(_Metadata):
    """cfg.json. It extends `_Metadata` because before version 6 those keys were top-level."""

    d_in: int
    d_sae: int
    d_out: int | None = None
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
    if not (folder / CONFIG).exists() and foreign.in_path("Llama-Scope-R1-Distill", folder):
        raise unsupported(folder, "an SAE whose input scale only SAELens's registry has", USE_THERE)
    theirs = read_json(folder / CONFIG, _Config, REMEDY)
    architecture = _architecture(theirs, folder / CONFIG)
    tensors = read_tensors(path, REMEDY)
    if theirs.architecture in TRANSCODERS:
        place, scale = _place(theirs, folder / CONFIG), 1.0
        origin, skip = place.origin_of(path), TRANSCODERS[theirs.architecture][1]
        options = {"n_output_features": theirs.d_out, "skip": skip, **place.options}
    else:
        origin = foreign.written_provenance(path) or _provenance(theirs.metadata or theirs)
        scale, normalise = _input_scale(theirs, folder), _normalise(theirs, folder)
        options = {"subtract_bias": theirs.apply_b_dec_to_input, "normalise": normalise}
    config = _config(theirs, architecture, folder / CONFIG, **options)
    tuning = tensors.pop("scaling_factor", tensors.pop("finetuning_scaling_factor", None))
    weights = foreign.as_ours(tensors, names_of(architecture, config), config, path)
    if tuning is not None:
        if tuning.shape != (theirs.d_sae,):
            raise DamagedFileError(f"{path} has a scaling_factor of the wrong shape. {REMEDY}")
        weights["decoder.weight"] *= tuning
    if architecture == "topk" and theirs.rescale_acts_by_decoder_norm:
        _fold_decoder_norms(weights)
    if scale != 1:
        foreign.fold_input_scale(weights, scale)
    return assemble(config, weights, path, origin)


def names_of(architecture: str, config: CoderConfig) -> foreign.Names:
    return NAMES[architecture] | transcoders.SKIP if config.has_skip else NAMES[architecture]


def _architecture(theirs: _Config, path: Path) -> str:
    name = TRANSCODERS.get(theirs.architecture, (theirs.architecture, False))[0]
    function = theirs.activation_fn_str or theirs.activation_fn
    if name not in NAMES:
        checkpoint = "Save it with SAELens's save_inference_model, and load that."
        remedy = checkpoint if name.endswith("batchtopk") else USE_THERE
        raise unsupported(path, f"the architecture {name!r}", remedy)
    if function == "topk" and name in ("standard", "topk"):
        return "topk"
    if function not in (None, "relu"):
        raise unsupported(path, f"a {name} coder with the activation {function!r}", USE_THERE)
    return name


def _config(theirs: _Config, architecture: str, path: Path, **fields: Any) -> CoderConfig:
    options = theirs.activation_fn_kwargs or {}
    k = options.get("k", theirs.k) if architecture == "topk" else None
    if options.get("signed"):
        raise unsupported(path, "a signed TopK", USE_THERE)
    if architecture == "topk" and k is None:
        raise DamagedFileError(f'{path} describes a TopK coder without its k. Add "k" to the file.')
    return foreign.make_config(
        path,
        theirs.d_in,
        theirs.d_sae,
        architecture="relu" if architecture == "standard" else architecture,
        k=k,
        **fields,
    )


def _normalise(theirs: _Config, folder: Path) -> Normalise | None:
    """What was done to each row in training, by SAELens or by TransformerLens before it."""
    metadata, by_row = theirs.metadata or theirs, BY_ROW.get(theirs.normalize_activations)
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
    if how in (None, False, "none", *BY_ROW):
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


def _place(theirs: _Config, path: Path) -> Place:
    """A transcoder's sites. SAELens undoes no normalisation on its output, so none is taken."""
    metadata = theirs.metadata or theirs
    model, loaded_with = hub_model(metadata.model_name), metadata.model_from_pretrained_kwargs or {}
    hooks = [metadata.hook, metadata.hook_name_out]
    refused = {
        "apply_b_dec_to_input": theirs.apply_b_dec_to_input,
        "normalize_activations": theirs.normalize_activations not in (None, False, "none"),
        "center_writing_weights": loaded_with.get("center_writing_weights")
        and any(can_be_centred(hook, model) is not False for hook in hooks),
    }
    if found := [option for option, is_set in refused.items() if is_set]:
        raise unsupported(path, f"a transcoder with {' and '.join(found)}", USE_THERE)
    if metadata.hook and loaded_with.get("fold_ln"):
        # The norm's gain has then moved into the MLP.
        hooks[0] = metadata.hook.replace("mlp.hook_in", BEFORE_GAIN)
    reads, writes = metadata.hf_hook_name, metadata.hf_hook_name_out
    # Some releases name the wrong hook for Gemma Scope 2's input, so a module's path comes first.
    return Place(
        model,
        mlp_input_of_module(reads, model) if reads else mlp_input_of_hook(hooks[0], model),
        (site_of_module(writes, model) if writes else site_of_hook(hooks[1], model),),
        hooks[0],
    )

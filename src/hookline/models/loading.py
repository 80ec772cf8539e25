"""`load_model`: choose a checkpoint's class, and refuse one whose weights are incomplete."""

import inspect
from typing import Any

import torch

from hookline._arguments import as_list
from hookline._files import PathLike
from hookline._tensors import pickles_are_safe
from hookline.errors import InputError
from hookline.models.hub import Checkpoint, locate
from hookline.models.inputs import Kind
from hookline.models.loaded import LoadedModel
from hookline.parallel import choose_device, explain_out_of_memory
from hookline.store.codecs import DTypeLike, dtype_name

_KINDS: dict[str, Kind] = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_features": "audio",
    "input_values": "audio",
}
# Checkpoints often lack these weights. Only training uses them, so they may be missing.
_UNUSED_WEIGHTS = ("mask_token", "masked_spec_embed", "num_batches_tracked")


def load_model(
    name_or_folder: PathLike,
    *,
    device: str | torch.device | None = None,
    revision: str | None = None,
    dtype: DTypeLike = None,
) -> LoadedModel:
    """Load a Hugging Face model by its hub name or folder.

    `dtype` defaults to float32 on the CPU, and to the checkpoint's own elsewhere. A folder's
    revision is a hash of its config and weights: passing one checks that they have not changed.
    """
    place = choose_device(device)
    if dtype is None:
        dtype = torch.float32 if place.type == "cpu" else "auto"
    weights_dtype = _running_dtype(dtype) or "auto"
    checkpoint = locate(name_or_folder, revision)
    found = checkpoint.revision()
    if checkpoint.commit is None and revision not in (None, found):
        raise InputError(
            f"The model in {checkpoint.name} has changed: its config and weights hash to {found}, "
            f"not {revision}. Put the earlier model back, or collect again with this one."
        )
    config = checkpoint.load("AutoConfig", "config")
    causal = _is_causal(config)
    if not causal and {"text_config", "vision_config"} <= set(config.sub_configs):
        raise _unusable(checkpoint, "text and images together")
    module, report = _load_weights(checkpoint, causal, weights_dtype)
    _refuse_random_weights(checkpoint, module, report)
    if module.main_input_name not in _KINDS:
        raise _unusable(checkpoint, repr(module.main_input_name))
    kind = _KINDS[module.main_input_name]
    remedy = "Choose model_dtype bf16 (--model-dtype), a smaller model, or the CPU (--device)."
    with explain_out_of_memory(f"moving {checkpoint.name} to {place}", remedy):
        return LoadedModel(module.to(place).eval(), checkpoint, found, kind, causal)


def as_loaded(
    model: PathLike | LoadedModel,
    *,
    device: str | torch.device | None = None,
    revision: str | None = None,
    dtype: DTypeLike = None,
) -> LoadedModel:
    """Load a model by name. One that is loaded already stays as it is, and on its device."""
    if not isinstance(model, LoadedModel):
        return load_model(model, device=device, revision=revision, dtype=dtype)
    if _running_dtype(dtype) not in (None, model.module.dtype):
        raise InputError(
            f"{model.name} is already loaded in {dtype_name(model.module.dtype)}, not {dtype}. "
            "Give the dtype to load_model, or pass the model's name."
        )
    return model


def _running_dtype(dtype: DTypeLike) -> torch.dtype | None:
    """None leaves the choice to the checkpoint, as "auto" does in transformers."""
    if dtype is None or dtype == "auto":
        return None
    if dtype_name(dtype) not in ("float16", "bfloat16", "float32", "float64"):
        raise InputError(f"Cannot run a model in {dtype}. Choose fp16, bf16 or fp32.")
    return getattr(torch, dtype_name(dtype))


def _load_weights(checkpoint: Checkpoint, causal: bool, dtype: torch.dtype | str) -> Any:
    """The module, and transformers' report of the weights that did not fit it."""
    try:
        return checkpoint.load(
            "AutoModelForCausalLM" if causal else "AutoModel",
            "weights",
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # The caller refuses them, by name.
            use_safetensors=None if pickles_are_safe() else True,
        )
    except InputError as error:
        if pickles_are_safe() or "safetensors" not in str(error):
            raise
        raise InputError(
            f"{error} A model that has only pytorch_model.bin needs PyTorch 2.10 or later: earlier "
            "versions cannot load a pickle safely."
        ) from error


def _is_causal(config: Any) -> bool:
    from transformers.models.auto import modeling_auto as tables

    with_head = tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if with_head is None or config.is_encoder_decoder:
        return False
    # transformers lists a causal class for BERT-style models too, but their checkpoints are
    # encoders unless the config says otherwise.
    if config.model_type in tables.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False))
    saved_as = config.architectures or [with_head]
    has_head = any(name == with_head or name.endswith("ForCausalLM") for name in saved_as)
    return has_head or bool(getattr(config, "tie_word_embeddings", False))


def _refuse_random_weights(checkpoint: Checkpoint, module: Any, report: dict[str, Any]) -> None:
    # transformers 4 lists bare names, and 5 lists each with its two shapes.
    misshapen = [as_list(entry)[0] for entry in report["mismatched_keys"]]
    absent = {*report["missing_keys"], *misshapen}
    pooler = {name for name in absent if name.startswith("pooler.")}
    if pooler and "add_pooling_layer" in inspect.signature(type(module)).parameters:
        # The checkpoint has no pooler. Remove the random one, so that nobody collects its output.
        module.pooler = None
        absent -= pooler
    if names := sorted(name for name in absent if not name.endswith(_UNUSED_WEIGHTS)):
        raise InputError(
            f"{checkpoint.name} lacks {len(names)} of the weights of a {type(module).__name__}, or "
            f"has them in another shape (such as {names[0]}), so they would be random. Check that "
            "its config.json and its weights belong together."
        )


def _unusable(checkpoint: Checkpoint, inputs: str) -> InputError:
    return InputError(
        f"{checkpoint.name} takes {inputs}, and Hookline prepares only text or only images. "
        "Load the model yourself and pass it to hookline.collect with your own batches."
    )

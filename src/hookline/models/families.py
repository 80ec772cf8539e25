"""What a transformers model reads, whether it writes text, and which class loads it."""

from typing import Any

from hookline.errors import InputError
from hookline.models.inputs import Kind

_KINDS: dict[str, Kind] = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_features": "audio",
    "input_values": "audio",
}


def kind(module: Any) -> Kind:
    if module.main_input_name not in _KINDS:
        raise InputError(
            f"A {type(module).__name__} takes {module.main_input_name!r}, and Hookline prepares "
            "only text, images and audio. Pass it to hookline.collect with your own batches."
        )
    return _KINDS[module.main_input_name]


def writes(module: Any) -> bool:
    """Whether a module that reads text predicts the next token."""
    generates = getattr(module, "can_generate", bool)()
    has_head = generates or type(module).__name__.endswith("ForCausalLM")
    return has_head and _is_decoder(module.config)


def auto_class(config: Any) -> str:
    """The name of the transformers class that loads a checkpoint with this config.

    A causal language model gets its head, and any other model is loaded without one.
    """
    from transformers.models.auto import modeling_auto as tables

    family, saved_as = config.model_type, config.architectures or []
    if family in tables.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES and any(
        name.endswith("EncoderModel") for name in saved_as
    ):
        return "AutoModelForTextEncoding"  # Half of a T5, as sentence-transformers saves it.
    if not _is_decoder(config):
        return "AutoModel"
    own_code = getattr(config, "auto_map", None) or {}
    causal = tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    multimodal = tables.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family)
    if causal is None and "AutoModelForCausalLM" in own_code:
        causal = own_code["AutoModelForCausalLM"].rpartition(".")[2]
    has_head = (
        not saved_as
        or any(name in (causal, multimodal) or name.endswith("ForCausalLM") for name in saved_as)
        or getattr(config, "tie_word_embeddings", False)
        or family in tables.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    if has_head and (causal or multimodal):
        return "AutoModelForCausalLM" if causal else "AutoModelForImageTextToText"
    return "AutoModel"


def _is_decoder(config: Any) -> bool:
    from transformers.models.auto import modeling_auto as tables

    # transformers lists a causal class for BERT-style models too, but their checkpoints are
    # encoders unless the config says otherwise.
    if config.model_type in tables.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False)) and not config.is_encoder_decoder
    return not config.is_encoder_decoder

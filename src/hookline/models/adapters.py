"""LoRA and other PEFT adapters. They sit inside the model's layers, so its sites stay the same."""

import warnings
from typing import Any

from hookline._extras import import_extra
from hookline.errors import InputError
from hookline.hooks.sites import PEFT_PREFIX
from hookline.models.hub import ADAPTER_CONFIG, Checkpoint


def adapted_model(wrapper: Any) -> Any:
    """The transformers model inside a `PeftModel`, with the adapter's layers in it."""
    _check_kind(wrapper.active_peft_config)
    return wrapper.get_base_model()


def add_adapter(module: Any, adapter: Checkpoint) -> None:
    """Put the adapter's layers into `module`. They are not merged, so they are sites too."""
    peft = import_extra("peft", "peft", f"The adapter {adapter.name}")
    if any(weight.is_meta for weight in module.parameters()):
        raise InputError(
            f"This device_map offloads weights, so {adapter.name} cannot be added to them. Load "
            "the adapter with peft.PeftModel.from_pretrained, and pass that module."
        )
    saved = adapter.tensors("adapter_model.safetensors", "adapter_model.bin")
    # peft warns as it adjusts its own settings to the model, which is nothing to act on.
    with adapter.loading("adapter"), warnings.catch_warnings(action="ignore"):
        config = peft.PeftConfig.from_peft_type(**adapter.json(ADAPTER_CONFIG))
        _check_kind(config)
        config.inference_mode = True
        scope, weights = _line_up(module, saved)
        wrapper = peft.PeftModel(scope, config)
        needed = set(peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False))
        report = peft.set_peft_model_state_dict(wrapper, weights)
    # A LoRA layer starts as a no-op, so a weight that is not loaded would go unnoticed.
    lacking = [name for name in report.missing_keys if name.replace(".default", "") in needed]
    if lacking:
        raise InputError(
            f"{adapter.name} lacks {len(lacking)} of its adapter's weights, such as {lacking[0]}. "
            "Check that it was trained on this model, or load it with peft and pass the module."
        )
    module.name_or_path = adapter.name


def _line_up(module: Any, saved: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The module to adapt and the weights for it, where only one of the two has a head."""
    with_head = f"{PEFT_PREFIX}{module.base_model_prefix}."
    if module.base_model is module:
        return module, {name.replace(with_head, PEFT_PREFIX): one for name, one in saved.items()}
    children = tuple(f"{PEFT_PREFIX}{name}." for name, _ in module.named_children())
    return module if any(name.startswith(children) for name in saved) else module.base_model, saved


def _check_kind(config: Any) -> None:
    per_call = config.peft_type == "XLORA" or getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or per_call:
        raise InputError(
            f"This {type(config).__name__} adapter changes the model's input and not only its "
            "layers, so rows could not be matched with tokens. Pass the PeftModel and your own "
            "batches to hookline.collect."
        )

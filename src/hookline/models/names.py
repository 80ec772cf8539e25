"""Translating TransformerLens's and sparsify's names for models and sites into Hugging Face's.

A site that cannot be translated is None, since a wrong guess would attach an SAE in the wrong
place.
"""

import re
from typing import NamedTuple

_MODELS = {
    r"gpt2(-small)?": "openai-community/gpt2",
    r"gpt2-(medium|large|xl)": r"openai-community/\g<0>",
    r"distill?-?gpt2": "distilbert/distilgpt2",
    r"pythia-.+": r"EleutherAI/\g<0>",
    r"gemma-.+": r"google/\g<0>",
    r"mistral-7b": "mistralai/Mistral-7B-v0.1",
}


class _Family(NamedTuple):
    blocks: str
    hooks: dict[str, str]
    """TransformerLens's name of a hook in a block -> what to append to the block's path."""


def _family(blocks: str, attention: str, mixer: str, down: str, **normed: str) -> _Family:
    hooks = {
        "hook_resid_post": "",
        "hook_attn_out": f".{attention}",
        "hook_mlp_out": ".mlp",
        "attn.hook_z": f".{attention}.{mixer}:input",
        "mlp.hook_post": f".mlp.{down}:input",
    }
    return _Family(blocks, hooks | normed)


_LLAMA = ("model.layers", "self_attn", "o_proj", "down_proj")
_FAMILIES = {
    "gpt2": _family("transformer.h", "attn", "c_proj", "c_proj"),
    "pythia|gpt-neox": _family("gpt_neox.layers", "attention", "dense", "dense_4h_to_h"),
    # Gemma 2 and 3 normalise the outputs of attention and the MLP before adding them to the
    # residual stream, and TransformerLens hooks the normalised values.
    r"gemma-2-|gemma-3-(270m|1b)": _family(
        *_LLAMA,
        hook_attn_out=".post_attention_layernorm",
        hook_mlp_out=".post_feedforward_layernorm",
    ),
    r"llama|mistral|smollm|qwen[23]|gemma-[27]b": _family(*_LLAMA),
}


def _family_of(model: str | None) -> _Family | None:
    name = (model or "").rpartition("/")[2].lower()
    return next((family for key, family in _FAMILIES.items() if re.search(key, name)), None)


def hub_model(name: str | None) -> str | None:
    """The hub name for a TransformerLens alias such as `gpt2-small`."""
    for alias, full in _MODELS.items():
        if found := re.fullmatch(alias, name or ""):
            return found.expand(full)
    return name


def site_of_hook(hook: str | None, model: str | None) -> str | None:
    """The site for a TransformerLens hook name. A module's path stays as it is."""
    if hook is None or "hook_" not in hook:
        return hook
    found, family = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook), _family_of(model)
    if not found or not family:
        return None
    layer, point = int(found[1]), found[2]
    if point == "hook_resid_pre":
        return f"{family.blocks}.{layer - 1}" if layer else f"{family.blocks}.0:input"
    return f"{family.blocks}.{layer}{family.hooks[point]}" if point in family.hooks else None


def site_of_hookpoint(hookpoint: str, model: str | None) -> str | None:
    """The site for a sparsify hookpoint, which is a path in the model without its head."""
    if family := _family_of(model):
        base, _, blocks = family.blocks.partition(".")
        if re.match(rf"{blocks}\.\d", hookpoint):
            return f"{base}.{hookpoint}"
    return None

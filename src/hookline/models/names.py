"""Translating between other libraries' names for models and sites, and Hugging Face's.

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
    layer_norm: bool = False
    """Whether its norms subtract the mean, which lets TransformerLens centre what they read."""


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
_GPT2 = _family("transformer.h", "attn", "c_proj", "c_proj")
_NEOX = _family("gpt_neox.layers", "attention", "dense", "dense_4h_to_h")
# Gemma 2 and 3 normalise the outputs of attention and the MLP before adding them to the residual
# stream, and TransformerLens hooks the normalised values.
_GEMMA = _family(
    *_LLAMA, hook_attn_out=".post_attention_layernorm", hook_mlp_out=".post_feedforward_layernorm"
)
_FAMILIES = {
    "gpt2": _GPT2._replace(layer_norm=True),
    "pythia|gpt-neox": _NEOX._replace(layer_norm=True),
    r"gemma-2-|gemma-3-(270m|1b)": _GEMMA,
    r"gemma-3-(4|12|27)b": _GEMMA._replace(blocks="model.language_model.layers"),
    r"llama|mistral|smollm|qwen[23]|gemma-[27]b|gpt-oss": _family(*_LLAMA),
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


def lens_model(name: str | None) -> str | None:
    """TransformerLens knows GPT-2 only by the names that it had before it had an owner."""
    return name and re.sub(r"^(openai-community|distilbert)/(?=(distil)?gpt2)", "", name)


def site_of_module(hook: str, model: str | None) -> str:
    """The site for Gemma Scope 2's name of one, such as `model.layers.3.self_attn.o_proj.input`."""
    site = re.sub(r"\.input$", ":input", hook.removesuffix(".output"))
    # It leaves the vision model out of its paths, where Hugging Face's larger Gemmas have one.
    family = _family_of(model)
    if family and "language_model" in family.blocks:
        return re.sub(r"^model\.layers\b", family.blocks, site)
    return site


def hook_of_site(site: str | None, model: str | None) -> str | None:
    """TransformerLens's name for a site, if it has one."""
    family = _family_of(model)
    found = family and re.fullmatch(rf"{family.blocks}\.(\d+)(.*?)(:output)?", site or "")
    if not family or not found:
        return None
    points = {ending: point for point, ending in family.hooks.items()}
    point = "hook_resid_pre" if found[2] == ":input" else points.get(found[2])
    return point and f"blocks.{found[1]}.{point}"


def can_be_centred(hook: str | None, model: str | None) -> bool | None:
    """Whether TransformerLens's `center_writing_weights` centres a hook. None if unknown."""
    if not re.search(r"hook_(resid_\w+|attn_out|mlp_out|embed|pos_embed)$", hook or ""):
        return False
    family = _family_of(model)
    return family.layer_norm if family else None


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

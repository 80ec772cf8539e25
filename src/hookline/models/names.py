"""Translating between other libraries' names for models and sites, and Hugging Face's.

A site that cannot be translated is None, since a wrong guess would attach an SAE in the wrong
place.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pydantic

from hookline._sealed import read_json
from hookline.errors import DamagedFileError

_MODELS = {
    r"gpt2(-small)?": "openai-community/gpt2",
    r"gpt2-(medium|large|xl)": r"openai-community/\g<0>",
    r"distill?-?gpt2": "distilbert/distilgpt2",
    r"pythia-.+": r"EleutherAI/\g<0>",
    r"gemma-.+": r"google/\g<0>",
    r"qwen3-([\d.]+)b": r"Qwen/Qwen3-\1B",
    r"mistral-7b": "mistralai/Mistral-7B-v0.1",
}


class _Family(NamedTuple):
    blocks: str
    hooks: dict[str, str]
    """TransformerLens's name of a hook in a block -> what to append to the block's path."""
    norm: str = ".post_attention_layernorm"
    """The norm before the MLP."""
    layer_norm: bool = False
    """Whether its norms subtract the mean, which lets TransformerLens centre what they read."""
    epsilon: float | None = None
    """That of its RMSNorms, where all the family's models agree."""


class MlpInput(NamedTuple):
    """What a transcoder reads."""

    site: str | None
    epsilon: float | None = None
    """If this is given, the site's rows first pass an RMSNorm that has it, and no gain."""


def _family(blocks: str, attention: str, mixer: str, down: str, **normed: str) -> _Family:
    hooks = {
        "hook_resid_post": "",
        "hook_attn_out": f".{attention}",
        "mlp.hook_in": ".mlp:input",
        "mlp.hook_out": ".mlp",
        "hook_mlp_out": ".mlp",
        "attn.hook_z": f".{attention}.{mixer}:input",
        "mlp.hook_post": f".mlp.{down}:input",
    }
    return _Family(blocks, hooks | normed)


_LLAMA = ("model.layers", "self_attn", "o_proj", "down_proj")
_GPT2 = _family("transformer.h", "attn", "c_proj", "c_proj")._replace(norm=".ln_2")
_NEOX = _family("gpt_neox.layers", "attention", "dense", "dense_4h_to_h")
# Gemma 2 and 3 normalise the outputs of attention and the MLP before adding them to the residual
# stream, and TransformerLens hooks the normalised values.
_GEMMA = _family(
    *_LLAMA, hook_attn_out=".post_attention_layernorm", hook_mlp_out=".post_feedforward_layernorm"
)._replace(norm=".pre_feedforward_layernorm", epsilon=1e-6)
# Each key matches the family's names on the hub, and its `model_type`.
_FAMILIES = {
    "gpt2": _GPT2._replace(layer_norm=True),
    "pythia|gpt[-_]neox": _NEOX._replace(layer_norm=True),
    r"gemma-2-|gemma-3-(270m|1b)|^gemma(2|3_text)$": _GEMMA,
    r"gemma-3-(4|12|27)b|^gemma3$": _GEMMA._replace(blocks="model.language_model.layers"),
    r"llama-3": _family(*_LLAMA)._replace(epsilon=1e-5),
    r"qwen3-|gemma-[27]b|^gemma$": _family(*_LLAMA)._replace(epsilon=1e-6),
    r"llama|mistral|smollm|qwen[23]|gpt[-_]oss": _family(*_LLAMA),
}
BEFORE_GAIN = "ln2.hook_normalized"


class _Saved(pydantic.BaseModel, protected_namespaces=()):
    model_type: str
    rms_norm_eps: pydantic.PositiveFloat | None = None


def _family_of(model: str | None) -> _Family | None:
    name = (model or "").rpartition("/")[2].lower()
    return next((family for key, family in _FAMILIES.items() if re.search(key, name)), None)


def _family_here(model: str | None) -> _Family | None:
    """A model in a folder here may have any name, but its config says what it is."""
    with suppress(DamagedFileError):
        saved = read_json(Path(model or os.devnull, "config.json"), _Saved, "")
        if family := _family_of(saved.model_type):
            return family._replace(epsilon=saved.rms_norm_eps or family.epsilon)
    return _family_of(model)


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
    found, family = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook), _family_here(model)
    if not found or not family:
        return None
    layer, point = int(found[1]), found[2]
    if point == "hook_resid_pre":
        return f"{family.blocks}.{layer - 1}" if layer else f"{family.blocks}.0:input"
    return f"{family.blocks}.{layer}{family.hooks[point]}" if point in family.hooks else None


def site_of_hookpoint(hookpoint: str, model: str | None) -> str | None:
    """The site for a sparsify hookpoint, which is a path in the model without its head."""
    if family := _family_here(model):
        base, _, blocks = family.blocks.partition(".")
        if re.match(rf"{blocks}\.\d", hookpoint):
            return f"{base}.{hookpoint}"
    return None


def hookpoint_of_site(site: str) -> str | None:
    """sparsify's name for a module in a model's blocks."""
    found = re.fullmatch(r"(?:(?:transformer|gpt_neox|model)\.)?([\w.]+\.\d+(?:\.\w+)*)", site)
    return found[1] if found else None


def mlp_input_of_hook(hook: str | None, model: str | None) -> MlpInput:
    """What a transcoder with this hook reads. It edits nothing there, so a norm's input will do."""
    found, family = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook or ""), _family_here(model)
    if found and family:
        before_norm = f"{family.blocks}.{found[1]}{family.norm}:input"
        if found[2] in ("hook_resid_mid", "hook_mlp_in"):
            return MlpInput(before_norm)
        # For a LayerNorm, whether this hook comes before the gain depends on TransformerLens's
        # release and options, so it has no site.
        if found[2] == BEFORE_GAIN and family.epsilon:
            return MlpInput(before_norm, family.epsilon)
    return MlpInput(site_of_hook(hook, model))


def mlp_input_of_module(hook: str, model: str | None) -> MlpInput:
    """As `site_of_module`, but the output of an MLP's norm is named as that MLP's input."""
    site, family = site_of_module(hook, model), _family_here(model) or _GEMMA
    return MlpInput(re.sub(rf"{re.escape(family.norm)}$", ".mlp:input", site))


def hooks_of_mlp(
    reads: MlpInput, writes: str | None, model: str | None
) -> tuple[int, str, str] | None:
    """The layer, and TransformerLens's names within it, for the two sites of an MLP."""
    family = _family_here(model)
    outputs = r"(\.mlp|\.post_feedforward_layernorm)(?::output)?"
    found = re.fullmatch(rf"(.*\b(\d+)){outputs}", writes or "")
    # TransformerLens's blocks are the language model's, not an encoder's or a vision tower's.
    if not found or re.search("encoder|vision|visual", found[1]):
        return None
    block, layer, ending = found[1], int(found[2]), found[3]
    # Only in Gemma 2 and 3 is the MLP's output not what is added to the residual stream.
    could_be_gemma = family.norm == _GEMMA.norm if family else _GEMMA.blocks in block
    written = "mlp.hook_out" if ending == ".mlp" and could_be_gemma else "hook_mlp_out"
    names = {MlpInput(f"{block}.mlp:input"): "mlp.hook_in"}
    if family:
        names[MlpInput(block + family.norm)] = "mlp.hook_in"
        names[MlpInput(f"{block}{family.norm}:input", family.epsilon)] = BEFORE_GAIN
        # NeoX's MLP reads the block's input, so it has no stream between attention and the MLP.
        before = "hook_mlp_in" if family.blocks == _NEOX.blocks else "hook_resid_mid"
        names[MlpInput(f"{block}{family.norm}:input")] = before
    return (layer, names[reads], written) if reads in names else None

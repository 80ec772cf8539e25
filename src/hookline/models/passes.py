"""What a language model's signature, config and cache say about the tokens of a pass."""

import inspect
import re
from typing import Any

import torch
from torch import nn

from hookline.hooks.sites import Site
from hookline.parallel import unwrap


def token_readers(model: nn.Module, site: nn.Module) -> list[nn.Module] | None:
    """The modules around the site that take `input_ids`, from the outermost to the innermost.

    None inside a part that reads images or sound, even if the model around it reads tokens too.
    """
    readers: list[nn.Module] | None = []
    for part in model.modules():
        if any(inner is site for inner in part.modules()):
            takes = inspect.signature(part.forward).parameters
            if "input_ids" in takes:
                readers = [*(readers or []), part]
            elif takes.keys() & {"pixel_values", "input_features", "input_values"}:
                readers = None
    return readers


def active_stream(site: Site) -> int | None:
    """Gemma 3n's blocks pass on (streams, batch, positions, width), and compute on this stream."""
    module: Any = site.module
    return module.config.altup_active_idx if hasattr(module, "altup") else None


def is_routed(site: Site) -> bool:
    """Whether the site is inside an expert, whose tokens are those routed to it, in any order."""
    return re.search(r"(^|\.)experts[.\[]", site.name) is not None


def cached_tokens(inputs: dict[str, Any]) -> int:
    """How many tokens of the sequence came before a pass with these named arguments."""
    if (places := inputs.get("cache_position")) is not None:
        return int(places[0])
    if (cache := inputs.get("cache_params")) is not None:
        # A recurrent state has no length. Any count above 0 says that this is not the start.
        return int(cache.has_previous_state())
    cache = inputs.get("past_key_values")
    return 0 if cache is None else int(cache.get_seq_length())


def configured_special_ids(model: nn.Module) -> list[int]:
    """The start, end and padding tokens that the model's config names. Needs no tokenizer."""
    config = getattr(unwrap(model), "config", None)
    # A model that also takes images may name them only in the config of its text side.
    configs = (config, getattr(config, "text_config", None))
    roles = (
        getattr(c, f"{role}_token_id", None) for c in configs for role in ("bos", "eos", "pad")
    )
    return [id for ids in roles if ids is not None for id in torch.tensor(ids).flatten().tolist()]

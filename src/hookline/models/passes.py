"""What a language model's signature, config and cache say about the tokens of a pass."""

import inspect
from typing import Any

import torch
from torch import nn

from hookline.parallel import unwrap


def token_reader(model: nn.Module, site: nn.Module) -> nn.Module | None:
    """The innermost module around the site that is given the tokens."""
    around = [part for part in model.modules() if any(inner is site for inner in part.modules())]
    readers = [part for part in around if "input_ids" in inspect.signature(part.forward).parameters]
    return readers[-1] if readers else None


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
    roles = (getattr(config, f"{role}_token_id", None) for role in ("bos", "eos", "pad"))
    return [id for ids in roles if ids is not None for id in torch.tensor(ids).flatten().tolist()]

"""Getting back the model that a store was collected from, or one that stands in for it."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from hookline import models
from hookline._console import say
from hookline.analysis.splice import check_one_site
from hookline.collection.comparing import has_other_weights, narrow_dtype
from hookline.errors import InputError
from hookline.store import Store
from hookline.store.reader import has_text


def given_models(model: Any, stores: Sequence[Store]) -> list[Any]:
    """What stands in for each store's model, or None."""
    if isinstance(model, list | tuple):
        if len(model) != len(stores):
            raise InputError(
                f"model= lists {len(model)} for {len(stores)} store(s). Give one for each, or "
                "None for the one that a store names."
            )
        return list(model)
    origins = {(store.provenance.model, store.provenance.weights) for store in stores}
    if model is not None and len(origins) > 1:
        raise InputError(
            "These stores come from different models. Give model= a list with one for each store, "
            "or None for the one that a store names."
        )
    return [model] * len(stores)


def has_losses(store: Store, has_model: bool) -> bool:
    """Whether the store's rows can be put back into a causal language model."""
    origin, has_tokens = store.provenance, "token" in store and has_text(store)
    if origin.kind is not None:
        if has_tokens and not origin.causal:
            say("There is no loss to measure: that needs a causal language model with its head.")
        return origin.causal and has_tokens
    if has_model and not has_tokens:
        raise InputError(
            "The store does not say which token each row is. Collect from token ids with "
            'rows="tokens", or with collect_from.'
        )
    if has_tokens and not has_model:
        say("For the model's loss, pass model=: the store does not say how to load it.")
    return has_tokens and has_model


def checked_model(
    model: "models.AnyModel | None", tokenizer: Any, *sites: str
) -> "models.AnyModel | None":
    """Refuse at once a module that is not the store's, which would only show after a long wait."""
    if isinstance(model, torch.nn.Module):
        model = models.as_loaded(model, tokenizer=tokenizer)
        for site in sites:
            check_one_site(model.module, site)
    return model


def model_of(
    store: Store,
    model: "models.AnyModel | None",
    device: str | torch.device | None,
    tokenizer: Any = None,
) -> "models.LoadedModel":
    """`model`, loaded; by default the one that the store names, as it was loaded then."""
    origin = store.provenance
    if model is not None and not isinstance(model, str | os.PathLike):
        return models.as_loaded(model, tokenizer=tokenizer)
    if model is None and origin.revision is None:
        raise InputError(
            f"The store was collected from a {origin.model} in memory, which cannot be loaded "
            "again. Pass it as model=, with its tokenizer=."
        )
    # A module in memory may have been loaded in a dtype that rounded its weights.
    for dtype in (origin.options.get("model_dtype"), *narrow_dtype(origin)):
        loaded = models.load_model(
            model or str(origin.model),
            revision=None if model else origin.revision,
            device=device,
            dtype=dtype,
            tokenizer=tokenizer,
            tower=origin.options.get("tower"),
        )
        if model is not None or not has_other_weights(loaded.module, origin):
            return loaded
        del loaded
    raise InputError(
        f"The store was collected from a {origin.model} that differs from its files, such as "
        "one that was trained or adapted in memory. Pass it as model=."
    )


def tokenizer_of(store: Store, given: Any = None) -> Any:
    """`given`, or the tokenizer that the store names."""
    origin = store.provenance
    if given is not None:
        return given
    if origin.kind != "text" or origin.revision is None:
        raise InputError("The store names no tokenizer. Pass one as tokenizer=.")
    return models.load_tokenizer(str(origin.model), origin.revision)

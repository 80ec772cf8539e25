"""Getting a coder ready for use: loading it, placing it, and checking where it is used."""

import copy
import os
import warnings
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from hookline._files import PathLike
from hookline.coders.coder import Coder
from hookline.coders.formats.weights import not_finite
from hookline.coders.kinds import AnyCoder, Transcoders, blocks_of, load_coder, of_its_kind
from hookline.errors import HooklineWarning, InputError
from hookline.hooks.sites import short_name
from hookline.parallel import unwrap
from hookline.store import Store

_Place = tuple[str | None, str | None]
"""A model and a site, as far as they are known."""
_Held = TypeVar("_Held", bound=nn.Module)


def as_coder(given: nn.Module | PathLike | Sequence[Coder], *, scan: bool = True) -> AnyCoder:
    """The coder itself, the one in a wrapper, a folder or the hub, or a list's set.

    Without `scan` its weights are not searched for NaN, and the caller must check its results.
    """
    if isinstance(given, str | os.PathLike):
        return load_coder(given)
    found = unwrap(given) if isinstance(given, nn.Module) else given
    if not isinstance(found, Coder | Transcoders | list | tuple):
        raise InputError(
            f"Expected an SAE or another coder, but got a {type(found).__name__}. Give Hookline's "
            "SparseAutoencoder, Transcoder or Crosscoder, or a coder's folder or hub name."
        )
    coder = found if isinstance(found, Transcoders) else of_its_kind(found)
    for block in blocks_of(coder) if scan else ():
        if name := not_finite(block.state_dict()):
            kind = block.config.kind
            raise InputError(f"This {kind}'s {name} holds NaN or infinity. Train it again.")
    return coder


def placed(coder: _Held, device: torch.device, dtype: torch.dtype | None = None) -> _Held:
    """The coder on `device`, in `dtype` or its own. The caller's stays as it is."""
    if all(one.device == device and dtype in (None, one.dtype) for one in coder.parameters()):
        return coder
    return copy.deepcopy(coder).to(device, dtype)


def check_whole(coder: Coder | Transcoders, verb: str) -> None:
    """Refuse one layer of a cross-layer set, where a whole prediction is needed."""
    if isinstance(coder, Coder) and coder.config.cross_layer:
        raise InputError(
            "This transcoder is one layer of a cross-layer set, where a site's prediction is the "
            f"sum over several layers. {verb} the whole set, or the folder that holds its layers."
        )


def check_origin(coder: Coder, trained: _Place, used: _Place) -> None:
    """Warn about another model or site."""
    for what, before, now in zip(("model", "site"), trained, used, strict=True):
        if now is not None and before is not None and not is_same(what, before, now):
            warnings.warn(
                f"This {coder.config.kind} was trained on {what} {before!r} and is being used on "
                f"{now!r}, where its latents may mean nothing.",
                HooklineWarning,
                stacklevel=2,
            )


def check_pooling(coder: Coder, store: Store) -> None:
    """Warn where rows were pooled in training and are not now, or the reverse."""
    origin, options = coder.provenance, store.provenance.options
    # An earlier release's SAE does not record its pooling, but does know its own store.
    is_own = origin.pool is None and origin.trained_on(store.fingerprint)
    if "pool" not in options or origin.model is None or is_own:
        return
    # A document's first or last token is one of those that an SAE of all tokens has seen.
    if options["pool"] in ((origin.pool,) if origin.pool else (None, "first", "last")):
        return
    trained, used = (
        f"rows pooled with pool={pool!r}" if pool else "unpooled rows"
        for pool in (origin.pool, options["pool"])
    )
    warnings.warn(
        f"This {coder.config.kind} was trained on {trained}, as far as it records, and is being "
        f"used on {used}, where its latents may mean nothing. Collect the rows as it was trained, "
        "or train another on these.",
        HooklineWarning,
        stacklevel=2,
    )


def is_same(what: str, first: str, second: str) -> bool:
    """Hub names may lack their owner (`gpt2`), and a site is its module's output by default."""
    if what == "site":
        return short_name(first) == short_name(second)
    return first == second or first == second.split("/")[-1] or second == first.split("/")[-1]

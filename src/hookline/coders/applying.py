"""Getting an SAE ready for use on a store: loading it, placing it, and finding its column."""

import copy
import os
import warnings

import torch
from torch import nn

from hookline._files import PathLike
from hookline._tensors import as_tensor
from hookline.coders.autoencoder import SparseAutoencoder
from hookline.coders.formats.weights import not_finite
from hookline.errors import HooklineWarning, InputError
from hookline.parallel import unwrap
from hookline.store import Column, Store


def as_sae(sae: nn.Module | PathLike) -> SparseAutoencoder:
    """The SAE itself, the one inside a wrapper, or the one in a folder or on the hub."""
    if isinstance(sae, str | os.PathLike):
        return SparseAutoencoder.load(sae)
    found = unwrap(sae) if isinstance(sae, nn.Module) else sae
    if not isinstance(found, SparseAutoencoder):
        raise InputError(
            f"Expected an SAE, but got a {type(found).__name__}. Give Hookline's "
            "SparseAutoencoder, or an SAE's folder or hub name."
        )
    if name := not_finite(found.state_dict()):
        raise InputError(f"This SAE's {name} holds NaN or infinity. Train it again.")
    return found


def placed(
    sae: SparseAutoencoder, device: torch.device, dtype: torch.dtype | None = None
) -> SparseAutoencoder:
    """The SAE on `device`, in `dtype` or its own. The caller's stays as it is."""
    if sae.tied_bias.device == device and dtype in (None, sae.tied_bias.dtype):
        return sae
    return copy.deepcopy(sae).to(device, dtype)


def fitting_column(
    sae: SparseAutoencoder, store: Store, site: str | None, *, positions: bool = False
) -> Column:
    """The column that `site` names; by default the SAE's own site, or the store's only one.

    With `positions`, a row may hold many inputs along its leading axes.
    """
    if site is None and sae.provenance.site in store.sites:
        site = sae.provenance.site
    column = store[store.choose_site(site)]
    row, takes = tuple(column.shape[1:]), tuple(sae.tied_bias.shape)
    check_fits(sae, row[-1] if row else 1, store.provenance.model, column.name)
    check_pooling(sae, store)
    if (row[-len(takes) :] if positions else row) != takes:
        raise InputError(
            f"The rows of {column.name!r} have shape {row}, and this SAE takes {takes}. "
            + (
                "Collect one row per token or patch, or pool them."
                if row[-len(takes) :] == takes
                else "Use it on the site that it was trained on."
            )
        )
    if not len(column):
        raise InputError(f"{store.path} has no rows yet. Finish collecting it.")
    return column


def fitting_tensor(sae: SparseAutoencoder, given: object) -> torch.Tensor:
    """A tensor or an array, each of whose rows holds one or more of the SAE's inputs."""
    rows, takes = as_tensor(given, "rows"), tuple(sae.tied_bias.shape)
    if rows.shape[1:][-len(takes) :] != takes or not rows.is_floating_point():
        raise InputError(
            f"These rows are {rows.dtype} of shape {tuple(rows.shape[1:])}, and this SAE takes "
            f"floating point of shape {takes}. Give activations of the site that it was trained on."
        )
    return rows


def check_fits(
    sae: SparseAutoencoder, width: int, model: str | None = None, site: str | None = None
) -> None:
    """Refuse activations of another width, and warn about another model or site."""
    if width != sae.config.n_input_features:
        raise InputError(
            f"This SAE takes activations {sae.config.n_input_features} wide, but these are "
            f"{width} wide. Use it on the model and site that it was trained on."
        )
    for what, used in (("model", model), ("site", site)):
        trained = getattr(sae.provenance, what)
        if used is not None and trained is not None and not _same(what, trained, used):
            warnings.warn(
                f"This SAE was trained on {what} {trained!r} and is being used on {used!r}, "
                "where its latents may mean nothing.",
                HooklineWarning,
                stacklevel=2,
            )


def check_pooling(sae: SparseAutoencoder, store: Store) -> None:
    """Warn where rows were pooled in training and are not now, or the reverse."""
    origin, options = sae.provenance, store.provenance.options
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
        f"This SAE was trained on {trained}, as far as it records, and is being used on {used}, "
        "where its latents may mean nothing. Collect the rows as it was trained, or train an SAE "
        "on these.",
        HooklineWarning,
        stacklevel=2,
    )


def _same(what: str, first: str, second: str) -> bool:
    """Hub names may lack their owner (`gpt2`), and a site is its module's output by default."""
    if what == "site":
        return first.removesuffix(":output") == second.removesuffix(":output")
    return first == second or first == second.split("/")[-1] or second == first.split("/")[-1]

"""Where each latent fires, from one streaming pass over a store."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray

from hookline._console import progress
from hookline._files import PathLike
from hookline.analysis.picks import AFTER, BEFORE, BINS, Picks, Search
from hookline.coders import SparseAutoencoder
from hookline.coders.applying import as_sae, fitting_column, placed
from hookline.errors import InputError
from hookline.kernels import kernels_for
from hookline.parallel import training_device
from hookline.store import Store, as_store

_BATCH_NUMBERS = 1 << 25  # Rows times latents.
_BATCH_ROWS = 8192


@dataclass(frozen=True, eq=False)
class Examples:
    """What `find_examples` found. Arrays follow `latents`, except `density`, which covers all."""

    store: Store
    site: str
    density: ndarray
    """The share of rows on which each of the SAE's latents is above zero."""
    latents: ndarray
    histogram: ndarray
    """(latents, BINS): bin i counts activations above zero in [i, i + 1) * `bin_width`."""
    bin_width: ndarray
    """The smallest power of two with which the bins hold the latent's largest activation."""
    top: Picks
    """The largest activations. Among equal ones, the earlier row comes first."""
    spread: Picks
    """One random row from each of several equal bands of the latent's bins."""


def find_examples(
    sae: SparseAutoencoder,
    store: Store | PathLike,
    site: str | None = None,
    *,
    latents: Iterable[int] | None = None,
    top: int = 10,
    spread: int = 6,
    device: str | torch.device | None = None,
) -> Examples:
    """Search every row of the store for `latents` (by default all).

    Memory grows with the number of latents, not of rows. The store's checksums are left unread.
    """
    store, sae = as_store(store), as_sae(sae)
    column = fitting_column(sae, store, site)
    total = count_latents(sae)
    chosen = choose_latents(range(total) if latents is None else latents, total)
    if top < 1 or not 1 <= spread <= BINS:
        raise InputError(f"top must be at least 1 and spread 1 to {BINS}, not {top} and {spread}.")
    sae = placed(sae, training_device(device), torch.float32)
    before, after = (BEFORE, AFTER) if "token" in store else (0, 0)
    # A batch takes room for each chosen latent. Without TopK, its code may have a slot for any.
    held = len(chosen) if sae.config.architecture == "topk" else total
    size = min(max(_BATCH_NUMBERS // held, 256), _BATCH_ROWS, len(store))
    search = Search(chosen, total, top, size, before, after)
    with progress("Finding examples", len(store)) as advance:
        for start in range(0, len(store), size):
            stop = min(start + size, len(store))
            # Encode some rows on either side too, since an example shows its neighbours' values.
            first = max(start - before, 0)
            rows, numbers, values = _encode(sae, column[first : stop + after])
            search.add(rows + first, numbers, values, start, stop)
            advance(stop - start)
    bins = search.bins
    density, widths = search.fired / len(store), np.ldexp(1.0, bins.exponents)
    return Examples(
        store, column.name, density, chosen, bins.counts, widths, search.top, bins.sample(spread)
    )


def count_latents(sae: SparseAutoencoder) -> int:
    """The latents of several components are numbered one component after another."""
    return sae.encoder.weight.shape[:-1].numel()


def choose_latents(latents: Iterable[int], total: int) -> ndarray:
    """`latents`, checked and sorted, once each."""
    if not isinstance(latents, Iterable):
        raise InputError(f"latents is {latents!r}. Give a list or a range of latents' numbers.")
    chosen = []
    for latent in latents:
        if not isinstance(latent, int | np.integer):
            latent = latent.item() if isinstance(latent, torch.Tensor) else latent
        if not isinstance(latent, int | np.integer) or not 0 <= latent < total:
            raise InputError(f"There is no latent {latent!r}. Choose from 0 to {total - 1}.")
        chosen.append(latent)
    if not chosen:
        raise InputError(f"No latents were chosen. Choose some from 0 to {total - 1}.")
    return np.unique(np.array(chosen, np.int64))


@torch.no_grad()
def _encode(sae: SparseAutoencoder, x: torch.Tensor) -> tuple[ndarray, ...]:
    """The rows, latents and values of the activations above zero."""
    x = x.to(sae.tied_bias)
    # On a CPU, training's TopK kernel takes half the time of a plain product and selection.
    fast = x.is_cpu and sae.config.architecture == "topk"
    code = sae.encode_sparse(x, kernels=kernels_for(x.device) if fast else None)
    # Each component's latents are numbered after those of the component before.
    firsts = torch.arange(0, count_latents(sae), code.n_latents, device=x.device)[:, None]
    values, latents = code.values.flatten(1), (code.indices + firsts).flatten(1)
    used = values > 0
    return tuple(t.cpu().numpy() for t in (used.nonzero()[:, 0], latents[used], values[used]))

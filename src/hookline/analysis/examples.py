"""Where each latent fires, from one streaming pass over a store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from hookline._console import progress
from hookline._files import PathLike
from hookline.analysis.encoding import (
    active_latents,
    check_finite,
    fit_inputs,
    layer_of,
    rows_at_once,
)
from hookline.analysis.numbering import Latent, Numbering
from hookline.analysis.picks import AFTER, BEFORE, BINS, Picks, Search
from hookline.coders import AnyCoder, Coder, Crosscoder
from hookline.coders.applying import as_coder
from hookline.coders.fitting import Fitted, Part
from hookline.errors import InputError
from hookline.parallel import Communicator, divided, given_or_alone
from hookline.store import Store, as_store
from hookline.store.aligned import SideBySide

Stores = Store | PathLike | list[Any] | tuple[Any, ...]
"""A store. For a crosscoder, also a list of its stores or of (store, site) pairs."""


@dataclass(frozen=True, eq=False)
class Examples:
    """What `find_examples` found. Arrays follow `latents`, except `density`, which covers all."""

    store: Store
    """The first one that the coder reads. Its tokens and documents describe the rows."""
    site: str
    """The first one that the coder reads."""
    numbering: Numbering
    latents: ndarray
    density: ndarray
    """The share of rows on which each of the coder's latents is above zero."""
    histogram: ndarray
    """(latents, BINS): bin i counts activations above zero in [i, i + 1) * `bin_width`."""
    bin_width: ndarray
    """The smallest power of two with which the bins hold the latent's largest activation."""
    top: Picks
    """The largest activations. Among equal ones, the earlier row comes first."""
    spread: Picks
    """One random row from each of several equal bands of the latent's bins."""


def find_examples(
    sae: AnyCoder,
    store: Stores,
    site: str | None = None,
    *,
    latents: Iterable[Latent] | None = None,
    top: int = 10,
    spread: int = 6,
    every_layer: bool = True,
    device: str | torch.device | None = None,
    comm: Communicator | None = None,
) -> Examples:
    """Search every row of the store for `latents` (by default all).

    Memory grows with the number of latents, not of rows. The store's checksums are left unread.
    Without `every_layer`, a set's layers that have none of `latents` get a density of NaN.
    The ranks of `comm` divide the rows, and each gets what one process would find.
    """
    comm = given_or_alone(comm)
    with comm.agree(patient=True):
        coder = as_coder(sae)
        numbering, (store, reads) = Numbering(coder), stored_inputs(coder, store, site)
        chosen = np.arange(numbering.starts[-1]) if latents is None else numbering.choose(latents)
    if top < 1 or not 1 <= spread <= BINS:
        raise InputError(f"top must be at least 1 and spread 1 to {BINS}, not {top} and {spread}.")
    found = []
    density = np.full(numbering.starts[-1], np.nan)
    layers = {n: own for n, own in enumerate(numbering.by_layer(chosen)) if every_layer or len(own)}
    # Each layer of a set reads a column of its own, so a pass for each reads nothing twice.
    with progress("Finding examples", len(layers) * len(store)) as advance:
        for layer, own in layers.items():
            with comm.agree(patient=True):
                block, inputs = layer_of(coder, Fitted(reads, []), layer, device)
            shares, one = _search(block, inputs, own, top, spread, "token" in store, advance, comm)
            density[numbering.starts[layer] : numbering.starts[layer + 1]] = shares
            found.append(one)
    return Examples(store, reads[0].site, numbering, chosen, density, *_joined(found))


def stored_inputs(coder: AnyCoder, store: Stores, site: str | None) -> tuple[Store, list[Part]]:
    """The store that describes the rows, and each site that the coder reads."""
    is_list = isinstance(store, list | tuple)
    if is_list and not isinstance(coder, Crosscoder):
        raise InputError("Only a crosscoder reads several stores. Give one.")
    fitted = fit_inputs(coder, store if is_list else as_store(store), site)  # type: ignore[arg-type]
    if fitted.store is None or any(part.store is None for part in fitted.reads):
        raise InputError("Examples are rows of stores, not of tensors. Write a store of each.")
    return fitted.store, fitted.reads


class _Found(NamedTuple):
    histogram: ndarray
    bin_width: ndarray
    top: Picks
    spread: Picks


def _search(
    block: Coder,
    inputs: SideBySide,
    chosen: ndarray,
    top: int,
    spread: int,
    is_text: bool,
    advance: Callable[[int], object],
    comm: Communicator,
) -> tuple[ndarray, _Found]:
    total, count = block.labels.total, len(inputs)
    before, after = (BEFORE, AFTER) if is_text else (0, 0)
    size = min(rows_at_once(block, len(chosen)), count)
    search = Search(chosen, total, top, size, before, after)

    def add(start: int) -> None:
        stop = min(start + size, count)
        # Encode some rows on either side too, since an example shows its neighbours' values.
        first = max(start - before, 0)
        rows, numbers, values = active_latents(block, inputs[first : stop + after])
        check_finite(rows + first, values)
        fired = values > 0
        search.add(rows[fired] + first, numbers[fired], values[fired], start, stop)

    starts = range(0, count, size)
    for start, _ in zip(starts, divided(comm, starts, add), strict=True):
        advance(min(size, count - start))
    search.combine(comm)
    bins = search.bins
    picks = search.top.pooled(comm), bins.sample(spread).pooled(comm)
    return search.fired / count, _Found(bins.counts, np.ldexp(1.0, bins.exponents), *picks)


def _joined(layers: Sequence[Any]) -> Any:
    """Arrays, or named tuples of them, laid end to end."""
    if isinstance(layers[0], ndarray):
        return np.concatenate(layers)
    return type(layers[0])(*map(_joined, zip(*layers, strict=True)))

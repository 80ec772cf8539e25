"""What each probe reads: a site's rows, or the latents that a coder finds in them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hookline._arguments import as_list
from hookline.coders import AnyCoder, Coder, Crosscoder, Transcoders
from hookline.coders.fitting import Part, fit, spelt_as_in
from hookline.errors import InputError
from hookline.probes.targets import Target
from hookline.store import Store, as_store
from hookline.store.reader import matching_columns

Sites = str | Sequence[str] | None


class Subject(NamedTuple):
    parts: list[Part]
    """One site, or all of a crosscoder's."""
    coder: Coder | None

    @property
    def site(self) -> str:
        return " + ".join(part.site for part in self.parts)


def subjects_in(
    data: Any, sites: Sites, target: Target, coder: AnyCoder | None
) -> tuple[Store, list[Subject]]:
    """The store that has the labels and the documents, and a subject for each probe."""
    if isinstance(coder, Crosscoder):
        if sites is not None:
            raise InputError(
                "A crosscoder's latents come from all of its sites, so it has one probe. Leave the "
                "site out, or give (store, site) pairs in place of the store."
            )
        fitted = fit(coder, data if isinstance(data, list | tuple) else as_store(data))
        if fitted.store is None or any(part.store is None for part in fitted.reads):
            raise InputError("A probe is fitted on stores, not on tensors. Write a store of each.")
        return fitted.store, [Subject(fitted.reads, coder)]
    store = one_store(data)
    names = site_names(store, sites, target, coder)
    if coder is None:
        return store, [Subject([Part(store, name, store[name])], None) for name in names]
    if isinstance(coder, Transcoders):
        layers = _layers_by_site(coder, store)
        readers = [(layers[name], name) for name in names]
    elif coder.config.n_components is not None:
        raise InputError("This SAE has several components. Probe with an SAE of one site.")
    else:
        readers = [(coder, name) for name in names]
    return store, [
        Subject(fit(one, store, name, inputs_only=True).reads, one) for one, name in readers
    ]


def one_store(data: Any) -> Store:
    if isinstance(data, list | tuple):
        raise InputError("Only a probe on a crosscoder's latents reads several stores. Give one.")
    return as_store(data)


def site_names(store: Store, wanted: Sites, target: Target, coder: AnyCoder | None) -> list[str]:
    """In natural order. By default a coder's own sites, or else all that can be probed."""
    others = [site for site in store.sites if not (isinstance(target, str) and site == target)]
    found = [site for site in others if store[site].dtype.is_floating_point]
    if isinstance(coder, Transcoders):
        found = list(_layers_by_site(coder, store))
    elif coder is not None and wanted is None:
        own = spelt_as_in(store, coder.reads[0])
        found = [own] if own in store.sites else found
    if wanted is not None:
        readable, found = found, matching_columns(store, as_list(wanted), among=found)
        if isinstance(coder, Transcoders) and (unread := set(found) - set(readable)):
            raise InputError(
                f"No transcoder of this set reads {min(unread)!r}. Choose from: "
                f"{', '.join(readable)}."
            )
    if isinstance(target, str) and target in found:
        raise InputError(
            f"{target!r} is the target, so it cannot also be the site to probe. Choose a site "
            f"from: {', '.join(others)}."
        )
    if not found:
        raise InputError(
            f"There is no site to probe. {store.path} has: {', '.join(store.columns)}."
        )
    return sorted(set(found), key=_natural)


def _layers_by_site(coders: Transcoders, store: Store) -> dict[str, Coder]:
    """The layers whose input the store has. A probe does not need what they predict."""
    by_site = [(spelt_as_in(store, layer.reads[0]), layer) for layer in coders]
    present = [(site, layer) for site, layer in by_site if site in store.sites]
    if not present:
        raise InputError(
            f"{store.path} has no site that this set reads, such as {coders[0].reads[0]!r}. "
            "Collect those, or probe with one of its layers and name the site."
        )
    if len(dict(present)) < len(present):
        raise InputError("Several layers of this set read one site. Probe with one of them.")
    return dict(present)


def _natural(name: str) -> list[Any]:
    parts = re.split(r"(\d+)", name)
    return [(int(part), part) if place % 2 else part for place, part in enumerate(parts)]

"""Finding the rows that a coder reads and writes, in stores or in tensors."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hookline._tensors import as_tensor
from hookline.coders.applying import check_origin, check_pooling
from hookline.coders.coder import Coder
from hookline.coders.config import Source
from hookline.coders.kinds import Transcoders
from hookline.errors import InputError
from hookline.hooks.sites import short_name
from hookline.store import Column, Store, as_store
from hookline.store.aligned import SideBySide, check_aligned
from hookline.store.reader import verify_before_use


class Part(NamedTuple):
    """One site's rows. A tensor has no store."""

    store: Store | None
    site: str
    rows: Column | Tensor


class Fitted(NamedTuple):
    """A part for each of a coder's `input_widths`, and for each of its `output_widths`."""

    reads: list[Part]
    writes: list[Part]

    @property
    def inputs(self) -> SideBySide:
        return SideBySide([part.rows for part in self.reads])

    @property
    def targets(self) -> SideBySide:
        return SideBySide([part.rows for part in self.writes])

    @property
    def store(self) -> Store | None:
        """The one whose tokens and documents describe the rows."""
        return self.reads[0].store


def fit(
    coder: Coder,
    data: Any,
    site: str | None = None,
    writes: str | None = None,
    *,
    positions: bool = False,
    inputs_only: bool = False,
) -> Fitted:
    """The coder's rows in `data`, by default at its own sites.

    `data` is a store or its path, a tensor, or a dict of tensors by site. A crosscoder also takes
    a list, with an entry for each site as in `train_crosscoder`, or with each of its stores.
    With `positions`, a row may hold many inputs along its leading axes. With `inputs_only`,
    what a transcoder predicts is not looked for.
    """
    config = coder.config
    if writes is not None and config.kind != "transcoder":
        raise InputError(f"This {config.kind} writes what it reads. Leave writes out.")
    origins: list[tuple[str | None, str | None]]
    if config.kind == "crosscoder":
        if site is not None:
            raise InputError("A crosscoder has several sites. Give a list of (store, site) pairs.")
        reads = parts_in(_by_site(coder, data))
        origins = [(one.model, one.site) for one in coder.provenance.sources]
    else:
        data = _opened(data)
        reads = [_part(data, site, coder.reads[0])]
        origins = [(coder.provenance.model, coder.reads[0])]
    written = reads
    if config.kind == "transcoder" and inputs_only:
        written = []
    elif config.kind == "transcoder":
        names = [writes or coder.writes[0], *coder.writes[1:]]
        if not isinstance(data, Store | Mapping) or None in names:
            raise InputError(
                "A transcoder is compared with the site that it predicts. Give a store, or a dict "
                "of tensors by site, that has both, and name them as site= and writes=."
            )
        written = [_part(data, spelt_as_in(data, name), None) for name in names]
    _check_shapes(coder, "takes", reads, config.input_widths, positions)
    _check_shapes(coder, "gives", written, config.output_widths[: len(written)], positions)
    _check_lengths(reads + written)
    for part, trained in zip(reads, origins, strict=False):
        if part.store is not None:
            check_origin(coder, trained, (part.store.provenance.model, part.site))
            check_pooling(coder, part.store)
    if config.kind == "transcoder" and written and written[0].store is not None:
        check_origin(coder, (None, coder.writes[0]), (None, written[0].site))
    return Fitted(reads, written)


def check_sites_known(coders: Transcoders, site: str | None, writes: str | None) -> None:
    """A set is used only at its own sites."""
    if site is not None or writes is not None:
        raise InputError("Each transcoder of a set has its own sites. Leave site and writes out.")
    if len(coders.sites) < 2 * len(coders):
        raise InputError(
            "Some of these transcoders do not name their sites. Give each a provenance with "
            "site= and writes=."
        )


def fit_set(
    coders: Transcoders,
    data: Any,
    site: str | None = None,
    writes: str | None = None,
    *,
    positions: bool = False,
    inputs_only: bool = False,
) -> Fitted:
    """As `fit`, with a part that is read and a part that is written for each layer."""
    check_sites_known(coders, site, writes)
    data = _opened(data)
    if not isinstance(data, Store | Mapping):
        raise InputError("A set reads several sites. Give a store, or a dict of tensors by site.")
    needed = coders.sites[:: 2 if inputs_only else 1]
    if missing := [name for name in needed if spelt_as_in(data, name) not in data]:
        raise InputError(
            f"There are no rows for {len(missing)} of this set's sites, such as {missing[0]!r}. "
            "Collect them all, with sites=coders.sites."
        )
    layers = [fit(layer, data, positions=positions, inputs_only=inputs_only) for layer in coders]
    fitted = Fitted([one.reads[0] for one in layers], [p for one in layers for p in one.writes[:1]])
    _check_lengths(fitted.reads)
    return fitted


def parts_in(sources: Sequence[Any]) -> list[Part]:
    """Aligned parts from (store, site) pairs, stores of one site, or tensors."""
    parts: list[Part] = []
    stores: dict[object, Store] = {}
    for number, source in enumerate(sources):
        data, site = source if _is_pair(source) else (source, None)
        if isinstance(data := _opened(data), Store):
            data = stores.setdefault(data.path.resolve(), data)
        part = _part(data, site, None)
        parts.append(part if part.store is not None or site else part._replace(site=str(number)))
    check_aligned(list(stores.values()))
    _check_lengths(parts)
    return parts


def stores_of(parts: Sequence[Part]) -> list[Store]:
    """Each once, in order."""
    return list({id(part.store): part.store for part in parts if part.store is not None}.values())


def verify_parts(parts: Sequence[Part]) -> None:
    """Check the files of the parts that are in stores."""
    for store in stores_of(parts):
        verify_before_use(store, [part.site for part in parts if part.store is store])


def _is_pair(source: Any) -> bool:
    return isinstance(source, list | tuple) and len(source) == 2 and isinstance(source[1], str)


def _opened(data: Any) -> Any:
    return as_store(data) if isinstance(data, str | os.PathLike) else data


def _by_site(coder: Coder, data: Any) -> list[Any]:
    """A crosscoder's data, with an entry for each of its sites."""
    widths, sources = coder.config.input_widths, coder.provenance.sources
    if isinstance(data, Tensor | np.ndarray) and data.shape[-1:] == (sum(widths),):
        return list(as_tensor(data, "rows").split(list(widths), -1))
    given = list(data) if isinstance(data, list | tuple) else [data]
    n_stores = len({source.store for source in sources})
    named = all(isinstance(one, Store | str | os.PathLike | Mapping) for one in given)
    if named and len(given) == n_stores:
        opened = list(map(_opened, given))
        return [(opened[one.store], _own_site(opened[one.store], one)) for one in sources]
    if len(given) != len(widths):
        raise InputError(
            f"This crosscoder reads {len(widths)} sites of {max(n_stores, 1)} store(s), and "
            f"{len(given)} were given. Give its stores in the order of training, or a "
            "(store, site) pair for each site."
        )
    return given


def _own_site(data: Any, source: Source) -> str:
    name = spelt_as_in(data, source.site)
    is_only = isinstance(data, Store) and name not in data and len(data.sites) == 1
    return data.sites[0] if is_only else name


def spelt_as_in(data: Any, site: Any) -> Any:
    """The one of the site's two names that `data` has."""
    plain = site and short_name(site)
    return next((name for name in (site, plain, f"{plain}:output") if name in data), site)


def _part(data: Any, site: str | None, own: str | None) -> Part:
    """The rows that `site` names; by default those of the site `own`, or the only ones."""
    if not isinstance(data, Store | Mapping):
        return Part(None, site or own or "rows", as_tensor(data, "a store or rows"))
    if site is None and (own := spelt_as_in(data, own)) in data:
        site = own
    if isinstance(data, Store):
        column = data[data.choose_site(site)]
        if not len(column):
            raise InputError(f"{data.path} has no rows yet. Finish collecting it.")
        return Part(data, column.name, column)
    if site is None or site not in data:
        raise InputError(f"No rows are given for {site or own!r}. Choose from: {list(data)}.")
    return Part(None, site, as_tensor(data[site], "rows"))


def _check_lengths(parts: Sequence[Part]) -> None:
    if len({part.rows.shape[:-1] for part in parts}) > 1:
        shapes = ", ".join(f"{part.site!r} {tuple(part.rows.shape)}" for part in parts)
        raise InputError(f"These sites do not have the same rows: {shapes}. Give aligned ones.")


def _check_shapes(
    coder: Coder, verb: str, parts: Sequence[Part], widths: Sequence[int], positions: bool
) -> None:
    kind = coder.config.kind
    for part, width in zip(parts, widths, strict=True):
        row, takes = tuple(part.rows.shape[1:]), (*coder.tied_bias.shape[:-1], width)
        if part.store is None and (
            row[-len(takes) :] != takes or not part.rows.dtype.is_floating_point
        ):
            raise InputError(
                f"These rows are {part.rows.dtype} of shape {row}, and this {kind} {verb} floating "
                f"point of shape {takes}. Give activations of the site that it was trained on."
            )
        if (found := row[-1] if row else 1) != width:
            raise InputError(
                f"This {kind} {verb} activations {width} wide, but these are {found} wide. Use it "
                "on the model and site that it was trained on."
            )
        if (row[-len(takes) :] if positions else row) != takes:
            raise InputError(
                f"The rows of {part.site!r} have shape {row}, and this {kind} {verb} {takes}. "
                + (
                    "Collect one row per token or patch, or pool them."
                    if row[-len(takes) :] == takes
                    else "Use it on the site that it was trained on."
                )
            )

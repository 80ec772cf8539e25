"""Training's rows from stores or tensors, read through a `Loader`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookline._files import PathLike
from hookline._sealed import json_checksum
from hookline._tensors import as_tensor
from hookline.coders import Provenance
from hookline.coders.config import Source
from hookline.coders.fitting import Part, stores_of
from hookline.collection import Stream
from hookline.errors import HooklineWarning, InputError
from hookline.feed import Loader
from hookline.feed.table import Table
from hookline.parallel import Communicator
from hookline.store import Column, Store, as_store
from hookline.store.aligned import joined
from hookline.store.reader import content_digest, verify_before_use
from hookline.store.rows import in_both
from hookline.store.trees import digest
from hookline.training.rows import Batches, Pair, Position, Site, count_steps, in_drawn_order
from hookline.training.settings import Recipe
from hookline.training.stream_rows import StreamRows, column_of

Data = (
    Store | Stream | PathLike | Sequence[Store | PathLike] | Tensor | np.ndarray | Mapping[str, Any]
)
MEMORY_TYPES = {"shared": "continuous", "distributed": "distributed"}
# Fixed, and not a share of the free memory, so that a run's order is the same on every machine.
_EXACT_ORDER_BYTES = 4 << 30


class LoaderRows:
    """Columns of stores, or tensors. `rows_of` and `rows_side_by_side` make one.

    `columns` has each name's parts, which follow one another. Only stores can have several.
    `sites` are the fields of a `Provenance` that say where these rows come from in a model.
    """

    keeps_rows = True

    def __init__(
        self,
        columns: Mapping[str, list[Part]],
        reads: Sequence[str],
        writes: Sequence[str],
        sites: dict[str, Any],
        *,
        subset: Any = None,
        holdout: float = 0,
        seed: int = 0,
        memory: str | None = None,
    ) -> None:
        self._first = {name: parts[0] for name, parts in columns.items()}
        self._parts = [part for parts in columns.values() for part in parts]
        self._names, self._sites, self._stores = list(columns), sites, stores_of(self._parts)
        self._holdout, self._seed, self._memory = holdout if self._stores else 0, seed, memory
        self.reads, self.writes = (
            [Site(name, tuple(self._first[name].rows.shape[1:])) for name in names]
            for names in (reads, writes)
        )

        # A Loader takes either stores that each have all the columns, or a dict of columns.
        stores: list[Any] = [part.store for part in columns[reads[0]]]
        in_stores = all(
            [(part.store, part.site) for part in parts] == [(store, name) for store in stores]
            for name, parts in columns.items()
        ) and bool(self._stores)
        self._data: Any = stores if in_stores else {n: one.rows for n, one in self._first.items()}
        if memory and not (in_stores and len(stores) == 1):
            raise InputError("memory= loads the rows of a single store. Leave it out.")

        chosen = self._table(subset)
        self.total, self._rows = len(chosen.rows), chosen.rows
        self._subset_checksum = None if subset is None else chosen.subset_fingerprint
        if in_stores:
            kept = self._table([store.split(holdout, seed)[0] for store in stores]).rows
            self._rows = in_both(chosen.rows, kept)
        elif self._stores:
            self._rows = in_both(chosen.rows, self._stores[0].split(holdout, seed)[0])
        for name, part in self._first.items():
            if not (dtype := part.rows.dtype).is_floating_point:
                raise InputError(
                    f"Column {name!r} holds {dtype}, not activations. Give floating point."
                )

    def _table(self, subset: Any) -> Table:
        try:
            return Table(self._data, self._names, subset, torch.float32, None)
        except IndexError as error:
            raise InputError(f"{error} Choose a subset of those.") from None

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def origin(self) -> object:
        return self

    def steps_for(self, rows: int, batch_size: int) -> int:
        return count_steps(rows, len(self), batch_size)

    def buffers(self) -> dict[object, int]:
        return {}

    def sketches(self) -> tuple[()]:
        return ()

    def identity(self) -> dict[str, Any]:
        stores, first = self._stores, {name: part.rows for name, part in self._first.items()}
        origins = {(store.provenance.model, store.provenance.revision) for store in stores}
        if len(origins) > 1 and "sources" not in self._sites:
            warnings.warn(
                "These stores come from different models, so the coder will name none of them.",
                HooklineWarning,
                stacklevel=2,
            )
        model, revision = origins.pop() if len(origins) == 1 else (None, None)
        pools = {store.provenance.options.get("pool") for store in stores}
        tensors = {name: rows for name, rows in first.items() if isinstance(rows, Tensor)}
        stored = [rows for rows in first.values() if isinstance(rows, Column)]
        checksums: Any = [
            content_digest(part.store, part.site) for part in self._parts if part.store is not None
        ]
        if tensors:
            checksums = [*checksums, digest(tensors)] if checksums else digest(tensors)
        size = 0 if tensors else len(self) * sum(column.row_bytes for column in stored)
        return {
            "provenance": Provenance(
                model=model,
                revision=revision,
                store_fingerprint=",".join(store.fingerprint for store in stores) or None,
                holdout=self._holdout,
                seed=self._seed,
                pool=pools.pop() if len(pools) == 1 else None,
                **self._sites,
            ),
            "stored_dtype": "tensor" if tensors else stored[0].stored_dtype,
            "writes": self.writes[0].name if self.writes else None,
            "order": "exact" if self._memory or size <= _EXACT_ORDER_BYTES else "blocked",
            "rows_checksum": json_checksum(checksums),
            "subset_checksum": self._subset_checksum,
        }

    def verify(self) -> None:
        for store in self._stores:
            verify_before_use(store, [part.site for part in self._parts if part.store is store])

    def sample(
        self, count: int, seed: int, layer: int = 0, comm: Communicator | None = None
    ) -> Pair:
        places = np.random.default_rng(seed).choice(len(self), min(len(self), count), replace=False)
        # Each rank reads the sample's rows from its own stretch of the store.
        comm = comm or Communicator.alone()
        shares = np.array_split(np.sort(places), comm.get_size())
        own = places if len(shares) == 1 else shares[comm.get_rank()]
        sites = [self.reads[layer], self.writes[layer]] if self.writes else self.reads
        # Several stores may differ in dtype. One is left as it is, which halves the memory.
        dtype = torch.float32 if len(self._stores) > 1 else None
        with comm.agree(patient=True):
            columns = Table(self._data, [site.name for site in sites], None, dtype, None).columns
            rows = [columns[site.name].gather(self._rows.take(own)) for site in sites]
        if len(shares) > 1:
            rows = [in_drawn_order(part, list(map(len, shares)), places, comm) for part in rows]
        return Pair(*rows) if self.writes else Pair(*[joined(rows)] * 2)

    def _pair(self, batch: Mapping[str, Tensor], length: int) -> Pair:
        inputs, *targets = (
            joined([batch[site.name][:length] for site in sites]).float()
            for sites in (self.reads, self.writes)
            if sites
        )
        return Pair(inputs, *targets or [inputs])

    def batches(
        self, recipe: Recipe, after: Position, device: torch.device, room: int, comm: Communicator
    ) -> Batches:
        names, loaded = self._names, None
        if self._memory:
            kind = MEMORY_TYPES[self._memory]
            loaded = {name: self._stores[0][name].to_whole_memory(comm, kind) for name in names}
        loader = Loader(
            self._data,
            names,
            global_batch_size=recipe.batch_size,
            seed=recipe.seed,
            subset=self._rows,
            order=recipe.order or "auto",  # type: ignore[arg-type]
            memory_budget=recipe.tuning.memory_budget,
            # Sites that are joined are copied again, so until then they may stay narrow.
            dtype=None if len(self.reads) > 1 and len(self._parts) == len(names) else torch.float32,
            device=device,
            memory=loaded,
            comm=comm,
        )
        if after.loader is not None:
            loader.load_state_dict(after.loader)
        # Rows that fit on a GPU live there, unless the run would read few of them.
        reads_most = 2 * (recipe.rows - after.rows) >= len(self)
        if device.type != "cpu" and not loaded and reads_most and loader.device_bytes < 0.8 * room:
            loader.keep_on_device()
        step, rows, ranks = after.step, after.rows, comm.get_size()
        while step < recipe.steps:
            with closing(iter(loader)) as epoch:
                for batch in islice(epoch, recipe.steps - step):
                    # The run's last batch keeps only its first rows, which the lowest ranks hold.
                    size = min(recipe.batch_size, len(self) - rows % len(self))
                    ends = np.cumsum([size // ranks + (r < size % ranks) for r in range(ranks)])
                    lengths = np.diff(ends.clip(max=recipe.rows - rows), prepend=0).tolist()
                    step, rows = step + 1, rows + sum(lengths)
                    own = self._pair(batch, lengths[comm.get_rank()])
                    place = {"step": step, "rows": rows, "loader": loader.state_dict()}
                    yield own, lengths, Position.model_construct(None, **place)


def rows_of(
    data: Data, reads: Sequence[str | None], writes: Sequence[str] = (), **choices: Any
) -> LoaderRows | StreamRows:
    """Sites of stores (read one after another), a stream or tensors. None is the only site."""
    if not isinstance(first := reads[0], str | None):
        raise InputError(f"site is a {type(first).__name__}. Give a name, and a config as config=.")
    if isinstance(data, Stream):
        sides = ([column_of(data, site) for site in side] for side in (reads, writes))
        return StreamRows(*sides, **choices)
    if isinstance(data, list | tuple) and any(isinstance(one, Stream) for one in data):
        raise InputError("Give one stream, not a list. It can read several sources, with mix=.")
    if stores := stores_in(data):
        names = [stores[0].choose_site(site) for site in (*reads, *writes)]
        columns = {name: [Part(store, name, store[name]) for store in stores] for name in names}
    else:
        tensors = data if isinstance(data, Mapping) else {first or "rows": data}
        only = next(iter(tensors)) if len(tensors) == 1 else None
        names = [site or only or "" for site in (*reads, *writes)]
        if missing := [name for name in names if name not in tensors]:
            raise InputError(f"No rows are given for {missing[0]!r}. Choose from: {list(tensors)}.")
        columns = {
            name: [Part(None, name, as_tensor(tensors[name], "a store or rows").detach())]
            for name in names
        }
    read, written = names[: len(reads)], names[len(reads) :]
    is_named = bool(stores or first or isinstance(data, Mapping))
    sites = {"site": read[0] if is_named else None, "writes": written}
    return LoaderRows(columns, read, written, sites, **choices)


def rows_side_by_side(parts: Sequence[Part], **choices: Any) -> LoaderRows:
    """A crosscoder's sites, whether they are in one store, in several, or tensors."""
    stores, columns, sources = stores_of(parts), {}, []
    for store, site, rows in parts:
        # Tensors count as one more store.
        number = [*map(id, stores), id(None)].index(id(store))
        name = site if len(stores) < 2 or store is None else f"{site} of store {number}"
        if name in columns:
            raise InputError(f"{site!r} is given twice. Give different sites or stores.")
        columns[name] = [Part(store, site, rows.detach() if isinstance(rows, Tensor) else rows)]
        origin = Provenance() if store is None else store.provenance
        sources.append(
            Source(site=site, model=origin.model, revision=origin.revision, store=number)
        )
    return LoaderRows(columns, list(columns), [], {"sources": sources}, **choices)


def stores_in(data: Data) -> list[Store]:
    """The stores that `data` names: none if it is a stream, a tensor or an array."""
    given = list(data) if isinstance(data, list | tuple) else [data]
    named = (one for one in given if not isinstance(one, Stream))
    stores = [one for one in named if isinstance(one, Store | str | os.PathLike)]
    return [as_store(store) for store in stores] if len(stores) == len(given) else []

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
from hookline.errors import HooklineWarning, InputError
from hookline.feed import Loader
from hookline.feed.table import Table
from hookline.parallel import Communicator
from hookline.store import Store, as_store
from hookline.store.aligned import joined
from hookline.store.reader import content_digest, verify_before_use
from hookline.store.rows import in_both
from hookline.store.trees import digest
from hookline.training.rows import Batches, Pair, Position, Site
from hookline.training.settings import Recipe

Data = Store | PathLike | Sequence[Store | PathLike] | Tensor | np.ndarray | Mapping[str, Any]
MEMORY_TYPES = {"shared": "continuous", "distributed": "distributed"}
# Fixed, and not a share of the free memory, so that a run's order is the same on every machine.
_EXACT_ORDER_BYTES = 4 << 30


class LoaderRows:
    """Sites of stores that are read end to end, or of tensors, of which nothing is held out."""

    def __init__(
        self,
        data: Data,
        reads: Sequence[str | None],
        writes: Sequence[str] = (),
        *,
        subset: Any = None,
        holdout: float = 0,
        seed: int = 0,
        memory: str | None = None,
    ) -> None:
        for site in (*reads, *writes):
            if not isinstance(site, str | None):
                raise InputError(
                    f"site is a {type(site).__name__}. Give a name, and a config as config=."
                )
        self._stores, self._data = self._open(data, [*reads, *writes])
        self._holdout, self._seed, self._memory = holdout if self._stores else 0, seed, memory
        is_stores = isinstance(self._data, list)
        if memory and not (is_stores and len(self._data) == 1):
            raise InputError("memory= loads the rows of a single store. Leave it out.")
        first = self._data[0] if is_stores else self._data
        choose = first.choose_site if is_stores else lambda site: site or next(iter(first))
        self._is_named = isinstance(data, Mapping) or is_stores or reads[0] is not None
        self.reads, self.writes = (
            [Site(name, tuple(first[name].shape[1:])) for name in map(choose, sites)]
            for sites in (reads, writes)
        )
        self._names = list(dict.fromkeys(site.name for site in self.reads + self.writes))

        chosen = self._table(self._data, self._names, subset)
        self.total, self._rows = len(chosen.rows), chosen.rows
        self._subset_checksum = None if subset is None else chosen.subset_fingerprint
        if stores := self._data if is_stores else self._stores[:1]:
            parts = [store.split(holdout, seed)[0] for store in stores]
            kept = self._table(stores, self._names, parts).rows if is_stores else parts[0]
            self._rows = in_both(chosen.rows, kept)
        for name in self._names:
            if not (dtype := first[name].dtype).is_floating_point:
                raise InputError(
                    f"Column {name!r} holds {dtype}, not activations. Give floating point."
                )

    def _open(self, data: Any, sites: list[str | None]) -> tuple[list[Store], Any]:
        """The stores, and what a `Loader` takes: those again, or a dict of columns by name."""
        if stores := stores_in(data):
            return stores, stores
        if not isinstance(data, Mapping):
            if len(sites) > 1:
                raise InputError(
                    f"A {type(data).__name__} has no named sites. Give a store, or a dict of "
                    "tensors by site."
                )
            data = {sites[0] or "rows": data}
        names = [*data] if sites == [None] and len(data) == 1 else sites
        for name in names:
            if name not in data:
                raise InputError(f"No rows are given for {name!r}. Choose from: {list(data)}.")
        return [], {name: as_tensor(data[name], "a store or rows").detach() for name in names}

    @staticmethod
    def _table(data: Any, names: list[str], subset: Any) -> Table:
        try:
            return Table(data, names, subset, torch.float32, None)
        except IndexError as error:
            raise InputError(f"{error} Choose a subset of those.") from None

    def __len__(self) -> int:
        return len(self._rows)

    def _stored(self) -> list[tuple[Store, str]]:
        return [(store, name) for store in self._stores for name in self._names]

    def _origin(self) -> dict[str, Any]:
        """The fields of a `Provenance` that name the model and the sites."""
        if len(models_of(self._stores)) > 1:
            warnings.warn(
                "These stores come from different models, so the coder will name none of them.",
                HooklineWarning,
                stacklevel=2,
            )
        site = self.reads[0].name if self._is_named else None
        return {"site": site, "writes": [site.name for site in self.writes]}

    def identity(self) -> dict[str, Any]:
        stores, stored = self._stores, self._stored()
        origins = models_of(stores)
        model, revision = origins.pop() if len(origins) == 1 else (None, None)
        pools = {store.provenance.options.get("pool") for store in stores}
        given = self._data if isinstance(self._data, dict) else {}
        tensors = {name: rows for name, rows in given.items() if isinstance(rows, Tensor)}
        checksums: Any = [content_digest(store, name) for store, name in stored]
        if tensors:
            checksums = [*checksums, digest(tensors)] if checksums else digest(tensors)
        size = 0
        if not tensors:
            size = len(self) * sum((given or stores[0])[name].row_bytes for name in self._names)
        return {
            "provenance": Provenance(
                model=model,
                revision=revision,
                store_fingerprint=",".join(store.fingerprint for store in stores) or None,
                holdout=self._holdout,
                seed=self._seed,
                pool=pools.pop() if len(pools) == 1 else None,
                **self._origin(),
            ),
            "stored_dtype": "tensor" if tensors else stored[0][0][stored[0][1]].stored_dtype,
            "writes": self.writes[0].name if self.writes else None,
            "order": "exact" if self._memory or size <= _EXACT_ORDER_BYTES else "blocked",
            "rows_checksum": json_checksum(checksums),
            "subset_checksum": self._subset_checksum,
        }

    def verify(self) -> None:
        for store in self._stores:
            verify_before_use(store, [name for own, name in self._stored() if own is store])

    def sample(self, count: int, seed: int, layer: int = 0) -> Pair:
        places = np.random.default_rng(seed).choice(len(self), min(len(self), count), replace=False)
        sites = [self.reads[layer], self.writes[layer]] if self.writes else self.reads
        # Several stores may differ in dtype. One is left as it is, which halves the memory.
        dtype = torch.float32 if len(self._stores) > 1 else None
        columns = Table(self._data, [site.name for site in sites], None, dtype, None).columns
        rows = [columns[site.name].gather(self._rows.take(places)) for site in sites]
        return Pair(*rows) if self.writes else Pair(*[joined(rows)] * 2)

    def _pair(self, batch: Mapping[str, Tensor], length: int) -> Pair:
        inputs, *targets = (
            joined([batch[site.name][:length] for site in sites])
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
            order=recipe.order or "auto",
            dtype=torch.float32,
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


class CrossRows(LoaderRows):
    """A crosscoder's sites, which lie side by side whether they are in one store or several."""

    def __init__(self, parts: Sequence[Part], **choices: Any) -> None:
        self._parts, stores = parts, stores_of(parts)
        places = [(id(part.store), part.site) for part in parts]
        if twice := [part for at, part in zip(places, parts, strict=True) if places.count(at) > 1]:
            raise InputError(f"{twice[0].site!r} is given twice. Give different sites or stores.")
        self._is_one_store = len(stores) == 1 and all(part.store is not None for part in parts)
        names = [
            part.site if len(stores) < 2 or part.store is None else f"{part.site} of store {number}"
            for part, number in zip(parts, self._numbers(), strict=True)
        ]
        super().__init__(stores, names, **choices)

    def _numbers(self) -> list[int]:
        """Each site's store, counted from 0. Tensors count as one more."""
        stores = [*map(id, stores_of(self._parts)), id(None)]
        return [stores.index(id(part.store)) for part in self._parts]

    def _open(self, data: Any, sites: list[str | None]) -> tuple[list[Store], Any]:
        if self._is_one_store:
            return data, data
        columns = (part.rows for part in self._parts)
        columns = (rows.detach() if isinstance(rows, Tensor) else rows for rows in columns)
        return data, dict(zip(sites, columns, strict=True))

    def _stored(self) -> list[tuple[Store, str]]:
        return [(part.store, part.site) for part in self._parts if part.store is not None]

    def _origin(self) -> dict[str, Any]:
        sources = []
        for part, number in zip(self._parts, self._numbers(), strict=True):
            model, revision = (None, None) if part.store is None else models_of([part.store]).pop()
            sources.append(Source(site=part.site, model=model, revision=revision, store=number))
        return {"sources": sources}


def models_of(stores: Sequence[Store]) -> set[tuple[str | None, str | None]]:
    return {(store.provenance.model, store.provenance.revision) for store in stores}


def stores_in(data: Data) -> list[Store]:
    """The stores that `data` names: none if it is a tensor or an array."""
    given = list(data) if isinstance(data, list | tuple) else [data]
    stores = [one for one in given if isinstance(one, Store | str | os.PathLike)]
    return [as_store(store) for store in stores] if len(stores) == len(given) else []

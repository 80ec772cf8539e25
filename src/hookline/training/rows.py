"""Where training's rows come from: stores, or a tensor."""

import os
import warnings
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pydantic
import torch
from torch import Tensor

from hookline._files import PathLike
from hookline._sealed import json_checksum
from hookline._tensors import as_tensor
from hookline.coders import Provenance
from hookline.coders.normalising import Normalise, normalised
from hookline.errors import HooklineWarning, InputError
from hookline.feed import Loader
from hookline.feed.state import State as LoaderState
from hookline.feed.table import Table
from hookline.parallel import Communicator
from hookline.store import Store, as_store
from hookline.store.reader import content_digest, verify_before_use
from hookline.store.rows import in_both
from hookline.store.trees import digest
from hookline.training.settings import Recipe

Data = Store | PathLike | Sequence[Store | PathLike] | Tensor | np.ndarray
MEMORY_TYPES = {"shared": "continuous", "distributed": "distributed"}
# Fixed, and not a share of the free memory, so that a run's order is the same on every machine.
_EXACT_ORDER_BYTES = 4 << 30


class Position(pydantic.BaseModel, frozen=True, extra="forbid"):
    """How far a run has come."""

    step: int = 0
    rows: int = 0
    loader: dict[str, Any] | None = None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.step or self.loader:
            loader = LoaderState.model_validate(self.loader)
            batch = max(1, loader.global_batch_size)
            rows = loader.epoch * loader.rows + min(loader.step * batch, loader.rows)
            if (count_steps(rows, max(1, loader.rows), batch), rows) != (self.step, self.rows):
                raise ValueError("the run and its loader are not at the same place")
        return self


def count_steps(rows: int, available: int, batch_size: int) -> int:
    """Every epoch ends with a short batch, and so may the run."""
    epochs, rest = divmod(rows, available)
    return epochs * -(-available // batch_size) + -(-rest // batch_size)


class Pair(NamedTuple):
    """Some rows as a coder reads them, and as it should write them. For an SAE they are one."""

    inputs: Tensor
    targets: Tensor

    def normalised(self, how: Normalise | None) -> "Pair":
        """Only an SAE normalises, so then the targets are the inputs."""
        return self if how is None else Pair(*[normalised(self.inputs, how)] * 2)

    def components(self) -> list["Pair"]:
        """A pair of matrices for each independent coder."""
        if self.inputs.ndim == 2:
            return [self]
        return list(map(Pair, self.inputs.unbind(1), self.targets.unbind(1)))


Batches = Generator[tuple[Pair, list[int], Position], None, None]
"""This rank's float32 part of each batch, every rank's number of rows, and the position after."""


class RowSource(Protocol):
    """All that the trainer knows of its rows."""

    total: int
    """The rows, with those that are held out."""
    shapes: tuple[tuple[int, ...], ...]
    """Of one row of the inputs, and of the targets."""

    def __len__(self) -> int:
        """The rows to train on."""

    def identity(self) -> dict[str, Any]:
        """The fields of a `Recipe` that say which rows these are, and which are held out."""

    def verify(self) -> None:
        """Raise if the rows are damaged."""

    def sample(self, count: int, seed: int) -> Pair:
        """Up to `count` training rows at random, in any dtype, the same on every rank."""

    def batches(
        self, recipe: Recipe, after: Position, device: torch.device, room: int, comm: Communicator
    ) -> Batches:
        """The rest of the run's batches. They may take `room` bytes of the device's memory."""


class LoaderRows:
    """Stores or a tensor, read through a `Loader`. Nothing of a tensor is held out."""

    def __init__(
        self,
        data: Data,
        site: str | None,
        writes: str | None = None,
        *,
        subset: Any = None,
        holdout: float = 0,
        seed: int = 0,
        memory: str | None = None,
    ) -> None:
        if not isinstance(site, str | None):
            raise InputError(
                f"site is a {type(site).__name__}. Give a name, and a config as config=."
            )
        self._stores = stores = stores_in(data)
        self._site, self._writes = stores[0].choose_site(site) if stores else site, writes
        self._columns = [self._site or "rows", writes or self._site or "rows"]
        self._data: Any = stores or {self._columns[0]: as_tensor(data, "a store or rows").detach()}
        self._holdout, self._seed, self._memory = holdout if stores else 0, seed, memory
        if memory and len(stores) != 1:
            raise InputError("memory= loads the rows of a single store. Leave it out.")

        chosen = self._table(subset)
        self.total, self._rows = len(chosen.rows), chosen.rows
        self._subset_checksum = None if subset is None else chosen.subset_fingerprint
        if stores:
            parts = [store.split(holdout, seed)[0] for store in stores]
            self._rows = in_both(chosen.rows, self._table(parts).rows)
        first: Any = stores[0] if stores else self._data
        columns = [first[name] for name in self._columns]
        self.shapes = tuple(tuple(column.shape[1:]) for column in columns)
        for name, column in zip(self._columns, columns, strict=True):
            if not column.dtype.is_floating_point:
                raise InputError(
                    f"Column {name!r} holds {column.dtype}, not activations. Give floating point."
                )

    def _table(self, subset: Any) -> Table:
        try:
            return Table(self._data, self._columns, subset, torch.float32, None)
        except IndexError as error:
            raise InputError(f"{error} Choose a subset of those.") from None

    def __len__(self) -> int:
        return len(self._rows)

    def identity(self) -> dict[str, Any]:
        stores, names = self._stores, dict.fromkeys(self._columns)
        origins = {(store.provenance.model, store.provenance.revision) for store in stores}
        if len(origins) > 1:
            warnings.warn(
                "These stores come from different models, so the SAE will name none of them.",
                HooklineWarning,
                stacklevel=2,
            )
        model, revision = origins.pop() if len(origins) == 1 else (None, None)
        pools = {store.provenance.options.get("pool") for store in stores}
        checksums = [content_digest(store, name) for store in stores for name in names]
        size = len(self) * sum(stores[0][name].row_bytes for name in names) if stores else 0
        return {
            "provenance": Provenance(
                model=model,
                revision=revision,
                site=self._site,
                store_fingerprint=",".join(store.fingerprint for store in stores) or None,
                holdout=self._holdout,
                seed=self._seed,
                pool=pools.pop() if len(pools) == 1 else None,
            ),
            "stored_dtype": stores[0][self._columns[0]].stored_dtype if stores else "tensor",
            "writes": self._writes,
            "order": "exact" if self._memory or size <= _EXACT_ORDER_BYTES else "blocked",
            "rows_checksum": json_checksum(checksums or digest(self._data)),
            "subset_checksum": self._subset_checksum,
        }

    def verify(self) -> None:
        for store in self._stores:
            verify_before_use(store, self._columns)

    def sample(self, count: int, seed: int) -> Pair:
        places = np.random.default_rng(seed).choice(len(self), min(len(self), count), replace=False)
        # Several stores may differ in dtype. One is left as it is, which halves the memory.
        dtype = torch.float32 if len(self._stores) > 1 else None
        columns = Table(self._data, self._columns, None, dtype, None).columns
        rows = {name: column.gather(self._rows.take(places)) for name, column in columns.items()}
        return Pair(*(rows[name] for name in self._columns))

    def batches(
        self, recipe: Recipe, after: Position, device: torch.device, room: int, comm: Communicator
    ) -> Batches:
        names, loaded = list(dict.fromkeys(self._columns)), None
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
                    own = Pair(*(batch[name][: lengths[comm.get_rank()]] for name in self._columns))
                    place = {"step": step, "rows": rows, "loader": loader.state_dict()}
                    yield own, lengths, Position.model_construct(None, **place)


def stores_in(data: Data) -> list[Store]:
    """The stores that `data` names: none if it is a tensor or an array."""
    given = list(data) if isinstance(data, list | tuple) else [data]
    stores = [one for one in given if isinstance(one, Store | str | os.PathLike)]
    return [as_store(store) for store in stores] if len(stores) == len(given) else []

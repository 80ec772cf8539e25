"""Which rows a batch gives, and the columns that travel with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hookline._arguments import check_choice
from hookline.collection.axes import by_position, by_sample, check_samples
from hookline.collection.runner import Result
from hookline.errors import InputError
from hookline.hooks.sites import Site
from hookline.models import Batch
from hookline.store.chunks import OUTPUTS
from hookline.store.manifest import ColumnSpec
from hookline.store.shard import Piece
from hookline.store.trees import is_texts, leaves, map_leaves

_ROWS = ("samples", "tokens", "patches")
_POOLS = ("mean", "first", "last")

Columns = dict[str, Tensor]


@dataclass
class Layout:
    """`rows` says what the axes after the first one are; `pool` reduces positions to one row."""

    rows: str
    pool: str | None = None
    keep_first: bool = True
    max_norm: float | None = None
    extras: tuple[str, ...] = ()
    trees: dict[str, Any] = field(default_factory=dict, init=False)
    labels: dict[str, int] = field(default_factory=dict, init=False)
    # Of each column's rows, once the store has begun.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        check_choice("rows", self.rows, _ROWS)
        if self.pool is not None:
            check_choice("pool", self.pool, _POOLS)
        if self.max_norm is not None and not 0 < self.max_norm < float("inf"):
            raise InputError(f"max_norm is {self.max_norm}, and must be a number above 0.")
        if not (self.keep_first or self.has_positions):
            raise InputError('keep_first=False needs positions. Add rows="tokens" or pool=.')

    @property
    def has_positions(self) -> bool:
        return self.rows != "samples" or self.pool is not None

    @property
    def options(self) -> dict[str, Any]:
        names = ("rows", "pool", "keep_first", "max_norm")
        return {**{name: getattr(self, name) for name in names}, "saved": list(self.extras)}

    def expect(self, columns: Sequence[ColumnSpec]) -> None:
        self.shapes = {column.name: column.shape for column in columns}

    def note_labels(self, batch: Batch) -> None:
        """Number string labels in the order they appear. Every rank sees every batch for this."""
        targets: Any = batch.targets
        if "target" in self.extras and is_texts(targets):
            for label in targets:
                self.labels.setdefault(str(label), len(self.labels))

    def piece(self, number: int, digest: int, batch: Batch, result: Result) -> Piece:
        sites = {site.name: by_sample(site, value, batch) for site, value in result.sites.items()}
        others = self._extras(batch, result)
        left_out = {"past_context": batch.cut} if batch.cut else {}
        if self.has_positions:
            sites, others = self._select(batch, list(result.sites), sites, others, left_out)
        if clashes := set(sites) & set(others):
            name = clashes.pop()
            raise InputError(f"The store has a column {name!r} already. Use '{name}:output'.")
        columns = {**sites, **others}
        if self.max_norm is not None:
            norms = [_norms(value) for value in sites.values()]
            too_large = torch.stack(norms).amax(0) > self.max_norm
            left_out["max_norm"] = int(too_large.sum())
            columns = _only(columns, ~too_large)
        return Piece(number, digest, columns, left_out, _sequences(batch))

    def _extras(self, batch: Batch, result: Result) -> dict[str, Tensor]:
        columns = {}
        for part, tree in extra_parts(batch, result, self.extras).items():
            if is_texts(tree) and part == "target":
                tree = torch.tensor([self.labels[str(label)] for label in tree])
            self.trees[part] = map_leaves(tree, lambda name, _: name, part)
            for name, leaf in leaves(tree, part).items():
                columns[name] = check_samples(name, leaf, len(batch.documents))
        self.trees[OUTPUTS] = {site.name: site.name for site in result.sites}
        return columns

    def _select(
        self,
        batch: Batch,
        sites: Sequence[Site],
        values: Columns,
        extras: Columns,
        left_out: dict[str, int],
    ) -> tuple[Columns, Columns]:
        """The sites' rows and the other columns: of each kept position, or pooled over them."""
        spread = {
            site.name: by_position(site, values[site.name], batch, patches=self.rows == "patches")
            for site in sites
            # A site such as a pooler has one row per sample already.
            if not (self.pool and values[site.name].ndim < 3)
        }
        mask = _mask(batch, spread)
        position = mask.cumsum(1) - 1
        exclude = {"padding": ~mask, **batch.exclude}
        if not self.keep_first:
            gone = torch.stack(list(exclude.values())).any(0)
            exclude.setdefault("first_position", ~gone & (position == 0))
        left_out |= {reason: int(excluded.sum()) for reason, excluded in exclude.items()}
        kept = ~torch.stack(list(exclude.values())).any(0)
        if not self.pool:
            sample, place = kept.nonzero(as_tuple=True)
            others = _only(_identities(batch), sample)
            others["position"] = position[sample, place].int()
            if batch.tokens is not None and batch.tokens.shape == mask.shape:
                others["token"] = batch.tokens.cpu()[sample, place].int()
            others |= {n: one[sample, place] for n, one in batch.columns.items() if one.ndim == 2}
            for name, value in extras.items():
                others[name] = self._at_positions(name, value, mask.shape[1])[sample, place]
            return _only(spread, (sample, place)), others
        filled = kept.any(1)
        left_out["empty_sample"] = int((~filled).sum())
        pooled = values | {name: self._pool(value, kept) for name, value in spread.items()}
        return _only(pooled, filled), _only(_identities(batch) | extras, filled)

    def _at_positions(self, name: str, value: Tensor, positions: int) -> Tensor:
        """A label, input or prediction as (samples, positions, ...), repeated if need be."""
        # A vector per sample stays that in a batch that happens to have as many positions.
        if self.shapes.get(name) != value.shape[1:]:
            if value.shape[1:2] == (positions,):
                return value
            if self.rows == "patches" and value.ndim == 3 and value.shape[1:].numel() == positions:
                return value.flatten(1)
        return value[:, None].expand(-1, positions, *value.shape[1:])

    def _pool(self, value: Tensor, mask: Tensor) -> Tensor:
        mask = mask.to(value.device)
        if self.pool == "mean":
            real = mask.view(*mask.shape, *[1] * (value.ndim - 2))
            # `where`, not a product: padding may hold NaN.
            wide = torch.promote_types(value.dtype, torch.float32)
            mean = torch.where(real, value, 0).sum(1, dtype=wide) / real.sum(1)
            return mean.to(value.dtype) if value.is_floating_point() else mean
        # argmax gives the first of equal values.
        place = (mask.int() if self.pool == "first" else mask.cumsum(1)).argmax(1)
        return value[torch.arange(len(value), device=value.device), place]


def _only(columns: Columns, index: Tensor | tuple[Tensor, Tensor]) -> Columns:
    return {name: value[index] for name, value in columns.items()}


def extra_parts(batch: Batch, result: Result, wanted: tuple[str, ...]) -> dict[str, Any]:
    """The batch's target, prediction and input, as far as they are `wanted`."""
    if "target" in wanted and batch.targets is None:
        raise InputError(
            "save_target=True, but a batch has no target. Yield (x, y), or a dict with 'labels'."
        )
    inputs = batch.args[0] if len(batch.args) == 1 else batch.args or batch.kwargs
    parts = {"target": batch.targets, "prediction": result.prediction, "input": inputs}
    return {part: parts[part] for part in wanted}


def _mask(batch: Batch, sites: Mapping[str, Tensor]) -> Tensor:
    shape = next((value.shape[:2] for value in sites.values()), (len(batch.documents), 1))
    mask = torch.ones(shape, dtype=torch.bool) if batch.mask is None else batch.mask.cpu()
    for name, value in sites.items():
        if value.shape[:2] != mask.shape:
            raise InputError(
                f"Site {name!r} has shape {tuple(value.shape)}, but "
                f"{'the first site' if batch.mask is None else 'the mask'} has {mask.shape[1]} "
                "positions, so their rows would not line up. Choose sites that have those "
                "positions on their second axis, and collect the others into another store."
            )
    return mask


def _identities(batch: Batch) -> dict[str, Tensor]:
    sequences = {} if batch.sequences is None else {"sequence": batch.sequences}
    others = {name: value for name, value in batch.columns.items() if value.ndim == 1}
    return {"document": batch.documents, **sequences, **others}


def _norms(rows: Tensor) -> Tensor:
    flat = rows.reshape(len(rows), rows.shape[1:].numel())
    return torch.linalg.vector_norm(flat.float(), dim=1).cpu()


def _sequences(batch: Batch) -> dict[int, Tensor]:
    if batch.tokens is None or batch.sequences is None:
        return {}
    mask = torch.ones_like(batch.tokens, dtype=torch.bool) if batch.mask is None else batch.mask
    rows = zip(batch.sequences.tolist(), batch.tokens.cpu(), mask.cpu(), strict=True)
    return {number: tokens[real] for number, tokens, real in rows}

"""Which rows a batch gives, and the columns that travel with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookline.collection.runner import Result
from hookline.errors import InputError
from hookline.sources import Batch
from hookline.store.chunks import OUTPUTS
from hookline.store.shard import Piece
from hookline.store.trees import is_texts, leaves, map_leaves

_ROWS = ("samples", "tokens", "patches")
_POOLS = ("mean", "first", "last")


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

    def __post_init__(self) -> None:
        if self.rows not in _ROWS:
            raise InputError(f"rows is {self.rows!r}. Choose one of: {', '.join(_ROWS)}.")
        if self.pool not in (None, *_POOLS):
            raise InputError(f"pool is {self.pool!r}. Choose one of: {', '.join(_POOLS)}.")
        if self.max_norm is not None and not 0 < self.max_norm < float("inf"):
            raise InputError(f"max_norm is {self.max_norm}, and must be a number above 0.")

    @property
    def has_positions(self) -> bool:
        return self.rows != "samples" or self.pool is not None

    @property
    def options(self) -> dict[str, Any]:
        names = ("rows", "pool", "keep_first", "max_norm")
        return {**{name: getattr(self, name) for name in names}, "saved": list(self.extras)}

    def note_labels(self, batch: Batch) -> None:
        """Number string labels in the order they appear. Every rank sees every batch for this."""
        targets: Any = batch.targets
        if "target" in self.extras and is_texts(targets):
            for label in targets:
                self.labels.setdefault(str(label), len(self.labels))

    def piece(self, number: int, digest: int, batch: Batch, result: Result) -> Piece:
        count = len(batch.documents)
        sites = {name: check_samples(name, value, count) for name, value in result.sites.items()}
        extras = self._extras(batch, result)
        left_out: dict[str, int] = {}
        if self.has_positions:
            sites = {name: self._by_position(name, value) for name, value in sites.items()}
            mask = _mask(batch, sites)
            left_out["padding"] = int((~mask).sum())
            if self.pool:
                sites, others = self._pooled(batch, mask, sites, extras, left_out)
            else:
                sites, others = self._positions(batch, mask, sites, extras, left_out)
        else:
            others = extras
        if clashes := set(sites) & set(others):
            name = clashes.pop()
            raise InputError(f"The store has a column {name!r} already. Use '{name}:output'.")
        columns = {**sites, **others}
        if self.max_norm is not None:
            norms = [_norms(value) for value in sites.values()]
            too_large = torch.stack(norms).amax(0) > self.max_norm
            left_out["max_norm"] = int(too_large.sum())
            columns = {name: value[~too_large] for name, value in columns.items()}
        return Piece(number, digest, columns, left_out, _sequences(batch))

    def _extras(self, batch: Batch, result: Result) -> dict[str, Tensor]:
        columns = {}
        for part, tree in extra_parts(batch, result, self.extras).items():
            if is_texts(tree) and part == "target":
                tree = torch.tensor([self.labels[str(label)] for label in tree])
            self.trees[part] = map_leaves(tree, lambda name, _: name, part)
            for name, leaf in leaves(tree, part).items():
                columns[name] = check_samples(name, leaf, len(batch.documents))
        self.trees[OUTPUTS] = {site: site for site in result.sites}
        return columns

    def _by_position(self, name: str, value: Tensor) -> Tensor:
        """`value` as (samples, positions, ...)."""
        if value.ndim < 3:
            raise InputError(
                f"Site {name!r} has shape {tuple(value.shape)}, with no axis of positions. Choose "
                'a site of shape (samples, positions, width), or rows="samples" without pooling.'
            )
        feature_map = self.rows == "patches" and value.ndim > 3
        return value.flatten(2).transpose(1, 2) if feature_map else value

    def _positions(
        self,
        batch: Batch,
        mask: Tensor,
        sites: dict[str, Tensor],
        extras: dict[str, Tensor],
        left_out: dict[str, int],
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        if batch.mask is None and (wide := [name for name, v in sites.items() if v.ndim > 3]):
            raise InputError(
                f"Site {wide[0]!r} has shape {tuple(sites[wide[0]].shape)}, and no mask says which "
                'axis holds the positions. For (samples, channels, ...) use rows="patches"; '
                "otherwise add an attention_mask to the batch."
            )
        position = mask.cumsum(1) - 1
        exclude = dict(batch.exclude)
        if not self.keep_first:
            exclude.setdefault("first_position", mask & (position == 0))
        kept = mask
        for reason, excluded in exclude.items():
            left_out[reason] = int(excluded.sum())
            kept = kept & ~excluded
        sample, place = kept.nonzero(as_tuple=True)
        others = {name: ids[sample] for name, ids in _identities(batch).items()}
        others["position"] = position[sample, place].int()
        if batch.tokens is not None:
            others["token"] = batch.tokens.cpu()[sample, place].int()
        for name, value in extras.items():
            others[name] = value[sample, place] if value.shape[:2] == mask.shape else value[sample]
        return {name: value[sample, place] for name, value in sites.items()}, others

    def _pooled(
        self,
        batch: Batch,
        mask: Tensor,
        sites: dict[str, Tensor],
        extras: dict[str, Tensor],
        left_out: dict[str, int],
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        filled = mask.any(1)
        left_out["empty_sample"] = int((~filled).sum())
        others = {name: value[filled] for name, value in {**_identities(batch), **extras}.items()}
        return {name: self._pool(value, mask)[filled] for name, value in sites.items()}, others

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


def extra_parts(batch: Batch, result: Result, wanted: tuple[str, ...]) -> dict[str, Any]:
    """The batch's target, prediction and input, as far as they are `wanted`."""
    if "target" in wanted and batch.targets is None:
        raise InputError(
            "save_target=True, but a batch has no target. Yield (x, y), or a dict with 'labels'."
        )
    inputs = batch.args[0] if len(batch.args) == 1 else batch.args or batch.kwargs
    parts = {"target": batch.targets, "prediction": result.prediction, "input": inputs}
    return {part: _arrays_as_tensors(parts[part]) for part in wanted}


def _arrays_as_tensors(tree: Any) -> Any:
    numbers = isinstance(tree, list | tuple) and all(isinstance(v, int | float) for v in tree)
    if numbers or isinstance(tree, np.ndarray):
        return torch.tensor(np.asarray(tree))
    return tree


def check_samples(name: str, value: Any, count: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise InputError(
            f"{name!r} is a {type(value).__name__}, and only tensors can be stored. Leave it out "
            "(for a language model's cache, set use_cache=False), or capture a site in its place."
        )
    if value.shape[:1] != (count,):
        raise InputError(
            f"{name!r} has shape {tuple(value.shape)}, but the batch has {count} samples, so its "
            "rows cannot be matched with them. Choose a site or an element (as in ':output[0]') "
            "that has the samples on its first axis."
        )
    return value


def _mask(batch: Batch, sites: Mapping[str, Tensor]) -> Tensor:
    shape = next(iter(sites.values())).shape[:2]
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
    return {"document": batch.documents, **sequences}


def _norms(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), rows.shape[1:].numel()).float().norm(dim=1).cpu()


def _sequences(batch: Batch) -> dict[int, Tensor]:
    if batch.tokens is None or batch.sequences is None or batch.mask is None:
        return {}
    rows = zip(batch.sequences.tolist(), batch.tokens.cpu(), batch.mask.cpu(), strict=True)
    return {number: tokens[real] for number, tokens, real in rows}

"""Checking that a model is the one whose rows a store holds.

Equal weights do not prove it, since a hook, `steer` or a patched `forward` leaves them as they are.
So one batch is also run again.
"""

from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pydantic
import torch
from torch import Tensor, nn

from hookline.collection.resume import ARITHMETIC, SOFTWARE, Found, Task, changed
from hookline.collection.runner import weights_fingerprint
from hookline.models import placement
from hookline.store import Store
from hookline.store.codecs import dtype_name
from hookline.store.manifest import Provenance
from hookline.store.shard import Piece
from hookline.store.shard_folder import ShardFolder
from hookline.store.splits import mix_bits

# How far rows may differ, as a share of their norm: by the rounding of storage, of the same
# arithmetic in another order, and of another device or dtype.
_STORAGE = {"float16": 0.001, "bfloat16": 0.004, "int8": 0.05}
_SAME_ARITHMETIC = 0.001
_OTHER_ARITHMETIC = 0.1
_SKETCHED_ROWS, _SKETCH_WIDTH = 64, 8


def weights_hash(module: nn.Module, stored: str | None) -> str:
    """A hash of the weights that is the same whether a bf16 checkpoint runs in bf16 or float32.

    Some stores hold a hash that was taken in the dtype that their model ran in. If `stored` is such
    a hash of these weights, it is returned, so that the store is recognised.
    """
    widened = weights_fingerprint(module, torch.float32)
    if stored is None or stored == widened:
        return widened
    others = (weights_fingerprint(module, dtype) for dtype in (None, torch.bfloat16, torch.float16))
    return stored if stored in others else widened


def has_other_weights(module: nn.Module, origin: Provenance) -> bool:
    """False where that cannot be known: other libraries may build the same model of other parts."""
    comparable = origin.options.get(SOFTWARE) == _software()
    return comparable and weights_hash(module, origin.weights) != origin.weights


def narrow_dtype(origin: Provenance) -> list[str]:
    """The dtype of 16 bits that the store's model ran in, if it did."""
    return [one for one in origin.options.get(ARITHMETIC, "").split()[-1:] if one.endswith("16")]


def with_circumstances(origin: Provenance, model: nn.Module) -> Provenance:
    options = origin.options | {ARITHMETIC: _arithmetic(model), SOFTWARE: _software()}
    return origin.model_copy(update={"options": options})


def _software() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))


def _arithmetic(model: nn.Module) -> str:
    """The kind of device that the model runs on, and its dtype, such as "cpu float32"."""
    device, dtype = placement.device_of(model), placement.dtype_of(model)
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name} {dtype_name(dtype)}"


class Witness:
    """The first batch of the first intact shard that has rows."""

    def __init__(self, found: Found) -> None:
        manifest = found.manifest
        if manifest is not None and not found.finished:
            manifest = manifest.with_records(found.records)
        shards = [] if manifest is None else manifest.shards
        self._manifest, self._number = manifest, next((s.start for s in shards if s.rows), None)
        self._task: Task | None = None

    def note(self, task: Task) -> Task:
        """Call this with every task, since the data can be read only once."""
        if task.number == self._number:
            self._task = task
        return task

    def check(self, root: Path, run: Callable[[Task], Piece], model: nn.Module) -> None:
        if self._manifest is None or self._task is None:
            return
        store, fresh = Store(ShardFolder(root, self._manifest)), run(self._task)
        if not fresh.rows:
            return
        if "position" in store and not torch.equal(
            store["position"][: fresh.rows], fresh.columns["position"]
        ):
            raise changed(root, "other positions are kept now")
        same = store.provenance.options.get(ARITHMETIC) == _arithmetic(model)
        for column in (column for column in self._manifest.columns if column.site):
            rows = fresh.columns[column.name]
            limit = _STORAGE.get(column.dtype, 0) + (
                _SAME_ARITHMETIC if same else _OTHER_ARITHMETIC
            )
            if (distance := _distance(store[column.name][: len(rows)], rows)) <= limit:
                continue
            # A model that draws random numbers, or adds in no fixed order, differs from itself.
            if distance > limit + 4 * _distance(run(self._task).columns[column.name], rows):
                raise changed(
                    root,
                    f"the model now gives other rows at {column.name}, though its weights are the "
                    "same (is it being steered or edited, or was it then?)",
                )


class Sketch(pydantic.BaseModel, frozen=True, extra="forbid"):
    """A few numbers for each of a stream's first rows, by which a run knows its model again."""

    arithmetic: str
    sites: dict[str, list[list[float]]]

    @classmethod
    def of(cls, model: nn.Module, rows: Mapping[str, Tensor]) -> "Sketch":
        sites = {}
        for site, values in rows.items():
            flat = values[:: -(-len(values) // _SKETCHED_ROWS)].flatten(1).cpu().double().numpy()
            bits = mix_bits(np.arange(1, flat.shape[1] * _SKETCH_WIDTH + 1, dtype=np.uint64)) % 2
            sites[site] = (flat @ (bits.reshape(-1, _SKETCH_WIDTH) - 0.5)).tolist()
        return cls(arithmetic=_arithmetic(model), sites=sites)

    def changed_sites(self, before: "Sketch") -> list[str]:
        limit = _STORAGE["bfloat16"] if self.arithmetic == before.arithmetic else _OTHER_ARITHMETIC
        return [
            site
            for site in self.sites.keys() & before.sites.keys()
            if _distance(torch.tensor(before.sites[site]), torch.tensor(self.sites[site])) > limit
        ]


def _distance(before: Tensor, now: Tensor) -> float:
    """The root mean square of each row's difference over its norm, so a huge row hides nothing."""
    if before.shape != now.shape:
        return float("inf")
    before, now = (rows.cpu().double().reshape(len(rows), -1) for rows in (before, now))
    sizes = torch.maximum(before.norm(dim=1), now.norm(dim=1))
    # Storage rounds a row that is nearly zero by more than a share of its own size.
    sizes = sizes.clamp(min=max(float(sizes.median()), 1e-4))
    return float(((before - now).norm(dim=1) / sizes).square().mean().sqrt())

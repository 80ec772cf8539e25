"""Rows to bytes and back. Nothing that would not survive the trip gets through."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from hookline._tensors import as_bytes
from hookline.errors import InputError
from hookline.store.manifest import ITEM_BYTES, Calibration, ColumnSpec
from hookline.store.statistics import Statistics

DTypeLike = str | torch.dtype | None

# How many rows the int8 codec sees before it fixes each channel's centre and spread.
CALIBRATION_ROWS = 2048

_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_VALUES_AT_ONCE = 1 << 19


def dtype_name(dtype: str | torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return _ALIASES.get(name, name)


def storage_dtype(dtype: DTypeLike) -> str | None:
    """The checked name of a dtype that activations may be stored as."""
    if dtype is not None and dtype_name(dtype) not in (*_ALIASES.values(), "int8"):
        raise InputError(f"Cannot store activations as {dtype}. Choose fp16, bf16, fp32 or int8.")
    return None if dtype is None else dtype_name(dtype)


def plan_columns(
    sample: Mapping[str, torch.Tensor], sites: Collection[str], dtype: str | None
) -> list[ColumnSpec]:
    """Columns for rows like `sample`. `dtype` applies to the floating-point sites."""
    columns = []
    for number, (name, rows) in enumerate(sample.items()):
        if dtype_name(rows.dtype) not in ITEM_BYTES or 0 in rows.shape[1:]:
            raise InputError(
                f"{name!r} has dtype {rows.dtype} and shape {tuple(rows.shape)}, which a store "
                f"cannot hold. Rows must not be empty, and be one of: {', '.join(ITEM_BYTES)}."
            )
        encoded = dtype if name in sites and rows.is_floating_point() else None
        columns.append(
            ColumnSpec(
                name=name,
                folder=f"{number}-{re.sub(r'[^A-Za-z0-9._-]', '_', name)[:80]}",
                dtype=encoded or dtype_name(rows.dtype),
                shape=tuple(rows.shape[1:]),
                site=name in sites,
                calibration=_calibrate(name, rows) if encoded == "int8" else None,
            )
        )
    return columns


def _calibrate(name: str, rows: torch.Tensor) -> Calibration:
    _check_finite(name, rows)
    channels = rows.cpu().double().reshape(-1, rows.shape[-1] if rows.ndim > 1 else 1)
    spread = channels.std(0, correction=0)
    # A channel that is nearly still in the sample may move later, and would then take the whole
    # of its row's range.
    floor = float(spread.median() / 4) or float(spread.mean()) or 1.0
    return Calibration(
        centre=channels.mean(0).float().tolist(), spread=spread.clamp(min=floor).float().tolist()
    )


def _check_finite(name: str, rows: torch.Tensor) -> None:
    if not _finite(rows):
        remedy = (
            "Give every sample a label, or leave out those that have none."
            if name.partition(".")[0] == "target"
            else "Check the model's weights and its inputs. If it runs in fp16, it may have "
            "overflowed: run it in bf16 or fp32 (--model-dtype bf16)."
        )
        raise InputError(
            f"{name!r} holds {'a NaN' if rows.isnan().any() else 'an infinity'}, so the batch was "
            f"not stored. {remedy}"
        )


def _finite(rows: torch.Tensor) -> bool:
    return all(bound.isfinite() for bound in torch.aminmax(rows))


class Encoded(NamedTuple):
    """Some rows of one column: their bytes, (n, row_bytes) on the CPU, and their statistics."""

    raw: torch.Tensor
    statistics: Statistics | None


class Codec:
    """Encodes and decodes one column. With `device`, it decodes there without a copy."""

    def __init__(self, spec: ColumnSpec, device: torch.device | None = None) -> None:
        self.spec = spec
        self.dtype: torch.dtype = torch.float32 if spec.calibration else getattr(torch, spec.dtype)
        if spec.calibration:
            self._centre = torch.tensor(spec.calibration.centre, dtype=torch.float32, device=device)
            self._spread = torch.tensor(spec.calibration.spread, dtype=torch.float32, device=device)

    def decode(self, raw: torch.Tensor) -> torch.Tensor:
        """(n, row_bytes) bytes as (n, ...) rows: a view, unless the column is quantised."""
        shape = (len(raw), *self.spec.shape)
        if not len(raw):
            return torch.empty(shape, dtype=self.dtype, device=raw.device)
        if not self.spec.calibration:
            return raw.view(self.dtype).reshape(shape)
        scale = raw[:, -4:].flatten().clone().view(torch.float32)
        rows = raw[:, :-4].view(torch.int8).float().mul_(scale[:, None])
        channels = rows.view(-1, self.spec.channels)
        centre, spread = self._centre.to(raw.device), self._spread.to(raw.device)
        return torch.addcmul(centre, channels, spread, out=channels).view(shape)

    def encode(self, rows: torch.Tensor, positions: torch.Tensor | None = None) -> Encoded:
        """Check, encode and measure (n, ...) rows, on their own device. The bytes are a copy."""
        spec = self.spec
        if tuple(rows.shape[1:]) != spec.shape:
            raise InputError(
                f"Rows of {spec.name!r} have shape {spec.shape}, but this batch's have "
                f"{tuple(rows.shape[1:])}. A column's rows all have one shape: pad them alike, "
                "or store one row per token."
            )
        # The statistics need float64, which MPS lacks.
        rows = rows.detach().cpu() if rows.device.type == "mps" else rows.detach()
        raw = torch.empty(len(rows), spec.row_bytes, dtype=torch.uint8)
        statistics = None
        # In slices that stay in the processor's cache, through the several passes made over each.
        step = max(1, _VALUES_AT_ONCE * (64 if rows.is_cuda else 1) // max(1, rows[:1].numel()))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            raw[start : start + step], stored = self._encode(part)
            if spec.site and part.is_floating_point():
                where = None if positions is None else positions[start : start + step]
                measured = Statistics.of(part, stored, where)
                statistics = statistics + measured if statistics else measured
        return Encoded(raw, statistics)

    def _encode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows' bytes, and the values that those bytes stand for."""
        if self.spec.calibration:
            raw = self._quantise(rows.float())
            stored = self.decode(raw)
        else:
            stored = rows.to(self.dtype)
            self._check_cast(rows, stored)
            raw = as_bytes(stored).view(len(rows), -1)
        if stored.is_floating_point() and not _finite(stored):
            _check_finite(self.spec.name, rows)
            wider = "bf16" if self.dtype == torch.float16 else "fp64"
            raise InputError(
                f"{self.spec.name!r} holds the value {float(rows.abs().max()):.4g}, which is too "
                f"large for {self.spec.dtype}, so the batch was not stored. Store it as {wider}, "
                f'in a new folder: --dtype {wider}, or dtype="{wider}" in Python.'
            )
        return raw, stored

    def _check_cast(self, rows: torch.Tensor, stored: torch.Tensor) -> None:
        """Only activations may be rounded: a label of 0.5 must not become the 0 of an int64."""
        if stored is rows or (self.spec.site and self.dtype.is_floating_point):
            return
        if not torch.equal(stored.to(rows.dtype), rows):
            _check_finite(self.spec.name, rows)
            raise InputError(
                f"{self.spec.name!r} was {self.dtype} in the first batch, which cannot hold this "
                f"batch's {rows.dtype} values. Give every batch one dtype, and a new folder."
            )

    def _quantise(self, rows: torch.Tensor) -> torch.Tensor:
        centre, spread = self._centre.to(rows.device), self._spread.to(rows.device)
        standard = ((rows.reshape(-1, self.spec.channels) - centre) / spread).reshape(len(rows), -1)
        scale = standard.abs().amax(1, keepdim=True) / 127
        steps = (standard / scale.clamp(min=torch.finfo().tiny)).round_().to(torch.int8)
        return torch.cat([steps.view(torch.uint8), scale.view(torch.uint8)], dim=1)

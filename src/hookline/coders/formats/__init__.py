"""Coders' files: Hookline's own, and those of other libraries."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hookline._files import PathLike, as_path
from hookline.coders.coder import Coder
from hookline.coders.formats import (
    circuit_tracer,
    circuit_tracer_writing,
    native,
    runs,
    saelens,
    saelens_writing,
    sets,
    sparsify,
)
from hookline.coders.formats.files import saving
from hookline.coders.formats.loading import load
from hookline.coders.formats.relabelling import relabel
from hookline.coders.formats.weights import check_finite
from hookline.errors import HooklineWarning, InputError

__all__ = ["load", "save"]


class _Writer(NamedTuple):
    write: Callable[[Any, Path], None]
    config: str
    weights: str | tuple[str, ...]


_TRACER = _Writer(circuit_tracer_writing.write, circuit_tracer.CONFIG, circuit_tracer.FILES)
_FOR_ONE = {
    "hookline": _Writer(native.write, native.CONFIG, native.FILES),
    "saelens": _Writer(saelens_writing.write, saelens.CONFIG, saelens.WEIGHTS),
    "sparsify": _Writer(sparsify.write, sparsify.CONFIG, sparsify.WEIGHTS),
    "circuit-tracer": _TRACER,
}


def _as_run(write_one: Callable[[Coder, Path], None], weights: str) -> _Writer:
    return _Writer(partial(runs.write, write_one), runs.CONFIG, runs.files_with(weights))


_FOR_SETS = {
    "hookline": _Writer(sets.write, sets.CONFIG, sets.FILES),
    "saelens": _as_run(saelens_writing.write, saelens.WEIGHTS),
    "sparsify": _as_run(sparsify.write, sparsify.WEIGHTS),
    "circuit-tracer": _TRACER,
}


def save(
    coder: Coder | Sequence[Coder],
    folder: PathLike,
    format: str = "hookline",
    *,
    overwrite: bool = False,
) -> None:
    """Write a coder, or a set's layers, to a new or empty folder, or over the same format.

    Where the folder holds this coder already, only its labels are written.
    """
    if isinstance(coder, Coder):
        writers, layers, what = _FOR_ONE, [coder], f"the {coder.config.kind}"
    else:
        writers, layers, what = _FOR_SETS, list(coder), "the set of transcoders"
    if format not in writers:
        raise InputError(f"Cannot write the format {format!r}. Choose from: {', '.join(writers)}.")
    if format != "hookline" and layers[0].config.kind == "crosscoder":
        raise InputError(f"The {format} format has no crosscoders. Save it in the hookline format.")
    for layer in layers:
        check_finite(layer)
    path, is_set = as_path(folder), not isinstance(coder, Coder)
    if format == "hookline" and relabel(layers, path, is_set=is_set, overwrite=overwrite):
        return
    write, config, weights = writers[format]
    with saving(path, config, weights, what, overwrite=overwrite) as draft:
        write(coder, draft)
    if format != "hookline" and (count := sum(len(layer.labels) for layer in layers)):
        warnings.warn(
            f"The {format} format has no place for labels, so {path} lacks the {count:,} of "
            f"{what}. Save it in the hookline format too, to keep them.",
            HooklineWarning,
            stacklevel=3,
        )

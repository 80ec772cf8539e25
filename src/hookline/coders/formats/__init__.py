"""Coders' files: Hookline's own, and those of other libraries."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hookline._files import PathLike, as_path
from hookline.coders.coder import Coder
from hookline.coders.formats import native, saelens, sets, sparsify
from hookline.coders.formats.files import saving
from hookline.coders.formats.loading import load
from hookline.coders.formats.weights import check_finite
from hookline.errors import InputError

__all__ = ["load", "save"]


class _Writer(NamedTuple):
    write: Callable[[Any, Path], None]
    config: str
    weights: str | tuple[str, ...]


_FOR_ONE = {
    "hookline": _Writer(native.write, native.CONFIG, native.WEIGHTS),
    "saelens": _Writer(saelens.write, saelens.CONFIG, saelens.WEIGHTS),
    "sparsify": _Writer(sparsify.write, sparsify.CONFIG, sparsify.WEIGHTS),
}
_FOR_SETS = {
    "hookline": _Writer(sets.write, sets.CONFIG, sets.FILES),
}


def save(
    coder: Coder | Sequence[Coder],
    folder: PathLike,
    format: str = "hookline",
    *,
    overwrite: bool = False,
) -> None:
    """Write a coder, or a set's layers, to a new or empty folder, or over the same format."""
    if isinstance(coder, Coder):
        writers, layers, what = _FOR_ONE, [coder], f"the {coder.config.kind}"
    else:
        writers, layers, what = _FOR_SETS, list(coder), "the set of transcoders"
    if format not in writers:
        raise InputError(f"Cannot write the format {format!r}. Choose from: {', '.join(writers)}.")
    for layer in layers:
        check_finite(layer)
    write, config, weights = writers[format]
    with saving(as_path(folder), config, weights, what, overwrite=overwrite) as draft:
        write(coder, draft)

"""SAE files: Hookline's own, and those of other libraries."""

from hookline._files import PathLike, as_path
from hookline.coders.coder import Coder
from hookline.coders.formats import native, saelens, sparsify
from hookline.coders.formats.files import saving
from hookline.coders.formats.loading import load
from hookline.coders.formats.weights import check_finite
from hookline.errors import InputError

__all__ = ["load", "save"]

_WRITERS = {"hookline": native, "saelens": saelens, "sparsify": sparsify}


def save(
    sae: Coder, folder: PathLike, format: str = "hookline", *, overwrite: bool = False
) -> None:
    """Write `sae` to a new or empty folder, or with `overwrite` over an SAE of that format."""
    if format not in _WRITERS:
        raise InputError(f"Cannot write the format {format!r}. Choose from: {', '.join(_WRITERS)}.")
    check_finite(sae)
    writer = _WRITERS[format]
    names = writer.CONFIG, writer.WEIGHTS
    with saving(as_path(folder), *names, "the SAE", overwrite=overwrite) as draft:
        writer.write(sae, draft)

"""SAE files: Hookline's own, and those of other libraries."""

from pathlib import Path

from hookline._files import PathLike
from hookline.errors import InputError
from hookline.sae.formats import native
from hookline.sae.formats.files import saving
from hookline.sae.model import SparseAutoencoder

__all__ = ["load", "save", "write"]


def save(
    sae: SparseAutoencoder, folder: PathLike, format: str = "hookline", *, overwrite: bool = False
) -> None:
    """Write `sae` to a new or empty folder, or with `overwrite` over an SAE of that format."""
    if format != "hookline":
        raise InputError(f"No SAE format is called {format!r}. Choose from: hookline.")
    with saving(
        Path(folder), native.CONFIG, native.WEIGHTS, "the SAE", overwrite=overwrite
    ) as draft:
        native.write(sae, draft)


def write(sae: SparseAutoencoder, folder: PathLike) -> None:
    """Write Hookline's format into a folder that the caller owns, whatever it holds."""
    names = native.CONFIG, native.WEIGHTS
    with saving(Path(folder), *names, "the SAE", overwrite=True, owned=True) as draft:
        native.write(sae, draft)


def load(source: PathLike) -> SparseAutoencoder:
    return native.read(Path(source))

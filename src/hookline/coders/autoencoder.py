"""`SparseAutoencoder`: the coder that reads and writes one site, and its files."""

from typing import Self

from hookline._files import PathLike
from hookline.coders import formats
from hookline.coders.coder import Coder
from hookline.coders.config import SparseAutoencoderConfig


class SparseAutoencoder(Coder):
    """A `Coder` that reconstructs its input. Make one from a `SparseAutoencoderConfig`."""

    config: SparseAutoencoderConfig

    def save(self, folder: PathLike, format: str = "hookline", *, overwrite: bool = False) -> None:
        """Write the autoencoder as `hookline`, `saelens` or `sparsify` files."""
        formats.save(self, folder, format, overwrite=overwrite)

    @classmethod
    def load(cls, source: PathLike) -> Self:
        """Read an autoencoder of any known format, from a folder, a file or a hub name."""
        return cls._of(formats.load(source))

    @classmethod
    def _of(cls, coder: Coder) -> Self:
        return cls.from_weights(coder.config, coder.state_dict(), coder.provenance)

"""`SparseAutoencoder`: the coder that reads and writes one site, and its files."""

from typing import Any, BinaryIO, Self

from hookline._arguments import whole_number
from hookline._files import PathLike, as_path
from hookline.coders import formats
from hookline.coders.coder import Coder
from hookline.coders.config import SparseAutoencoderConfig
from hookline.coders.formats import state_dict
from hookline.errors import InputError


class SparseAutoencoder(Coder):
    """A `Coder` that reconstructs its input. Make one from a `SparseAutoencoderConfig`."""

    config: SparseAutoencoderConfig

    def save(
        self,
        folder: PathLike | None = None,
        format: str = "hookline",
        *,
        overwrite: bool = False,
        file_path: PathLike | None = None,
    ) -> None:
        """Write the autoencoder as a folder of `hookline`, `saelens` or `sparsify` files.

        `file_path`, or a name that ends in .pt or .pth and is no folder yet, gets one file, as in
        the sparse_autoencoder library. As there, it replaces an earlier SAE's file.
        """
        path = as_path(_one_of(folder=folder, file_path=file_path))
        named_as_file = path.suffix in state_dict.WRITTEN_SUFFIXES or file_path is not None
        if named_as_file and format == "hookline" and not path.is_dir():
            state_dict.write(self, path)
        else:
            formats.save(self, path, format, overwrite=overwrite)

    @classmethod
    def load(
        cls,
        source: PathLike | BinaryIO | None = None,
        component_idx: int | None = None,
        *,
        file_path: PathLike | BinaryIO | None = None,
        normalise: str | None = None,
    ) -> Self:
        """Read an autoencoder of any known format, from a folder, a file or a hub name.

        `component_idx` takes one of its components. `file_path` is another name for `source`.
        `normalise` overrides what the files say of how rows were normalised in training: "none",
        "centre", "rescale" or "standardise".
        """
        given = _one_of(source=source, file_path=file_path)
        coder = formats.load(given, normalise, one_file=file_path is not None)
        if isinstance(coder, list) or coder.config.kind != "SAE":
            kind = "set of transcoders" if isinstance(coder, list) else coder.config.kind
            raise InputError(f"{given} holds a {kind}, not an SAE. Open it with load_coder.")
        if component_idx is None:
            return cls._of(coder)
        number, count = (
            whole_number("component_idx", component_idx, least=0),
            coder.config.n_components,
        )
        if number >= (count or 0):
            raise InputError(
                f"component_idx is {number}, but this SAE has {count or 'no'} components. "
                + (f"Give one from 0 to {count - 1}." if count else "Leave it out.")
            )
        weights = {name: tensor[number].clone() for name, tensor in coder.state_dict().items()}
        config = coder.config.model_copy(update={"n_components": None})
        size = config.n_learned_features
        labels = {at % size: text for at, text in coder.labels.items() if at // size == number}
        return cls.from_weights(config, weights, coder.provenance, labels)

    @classmethod
    def _of(cls, coder: Coder) -> Self:
        return cls.from_weights(coder.config, coder.state_dict(), coder.provenance, coder.labels)


def _one_of(**given: Any) -> Any:
    found = [value for value in given.values() if value is not None]
    if len(found) != 1:
        raise InputError(f"Give the SAE's path once, as {' or '.join(given)}.")
    return found[0]

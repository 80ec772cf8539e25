"""What one file of weights holds, read without running any code that a pickle names."""

import pickle
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor

from hookline._buckets import BucketPath
from hookline._files import local_copy
from hookline._tensors import load_pickled
from hookline.coders.formats.files import read_tensors
from hookline.coders.formats.weights import REMEDY
from hookline.errors import BucketError, DamagedFileError, InputError

Content = Mapping[str, Any]


class _Fields:
    """Stands in for a pickled pydantic model, so that none of its own code is needed or run."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.fields = state["__dict__"]


_STAND_INS = {
    f"sparse_autoencoder.autoencoder.model.SparseAutoencoder{name}": _Fields
    for name in ("State", "Config")
}


def read_content(source: Path | BinaryIO) -> Content:
    """The file's dictionary, which is empty if it holds anything else."""
    path = path_of(source)
    if path is source and path.suffix == ".safetensors":
        return read_tensors(path, REMEDY)
    try:
        with local_copy(path) if path is source else nullcontext(source) as local:
            content = load_pickled(local, stand_ins=_STAND_INS)
        if isinstance(content, _Fields):
            content = content.fields | {"config": content.fields["config"].fields}
    except (InputError, BucketError):
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects, which could run code when loaded. "
            "Save only the tensors, with torch.save(sae.state_dict(), path)."
        ) from error
    except Exception as error:  # What a damaged pickle raises depends on where it breaks.
        raise DamagedFileError(f"{path} is cut short or damaged ({error}). {REMEDY}") from error
    return content if isinstance(content, Mapping) else {}


def path_of(source: Path | BinaryIO) -> Path:
    if isinstance(source, Path | BucketPath):
        return source
    return Path(str(getattr(source, "name", "The file")))


def tensors_in(content: object) -> dict[str, Tensor]:
    items = content.items() if isinstance(content, Mapping) else ()
    return {str(name): value.detach() for name, value in items if isinstance(value, Tensor)}

"""Files of token ids: NumPy arrays, and raw integers without a header. Both are memory-mapped."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hookline._console import first_line
from hookline.data.bookmarks import Cursor
from hookline.data.cells import pieces
from hookline.data.places import is_compressed
from hookline.data.records import Document, Reading
from hookline.errors import InputError


def read_token_file(path: Path, reading: Reading, cursor: Cursor) -> Iterator[Document]:
    """A flat array is one document, and each row of a matrix is one."""
    if is_compressed(path):
        raise InputError(f"{path} is a compressed file of token ids. Decompress it first.")
    ids: np.ndarray
    try:
        if path.suffix.lower() == ".npy":
            ids = np.lib.format.open_memmap(path, mode="r")
        else:
            ids = _raw(path, reading)
    except InputError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"Cannot read {path} as token ids: {first_line(error)}. Check that it is complete, and "
            "holds one array of integers."
        ) from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise InputError(
            f"{path} holds {ids.dtype} in the shape {ids.shape}. Token ids must be integers, flat "
            "or rows by context."
        )
    for number, row in cursor.numbered(np.atleast_2d(ids)[cursor.start :]):
        yield Document(f"{path}, row {number + 1}" if ids.ndim == 2 else str(path), ids=pieces(row))


def _raw(path: Path, reading: Reading) -> np.ndarray:
    remedy = "Give the type of its integers with --token-dtype, such as uint32."
    if reading.token_dtype is None and (reading.vocabulary or 0) > 1 << 16:
        raise InputError(
            f"{path} does not say how wide its ids are, and the usual uint16 cannot hold a "
            f"vocabulary of {reading.vocabulary:,}. {remedy}"
        )
    dtype, size = _integer_type(reading.token_dtype or "uint16"), path.stat().st_size
    if size % dtype.itemsize:
        raise InputError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype} ids, so it is cut "
            f"short or of another type. {remedy}"
        )
    ids = np.memmap(path, dtype, "r") if size else np.empty(0, dtype)
    # Wider ids that are read as uint16 all lie in the vocabulary, so no later check sees this.
    if reading.token_dtype is None and len(ids) > 3 and not ids[1:10_000:2].any():
        raise InputError(f"Read as uint16, every other id of {path} is 0. {remedy}")
    return ids


def _integer_type(name: str) -> np.dtype:
    try:
        dtype = np.dtype(str(name).removeprefix("torch.") if not isinstance(name, type) else name)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iu":
        raise InputError(
            f"--token-dtype is {name!r}, and must be an integer type, such as uint16 or int32."
        )
    return dtype

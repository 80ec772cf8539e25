"""A coder's labels, in a file of their own beside its weights.

No config lists the file, so labels can change without touching a run's or a set's checksums, and
releases that know nothing of labels open the folder as before. It has no checksum of its own,
since people may edit it. It names its weights instead, so that it cannot outlive them.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import pydantic

from hookline._files import write_atomically, writing
from hookline._sealed import read_json
from hookline.coders.formats.files import Seal
from hookline.coders.labels import Labels
from hookline.errors import DamagedFileError, InputError

NAME = "hookline-labels.json"
VERSION = 1
_REMEDY = "Correct it, or move it away to open the coder without labels."


class _Version(pydantic.BaseModel):
    version: int


class _File(pydantic.BaseModel, frozen=True, extra="forbid"):
    format: Literal["hookline-labels"] = "hookline-labels"
    version: Literal[1] = 1
    weights: str
    """The checksum of the weights file."""
    labels: dict[int, str]


def write(labels: Mapping[int, str], folder: Path, weights: Seal) -> None:
    """Without labels, there is no file."""
    if not labels:
        with writing(folder / NAME):
            (folder / NAME).unlink(missing_ok=True)
        return
    fields = _File(weights=weights.checksum, labels=dict(labels)).model_dump()
    text = json.dumps(fields, indent=1, ensure_ascii=False)
    # Half of a surrogate pair has no UTF-8, and becomes the escape that JSON has for it.
    write_atomically(folder / NAME, text.encode(errors="backslashreplace"))


def read_into(labels: Labels, folder: Path, weights: Seal) -> None:
    if not (path := folder / NAME).exists():
        return
    if (version := read_json(path, _Version, _REMEDY).version) > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this Hookline reads up to version "
            f"{VERSION}. Upgrade Hookline to open it."
        )
    found = read_json(path, _File, _REMEDY)
    if found.weights != weights.checksum:
        raise DamagedFileError(f"{path} labels the latents of other weights. {_REMEDY}")
    try:
        labels.update(found.labels)
    except InputError as error:
        raise DamagedFileError(f"{path} does not fit its coder. {error} {_REMEDY}") from error

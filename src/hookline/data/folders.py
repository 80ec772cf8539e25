"""A folder in which each file is a document, such as an image, and subfolders are the labels."""

import os
import re
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from hookline._sealed import file_checksum
from hookline.data.files import find_files
from hookline.data.labels import Labels
from hookline.errors import InputError


class Folder:
    """The files in `places` whose extension matches. `what` names them, as in "images"."""

    def __init__(self, places: list[str], extension: re.Pattern[str], what: str) -> None:
        self.files = find_files(places, lambda file: bool(extension.fullmatch(file.suffix)), what)
        self._what = what
        self._root = Path(os.path.commonpath([file.parent for file in self.files]))
        self._names = {file: file.relative_to(self._root) for file in self.files}

    def shuffled(self) -> list[Path]:
        """A fixed order to sample in. In sorted order, the first files are all of one class."""
        return sorted(
            self.files, key=lambda file: xxhash.xxh3_64_intdigest(os.fsencode(self._names[file]))
        )

    def labels(self, chosen: list[Path]) -> tuple[list[str] | None, Tensor | None]:
        """The names of the classes, and the label of each `chosen` file.

        Classes are numbered over all the files, so their ids do not depend on which are chosen.
        """
        loose = [file for file, name in self._names.items() if len(name.parts) == 1]
        if len(loose) == len(self.files):
            return None, None
        if loose:
            raise InputError(
                f"{loose[0]} has no label: the other {self._what} are in subfolders of "
                f"{self._root}, whose names are their labels. Move it into one."
            )
        classes = sorted({name.parts[0] for name in self._names.values()})
        labels = Labels()
        for name in classes:
            labels.add(name, str(self._root / name))
        labels.settle(lambda: classes)
        ids = labels.encode([self._names[file].parts[0] for file in chosen])
        return labels.names, torch.from_numpy(ids)

    def fingerprint(self, chosen: list[Path], preparation: str) -> str:
        """A hash of the files' names and contents, and of how they are prepared."""
        digest = xxhash.xxh3_64(preparation.encode())
        for file in chosen:
            digest.update(os.fsencode(self._names[file]) + b"\0" + file_checksum(file).encode())
        return digest.hexdigest()

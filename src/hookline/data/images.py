"""A folder of images as a source of batches. Subfolders are the labels."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hookline._console import progress
from hookline.data.folders import Folder
from hookline.data.pictures import read_image, to_pixels
from hookline.data.source import Later
from hookline.errors import InputError
from hookline.models import inputs
from hookline.models.batch import Batch
from hookline.models.loaded import LoadedModel

IMAGE_FILE = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|p[bgnp]m|png|tiff?|webp)", re.IGNORECASE)
# If the model has no patches, an image counts as this many tokens towards `batch_tokens`.
_TOKENS_PER_IMAGE = 256


class ImageSource:
    """A `Source` of images. All are checked at the start, and preprocessed batch by batch."""

    is_whole = True

    def __init__(
        self, model: LoadedModel, places: list[str], description: str, options: dict[str, Any]
    ) -> None:
        folder = Folder(places, IMAGE_FILE, "images")
        files = folder.files
        self._model = model
        first = to_pixels(model.processor, files[0])
        self._shape, patches = first.shape, inputs.find_patches(model, first[None])
        self.description, self.options = description, {**options, "patches": patches}
        if not model.has_own_processor:  # A report could not load it with the model.
            self.options["processor"] = json.loads(model.processor.to_json_string())

        self._special = patches["special"] if patches else 0
        self._positions = self._special + math.prod(patches["grid"]) if patches else None
        self._skipped = 0 if options["keep_special"] else self._special
        self._rows_each = self._positions - self._skipped if self._positions else 1
        cost = self._positions or _TOKENS_PER_IMAGE
        self._batch_size = options["batch_size"] or max(options["batch_tokens"] // cost, 1)

        limit = options["tokens"]
        self.exhausted = limit is not None and len(files) * self._rows_each < limit
        if limit is not None:
            files = sorted(folder.shuffled()[: math.ceil(limit / self._rows_each)])
        self.items = [str(file) for file in files]
        self.samples = len(files)
        self.rows = self.samples * self._rows_each
        if limit is not None and not options["whole_documents"]:
            self.rows = min(self.rows, limit)

        self.labels, self._targets = folder.labels(files)
        self.fingerprint = folder.fingerprint(files, model.processor.to_json_string())
        # Decode every image now, so that a broken one is found before the model runs.
        with progress("Checking images", len(files)) as advance:
            for file in files:
                read_image(file)
                advance(1)

    def later(self, multiple: int) -> Iterator[list[Later]]:
        return iter(())

    def __len__(self) -> int:
        return math.ceil(self.samples / self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> Batch:
        start = range(0, self.samples, self._batch_size)[number]
        documents = torch.arange(start, min(start + self._batch_size, self.samples))
        pixels = torch.stack([self._pixels(self.items[index]) for index in documents.tolist()])
        mask, exclude = None, {}
        if self._positions:
            mask = torch.ones(len(documents), self._positions, dtype=torch.bool)
            offsets = torch.arange(self._positions) - self._skipped
            if self._skipped:
                exclude["special"] = mask & (offsets < 0)
            if (past := documents[:, None] * self._rows_each + offsets >= self.rows).any():
                exclude["past_limit"] = past
        return Batch(
            kwargs=inputs.arguments(self._model, pixels),
            documents=documents,
            mask=mask,
            exclude=exclude,
            targets=None if self._targets is None else self._targets[documents],
        )

    def _pixels(self, path: str) -> Tensor:
        pixels = to_pixels(self._model.processor, path)
        if pixels.shape != self._shape:
            raise InputError(
                f"{self._model.name} makes {path} into pixels of shape {tuple(pixels.shape)}, and "
                f"another image into {tuple(self._shape)}. Crop the images to one size."
            )
        return pixels

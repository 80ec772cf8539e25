"""One image: from a file to the model's pixels, and from a position back to its patch."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from hookline._console import first_line
from hookline._files import PathLike
from hookline.errors import InputError
from hookline.models.hub import Checkpoint, locate, processor_of


def read_image(path: PathLike) -> Image.Image:
    """The image's first frame as 8-bit RGB, rotated as its EXIF orientation says."""
    try:
        # Pillow warns of odd metadata and of large images. Neither affects the pixels.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            return _eight_bit(ImageOps.exif_transpose(image)).convert("RGB")
    except Exception as error:  # Pillow's decoders have no common class of error.
        raise InputError(
            f"Cannot read the image {path}: {first_line(error)}. Replace or remove the file."
        ) from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit and float images, which Pillow would clip to white or to black."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, dtype=np.float64)
    scales = [65535] if ";16" in image.mode else [1, 255] if image.mode == "F" else [255, 65535]
    for white in scales:
        if values.min() >= 0 and values.max() <= white:
            return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    raise ValueError(f"its values are not all between 0 and {scales[-1]}")


def to_pixels(processor: Any, path: PathLike, **options: Any) -> Tensor:
    """(channels, height, width), as the model's own processor resizes, crops and scales it."""
    image: Any = read_image(path)
    if image.height in (1, 3):  # transformers 4 would take this axis for the channels.
        image, options = np.array(image), options | {"input_data_format": "channels_last"}
    try:
        return processor(images=image, return_tensors="pt", **options)["pixel_values"][0]
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"The model's preprocessor cannot take {path} as RGB ({first_line(error)}). Remove the "
            "file, or prepare the pixels yourself and pass them to hookline.collect."
        ) from error


class PatchViewer:
    """Shows images as a model saw them, without loading it. `options` are `ImageSource`'s."""

    def __init__(self, model: PathLike, revision: str | None, options: Mapping[str, Any]) -> None:
        if settings := options.get("processor"):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
                self._processor = processor_of(Checkpoint(folder, None), "images")
        else:
            self._processor = processor_of(locate(model, revision), "images")
        self._patches = options.get("patches")

    def image(self, path: PathLike) -> Image.Image:
        """The image after the model's resizing and cropping, in its natural colours."""
        pixels = to_pixels(self._processor, Path(path), do_rescale=False, do_normalize=False)
        return Image.fromarray(pixels.float().round().clamp(0, 255).byte().permute(1, 2, 0).numpy())

    def box(self, position: int) -> tuple[int, int, int, int] | None:
        """(left, top, right, bottom) of a position's patch in `image`. None if it has no patch."""
        if not self._patches or position < self._patches["special"]:
            return None
        height, width = self._patches["size"]
        row, column = divmod(position - self._patches["special"], self._patches["grid"][1])
        return column * width, row * height, (column + 1) * width, (row + 1) * height

"""`open_data`: from the files or data sets that the user names to batches for a model."""

from collections.abc import Sequence
from typing import Any

from hookline._arguments import optional_whole_number
from hookline._files import PathLike
from hookline.data import prose
from hookline.data.documents import describe, places_of, read_documents
from hookline.data.records import Reading
from hookline.data.source import Source
from hookline.data.text import TextSource, choose_framing
from hookline.errors import InputError
from hookline.models.loaded import LoadedModel

# A CPU is fastest with batches whose activations fit in its caches. A GPU needs larger ones.
_CPU_BATCH_TOKENS = 512
_GPU_BATCH_TOKENS = 16_384


def open_data(
    model: LoadedModel,
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    tokens: int | None = None,
    context: int | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    keep_first: bool = False,
    keep_special: bool = False,
    whole_documents: bool = False,
) -> Source:
    """Read `data` once, so that any fault in it shows now, and return its batches.

    `data` is a file, a folder, a glob, a hub data set, or a list of them; None is Python's own
    prose. `tokens` limits the kept positions. `context` is the length of a sequence: by default
    128, or with `whole_documents` all that the model takes. A batch holds `batch_size` sequences or
    images or, without that, up to `batch_tokens` positions.
    """
    usual = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS
    options: dict[str, Any] = {
        "tokens": optional_whole_number("tokens", tokens),
        "batch_size": optional_whole_number("batch_size", batch_size),
        "batch_tokens": None
        if batch_size
        else optional_whole_number("batch_tokens", batch_tokens) or usual,
        "keep_special": keep_special,
        "whole_documents": whole_documents,
    }
    places = None if data is None else places_of(data)
    description = prose.DESCRIPTION if data is None else describe(data)
    reading = Reading(text_column, label_column)
    if model.kind == "audio":
        raise InputError(
            f"{model.name} takes audio, and Hookline prepares only text and images. "
            "Pass the model and your own batches to hookline.collect."
        )
    if reading != Reading() and (model.kind == "images" or data is None):
        what = (
            "Images are labelled by their subfolders, and have"
            if places
            else "The default data has"
        )
        raise InputError(f"{what} no columns. Leave out --text-column and --label-column.")
    if model.kind == "images":
        from hookline.data.images import ImageSource

        if not places:
            raise InputError(f"{model.name} takes images. Give a folder of them with --data.")
        return ImageSource(model, places, description, options)

    framing = choose_framing(
        model,
        optional_whole_number("context", context),
        whole=whole_documents,
        keep_first=keep_first,
        keep_special=keep_special,
    )
    options |= {
        "context": framing.context,
        "keep_first": keep_first,
        "text_column": text_column,
        "label_column": label_column,
    }
    documents = prose.python_prose() if data is None else read_documents(data, reading)
    return TextSource(model, documents, framing, description, options)

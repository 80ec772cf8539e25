"""Reading the argument `tokenizer=`, which may also be a processor of images or of audio."""

import os
from typing import Any, NamedTuple

from hookline.errors import InputError
from hookline.models.hub import load_tokenizer
from hookline.models.inputs import Kind


class Preparers(NamedTuple):
    """What the user gave to prepare each kind of input."""

    tokenizer: Any = None
    images: Any = None
    audio: Any = None

    @property
    def kind(self) -> Kind:
        """What a module with no config is taken to read."""
        if self.audio is not None:
            return "audio"
        return "images" if self.images is not None and self.tokenizer is None else "text"


def preparers(given: Any, *, trusted: bool) -> Preparers:
    if given is None:
        return Preparers()
    if isinstance(given, str | os.PathLike):
        return Preparers(load_tokenizer(given, trusted=trusted))
    import transformers

    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return Preparers(given)
    if type(given).__module__.startswith("tokenizers"):
        return Preparers(transformers.PreTrainedTokenizerFast(tokenizer_object=given))
    if hasattr(given, "tokenizer") or hasattr(given, "image_processor"):
        parts = ("tokenizer", "image_processor", "feature_extractor")
        tokenizer, images, audio = (vars(given).get(part) for part in parts)
        return Preparers(tokenizer, images, audio)
    if hasattr(given, "sampling_rate"):
        return Preparers(audio=given)
    if hasattr(given, "preprocess") and hasattr(given, "to_json_string"):
        return Preparers(images=given)
    raise InputError(
        f"tokenizer is a {type(given).__name__}. Give a Hugging Face tokenizer or its name, or a "
        "processor of images or audio. With any other, tokenise the data and pass the ids."
    )

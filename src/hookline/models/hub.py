"""Finding a model's files by hub name or folder, and loading them. Remote code never runs."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookline._console import first_line
from hookline._files import PathLike, as_path
from hookline._sealed import file_checksum, json_checksum
from hookline.errors import HooklineError, InputError

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_IMAGE_PROCESSORS = "transformers.models.auto.image_processing_auto"


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' log and bars. `load_model` itself checks for missing weights."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    # `disable_progress_bar()` would also hide the hub's download bars, which are worth seeing.
    bars, logging._tqdm_active = logging._tqdm_active, False
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging._tqdm_active = bars


@dataclass(frozen=True)
class Checkpoint:
    """A hub name and its commit, or an absolute folder (`commit` is None)."""

    name: str
    commit: str | None

    def revision(self) -> str:
        """The model's version: its commit, or a hash of the folder's config and weights."""
        if self.commit:
            return self.commit
        folder = Path(self.name)
        weights = sorted(file for pattern in _WEIGHT_FILES for file in folder.glob(pattern))
        return json_checksum([file_checksum(file) for file in [folder / "config.json", *weights]])

    def load(self, auto_class: str, what: str, **options: Any) -> Any:
        """Call `from_pretrained` of the transformers class that is named."""
        # Some versions of transformers hide AutoImageProcessor at the top level unless torchvision
        # is installed, although it works with Pillow alone.
        home = _IMAGE_PROCESSORS if auto_class == "AutoImageProcessor" else "transformers"
        try:
            with quiet():
                return getattr(importlib.import_module(home), auto_class).from_pretrained(
                    self.name, revision=self.commit, trust_remote_code=False, **options
                )
        except (HooklineError, MemoryError):
            raise
        except Exception as error:  # safetensors, tokenizers and torch each raise their own.
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.name} needs code from its own repository, which Hookline never runs. "
                    "If you trust it, load the model yourself and pass it to hookline.collect."
                ) from error
            raise InputError(
                f"Cannot load the {what} of {self.name}: {first_line(error)}. "
                "Check that its files are complete, and that transformers is recent enough."
            ) from error


def locate(name_or_folder: PathLike, revision: str | None = None) -> Checkpoint:
    if not isinstance(name_or_folder, str | os.PathLike):
        raise InputError(
            f"The model must be a hub name or a folder, not a {type(name_or_folder).__name__}. "
            "For a module that you have loaded yourself, use hookline.collect."
        )
    name = os.fspath(name_or_folder)
    path = as_path(name)
    if name and (path / "config.json").is_file():
        return Checkpoint(str(path.resolve()), None)
    if name and path.exists():
        raise InputError(
            f"{name} is not a model's folder: it has no config.json. "
            "Give the folder that `save_pretrained` wrote, or a hub name."
        )
    return Checkpoint(name, _commit(name, revision))


def _commit(name: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        # The hub's cache keeps each file in a folder that is named after the commit.
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except errors.HFValidationError as error:
        raise InputError(
            f"The model {name!r} was not found: there is no such folder, and it is not a hub "
            "name. Give a model's folder, or a name such as distilbert/distilgpt2."
        ) from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"The model {name} is gated. Ask for access on its hub page, then run `hf auth login`."
        ) from error
    except (OSError, errors.EntryNotFoundError) as error:
        at = f" at revision {revision}" if revision else ""
        raise InputError(
            f"The model {name!r}{at} was not found: there is no such folder, and the Hugging Face "
            f"hub did not give its config.json ({first_line(error.__cause__ or error)}). Check "
            "the spelling and your connection; for a private model, run `hf auth login`."
        ) from error


def load_tokenizer(name: PathLike, revision: str | None = None) -> Any:
    """The tokenizer of a model, without its weights."""
    return tokenizer_of(locate(name, revision))


def tokenizer_of(checkpoint: Checkpoint) -> Any:
    tokenizer = checkpoint.load("AutoTokenizer", "tokenizer")
    # When the vocabulary files are missing, transformers raises no error: it builds a tokenizer
    # that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(
            f"{checkpoint.name} has no tokenizer files. "
            "Save the tokenizer beside the model, with `tokenizer.save_pretrained(folder)`."
        )
    return tokenizer

"""Finding a model's files by hub name or folder, and loading them."""

import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hookline._console import first_line
from hookline._files import PathLike, as_path
from hookline._sealed import file_checksum, json_checksum
from hookline._tensors import load_pickled
from hookline.errors import HooklineError, InputError

_CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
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
    trusted: bool = False
    """Whether the code in its repository may run. Only the user's own argument sets this."""
    base: "Checkpoint | None" = None
    """For an adapter, the model that it adapts."""

    @cached_property
    def revision(self) -> str:
        """The model's version: its commit, or a hash of the folder's config and weights."""
        if self.commit:
            return self.commit
        folder = Path(self.name)
        if self.base:
            files = [folder / ADAPTER_CONFIG, *sorted(folder.glob("adapter_model.*"))]
            return json_checksum([self.base.revision, *map(file_checksum, files)])
        return json_checksum(list(map(file_checksum, [folder / _CONFIG, *_weight_files(folder)])))

    def file(self, name: str) -> Path | None:
        """One of its files, downloaded if need be. None if it is not to be had."""
        if self.commit is None:
            return path if (path := Path(self.name, name)).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except (OSError, errors.EntryNotFoundError):
            return None

    def json(self, name: str) -> Any:
        """The content of one of its JSON files, or None."""
        if (file := self.file(name)) is None:
            return None
        with self.loading(name):
            return json.loads(file.read_bytes())

    def tensors(self, safe: str, pickled: str) -> dict[str, Any]:
        """The weights in the safetensors file `safe`, or else in the older file `pickled`."""
        from safetensors.torch import load_file

        with self.loading(safe):
            if file := self.file(safe):
                return load_file(file)
            if file := self.file(pickled):
                return load_pickled(file)
            raise FileNotFoundError("there is no such file")

    def with_file(self, *names: str) -> "Checkpoint":
        """An adapter's own files, if one of `names` is among them, and otherwise its model's."""
        return self if self.base is None or any(map(self.file, names)) else self.base

    def load(self, auto_class: str, what: str, **options: Any) -> Any:
        """Call `from_pretrained` of the transformers class that is named."""
        # Some versions of transformers hide AutoImageProcessor at the top level unless torchvision
        # is installed, although it works with Pillow alone.
        home = _IMAGE_PROCESSORS if auto_class == "AutoImageProcessor" else "transformers"
        with self.loading(what), quiet():
            return getattr(importlib.import_module(home), auto_class).from_pretrained(
                self.name, revision=self.commit, trust_remote_code=self.trusted, **options
            )

    @contextmanager
    def loading(self, what: str) -> Iterator[None]:
        """Explain any failure within the block as one to load `what`."""
        try:
            yield
        except (HooklineError, MemoryError):
            raise
        except Exception as error:  # safetensors, tokenizers and torch each raise their own.
            if "trust_remote_code" in str(error) and not self.trusted:
                raise InputError(
                    f"{self.name} needs code from its own repository, which Hookline never runs "
                    "unasked. If you trust that code, add --trust-remote-code "
                    "(trust_remote_code=True in load_model)."
                ) from error
            raise InputError(
                f"Cannot load the {what} of {self.name}: {first_line(error)}. "
                "Check that its files are complete, and that transformers is recent enough."
            ) from error


def locate(
    name_or_folder: PathLike, revision: str | None = None, *, trusted: bool = False
) -> Checkpoint:
    name, commit, config = _find(name_or_folder, revision)
    if config.name == _CONFIG:
        return Checkpoint(name, commit, trusted)
    settings = Checkpoint(name, commit).json(ADAPTER_CONFIG)
    if not (adapted := settings.get("base_model_name_or_path")):
        raise InputError(
            f"{name} is an adapter that does not name its model. Set base_model_name_or_path in "
            f"its {ADAPTER_CONFIG}, or load it with peft and pass the module."
        )
    try:
        base, base_commit, _ = _find(adapted, settings.get("revision"))
    except InputError as error:
        raise InputError(f"{name} is an adapter for another model. {error}") from error
    return Checkpoint(name, commit, trusted, Checkpoint(base, base_commit, trusted))


def _find(name_or_folder: PathLike, revision: str | None) -> tuple[str, str | None, Path]:
    """The full name, the commit, and the config file of a model or an adapter."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise InputError(
            "The model must be a hub name, a folder or a torch.nn.Module, not a "
            f"{type(name_or_folder).__name__}."
        )
    name = os.fspath(name_or_folder)
    path = as_path(name)
    if not (name and path.exists()):
        config = _download_config(name, revision)
        # The hub's cache keeps each file in a folder that is named after the commit.
        return name, config.parent.name, config
    if (path / ADAPTER_CONFIG).is_file() and not _weight_files(path):
        return str(path.resolve()), None, path / ADAPTER_CONFIG
    if (path / _CONFIG).is_file():
        return str(path.resolve()), None, path / _CONFIG
    raise InputError(
        f"{name} is not a model's folder: it has no config.json. "
        "Give the folder that `save_pretrained` wrote, or a hub name."
    )


def _weight_files(folder: Path) -> list[Path]:
    return sorted(file for pattern in _WEIGHT_FILES for file in folder.glob(pattern))


def origin(config: Any, revision: str | None, *, trusted: bool) -> Checkpoint | None:
    """Where a model in memory was loaded from, if that is still there.

    Recent versions of transformers do not keep the commit. It is then `revision`, or else the one
    that the hub's cache has for the main branch.
    """
    from huggingface_hub import errors, try_to_load_from_cache

    if not (name := getattr(config, "name_or_path", None)):
        return None
    if (as_path(name) / _CONFIG).is_file():
        return Checkpoint(str(as_path(name).resolve()), None, trusted)
    if commit := getattr(config, "_commit_hash", None):
        return Checkpoint(name, commit, trusted)
    try:
        cached = try_to_load_from_cache(name, _CONFIG, revision=revision)
    except errors.HFValidationError:
        return None
    return Checkpoint(name, Path(cached).parent.name, trusted) if isinstance(cached, str) else None


def _download_config(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, _CONFIG, revision=revision))
    except errors.HFValidationError as error:
        raise InputError(
            f"The model {name!r} was not found: there is no such folder, and it is not a hub "
            "name. Give a model's folder on a disk, or a name such as distilbert/distilgpt2."
        ) from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"The model {name} is gated. Ask for access on its hub page, then run `hf auth login`."
        ) from error
    except (OSError, errors.EntryNotFoundError) as error:
        if isinstance(error, errors.EntryNotFoundError):
            with suppress(OSError, errors.EntryNotFoundError):
                return Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision))
        at = f" at revision {revision}" if revision else ""
        raise InputError(
            f"The model {name!r}{at} was not found: there is no such folder, and the Hugging Face "
            f"hub did not give its config.json ({first_line(error.__cause__ or error)}). Check "
            "the spelling and your connection; for a private model, run `hf auth login`."
        ) from error


def load_tokenizer(name: PathLike, revision: str | None = None, *, trusted: bool = False) -> Any:
    """The tokenizer of a model, without its weights."""
    return tokenizer_of(locate(name, revision, trusted=trusted))


def tokenizer_of(checkpoint: Checkpoint) -> Any:
    checkpoint = checkpoint.with_file(*_TOKENIZER_FILES)
    tokenizer = checkpoint.load("AutoTokenizer", "tokenizer")
    # When the vocabulary files are missing, transformers raises no error: it builds a tokenizer
    # that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(
            f"{checkpoint.name} has no tokenizer files. Pass tokenizer=, or save one beside the "
            "model with `tokenizer.save_pretrained(folder)`."
        )
    return tokenizer


def processor_of(checkpoint: Checkpoint, kind: str) -> Any:
    """What turns one of its "images", or its "audio", into the model's input."""
    auto_class = "AutoImageProcessor" if kind == "images" else "AutoFeatureExtractor"
    return checkpoint.with_file("preprocessor_config.json").load(auto_class, "preprocessor")

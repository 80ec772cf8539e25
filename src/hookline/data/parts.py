"""Which part of a model a collection runs: one of CLIP's towers, or a sentence embedding."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hookline._arguments import as_list
from hookline.data.documents import places_of
from hookline.data.files import absolute
from hookline.data.images import IMAGE_FILE
from hookline.errors import InputError
from hookline.models.loaded import LoadedModel
from hookline.models.parts import TOWERS
from hookline.models.sentences import EMBEDDING_SITE


def choose_part(
    model: LoadedModel, data: Any, sites: str | Sequence[str] | None, pool: str | None
) -> tuple[LoadedModel, str | None]:
    """The model to run, and how to pool its positions. `pool="model"` asks for its own way."""
    names = [str(site) for site in as_list(sites)] if sites else []
    if model.kind == "text and images":
        model = model.tower(_tower_of_sites(names) or ("vision" if _has_images(data) else "text"))
    hidden = [name for name in names if not name.startswith(EMBEDDING_SITE)]
    wants_embedding = len(hidden) < len(names) or (not names and pool == "model")
    if wants_embedding or pool == "model":
        embedder = model.embedder()  # This also refuses a model with no pooling of its own.
        model = embedder if wants_embedding else model
    if pool == "model" or (wants_embedding and pool is None):
        if model.pooling in ("mean", "first", "last"):
            return model, model.pooling
        if hidden:
            raise InputError(
                f"{model.name} pools by {model.pooling}, which Hookline does only at the site "
                f"{EMBEDDING_SITE}. For {hidden[0]!r}, choose mean, first or last."
            )
        return model, "mean"  # The embedding is one row already, so this leaves it as it is.
    return model, pool


def _tower_of_sites(names: list[str]) -> str | None:
    named = [
        tower
        for tower, (body, projection, _) in TOWERS.items()
        if any(name.startswith((body, projection)) for name in names)
    ]
    if len(named) > 1:
        raise InputError(
            "The sites are in both towers, and a store's rows come from one kind of input. "
            "Collect each tower into a store of its own."
        )
    return named[0] if named else None


def _has_images(data: Any) -> bool:
    places = None if data is None else places_of(data)
    return any(
        IMAGE_FILE.fullmatch(file.suffix) for place in places or () for file in _files(place)
    )


def _files(place: str) -> Iterator[Path]:
    path = absolute(place)
    matches = [path] if path.exists() else map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
    for match in matches:
        yield from match.rglob("*") if match.is_dir() else [match]

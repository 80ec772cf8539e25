"""The examples as the page's scripts read them: arrays of shape (latents, places).

A place holds one example. The top ones come first, and then those from across the latent's range.
"""

import io
import math
import os
from typing import Any

import numpy as np
from numpy import ndarray

from hookline._console import progress
from hookline.analysis.diffing import KINDS, Comparison
from hookline.analysis.examples import Examples
from hookline.analysis.passages import by_token, read_passages
from hookline.analysis.picks import BEFORE, BINS
from hookline.data import PatchViewer
from hookline.errors import HooklineError
from hookline.pages.page import note, to_base64, without_folders
from hookline.store import Store
from hookline.store.reader import has_text

MOST_IMAGES = 20_000
_LARGEST_SIDE = 224
_FULL_SIZE_IMAGES = 2500  # More images than this share the same number of pixels.


def describe(examples: Examples, tokenizer: Any) -> dict[str, Any]:
    store, picks = examples.store, (examples.top, examples.spread)
    rows = np.concatenate([some.rows for some in picks], 1)
    text = images = None
    if has_text(store):
        windows = np.concatenate([some.windows for some in picks], 1)
        text = _text(store, rows, windows, tokenizer)
    elif store.provenance.kind == "images" and store.items and "document" in store:
        images = _images(store, store.items, rows)
    return {
        "starts": examples.numbering.starts,
        "isSet": examples.numbering.is_set,
        "storeRows": len(store),
        "latents": examples.latents,
        "latentLabels": {
            examples.numbering.in_order([latent])[0]: label
            for latent, label in examples.numbering.labels.items()
        },
        "bins": BINS,
        "histogram": examples.histogram,
        "binWidth": examples.bin_width,
        "top": examples.top.rows.shape[1],
        "places": rows.shape[1],
        "rows": rows,
        "values": np.concatenate([some.values for some in picks], 1),
        "documents": _lookup(store, "document", rows),
        "positions": _lookup(store, "position", rows),
        "labels": _labels(store, rows),
        "roles": _named(store, "role", rows),
        "sources": _named(store, "source", rows),
        "text": text,
        "images": images,
    }


def compared(comparison: Comparison, latents: ndarray) -> dict[str, Any]:
    kinds = list(KINDS)
    return {
        "rows": comparison.rows,
        "heldOut": comparison.held_out,
        "kindNames": kinds,
        "kinds": np.array([kinds.index(comparison.kinds[latent]) for latent in latents]),
        "relative": comparison.relative_norm.numpy()[latents],
        "reconstruction": comparison.reconstruction_ratio.numpy()[latents],
        "error": comparison.error_ratio.numpy()[latents],
    }


def _placed(values: ndarray, rows: ndarray) -> ndarray:
    """Spread `values` over the places where `rows` holds an example. The others get zeros."""
    result = np.zeros((*rows.shape, *values.shape[1:]), values.dtype)
    result[rows >= 0] = values
    return result


def _lookup(store: Store, name: str, rows: ndarray) -> ndarray | None:
    if name not in store or len(store[name].shape) != 1:
        return None
    values = store[name].gather(rows[rows >= 0])
    return _placed((values.float() if values.is_floating_point() else values.long()).numpy(), rows)


def _labels(store: Store, rows: ndarray) -> dict[str, Any] | None:
    if (targets := _lookup(store, "target", rows)) is None:
        return None
    distinct, index = np.unique(targets, return_inverse=True)
    names = dict(enumerate(store.labels or ()))
    shown = [names.get(target, f"target {target:.7g}") for target in distinct.tolist()]
    return {"names": shown, "index": index}


def _named(store: Store, column: str, rows: ndarray) -> dict[str, Any] | None:
    names = store.provenance.options.get("names", {}).get(column)
    if names is None or (index := _lookup(store, column, rows)) is None:
        return None
    return {"names": list(map(without_folders, names)), "index": index}


def _text(store: Store, rows: ndarray, windows: ndarray, tokenizer: Any) -> dict[str, Any]:
    present = rows[rows >= 0]
    passages = read_passages(store, present, tokenizer)
    pooled = "token" not in store
    return {
        "pieces": passages.pieces,
        "tape": passages.tape,
        **{name: _placed(getattr(passages, name), rows) for name in ("start", "focus", "stop")},
        "before": BEFORE,
        "windows": None if pooled else _placed(by_token(store, present, windows[rows >= 0]), rows),
    }


def _images(store: Store, items: list[str], rows: ndarray) -> dict[str, Any]:
    documents = _placed(store["document"].gather(rows[rows >= 0]).numpy(), rows)
    # Every latent's best image comes before any latent's second, in case not all of them fit.
    wanted = list(dict.fromkeys(documents.T[rows.T >= 0].tolist()))
    root = os.path.commonpath([os.path.dirname(item) for item in items])  # noqa: PTH120
    names = {document: os.path.relpath(items[document], root) for document in wanted}
    try:
        origin = store.provenance
        viewer = PatchViewer(str(origin.model), origin.revision, origin.options)
    except HooklineError as error:
        note(f"The images are missing, since only the model's files say how it crops them. {error}")
        return {"names": names, "pictures": {}, "boxes": {}, "size": [1, 1]}
    if len(wanted) > MOST_IMAGES:
        note(
            f"A page holds {MOST_IMAGES:,} images, so {len(wanted) - MOST_IMAGES:,} of the weaker "
            "examples show only a file's name. Choose fewer latents with --latents."
        )
    pictures, size = _pictures(viewer, {number: items[number] for number in wanted[:MOST_IMAGES]})
    positions = _lookup(store, "position", rows)
    used = [] if positions is None else np.unique(positions).tolist()
    boxes = {position: viewer.box(position) for position in used}
    return {"names": names, "pictures": pictures, "boxes": boxes, "size": size}


def _pictures(viewer: Any, files: dict[int, str]) -> tuple[dict[int, str], tuple[int, int]]:
    """JPEG thumbnails of what the model saw, and the size at which it saw them."""
    side = round(_LARGEST_SIDE * math.sqrt(_FULL_SIZE_IMAGES / max(len(files), _FULL_SIZE_IMAGES)))
    pictures, size, failures = {}, (1, 1), []
    with progress("Reading images", len(files)) as advance:
        for document, file in files.items():
            advance(1)
            try:
                image = viewer.image(file)
            except HooklineError as error:
                failures.append(str(error))
                continue
            size, buffer = image.size, io.BytesIO()
            image.thumbnail((side, side))
            image.save(buffer, "JPEG", quality=80, optimize=True)
            pictures[document] = to_base64(buffer.getvalue())
    if failures:
        note(f"{len(failures):,} of the {len(files):,} images are missing. {failures[0]}")
    return pictures, size

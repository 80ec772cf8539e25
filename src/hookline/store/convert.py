"""Rewriting a store in another dtype, or a folder of `.pt` chunks as a store."""

import numpy as np

from hookline._console import progress
from hookline._files import PathLike, as_path
from hookline.errors import InputError
from hookline.store import draft, sequences
from hookline.store.codecs import CALIBRATION_ROWS, DTypeLike, plan_columns, storage_dtype
from hookline.store.integrity import read_checked
from hookline.store.manifest import MANIFEST, VERSION, Manifest, read_manifest, sequences_path
from hookline.store.reader import Store, as_store
from hookline.store.shard import Piece, ShardWriter


def convert_store(
    source: Store | PathLike, out: PathLike, dtype: DTypeLike = None, *, overwrite: bool = False
) -> str:
    """Write `source`'s rows, tokens and provenance to a new store, with its sites in `dtype`.

    The source is verified first, so that damage is never given a fresh checksum. `overwrite`
    replaces another store in `out`.
    """
    store, root, encoding = as_store(source), as_path(out), storage_dtype(dtype)
    manifest = _plan(store, encoding)
    # An interrupted run of this same conversion may be written over unasked.
    if (
        not overwrite
        and (root / MANIFEST).exists()
        and read_manifest(root).changed(version=VERSION) != manifest
    ):
        raise InputError(
            f"{root} already holds a store. Choose a new folder, or replace it with "
            "overwrite=True (--overwrite)."
        )
    with draft.hold(root, overwrite=overwrite, inputs=[store.path]):
        store.verify()
        needed = len(store) * sum(column.row_bytes for column in manifest.columns)
        draft.require_space(root, needed, overwrite=overwrite)
        draft.begin(root, manifest)
        with ShardWriter(root, manifest.columns) as shards:
            _copy(store, shards)
        draft.finish(root, labels=store.labels, items=store.items)
    return str(out)


def _plan(store: Store, dtype: str | None) -> Manifest:
    spread = np.unique(np.linspace(0, len(store) - 1, CALIBRATION_ROWS).astype(np.int64))
    rows = spread if dtype == "int8" else spread[:1]
    sample = {name: store[name].gather(rows) for name in store.columns}
    origin = {site: store[site].stored_dtype for site in store.sites}
    options = {**store.provenance.options, "converted_from": origin}
    return Manifest(
        columns=plan_columns(sample, store.sites, dtype),
        provenance=store.provenance.model_copy(update={"options": options}),
        trees=store._manifest.trees,
    )


def _copy(store: Store, shards: ShardWriter) -> None:
    start = 0
    with progress("Converting rows", len(store)) as advance:
        for number, shard in enumerate(store._manifest.shards):
            columns = {name: store[name][start : start + shard.rows] for name in store.columns}
            tokens = {}
            if shard.sequences:
                path = sequences_path(store.path, shard.start)
                tokens = sequences.unpack(read_checked(path, shard.sequences.checksum))
            left_out = store._manifest.left_out if number == 0 else {}
            shards.put(Piece(number, shard.digest, columns, left_out, tokens))
            start += shard.rows
            advance(shard.rows)

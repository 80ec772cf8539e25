"""What a store holds and whether its numbers look sound, from the manifest alone."""

from typing import Any

import torch

from hookline._files import PathLike
from hookline.store.reader import Store, names_by_column, open_store
from hookline.store.statistics import Statistics

# Attention sinks have 20 to 1,000 times the median norm; ordinary rows stay within about 3.
_OUTLIER_FACTOR = 10


def describe(store: Store | PathLike) -> dict[str, Any]:
    """What `hookline info --json` prints. An unfinished store is described as far as it goes."""
    store = store if isinstance(store, Store) else open_store(store, unfinished=True)
    manifest = store._manifest
    return {
        "path": str(store.path),
        "version": manifest.version,
        "complete": store.complete,
        "rows": len(store),
        "documents": store.documents,
        "shards": len(manifest.shards),
        "bytes": sum(len(store) * column.row_bytes for column in manifest.columns),
        **store.provenance.model_dump(include={"model", "revision", "data", "options"}),
        "sites": store.sites,
        "columns": {c.name: {"dtype": c.dtype, "shape": list(c.shape)} for c in manifest.columns},
        "labels": store.labels,
        "names": names_by_column(store),
        "left_out": manifest.left_out,
        "health": {site: _health(figures) for site, figures in manifest.statistics.items()},
    }


def _health(statistics: Statistics) -> dict[str, Any]:
    limit, outliers = statistics.rows_above(_OUTLIER_FACTOR * statistics.median_norm)
    by_position = zip(statistics.norm_sum_by_position, statistics.rows_by_position, strict=True)
    largest = statistics.largest_value
    return {
        "median_norm": statistics.median_norm,
        "largest_norm": statistics.largest_norm,
        "outlier_norm": limit,
        "outlier_rows": outliers,
        "norm_by_position": [total / rows if rows else None for total, rows in by_position],
        "largest_value": largest,
        "fp16_headroom": torch.finfo(torch.float16).max / largest if largest else None,
        "added_fvu": statistics.added_fvu,
    }

"""The on-disk format: writer, reader, codecs, statistics and verification."""

from hookline.store.column import Column
from hookline.store.convert import convert_store
from hookline.store.health import describe
from hookline.store.reader import Store, as_store, open_store
from hookline.store.rows import Rows
from hookline.store.samples import CollectedDataset
from hookline.store.writer import StoreWriter

__all__ = [
    "CollectedDataset",
    "Column",
    "Rows",
    "Store",
    "StoreWriter",
    "as_store",
    "convert_store",
    "describe",
    "open_store",
]

"""`Store`: a folder of activations, opened for reading."""

import difflib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from hookline._buckets import side_by_side
from hookline._console import first_few, format_bytes
from hookline._display import html_table, one_line
from hookline._files import PathLike, as_path
from hookline._sealed import json_checksum
from hookline.errors import InputError, NotFoundError
from hookline.store import sequences, splits
from hookline.store.chunks import ChunkFolder, is_chunk_folder
from hookline.store.column import Column, RawRows
from hookline.store.integrity import read_checked
from hookline.store.manifest import (
    DOCUMENTS,
    ITEMS,
    MANIFEST,
    ColumnSpec,
    Manifest,
    SequenceFile,
    committed_records,
    has_shard_folders,
    read_manifest,
    sequences_path,
)
from hookline.store.rows import Rows
from hookline.store.shard import DIGEST_MODULUS
from hookline.store.shard_folder import ShardFolder
from hookline.store.watch import Watch

VERIFIED_BEFORE_USE_BYTES = 8 << 30
_SHOWN_COLUMNS = 12


class Folder(Protocol):
    """The files behind a `Store`: Hookline's shards, or pytorch_probing's chunks."""

    root: Path
    manifest: Manifest
    watch: Watch

    def raw_rows(self, column: ColumnSpec) -> RawRows: ...

    def checksums(self, column: ColumnSpec) -> list[str]:
        """The recorded checksums that cover the column's bytes."""

    def check_sizes(self) -> None:
        """Raise if a file is missing or cut short."""

    def verify_early(self, columns: Collection[ColumnSpec], most_bytes: int) -> None:
        """Check these columns ahead of their use, if that means reading little from a disk."""

    def verify(self) -> None: ...


class Store:
    """Columns that share one row index. `open_store` makes one."""

    def __init__(self, folder: Folder) -> None:
        manifest = folder.manifest
        self.path, self._manifest, self._folder = folder.root, manifest, folder
        self.provenance, self.labels = manifest.provenance, manifest.labels
        self.complete = manifest.complete
        self.columns = [column.name for column in manifest.columns]
        self.sites = [column.name for column in manifest.columns if column.site]
        self._opened: dict[str, Column] = {}

    def __len__(self) -> int:
        return self._manifest.rows

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __repr__(self) -> str:
        return one_line(
            "Store",
            repr(str(self.path)),
            f"rows={len(self):,}",
            None if self.complete else "unfinished",
            f"columns=[{first_few(self.columns, _SHOWN_COLUMNS)}]",
            model=self.provenance.model,
            pool=self.provenance.options.get("pool"),
        )

    def _repr_html_(self) -> str:
        """From the manifest alone, so it is instant whatever the store's size."""
        origin, columns = self.provenance, self._manifest.columns
        size = format_bytes(len(self) * sum(column.row_bytes for column in columns))
        facts = {
            "Rows": f"{len(self):,} ({size})" + ("" if self.complete else ", unfinished"),
            "Documents": self._manifest.documents and f"{self._manifest.documents:,}",
            "Model": origin.model,
            "Data": origin.data,
            "Pooling": origin.options.get("pool"),
        }
        named = {name: first_few(names, 20) for name, names in names_by_column(self).items()}
        rows = [(name, value) for name, value in facts.items() if value]
        for column in columns:
            kind = f"{column.dtype}, {(len(self), *column.shape)}"
            rows.append(
                (column.name, f"{kind}: {named[column.name]}" if column.name in named else kind)
            )
        return html_table(f"Store {self.path}", rows)

    def __getitem__(self, name: str) -> Column:
        if name not in self:
            close = difflib.get_close_matches(str(name), self.columns, n=1)
            raise NotFoundError(
                f"{self.path} has no column {name!r}. "
                + (f"Did you mean {close[0]!r}? " if close else "")
                + f"It has: {', '.join(self.columns)}."
            )
        if name not in self._opened:
            spec = self._manifest.columns[self.columns.index(name)]
            statistics = self._manifest.statistics.get(name)
            raw = self._folder.raw_rows(spec)
            self._opened[name] = Column(spec, raw, len(self), statistics, self._folder.watch)
        return self._opened[name]

    @property
    def fingerprint(self) -> str:
        """A hash of the data that the rows came from. Converting a store keeps it."""
        total = len(self) + sum(shard.digest for shard in self._manifest.shards)
        return f"{total % DIGEST_MODULUS:016x}"

    @cached_property
    def documents(self) -> int | None:
        """How many documents have rows here, or None if the store has no `document` column."""
        return self._manifest.documents if self.complete else splits.index_documents(self)[0]

    @cached_property
    def items(self) -> list[str] | None:
        """The image file of each document, in a store of images."""
        checksum = self._manifest.items_checksum
        return json.loads(self._read(self.path / ITEMS, checksum)) if checksum else None

    def _saved_document_runs(self) -> np.ndarray | None:
        """(2, runs): the row at which each run of one document starts, and that document."""
        if not (checksum := self._manifest.documents_checksum):
            return None
        return np.frombuffer(self._read(self.path / DOCUMENTS, checksum), "<i8").reshape(2, -1)

    def _read(self, path: Path, checksum: str) -> bytes:
        with self._folder.watch:
            return read_checked(path, checksum)

    def names(self, column: str) -> list[str]:
        """What the numbers 0, 1, ... in a column such as `role`, `source` or `target` stand for."""
        named = names_by_column(self)
        if self[column].name not in named:
            raise NotFoundError(
                f"The numbers in {column!r} have no names. "
                + (f"Choose from: {', '.join(named)}." if named else "Use them as they are.")
            )
        return list(named[column])

    def choose_site(self, name: str | None) -> str:
        """`name`, checked; or the store's only site."""
        if name is not None:
            return self[name].name
        if len(self.sites) != 1:
            raise InputError(
                f"{self.path} has {len(self.sites)} sites. Choose one of: {', '.join(self.sites)}."
            )
        return self.sites[0]

    def sequences(self, ids: Iterable[int]) -> list[torch.Tensor]:
        """The whole token sequences with these values of the `sequence` column."""
        wanted = [int(number) for number in ids]
        rising = np.unique(np.array(wanted, np.int64))

        def numbers_in(file: SequenceFile) -> list[int]:
            return rising[slice(*rising.searchsorted([file.lowest, file.highest + 1]))].tolist()

        def read(shard: tuple[int, SequenceFile]) -> dict[int, torch.Tensor]:
            start, file = shard
            held = sequences.unpack(self._read(sequences_path(self.path, start), file.checksum))
            return {number: held[number].clone() for number in numbers_in(file) if number in held}

        files = [(s.start, s.sequences) for s in self._manifest.shards if s.sequences]
        parts = side_by_side(read, [(start, file) for start, file in files if numbers_in(file)])
        found = {number: tokens for part in parts for number, tokens in part.items()}
        if missing := set(wanted) - set(found):
            raise InputError(
                f"{self.path} does not hold the tokens of sequence {min(missing)}. Only a store "
                "collected from token ids keeps them, under the ids in its `sequence` column."
            )
        return [found[number] for number in wanted]

    def split(self, holdout: float = 0.05, seed: int = 0) -> tuple[Rows, Rows]:
        """The rows to train on, and about `holdout` of all rows from other documents."""
        if not (isinstance(holdout, Real) and 0 <= holdout < 1):
            raise InputError(f"holdout is {holdout!r}, and must be at least 0 and below 1.")
        train, held_out = self.partition([1 - holdout, holdout], seed)
        return train, held_out

    def partition(self, fractions: Sequence[float], seed: int = 0) -> list[Rows]:
        """Divide the rows by document; with too few of those, by sequence and then by row."""
        return splits.partition(self, fractions, seed)

    def verify(self) -> None:
        """Read every file, and raise one error that names all that fail their checksums."""
        with self._folder.watch:
            self._folder.verify()


def names_by_column(store: Store) -> dict[str, list[str]]:
    """The columns whose numbers stand for names, with those names."""
    named = {"target": store.labels, **store.provenance.options.get("names", {})}
    return {column: names for column, names in named.items() if names and column in store}


def content_digest(store: Store, column_name: str) -> str:
    """A hash that differs whenever the column's stored values do, from checksums alone.

    `Store.fingerprint` identifies the data that went into the model; this identifies what came
    out. The same rows hash differently if they were cut into other shards.
    """
    spec = store._manifest.columns[store.columns.index(store[column_name].name)]
    encoding = spec.model_dump(mode="json", include={"dtype", "shape", "calibration"})
    return json_checksum([encoding, store._folder.checksums(spec)])


def load_store(path: PathLike, *, unfinished: bool = False) -> Store:
    """`open_store`, without looking at the shards."""
    root = as_path(path).absolute()
    if not ((root / MANIFEST).exists() or has_shard_folders(root)):
        if is_chunk_folder(root):
            return Store(ChunkFolder(root))
        raise InputError(
            f"{root} is not a store: "
            + (f"it has no {MANIFEST}" if root.is_dir() else "there is no such folder")
            + ". Give the folder that `hookline collect` or a StoreWriter wrote."
        )
    manifest = read_manifest(root)
    if manifest.complete:
        return Store(ShardFolder(root, manifest))
    if not unfinished:
        raise InputError(
            f"{root} is an unfinished store. Run the command that began it again to finish it, or "
            "read the rows that it has so far with open_store(path, unfinished=True)."
        )
    return Store(ShardFolder(root, manifest.with_records(committed_records(root))))


def open_store(path: PathLike, *, unfinished: bool = False) -> Store:
    """Open a store, or a folder of `.pt` chunks, and check that its files have the right sizes."""
    store = load_store(path, unfinished=unfinished)
    store._folder.check_sizes()
    return store


def as_store(store: Store | PathLike) -> Store:
    return store if isinstance(store, Store) else open_store(store)


def matching_columns(
    store: Store, patterns: Iterable[str], among: Sequence[str] | None = None
) -> list[str]:
    """Each pattern as a column's name, or else as a glob over `among` (by default the sites)."""
    names = []
    for pattern in patterns:
        sites = store.sites if among is None else among
        matches = [site for site in sites if fnmatchcase(site, pattern)]
        names += matches if matches and pattern not in store else [store[pattern].name]
    return names


def has_text(store: Store) -> bool:
    """Whether the store keeps the token sequences that its rows came from."""
    return "sequence" in store and any(shard.sequences for shard in store._manifest.shards)


def verify_before_use(store: Store, sites: Collection[str]) -> None:
    """Find damage to `sites`, or the bookkeeping beside them, now rather than midway.

    Where that would take more than seconds, it is left to the reads, which check what they get.
    """
    columns = [c for c in store._manifest.columns if c.name in sites or not c.site]
    with store._folder.watch:
        store._folder.verify_early(columns, VERIFIED_BEFORE_USE_BYTES)

"""pytorch_probing's format: one `.pt` file per batch, and `info.json`."""

import zipfile
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt

from hookline._files import atomic_path, temporary_name, write_atomically
from hookline._sealed import read_json
from hookline._tensors import as_bytes, load_pickled
from hookline.errors import DamagedFileError, InputError
from hookline.store.codecs import plan_columns
from hookline.store.manifest import ColumnSpec, Manifest, Provenance, Shard
from hookline.store.mapping import MOST_MAPPED_SHARDS
from hookline.store.trees import digest, is_texts, leaves, map_leaves
from hookline.store.units import spans
from hookline.store.watch import Watch

INFO = "info.json"
OUTPUTS = "intercepted_outputs"
EXTRAS = ("target", "prediction", "input")
_REMEDY = "Restore the folder from a copy, or collect it again."
_OTHERS = "It is not a folder of chunks, so choose another."


class Info(BaseModel):
    dataset_name: str
    n_chunk: NonNegativeInt
    n_sample: NonNegativeInt
    has_input: bool
    has_target: bool
    has_prediction: bool
    module_name: str


def is_chunk_folder(root: Path) -> bool:
    return (root / INFO).exists() or (root / "0.pt").exists()


def chunk_files(root: Path) -> list[Path]:
    """The chunks that Hookline wrote in `root`, and last their record or the mark of its absence.

    pytorch_probing gives its files the same names, but spaces its JSON differently.
    """
    record = root / INFO
    if not record.exists():
        record = temporary_name(record)
    elif record.read_bytes() != read_json(record, Info, _OTHERS).model_dump_json().encode():
        return []
    chunks = [path for path in root.glob("*.pt") if path.stem.isdecimal()]
    return [*chunks, record] if record.exists() else []


def write_chunk(root: Path, number: int, parts: Mapping[str, Any]) -> None:
    # Through a Python file, which reports a full disk as an OSError.
    with atomic_path(root / f"{number}.pt") as temporary, temporary.open("wb") as file:
        torch.save({**parts, "index": number}, file)


def write_info(root: Path, info: Info) -> None:
    write_atomically(root / INFO, info.model_dump_json().encode())


class Chunks:
    """A folder of chunks, each mapped into memory once. Chunks may be of any sizes."""

    def __init__(self, root: Path) -> None:
        if not (root / INFO).exists():
            raise DamagedFileError(
                f"{root / INFO} is missing, so the collection did not finish. {_REMEDY}"
            )
        self.watch = Watch(root / INFO)
        self.root, self.info = root, read_json(root / INFO, Info, _REMEDY)
        self.parts = [OUTPUTS, *(part for part in EXTRAS if getattr(self.info, f"has_{part}"))]
        self.verified: set[int] = set()
        self.load = lru_cache(MOST_MAPPED_SHARDS)(self._load)
        counts = [self._count(number) for number in range(self.info.n_chunk)]
        self.starts = np.cumsum([0, *counts], dtype=np.int64)
        if self.starts[-1] != self.info.n_sample:
            raise DamagedFileError(
                f"{root / INFO} promises {self.info.n_sample:,} samples, but the chunks hold "
                f"{self.starts[-1]:,} on their first axis. {_REMEDY}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self.root,), {"watch": self.watch}

    def path(self, number: int) -> Path:
        return self.root / f"{number}.pt"

    def verify(self, numbers: Iterable[int]) -> None:
        """Compare these chunks with their archives' checksums, unless that has been done."""
        new = sorted(set(numbers) - self.verified)
        if damaged := [str(path) for path in map(self.path, new) if not _intact(path)]:
            raise DamagedFileError(f"These chunks are damaged: {', '.join(damaged)}. {_REMEDY}")
        self.verified.update(new)

    def _load(self, number: int) -> dict[str, Any]:
        try:
            chunk = load_pickled(self.path(number), mmap=True)
            return {part: map_leaves(chunk[part], _detached) for part in self.parts}
        except InputError:
            raise
        except Exception as error:  # A damaged archive fails in many ways.
            raise DamagedFileError(
                f"Cannot read {self.path(number)} as a chunk of plain tensors "
                f"({type(error).__name__}: {str(error).partition('.')[0]}). {_REMEDY}"
            ) from error

    def _count(self, number: int) -> int:
        found = leaves(self.load(number)).items()
        counts = {name[1:]: len(leaf) for name, leaf in found if has_samples(leaf)}
        if len(set(counts.values())) != 1:
            raise InputError(
                f"The tensors in {self.path(number)} do not all have one sample per row of their "
                f"first axis: their lengths are {counts}. Collect just the ones that do."
            )
        return next(iter(counts.values()))

    def columns(self, number: int) -> dict[str, Any]:
        """A chunk's leaves, under the names that they have as a store's columns."""
        chunk = self.load(number)
        found = leaves({**chunk[OUTPUTS], **{part: chunk[part] for part in self.parts[1:]}})
        return {name[1:]: leaf for name, leaf in found.items() if has_samples(leaf)}


class ChunkFolder:
    """A folder of chunks as the files of a `Store`. Each chunk holds a part of every column."""

    def __init__(self, root: Path) -> None:
        self._chunks = Chunks(root)
        self._paths = [self._chunks.path(number) for number in range(self._chunks.info.n_chunk)]
        self.root, self.manifest, self.watch = root, _describe(self._chunks), self._chunks.watch

    def raw_rows(self, column: ColumnSpec) -> "ChunkRows":
        return ChunkRows(self._chunks, column.name)

    def checksums(self, column: ColumnSpec) -> list[str]:
        """The format has no checksums of its own, but each file is a zip archive that has."""
        return [column.name, *map(_archive_checksums, self._paths)]

    def check_sizes(self) -> None:
        """Nothing is left to check: opening the folder has loaded every chunk."""

    def verify_early(self, columns: Collection[ColumnSpec], most_bytes: int) -> None:
        if self.manifest.rows * sum(one.row_bytes for one in self.manifest.columns) <= most_bytes:
            self.verify()

    def verify(self) -> None:
        self._chunks.verified.clear()
        self._chunks.verify(range(len(self._paths)))


def _describe(chunks: Chunks) -> Manifest:
    """The manifest that a store of these chunks would have."""
    if not chunks.info.n_sample:
        raise InputError(f"{chunks.root} holds no samples. Collect it again from some data.")
    first, shards = chunks.columns(0), []
    for number, rows in enumerate(np.diff(chunks.starts).tolist()):
        columns = chunks.columns(number)
        if not _kinds(columns) or _kinds(columns) != _kinds(first):
            raise InputError(
                f"{chunks.path(number)} holds strings, or rows of other shapes or dtypes than "
                "the first chunk's, so the folder has no columns. CollectedDataset reads it."
            )
        hashed = digest({name: leaf[:1] for name, leaf in columns.items()}, number)
        unknown = [""] * len(first)
        shards.append(
            Shard(start=number, stop=number + 1, rows=rows, checksums=unknown, digest=hashed)
        )
    chunk = chunks.load(0)
    trees = {part: map_leaves(chunk[part], _column_name, part) for part in chunks.parts[1:]}
    trees[OUTPUTS] = {s: map_leaves(v, _column_name, s) for s, v in chunk[OUTPUTS].items()}
    sites = [name[1:] for name in leaves(chunk[OUTPUTS])]
    return Manifest(
        complete=True,
        provenance=Provenance(model=chunks.info.module_name, data=chunks.info.dataset_name),
        columns=plan_columns(first, sites, None),
        trees=trees,
        rows=chunks.info.n_sample,
        shards=shards,
    )


class ChunkRows:
    """One column of a folder of chunks, as bytes."""

    is_remote = False

    def __init__(self, chunks: Chunks, name: str) -> None:
        self._chunks, self._name = chunks, name
        self.files = [chunks.path(int(number)) for number in np.flatnonzero(np.diff(chunks.starts))]

    def _bytes(self, number: int, rows: slice | torch.Tensor) -> torch.Tensor:
        self._chunks.verify([number])
        chosen = self._chunks.columns(number)[self._name][rows]
        return as_bytes(chosen).view(len(chosen), -1)

    def read(self, start: int, stop: int, out: torch.Tensor) -> None:
        for number, within, target in spans(self._chunks.starts, start, stop):
            out[target] = self._bytes(number, within)

    def gather(self, indices: np.ndarray, out: torch.Tensor, mapped: bool) -> None:
        numbers = np.searchsorted(self._chunks.starts, indices, side="right") - 1
        for number in np.unique(numbers).tolist():
            places = np.flatnonzero(numbers == number)
            within = torch.from_numpy(indices[places] - self._chunks.starts[number])
            out[places] = self._bytes(number, within)


def has_samples(leaf: Any) -> bool:
    return is_texts(leaf) or (isinstance(leaf, torch.Tensor) and leaf.ndim > 0)


def _detached(_: str, leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def _column_name(name: str, leaf: Any) -> str | None:
    return name if has_samples(leaf) else None


def _kinds(columns: Mapping[str, Any]) -> dict[str, Any] | None:
    if any(is_texts(leaf) for leaf in columns.values()):
        return None
    return {name: (leaf.dtype, leaf.shape[1:]) for name, leaf in columns.items()}


def _archive_checksums(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        tensors = [entry for entry in archive.infolist() if "/data" in entry.filename]
    return "".join(f"{entry.CRC:08x}" for entry in tensors)


def _intact(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False

"""What a store's JSON files hold, and where its files lie. docs/store-format.md is the spec."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from hookline._buckets import BucketPath
from hookline._files import TEMPORARY_SUFFIX, for_each
from hookline._sealed import read_sealed, write_sealed
from hookline.errors import HooklineError, InputError
from hookline.store.blocks import CHECKSUM, block_count
from hookline.store.statistics import Statistics

VERSION = 2
MANIFEST = "manifest.json"
ITEMS = "items.json"
DOCUMENTS = "documents.bin"
# A rank that fails leaves this file, so that the others stop without having to be asked.
STOP = ".hookline-stop"
CHECKSUMS, COLUMNS, RECORDS, SEQUENCES = "checksums", "columns", "records", "sequences"
REPAIR = (
    "Restore the store from a copy, or run the command that collected it again: that rebuilds "
    "just the damaged shards. In a bucket, delete the damaged objects first. A store from "
    "`convert` or a StoreWriter must be written to a new folder."
)

# These columns describe a row; every other one holds activations.
_INDICES = ("document", "sequence", "position", "token")
BOOKKEEPING = (*_INDICES, "target")

ITEM_BYTES = {
    **dict.fromkeys(["bool", "uint8", "int8"], 1),
    **dict.fromkeys(["int16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "float32"], 4),
    **dict.fromkeys(["int64", "float64"], 8),
}


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Provenance(_Frozen):
    """Where the rows came from. A collection resumes only if none of this has changed."""

    model: str | None = None
    revision: str | None = None
    weights: str | None = None
    kind: str | None = None
    causal: bool = False
    data: str | None = None
    data_fingerprint: str | None = None
    options: dict[str, Any] = {}


class Calibration(_Frozen):
    """What the int8 codec subtracts from each channel, and then divides it by."""

    centre: list[float]
    spread: list[Annotated[float, Field(gt=0)]]


class ColumnSpec(_Frozen):
    name: str
    # One plain name, so that a manifest cannot point outside its store.
    folder: str = Field(pattern=r"^[0-9][A-Za-z0-9._-]{0,99}$")
    dtype: str
    shape: tuple[PositiveInt, ...]
    site: bool
    calibration: Calibration | None = None

    @property
    def channels(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        scale_bytes = 4 if self.calibration else 0
        return math.prod(self.shape) * ITEM_BYTES[self.dtype] + scale_bytes

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.dtype not in ITEM_BYTES:
            raise ValueError(f"unknown dtype {self.dtype!r}")
        if self.calibration:
            sizes = {len(self.calibration.centre), len(self.calibration.spread)}
            if self.dtype != "int8" or sizes != {self.channels}:
                raise ValueError(f"the calibration of {self.name!r} does not fit the column")
        return self


class SequenceFile(_Frozen):
    """A shard's token sequences. Their ids all lie between `lowest` and `highest`."""

    size: PositiveInt
    checksum: str
    lowest: NonNegativeInt
    highest: NonNegativeInt


class Shard(_Frozen):
    """The rows of batches `start` to `stop`: one file in each column."""

    start: NonNegativeInt
    stop: PositiveInt = Field(lt=2**62)
    rows: NonNegativeInt
    checksums: list[str]
    # The sum of the batches' hashes, which is the same wherever the shards were cut.
    digest: NonNegativeInt
    sequences: SequenceFile | None = None
    # The checksum of the file of block checksums. Version 1 wrote none, nor does an empty shard.
    blocks_checksum: str | None = None


class Record(_Frozen):
    """Written last when a shard is committed: a shard without one does not exist."""

    version: Literal[1, 2] = 2
    shard: Shard
    statistics: dict[str, Statistics]
    left_out: dict[str, int]


class Manifest(_Frozen):
    format: Literal["hookline-store"] = "hookline-store"
    version: Literal[1, 2] = 2
    complete: bool = False
    provenance: Provenance = Provenance()
    columns: list[ColumnSpec] = Field(min_length=1)
    # How columns nest back into a sample's target, prediction and input.
    trees: dict[str, Any] = {}
    labels: list[str] | None = None
    items_checksum: str | None = None
    rows: NonNegativeInt = 0
    documents: NonNegativeInt | None = None
    documents_checksum: str | None = None
    left_out: dict[str, int] = {}
    statistics: dict[str, Statistics] = {}
    shards: list[Shard] = []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names, folders = {c.name for c in self.columns}, {c.folder for c in self.columns}
        if min(len(names), len(folders)) < len(self.columns):
            raise ValueError("two columns share a name or a folder")
        if self.rows != sum(shard.rows for shard in self.shards):
            raise ValueError("the shards' rows do not add up to the store's")
        channels = {column.name: column.channels for column in self.columns}
        for name, part in self.statistics.items():
            by_position = len(part.rows_by_position) == len(part.norm_sum_by_position)
            if not (by_position and len(part.mean) == len(part.variance) == channels.get(name)):
                raise ValueError(f"the statistics of {name!r} do not fit a column")
        reached = 0
        for shard in self.shards:
            if len(shard.checksums) != len(self.columns):
                raise ValueError(f"shard {shard.start} does not have one checksum per column")
            if not reached <= shard.start < shard.stop or (self.complete and shard.start > reached):
                raise ValueError(f"shard {shard.start} does not follow the one before it")
            reached = shard.stop
        return self

    @model_validator(mode="after")
    def _as_collection_writes_it(self) -> Self:
        """Evaluation and reports index by these, where the store came from a Hugging Face model."""
        if self.provenance.kind is None:
            return self
        for column in self.columns:
            is_index = column.name in _INDICES and not column.site
            if is_index and (column.shape or column.dtype not in ("int32", "int64")):
                raise ValueError(f"{column.name!r} does not hold one integer for each row")
        context = self.provenance.options.get("context")
        if context is not None and not (isinstance(context, int) and 0 < context < 2**31):
            raise ValueError("the context is not a number of tokens")
        return self

    def with_records(self, records: Iterable[Record]) -> "Manifest":
        """This store, unfinished, holding exactly the shards of `records`."""
        statistics: dict[str, Statistics] = {}
        left_out: dict[str, int] = {}
        shards = []
        for record in records:
            shards.append(record.shard)
            for name, part in record.statistics.items():
                statistics[name] = statistics[name] + part if name in statistics else part
            for reason, count in record.left_out.items():
                left_out[reason] = left_out.get(reason, 0) + count
        rows = sum(shard.rows for shard in shards)
        return self.changed(
            version=VERSION,
            complete=False,
            shards=shards,
            rows=rows,
            statistics=statistics,
            left_out=left_out,
            documents_checksum=None,
        )

    def extras(self) -> dict[str, str]:
        """The files that belong to no shard, with their checksums."""
        named = {ITEMS: self.items_checksum, DOCUMENTS: self.documents_checksum}
        return {name: checksum for name, checksum in named.items() if checksum}

    def changed(self, **fields: Any) -> "Manifest":
        return Manifest(**{**dict(self), **fields})


class ShardFile(NamedTuple):
    path: Path
    size: int
    checksum: str


def column_path(root: Path, column: ColumnSpec, start: int) -> Path:
    return root / COLUMNS / column.folder / f"{start:010d}.bin"


def sequences_path(root: Path, start: int) -> Path:
    return root / SEQUENCES / f"{start:010d}.bin"


def checksums_path(root: Path, start: int) -> Path:
    return root / CHECKSUMS / f"{start:010d}.bin"


def record_path(root: Path, start: int) -> Path:
    return root / RECORDS / f"{start:010d}.json"


def shard_files(root: Path, columns: list[ColumnSpec], shard: Shard) -> Iterator[ShardFile]:
    for column, checksum in zip(columns, shard.checksums, strict=True):
        size = shard.rows * column.row_bytes
        yield ShardFile(column_path(root, column, shard.start), size, checksum)
    if shard.sequences:
        path = sequences_path(root, shard.start)
        yield ShardFile(path, shard.sequences.size, shard.sequences.checksum)
    if shard.blocks_checksum:
        size = CHECKSUM.itemsize * sum(block_count(shard.rows, c.row_bytes) for c in columns)
        yield ShardFile(checksums_path(root, shard.start), size, shard.blocks_checksum)


def has_shard_folders(root: Path) -> bool:
    return (root / COLUMNS).is_dir() or (root / RECORDS).is_dir()


def read_manifest(root: Path) -> Manifest:
    remedy = "Restore it from a copy of the store, or collect again into a new folder."
    try:
        return read_sealed(root / MANIFEST, Manifest, version=VERSION, remedy=remedy)
    except HooklineError as error:
        if has_shard_folders(root):
            raise
        raise InputError(
            f"{root} is not a store: it has no {COLUMNS} folder, and its {MANIFEST} is some other "
            "program's. Give a store's folder or, to write one, a new or empty folder."
        ) from error


def store_files(root: Path) -> list[Path]:
    """Every file of the store in `root`, finished or not, with the manifest last."""
    if not (root / MANIFEST).exists():
        return []
    items = [root / ITEMS] if read_manifest(root).items_checksum else []
    return [*numbered_files(root), *items, *root.glob(DOCUMENTS), *root.glob(STOP), root / MANIFEST]


def numbered_files(root: Path) -> list[Path]:
    """The files of all shards, finished or not."""
    number = "[0-9]" * 10
    patterns = (
        f"{RECORDS}/{number}.json",
        f"{SEQUENCES}/{number}.bin",
        f"{CHECKSUMS}/{number}.bin",
        f"{COLUMNS}/*/{number}.bin",
    )
    ends = ("",) if isinstance(root, BucketPath) else ("", TEMPORARY_SUFFIX)
    return [path for one in patterns for end in ends for path in root.glob(one + end)]


def committed_records(root: Path) -> Iterator[Record]:
    """A few at a time, since each holds statistics for every channel."""
    paths = sorted((root / RECORDS).glob("*.json"))
    for first in range(0, len(paths), 256):
        yield from for_each(read_record, paths[first : first + 256])


def write_manifest(root: Path, manifest: Manifest) -> None:
    write_sealed(root / MANIFEST, manifest)


def read_record(path: Path) -> Record:
    return read_sealed(path, Record, version=VERSION, remedy=REPAIR)

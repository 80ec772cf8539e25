"""Writing shards: each is committed atomically, on a thread that overlaps the model."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Self

import torch
import xxhash

from hookline._buckets import BucketPath
from hookline._files import drop_temporary, publish, temporary_name, writing
from hookline._sealed import write_sealed
from hookline.errors import InputError
from hookline.store import sequences
from hookline.store.blocks import FileHash, block_rows
from hookline.store.codecs import Codec, Encoded
from hookline.store.manifest import (
    ColumnSpec,
    Record,
    SequenceFile,
    Shard,
    checksums_path,
    column_path,
    record_path,
    sequences_path,
)
from hookline.store.statistics import Statistics

SHARD_BYTES = 256 << 20
# Leaves a second for the commit itself, of the ten that a kill may cost at most.
SHARD_SECONDS = 9.0
DIGEST_MODULUS = 1 << 64


@dataclass(frozen=True)
class Piece:
    """The rows that one batch gave. Batches are numbered from 0 over the whole store."""

    number: int
    digest: int
    columns: Mapping[str, torch.Tensor]
    left_out: Mapping[str, int] = field(default_factory=dict)
    sequences: Mapping[int, torch.Tensor] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))


class _OpenShard:
    """A shard that is being filled, in temporary files."""

    def __init__(self, root: Path, columns: Sequence[ColumnSpec], start: int) -> None:
        self.root, self.columns = root, columns
        self.start = self.stop = start
        self.rows = self.digest = 0
        self.paths = [column_path(root, column, start) for column in columns]
        self.hashes = [FileHash(block_rows(c.row_bytes) * c.row_bytes) for c in columns]
        self.statistics: dict[str, Statistics] = {}
        self.left_out: Counter[str] = Counter()
        self.sequences: dict[int, torch.Tensor] = {}

    def add(self, piece: Piece, encoded: Sequence[Encoded]) -> None:
        mode = "wb" if self.stop == self.start else "ab"
        for column, path, digest, (raw, measured) in zip(
            self.columns, self.paths, self.hashes, encoded, strict=True
        ):
            content = raw.flatten().numpy().data
            with writing(path), temporary_name(path).open(mode) as file:
                file.write(content)
            digest.update(content)
            if measured:
                known = self.statistics.get(column.name)
                self.statistics[column.name] = known + measured if known else measured
        self.stop += 1
        self.rows += len(encoded[0].raw)
        self.digest = (self.digest + piece.digest) % DIGEST_MODULUS
        self.left_out.update(piece.left_out)
        self.sequences.update(piece.sequences)

    def commit(self) -> None:
        try:
            self._commit()
        except BaseException:
            self.discard()
            raise

    def _commit(self) -> None:
        tokens = self._write_sequences() if self.sequences else None
        blocks_checksum = self._write_checksums() if self.rows else None
        publish(*self.paths)
        shard = Shard(
            start=self.start,
            stop=self.stop,
            rows=self.rows,
            checksums=[digest.hexdigest() for digest in self.hashes],
            digest=self.digest,
            sequences=tokens,
            blocks_checksum=blocks_checksum,
        )
        record = Record(shard=shard, statistics=self.statistics, left_out=self.left_out)
        write_sealed(record_path(self.root, self.start), record, unique=True)

    def _write_checksums(self) -> str:
        content = b"".join(digest.block_checksums().tobytes() for digest in self.hashes)
        self._add_file(checksums_path(self.root, self.start), content)
        return xxhash.xxh3_64_hexdigest(content)

    def _write_sequences(self) -> SequenceFile:
        content = sequences.pack(self.sequences)
        self._add_file(sequences_path(self.root, self.start), content)
        return SequenceFile(
            size=len(content),
            checksum=xxhash.xxh3_64_hexdigest(content),
            lowest=min(self.sequences),
            highest=max(self.sequences),
        )

    def _add_file(self, path: Path, content: bytes) -> None:
        self.paths.append(path)
        with writing(path):
            temporary_name(path).write_bytes(content)

    def discard(self) -> None:
        for path in self.paths:
            drop_temporary(path)


class ShardWriter:
    """One process's way into a store. Several may write at once, each its own batches.

    A shard holds consecutive batches, so the store's row order is the order of the batches
    whoever wrote them. Leaving the `with` block, even by an exception, commits all that was put.
    """

    def __init__(
        self, root: Path, columns: Sequence[ColumnSpec], shard_rows: int | None = None
    ) -> None:
        self._root, self._columns = root, columns
        self._codecs = [Codec(column) for column in columns]
        self.shard_rows = shard_rows or max(1, SHARD_BYTES // max(c.row_bytes for c in columns))
        self._queue: queue.Queue[tuple[Piece, list[Encoded]] | None] = queue.Queue(maxsize=4)
        self._open: _OpenShard | None = None
        self._committed_at = time.monotonic()
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="hookline-uploader")
        self._upload: Future[None] | None = None
        self._failure: BaseException | None = None
        self._ended = False
        self._thread = threading.Thread(target=self._work, name="hookline-writer", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._queue.put(None)
        self._thread.join()
        self._uploader.shutdown()
        if self._failure and error is None:
            raise self._failure

    def put(self, *pieces: Piece) -> None:
        """Queue all of `pieces`, or none if any cannot be stored."""
        if self._failure:
            raise self._failure
        for item in [(piece, self._encode(piece)) for piece in pieces]:
            self._queue.put(item)

    def _encode(self, piece: Piece) -> list[Encoded]:
        names = [column.name for column in self._columns]
        if set(piece.columns) != set(names):
            raise InputError(
                f"The store has the columns {names}, but this batch has {list(piece.columns)}. "
                "Every batch must have the same columns."
            )
        positions = piece.columns.get("position")
        if positions is not None and (positions.ndim != 1 or positions.is_floating_point()):
            positions = None
        return [codec.encode(piece.columns[codec.spec.name], positions) for codec in self._codecs]

    def _work(self) -> None:
        try:
            while item := self._next():
                self._write(*item)
            self._commit()
            self._await_upload()
        except BaseException as failure:
            self._failure = failure
            if self._open:
                self._open.discard()
            # Keep taking pieces, so that `put` never blocks on a full queue.
            while not self._ended and self._queue.get():
                pass

    def _next(self) -> tuple[Piece, list[Encoded]] | None:
        """Wait for a piece, committing the open shard if its time runs out meanwhile."""
        left = self._committed_at + SHARD_SECONDS - time.monotonic()
        if self._open and left > 0:
            with suppress(queue.Empty):
                return self._take(left)
        self._commit()
        return self._take(None)

    def _take(self, timeout: float | None) -> tuple[Piece, list[Encoded]] | None:
        item = self._queue.get(timeout=timeout)
        self._ended = item is None
        return item

    def _write(self, piece: Piece, encoded: list[Encoded]) -> None:
        if self._open and self._open.stop != piece.number:
            self._commit()
        self._open = self._open or _OpenShard(self._root, self._columns, piece.number)
        self._open.add(piece, encoded)
        if self._open.rows >= self.shard_rows:
            self._commit()

    def _commit(self) -> None:
        if not self._open:
            return
        if isinstance(self._root, BucketPath):
            # One shard uploads while the next fills. They are still committed in order.
            self._await_upload()
            self._upload = self._uploader.submit(self._open.commit)
        else:
            self._open.commit()
        self._open, self._committed_at = None, time.monotonic()

    def _await_upload(self) -> None:
        if self._upload:
            self._upload.result()

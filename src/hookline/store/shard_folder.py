"""The files of a store in Hookline's own format: one shard file per column and run of batches."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np

from hookline._console import progress
from hookline.errors import DamagedFileError, HooklineError
from hookline.store.integrity import content_problem, raise_problems, read_checked, size_problem
from hookline.store.manifest import (
    DOCUMENTS,
    ITEMS,
    MANIFEST,
    ColumnSpec,
    Manifest,
    ShardFile,
    column_path,
    committed_records,
    read_manifest,
    shard_files,
)
from hookline.store.mapping import ShardFiles
from hookline.store.watch import Watch


class ShardFolder:
    """Finds and checks the files that `manifest` describes."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root, self.manifest = root, manifest
        self.watch = Watch(root / MANIFEST, partial(_still_holds, root, manifest))

    def raw_rows(self, column: ColumnSpec) -> ShardFiles:
        shards = [shard for shard in self.manifest.shards if shard.rows]
        starts = np.cumsum([0, *(shard.rows for shard in shards)], dtype=np.int64)
        files = [column_path(self.root, column, shard.start) for shard in shards]
        return ShardFiles(files, starts, column.row_bytes)

    def checksums(self, column: ColumnSpec) -> list[str]:
        place = self.manifest.columns.index(column)
        return [shard.checksums[place] for shard in self.manifest.shards]

    def check_sizes(self) -> None:
        raise_problems(size_problem(file.path, file.size) for file in self._files())

    def bytes_to_verify(self, columns: Collection[ColumnSpec]) -> int:
        return self.manifest.rows * sum(column.row_bytes for column in columns)

    def verify_columns(self, columns: Collection[ColumnSpec]) -> None:
        shards = [shard for shard in self.manifest.shards if shard.rows]
        paths = {column_path(self.root, c, shard.start) for c in columns for shard in shards}
        raise_problems(content_problem(file) for file in self._files() if file.path in paths)

    def verify(self) -> None:
        files, problems = self._files(), []
        with progress("Verifying files", len(files)) as advance:
            for file in files:
                problems.append(content_problem(file))
                advance(1)
        extras = {ITEMS: self.manifest.items_checksum, DOCUMENTS: self.manifest.documents_checksum}
        for name, checksum in extras.items():
            try:
                if checksum:
                    read_checked(self.root / name, checksum)
            except DamagedFileError:
                problems.append(f"{self.root / name} is missing or does not match its checksum")
        raise_problems(problems)

    def _files(self) -> list[ShardFile]:
        columns, shards = self.manifest.columns, self.manifest.shards
        return [file for shard in shards for file in shard_files(self.root, columns, shard)]


def _still_holds(root: Path, opened: Manifest) -> bool:
    """Whether `root` has the same shards still, as it does once resumed, repaired or redone."""
    try:
        now = read_manifest(root)
        shards = now.shards if now.complete else [r.shard for r in committed_records(root)]
    except HooklineError:
        return True  # No other store is there, and a file that is missing is reported as such.
    by_start = {shard.start: shard for shard in shards}
    return now.columns == opened.columns and all(by_start.get(s.start) == s for s in opened.shards)

"""The files of a store in Hookline's own format: one shard file per column and run of batches."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from hookline._buckets import BucketPath, side_by_side
from hookline._console import format_bytes, progress, say
from hookline.errors import BucketError, DamagedFileError, HooklineError
from hookline.store.blocks import CHECKSUM, block_count, block_rows
from hookline.store.checked import BlockChecksums, CheckedRows, SavedChecksums
from hookline.store.integrity import (
    content_problem,
    raise_problems,
    read_checked,
    size_problem,
    wrong_size,
)
from hookline.store.manifest import (
    MANIFEST,
    ColumnSpec,
    Manifest,
    Shard,
    ShardFile,
    checksums_path,
    column_path,
    committed_records,
    read_manifest,
    shard_files,
)
from hookline.store.mapping import DiskFiles
from hookline.store.ranges import BucketFiles
from hookline.store.units import UnitFiles
from hookline.store.watch import Watch

# The block checksums that stay in memory, for all sites together. At 8 KiB a row, those of 137 GB.
HELD_CHECKSUM_BYTES = 64 << 20
# Listing more objects than this would keep every rank waiting for longer than seconds.
MOST_LISTED_FILES = 20_000
_SLOW_TO_HASH_BYTES = 8 << 30


class ShardFolder:
    """Finds and checks the files that `manifest` describes."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root, self.manifest = root, manifest
        self.watch = Watch(root / MANIFEST, partial(_still_holds, root, manifest))
        self._kind = BucketFiles if isinstance(root, BucketPath) else DiskFiles
        self._filled = [shard for shard in manifest.shards if shard.rows]
        self._rows = np.array([shard.rows for shard in self._filled], np.int64)

    def raw_rows(self, column: ColumnSpec) -> CheckedRows:
        place, row_bytes = self.manifest.columns.index(column), column.row_bytes
        files, firsts = self._block_checksums
        saved, size = SavedChecksums(files, firsts[place]), block_rows(row_bytes)
        room = HELD_CHECKSUM_BYTES // max(1, sum(one.site for one in self.manifest.columns))
        excess = -(-block_count(self.manifest.rows, row_bytes) * CHECKSUM.itemsize // room)
        # Version 1's block checksums exist only in memory, so there the blocks grow until they fit.
        if excess > 1 and (saved.firsts < 0).any():
            saved, size, excess = (
                saved._replace(firsts=np.full(len(self._rows), -1)),
                size * excess,
                1,
            )
        if (unsaved := self._rows[saved.firsts < 0].sum() * row_bytes) > _SLOW_TO_HASH_BYTES:
            say(
                f"{format_bytes(unsaved)} of {column.name!r} are in version 1 of the format, so "
                "each shard is read whole before its first use. `hookline convert` makes a copy "
                "in version 2, which starts at once."
            )
        path = partial(column_path, self.root, column)
        blocks = self._unit_files(path, self._rows * row_bytes, size * row_bytes)
        of_files = [shard.checksums[place] for shard in self._filled]
        checksums = BlockChecksums(blocks, of_files, saved, hold=excess <= 1)
        return CheckedRows(blocks, checksums, np.append(0, np.cumsum(self._rows)), row_bytes)

    @cached_property
    def _block_checksums(self) -> tuple[UnitFiles, np.ndarray]:
        """Their files, and where in those each column's part of each shard starts, or else -1."""
        has_file = np.array([bool(shard.blocks_checksum) for shard in self._filled], bool)
        sizes = np.array([[block_rows(column.row_bytes)] for column in self.manifest.columns])
        counts = -(-self._rows // sizes) * has_file
        firsts = (np.cumsum(counts.T) - counts.T.ravel()).reshape(counts.T.shape).T
        path, unit = partial(checksums_path, self.root), CHECKSUM.itemsize
        files = self._unit_files(path, counts.sum(0) * unit, unit)
        return files, np.where(has_file, firsts, -1)

    def _unit_files(self, path: Callable[[int], Path], sizes: np.ndarray, unit: int) -> UnitFiles:
        return self._kind(partial(_path_of, path, self._filled), sizes, unit)

    def checksums(self, column: ColumnSpec) -> list[str]:
        place = self.manifest.columns.index(column)
        return [shard.checksums[place] for shard in self.manifest.shards]

    def check_sizes(self) -> None:
        if not isinstance(self.root, BucketPath):
            raise_problems(size_problem(file.path, file.size) for file in self._files())
        elif len(self.manifest.shards) * (len(self.manifest.columns) + 2) <= MOST_LISTED_FILES:
            files, sizes = self._files(), {}
            for listing in side_by_side(BucketPath.listing, {file.path.parent for file in files}):
                sizes |= {path: entry.st_size for path, entry in listing.items()}
            raise_problems(wrong_size(f.path, sizes.get(f.path), f.size) for f in files)

    def verify_early(self, columns: Collection[ColumnSpec], most_bytes: int) -> None:
        """Only to fail before the work begins, since every read is checked as well."""
        size = self.manifest.rows * sum(column.row_bytes for column in columns)
        if size <= most_bytes and not isinstance(self.root, BucketPath):
            paths = {column_path(self.root, c, s.start) for c in columns for s in self._filled}
            raise_problems(content_problem(file) for file in self._files() if file.path in paths)

    def verify(self) -> None:
        files = self._files()
        with progress("Verifying files", len(files)) as advance:

            def check(file: ShardFile) -> str | None:
                problem = content_problem(file)
                advance(1)
                return problem

            problems = side_by_side(check, files, self._kind.at_once)
        for name, checksum in self.manifest.extras().items():
            try:
                read_checked(self.root / name, checksum)
            except DamagedFileError:
                problems.append(f"{self.root / name} is missing or does not match its checksum")
        raise_problems(problems)

    def _files(self) -> list[ShardFile]:
        columns, shards = self.manifest.columns, self.manifest.shards
        return [file for shard in shards for file in shard_files(self.root, columns, shard)]


def _path_of(path: Callable[[int], Path], shards: Sequence[Shard], number: int) -> Path:
    return path(shards[number].start)


def _still_holds(root: Path, opened: Manifest) -> bool:
    """Whether `root` has the same shards still, as it does once resumed, repaired or redone."""
    try:
        now = read_manifest(root)
        shards = now.shards if now.complete else [r.shard for r in committed_records(root)]
    except BucketError:
        raise
    except HooklineError:
        return True  # No other store is there, and a file that is missing is reported as such.
    by_start = {shard.start: shard for shard in shards}
    return now.columns == opened.columns and all(by_start.get(s.start) == s for s in opened.shards)

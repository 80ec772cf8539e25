"""The life of a store's folder: begun, reopened after a kill or damage, and finished."""

import json
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import cast

import xxhash

from hookline._buckets import BucketPath, side_by_side
from hookline._console import format_bytes, say
from hookline._files import (
    PathLike,
    claim_folder,
    for_each,
    remove_files,
    sync,
    write_atomically,
    writing,
)
from hookline._locking import locked, remove_lock_file
from hookline._replacing import check_replaceable, remove_empty_folders
from hookline.errors import DamagedFileError, HooklineWarning, InputError, WriteError
from hookline.store.integrity import content_problem, read_checked
from hookline.store.manifest import (
    CHECKSUMS,
    COLUMNS,
    DOCUMENTS,
    ITEMS,
    MANIFEST,
    RECORDS,
    SEQUENCES,
    Manifest,
    Record,
    Shard,
    ShardFile,
    committed_records,
    numbered_files,
    read_manifest,
    read_record,
    record_path,
    shard_files,
    store_files,
    write_manifest,
)
from hookline.store.reader import Store, open_store
from hookline.store.shard_folder import ShardFolder
from hookline.store.splits import index_documents
from hookline.store.watch import condemned, reprieve

_NOTICEABLE_FVU = 1e-3


@contextmanager
def hold(
    root: Path, *, overwrite: bool = False, inputs: Iterable[PathLike] = ()
) -> Iterator[Manifest | None]:
    """Be the only writer of `root`, a store or an empty folder. Yields the store's manifest.

    With `overwrite` it yields None, as if the folder were empty, and `begin` removes the store.
    """
    if overwrite:
        check_replaceable(root, "a store", store_files, inputs)
    claim_folder(root, "a store", record=MANIFEST)
    if (root / MANIFEST).exists():
        # Before the lock file is made: it may be some other program's manifest.
        read_manifest(root)
    with locked(root), condemned(root / MANIFEST) if overwrite else nullcontext():
        yield read_manifest(root) if (root / MANIFEST).exists() and not overwrite else None


def require_space(root: Path, needed: int, *, overwrite: bool = False) -> None:
    if isinstance(root, BucketPath):
        say(f"The store will take {format_bytes(needed)} in the bucket.")
        return
    free = shutil.disk_usage(root).free
    if overwrite:
        free += sum(path.stat().st_size for path in numbered_files(root))
    if needed > free:
        raise WriteError(
            f"The store needs {format_bytes(needed)} of disk space, but {root} has only "
            f"{format_bytes(free)} free. Free some, choose another disk, or store fewer rows, "
            "fewer sites or a smaller dtype."
        )
    say(f"The store needs {format_bytes(needed)} of disk space; {format_bytes(free)} is free.")


def announce_row_size(root: Path, row_bytes: int) -> None:
    """For a store whose length is not known yet."""
    if isinstance(root, BucketPath):
        say(f"Each row will take {format_bytes(row_bytes)} in the bucket.")
        return
    free = format_bytes(shutil.disk_usage(root).free)
    say(f"Each row needs {format_bytes(row_bytes)} of disk space; {free} is free.")


def is_sound(root: Path, manifest: Manifest) -> bool:
    """Whether a finished store needs no repair."""
    try:
        if not isinstance(root, BucketPath):
            open_store(root).verify()
            return True
        for name, checksum in manifest.extras().items():
            read_checked(root / name, checksum)
    except DamagedFileError:
        return False
    files = (file for one in manifest.shards for file in shard_files(root, manifest.columns, one))
    return all(side_by_side(_is_intact, files, 64))


def _is_intact(file: ShardFile) -> bool:
    """An object never changes under its metadata, so one that Hookline uploaded is not fetched."""
    if isinstance(file.path, BucketPath) and file.path.was_uploaded_with(file.checksum):
        return True
    return not content_problem(file)


def intact_records(root: Path, manifest: Manifest) -> tuple[list[Record], int]:
    """The records of the shards that are whole, and how many others there are.

    The records come without their statistics, which for a large store would not fit in memory.
    """
    # A bucket checked each file as it arrived, and a resume cannot afford to fetch them all again.
    listed = root.listing() if isinstance(root, BucketPath) and not manifest.complete else None

    def is_whole(file: ShardFile) -> bool:
        if listed is None:
            return _is_intact(file)
        entry = listed.get(cast(BucketPath, file.path))
        return entry is not None and entry.st_size == file.size

    def intact(path: Path) -> Record | None:
        with suppress(DamagedFileError):
            record = read_record(path)
            if all(map(is_whole, shard_files(root, manifest.columns, record.shard))):
                return record.model_copy(update={"statistics": {}})
        return None

    paths = sorted((root / RECORDS).glob("*.json"))
    records = [record for record in for_each(intact, paths) if record]
    return records, max(len(paths), len(manifest.shards)) - len(records)


def _remove_other_shards(root: Path, manifest: Manifest, shards: Sequence[Shard]) -> None:
    kept = {record_path(root, shard.start) for shard in shards}
    kept |= {file.path for shard in shards for file in shard_files(root, manifest.columns, shard)}
    remove_files(root, set(numbered_files(root)) - kept)


def begin(root: Path, manifest: Manifest, keep: Sequence[Record] = ()) -> None:
    """Make `root` an unfinished store that holds just the shards in `keep`."""
    kept = {record_path(root, record.shard.start) for record in keep}
    with writing(root):
        # Records go first: a kill must not leave one without its files, or under a new manifest.
        remove_files(root / RECORDS, set((root / RECORDS).glob("[0-9]*.json")) - kept)
        if (root / RECORDS).exists():
            sync(root / RECORDS)
        if (root / MANIFEST).exists() and read_manifest(root).items_checksum:
            (root / ITEMS).unlink(missing_ok=True)
        write_manifest(root, manifest.with_records([]))
        (root / DOCUMENTS).unlink(missing_ok=True)
        if isinstance(root, BucketPath):
            # Files without a record stay until `finish`. If this writer froze while deleting them,
            # its requests could arrive after the next writer had written the same files again.
            reprieve(root / MANIFEST)
            return
        _remove_other_shards(root, manifest, [record.shard for record in keep])
        remove_empty_folders(root / COLUMNS)
        columns = [f"{COLUMNS}/{column.folder}" for column in manifest.columns]
        for folder in (RECORDS, SEQUENCES, CHECKSUMS, *columns):
            (root / folder).mkdir(parents=True, exist_ok=True)
        sync(root / COLUMNS)
        sync(root)


def finish(
    root: Path, *, labels: Sequence[str] | None = None, items: Sequence[str] | None = None
) -> Manifest:
    """Gather the shards' records into the manifest, after which the store does not change."""
    manifest = read_manifest(root).with_records(committed_records(root))
    if not manifest.rows:
        reasons = ", ".join(f"{n:,} as {reason}" for reason, n in manifest.left_out.items())
        raise InputError(
            f"No rows were written to {root}"
            + (f": all were left out ({reasons})" if reasons else "")
            + ". Give more data, or leave less of it out."
        )
    items_checksum = None
    if items is not None:
        content = json.dumps(list(items)).encode()
        write_atomically(root / ITEMS, content)
        items_checksum = xxhash.xxh3_64_hexdigest(content)
    documents, runs = index_documents(Store(ShardFolder(root, manifest)))
    if runs:
        write_atomically(root / DOCUMENTS, runs)
    manifest = manifest.changed(
        complete=True,
        labels=labels,
        items_checksum=items_checksum,
        documents=documents,
        documents_checksum=xxhash.xxh3_64_hexdigest(runs) if runs else None,
    )
    if isinstance(root, BucketPath):
        _remove_other_shards(root, manifest, manifest.shards)
    write_manifest(root, manifest)
    remove_lock_file(root)
    for name, statistics in manifest.statistics.items():
        if statistics.added_fvu > _NOTICEABLE_FVU:
            warnings.warn(
                f"Storing {name!r} in fewer bits lost {statistics.added_fvu:.2%} of its variance. "
                "Store it as fp32 if that matters.",
                HooklineWarning,
                stacklevel=2,
            )
    return manifest

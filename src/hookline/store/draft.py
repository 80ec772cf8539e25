"""The life of a store's folder: begun, reopened after a kill or damage, and finished."""

import json
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import xxhash

from hookline._console import format_bytes, say
from hookline._files import (
    LOCK_NAME,
    PathLike,
    claim_folder,
    locked,
    sync,
    write_atomically,
    writing,
)
from hookline._replacing import check_replaceable, remove_empty_folders
from hookline.errors import DamagedFileError, HooklineWarning, InputError, WriteError
from hookline.store.integrity import content_problem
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
    committed_records,
    numbered_files,
    read_manifest,
    read_record,
    record_path,
    shard_files,
    store_files,
    write_manifest,
)
from hookline.store.reader import Store
from hookline.store.shard_folder import ShardFolder
from hookline.store.splits import index_documents
from hookline.store.watch import condemned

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


def intact_records(root: Path, manifest: Manifest) -> tuple[list[Record], int]:
    """The records of the shards that match their checksums, and how many others there are."""
    paths = sorted((root / RECORDS).glob("*.json"))
    records = []
    for path in paths:
        with suppress(DamagedFileError):
            record = read_record(path)
            if not any(map(content_problem, shard_files(root, manifest.columns, record.shard))):
                records.append(record)
    return records, max(len(paths), len(manifest.shards)) - len(records)


def begin(root: Path, manifest: Manifest, keep: Sequence[Record] = ()) -> None:
    """Make `root` an unfinished store that holds just the shards in `keep`."""
    kept = {record_path(root, record.shard.start) for record in keep}
    kept |= {file.path for r in keep for file in shard_files(root, manifest.columns, r.shard)}
    with writing(root):
        # Records go first: a kill must not leave one without its files, or under a new manifest.
        for path in set((root / RECORDS).glob("[0-9]*.json")) - kept:
            path.unlink()
        if (root / RECORDS).exists():
            sync(root / RECORDS)
        if root / ITEMS in store_files(root):
            (root / ITEMS).unlink(missing_ok=True)
        write_manifest(root, manifest.with_records([]))
        (root / DOCUMENTS).unlink(missing_ok=True)
        for path in set(numbered_files(root)) - kept:
            path.unlink()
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
    write_manifest(root, manifest)
    (root / LOCK_NAME).unlink(missing_ok=True)
    for name, statistics in manifest.statistics.items():
        if statistics.added_fvu > _NOTICEABLE_FVU:
            warnings.warn(
                f"Storing {name!r} in fewer bits lost {statistics.added_fvu:.2%} of its variance. "
                "Store it as fp32 if that matters.",
                HooklineWarning,
                stacklevel=2,
            )
    return manifest

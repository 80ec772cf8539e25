"""The collection loop, on one rank or many."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import torch

from hookline._console import format_bytes, progress, say
from hookline.collection import comparing
from hookline.collection.layout import Layout
from hookline.collection.resume import Found, Task, inspect_folder, remaining
from hookline.collection.runner import Runner
from hookline.errors import InputError
from hookline.parallel import Communicator, get_global_communicator
from hookline.store import draft
from hookline.store.codecs import CALIBRATION_ROWS, plan_columns
from hookline.store.manifest import STOP, Manifest, Provenance
from hookline.store.shard import DIGEST_MODULUS, Piece, ShardWriter

# A rank takes this many batches in a row, at most, and they become one shard.
_LONGEST_STRIPE = 16
_FEWEST_TURNS = 8


@dataclass(kw_only=True)
class Job:
    """Everything that decides a store's rows. `batches` and `rows` are totals, where known."""

    runner: Runner
    layout: Layout
    tasks: Iterable[Task]
    provenance: Provenance
    dtype: str | None
    batches: int | None
    rows: int | None = None
    labels: Callable[[], Sequence[str] | None]
    items: Sequence[str] | None = None
    overwrite: bool = False

    def run(self, task: Task) -> Piece:
        batch = task.build()
        return self.layout.piece(task.number, task.digest, batch, self.runner.run(batch))


def fill_store(root: Path, job: Job) -> None:
    """Write the store, or the part of it that is missing. Collective under `torchrun`."""
    comm = get_global_communicator()
    leads = comm.get_rank() == 0
    comm.check_same((job.provenance, job.batches), "models, data or options")
    with ExitStack() as lock, job.runner.hooked():
        with comm.agree(patient=True):
            found = Found()
            if leads and job.overwrite:
                lock.enter_context(draft.hold(root, overwrite=True))
            elif leads:
                found = inspect_folder(root, job.provenance, lock)
        found = comm.broadcast_object(found)
        with comm.agree():
            witness = comparing.Witness(found)
            tasks = remaining(root, found, map(witness.note, job.tasks))
            first = list(islice(tasks, 1))
        with comm.agree(patient=True):
            if leads and found.manifest is not None:
                job.layout.expect(found.manifest.columns)
                witness.check(root, job.run, job.runner.model)
        if found.finished:
            say(f"{root} is already complete.")
            return
        comm.check_same([task.digest for task in first], "batches (do not shard the loader)")
        tasks = chain(first, tasks)
        with comm.agree(patient=True):
            manifest, head = _begin(root, job, found, tasks) if leads else (None, [])
        manifest, taken = comm.broadcast_object((manifest, len(head)))
        assert manifest is not None
        job.layout.expect(manifest.columns)
        with comm.agree(patient=True), _stopping_others(root, comm):
            rest = (task for task in tasks if task.number >= taken)
            seen = _write_share(root, job, comm, manifest, head, rest)
        comm.check_same(seen, "batches (do not shard the loader)")
        with comm.agree(patient=True):
            if leads:
                draft.finish(root, labels=job.labels(), items=job.items)


def _begin(
    root: Path, job: Job, found: Found, tasks: Iterator[Task]
) -> tuple[Manifest, list[Piece]]:
    """Ready the folder. A new store's columns come from its first batches, which are returned."""
    manifest, head = found.manifest, []
    if manifest is None:
        for task in tasks:
            head.append(job.run(task))
            if job.dtype != "int8" or sum(piece.rows for piece in head) >= CALIBRATION_ROWS:
                break
        manifest = _plan(job, head)
    shards = [record.shard for record in found.records]
    rows = sum(shard.rows for shard in shards) + sum(piece.rows for piece in head)
    batches = sum(shard.stop - shard.start for shard in shards) + len(head)
    total = job.rows or (job.batches * rows // batches if job.batches and batches else None)
    row_bytes = sum(column.row_bytes for column in manifest.columns)
    if total is None:
        free = format_bytes(shutil.disk_usage(root).free)
        say(f"Each row needs {format_bytes(row_bytes)} of disk space; {free} is free.")
    else:
        missing = max(0, total - sum(shard.rows for shard in shards))
        draft.require_space(root, missing * row_bytes, overwrite=job.overwrite)
    (root / STOP).unlink(missing_ok=True)
    draft.begin(root, manifest, found.records)
    return manifest.with_records(found.records), head


def _plan(job: Job, head: list[Piece]) -> Manifest:
    if not head:
        raise InputError(
            "The data has no batches, so there is nothing to collect. Check the loader."
        )
    if job.dtype == "int8" and not any(piece.rows for piece in head):
        raise InputError("Every row was left out. Give more data, or leave less of it out.")
    # A piece of another shape is refused, with the reason, when it is written.
    sample = {
        name: torch.cat(
            [p.columns[name] for p in head if p.columns[name].shape[1:] == rows.shape[1:]]
        )
        for name, rows in head[0].columns.items()
    }
    columns = plan_columns(sample, job.runner.sites, job.dtype)
    provenance = comparing.with_circumstances(job.provenance, job.runner.model)
    return Manifest(columns=columns, provenance=provenance, trees=job.layout.trees)


def _write_share(
    root: Path,
    job: Job,
    comm: Communicator,
    manifest: Manifest,
    head: list[Piece],
    tasks: Iterator[Task],
) -> int:
    """Run this rank's stripes of batches. Returns a hash of all batches, its own or not."""
    rank, size = comm.get_rank(), comm.get_size()
    stripe = _stripe(job.batches, size)
    done = sum(shard.stop - shard.start for shard in manifest.shards)
    seen = 0
    with (
        ShardWriter(root, manifest.columns) as shards,
        progress("Collecting batches", job.batches, done) as advance,
    ):
        shards.put(*head)
        advance(len(head))
        for task in tasks:
            if size > 1 and (root / STOP).exists():
                break
            if task.number // stripe % size == rank:
                shards.put(job.run(task))
            seen = (seen + task.digest) % DIGEST_MODULUS
            advance(1)
    return seen


def _stripe(batches: int | None, ranks: int) -> int:
    """Batches differ in cost, so a fair share takes each rank several turns."""
    if not batches:
        return _LONGEST_STRIPE
    return min(max(batches // (_FEWEST_TURNS * ranks), 1), _LONGEST_STRIPE)


@contextmanager
def _stopping_others(root: Path, comm: Communicator) -> Iterator[None]:
    try:
        yield
    except Exception:
        if comm.get_size() > 1:
            with suppress(OSError):
                (root / STOP).touch()
        raise

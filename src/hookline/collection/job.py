"""The collection loop, on one rank or many."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import torch

from hookline._console import progress, say
from hookline._locking import sharing_lock
from hookline.collection import comparing
from hookline.collection.layout import Layout
from hookline.collection.resume import Found, Task, gaps_in, inspect_folder
from hookline.collection.runner import Runner
from hookline.errors import HooklineError, HooklineWarning, InputError, WriteError
from hookline.parallel import Communicator, get_global_communicator
from hookline.store import draft
from hookline.store.codecs import CALIBRATION_ROWS, plan_columns
from hookline.store.manifest import STOP, Manifest, Provenance, read_manifest, write_manifest
from hookline.store.shard import DIGEST_MODULUS, Piece, ShardWriter

# A rank takes this many batches in a row, at most, and they become one shard.
_LONGEST_STRIPE = 16
_FEWEST_TURNS = 8
_SECONDS_BETWEEN_LOOKS = 1.0


@dataclass(kw_only=True)
class Job:
    """Everything that decides a store's rows. `batches` and `rows` are totals, where known.

    With `later` they are only estimates, from the limit on the tokens.
    """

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
    later: Callable[[int], Iterator[list[Task]]] | None = None
    """Where `tasks` are only the first: the others, as `Source.later` gives them."""
    late_options: Callable[[], dict[str, Any]] = dict
    """What is known of the data only at its end."""

    def run(self, task: Task) -> Piece:
        batch = task.build()
        return self.layout.piece(task.number, task.digest, batch, self.runner.run(batch))


class _Stretches:
    """A job's tasks. The ranks must go from one stretch to the next together, outside `agree`."""

    def __init__(self, job: Job, ranks: int) -> None:
        self.current: Iterator[Task] = iter(job.tasks)
        self._later = job.later(_LONGEST_STRIPE * ranks) if job.later else iter(())

    def advance(self) -> bool:
        self.current = iter((stretch := next(self._later, None)) or ())
        return stretch is not None

    def through_all(self) -> Iterator[Task]:
        while (task := next(self.current, None)) or self.advance():
            if task:
                yield task


def fill_store(root: Path, job: Job, comm: Communicator | None = None) -> None:
    """Write the store, or the part of it that is missing. Collective under `torchrun`."""
    comm = comm or get_global_communicator()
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
        lock.enter_context(sharing_lock(root, comm.broadcast_object))
        stretches, witness = _Stretches(job, comm.get_size()), comparing.Witness(found)
        with nullcontext() if job.later else comm.agree():
            seen = stretches.through_all()
            first = gaps_in(root, found, map(witness.note, seen))
            first = first or list(islice(stretches.current, 1))
        with comm.agree(patient=True):
            if leads and found.manifest is not None:
                job.layout.expect(found.manifest.columns)
                witness.check(root, job.run, job.runner.model)
        if found.finished:
            say(f"{root} is already complete.")
            return
        comm.check_same([task.digest for task in first[:1]], "batches (do not shard the loader)")
        tasks = chain(first, stretches.current)
        with comm.agree(patient=True):
            manifest, head = _begin(root, job, found, tasks) if leads else (None, [])
        manifest, taken = comm.broadcast_object((manifest, len(head)))
        assert manifest is not None
        job.layout.expect(manifest.columns)
        stretches.current = (task for task in tasks if task.number >= taken)
        _write(root, job, comm, manifest, head, stretches)
        with comm.agree(patient=True):
            if leads:
                _add_options(root, job.late_options())
                draft.finish(root, labels=job.labels(), items=job.items)


def _add_options(root: Path, late: dict[str, Any]) -> None:
    if late:
        manifest = read_manifest(root)
        origin = manifest.provenance.model_copy(
            update={"options": manifest.provenance.options | late}
        )
        write_manifest(root, manifest.changed(provenance=origin))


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
        draft.announce_row_size(root, row_bytes)
    else:
        missing = max(0, total - sum(shard.rows for shard in shards))
        try:
            draft.require_space(root, missing * row_bytes, overwrite=job.overwrite)
        except WriteError as error:
            if not job.later:
                raise
            warnings.warn(f"Unless the data ends early: {error}", HooklineWarning, stacklevel=2)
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


def _write(
    root: Path,
    job: Job,
    comm: Communicator,
    manifest: Manifest,
    head: list[Piece],
    stretches: _Stretches,
) -> None:
    """Run this rank's stripes of batches. Collective."""
    rank, size = comm.get_rank(), comm.get_size()
    stripe = _LONGEST_STRIPE if job.later else _stripe(job.batches, size)
    done = sum(shard.stop - shard.start for shard in manifest.shards)
    seen, is_stopped = 0, _stop_watcher(root, size)
    with ExitStack() as writer, progress("Collecting batches", job.batches, done) as advance:
        shards = writer.enter_context(ShardWriter(root, manifest.columns))
        while True:
            with comm.agree(patient=True), _stopping_others(root, comm):
                shards.put(*head)
                advance(len(head))
                head.clear()
                for task in takewhile(lambda _: not is_stopped(), stretches.current):
                    if task.number // stripe % size == rank:
                        shards.put(job.run(task))
                    seen = (seen + task.digest) % DIGEST_MODULUS
                    advance(1)
            comm.check_same(seen, "batches (do not shard the loader)")
            if not stretches.advance():
                break
        with comm.agree(patient=True):
            writer.close()


def _stop_watcher(root: Path, ranks: int) -> Callable[[], bool]:
    """Tells whether another rank has failed. It looks seldom, since in a bucket that is slow."""
    looked = time.monotonic()

    def is_stopped() -> bool:
        nonlocal looked
        if ranks == 1 or time.monotonic() - looked < _SECONDS_BETWEEN_LOOKS:
            return False
        looked = time.monotonic()
        return (root / STOP).is_file()

    return is_stopped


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
            with suppress(OSError, HooklineError):
                (root / STOP).touch()
        raise

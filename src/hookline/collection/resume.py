"""Deciding what a store still lacks, and refusing to add to one that was made differently."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hookline._console import say
from hookline.data.source import PARTIAL
from hookline.errors import InputError
from hookline.models import Batch
from hookline.store import draft
from hookline.store.manifest import MANIFEST, Manifest, Provenance, Record, Shard, read_manifest
from hookline.store.shard import DIGEST_MODULUS

# These options say on what device and with which libraries a store was begun. They may change.
ARITHMETIC, SOFTWARE = "arithmetic", "software"
# So may the commits of hub data sets, since their tokens are compared.
HUB = "hub"


class Task(NamedTuple):
    """A batch that is built only if it is run."""

    number: int
    digest: int
    build: Callable[[], Batch]


@dataclass
class Found:
    """What a folder holds. `manifest` is None where there is nothing to keep."""

    manifest: Manifest | None = None
    records: list[Record] = field(default_factory=list)
    finished: bool = False


def is_streamed(origin: Provenance) -> bool:
    """Whether a store's data was read as it was collected, and not all beforehand."""
    return (origin.data_fingerprint or "").startswith(PARTIAL)


def stored_manifest(root: Path) -> Manifest | None:
    return read_manifest(root) if (root / MANIFEST).exists() else None


def inspect_folder(root: Path, provenance: Provenance, lock: ExitStack) -> Found:
    """Look at `root`, and lock it unless there is nothing left to do."""
    if (finished := stored_manifest(root)) and finished.complete:
        _refuse_changes(root, finished.provenance, provenance)
        if draft.is_sound(root, finished):
            return Found(finished, finished=True)
    manifest = lock.enter_context(draft.hold(root))
    if manifest is None:
        return Found()
    records, damaged = draft.intact_records(root, manifest)
    rows = sum(record.shard.rows for record in records)
    if not rows and not damaged and not manifest.complete:
        return Found()
    _refuse_changes(root, manifest.provenance, provenance)
    say(f"Resuming after {rows:,} rows" + (f"; rebuilding {damaged} shard(s)." if damaged else "."))
    return Found(manifest, records)


def _refuse_changes(root: Path, before: Provenance, now: Provenance) -> None:
    if before.weights is None:
        raise InputError(
            f"{root} holds a store that was not collected. Choose a new folder, or replace it with "
            "overwrite=True (--overwrite)."
        )
    # Speakers who first appear late in the data are named only once a store is finished.
    free = (ARITHMETIC, SOFTWARE, HUB, *["names"] * is_streamed(before))
    changes = [
        f"{name} was {before.options.get(name)!r} and is now {now.options.get(name)!r}"
        for name in {**before.options, **now.options}
        if name not in free and before.options.get(name) != now.options.get(name)
    ]
    # Other options make other batches of the same data.
    if not changes and before.data_fingerprint != now.data_fingerprint:
        renamed = f" (it was {before.data})" if before.data != now.data else ""
        changes.append(f"the data has changed{renamed}")
    if before.weights != now.weights:
        renamed = f" (it was {before.model})" if before.model != now.model else ""
        changes.append(f"the model or its weights have changed{renamed}")
    elif before.revision and now.revision and before.revision != now.revision:
        changes.append(f"the model's revision was {before.revision} and is now {now.revision}")
    if changes:
        raise changed(root, "; ".join(changes))


def changed(root: Path, what: str) -> InputError:
    return InputError(
        f"{root} holds a store that was collected differently: {what}. Run it as before to "
        "resume, choose a new folder, or replace it with overwrite=True (--overwrite)."
    )


def gaps_in(root: Path, found: Found, stream: Iterator[Task]) -> list[Task]:
    """Take and check the tasks that the store has seen, and give those that it has no shard of."""
    if found.manifest is None:
        return []
    kept = [record.shard for record in found.records]
    known: Sequence[Shard] = found.manifest.shards if found.manifest.complete else kept
    done = {shard.start for shard in (known if found.finished else kept)}
    gaps: list[Task] = []
    reached = 0
    for shard in known:
        gaps += islice(stream, shard.start - reached)
        total = 0
        for task in islice(stream, shard.stop - shard.start):
            total += task.digest
            if shard.start not in done:
                gaps.append(task)
        if total % DIGEST_MODULUS != shard.digest:
            raise changed(
                root,
                f"the data has changed, somewhere in batches {shard.start} to {shard.stop - 1} "
                "(a loader that shuffles needs a seeded generator)",
            )
        reached = shard.stop
    if found.manifest.complete and next(stream, None) is not None:
        raise changed(root, f"the data has grown beyond its {reached} batches")
    return gaps

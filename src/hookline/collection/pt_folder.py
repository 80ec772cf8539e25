"""Collecting into pytorch_probing's format: whole outputs, one file per batch."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from hookline._console import progress
from hookline._files import check_folder, claim_folder, on_disk, temporary_name, writing
from hookline._locking import locked, remove_lock_file
from hookline._replacing import check_replaceable, discard
from hookline.collection.axes import check_samples
from hookline.collection.layout import extra_parts
from hookline.collection.runner import Runner
from hookline.errors import InputError
from hookline.models import Batch
from hookline.parallel import get_global_communicator, unwrap
from hookline.store.chunks import EXTRAS, INFO, OUTPUTS, Info, chunk_files, write_chunk, write_info
from hookline.store.trees import is_texts, map_leaves
from hookline.store.watch import condemned

_WHAT = "a folder of .pt chunks"


def fill_pt_folder(
    root: Path,
    runner: Runner,
    batches: Iterable[Batch],
    extras: tuple[str, ...],
    total: int | None,
    *,
    overwrite: bool = False,
) -> None:
    root = on_disk(root)
    if get_global_communicator().get_size() > 1:
        raise InputError('Several ranks cannot write format="pt". Use format="store".')
    if overwrite:
        check_replaceable(root, _WHAT, chunk_files)
    elif (root / "0.pt").exists() and chunk_files(root):
        raise InputError(
            f"{root} already holds chunks. Choose a new folder, or give overwrite=True."
        )
    else:
        check_folder(root, _WHAT)
    chunks = samples = 0
    with ExitStack() as lock, runner.hooked(), progress("Collecting batches", total) as advance:
        if overwrite:
            lock.enter_context(condemned(root / INFO))
        for batch in batches:
            result = runner.run(batch)
            count = len(batch.documents)
            parts = {
                part: _plain(part, tree, count)
                for part, tree in extra_parts(batch, result, extras).items()
            }
            outputs = {s.name: _plain(s.name, tree, count) for s, tree in result.sites.items()}
            if not chunks:
                _begin(root, overwrite, lock)
            write_chunk(root, chunks, {OUTPUTS: outputs, **parts})
            chunks, samples = chunks + 1, samples + count
            advance(1)
        if not samples:
            raise InputError("The data has no samples, so there is nothing to collect.")
        info = Info(
            dataset_name=root.name,
            n_chunk=chunks,
            n_sample=samples,
            module_name=type(unwrap(runner.model)).__name__,
            **{f"has_{part}": part in extras for part in EXTRAS},
        )
        write_info(root, info)
        remove_lock_file(root)


def _begin(root: Path, overwrite: bool, lock: ExitStack) -> None:
    """Take the folder, now that the first batch has shown that the arguments are sound."""
    if overwrite:
        discard(root, _WHAT, chunk_files)
    claim_folder(root, _WHAT)
    lock.enter_context(locked(root))
    # Until the record takes its place, this shows whose chunks they are.
    with writing(root):
        temporary_name(root / INFO).touch()


def _plain(name: str, tree: Any, count: int) -> Any:
    """Only what loads without unpickling, and no view that would drag its whole storage along."""

    def copy(leaf_name: str, leaf: Any) -> Any:
        if is_texts(leaf):
            return list(leaf)
        rows = check_samples(leaf_name, leaf, count).detach()
        return rows.to("cpu", copy=True, memory_format=torch.contiguous_format)

    return map_leaves(tree, copy, name)

"""The training loop: one pass over a source of rows feeds every run that reads it."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from hookline._console import progress, say
from hookline._files import PathLike, as_path, claim_folder
from hookline._replacing import check_replaceable, discard
from hookline.coders import AnyCoder
from hookline.kernels import Kernels, kernels_for
from hookline.parallel import Communicator, explain_out_of_memory, training_device
from hookline.training import run_folder
from hookline.training.graphs import Graphs
from hookline.training.planning import Options
from hookline.training.room import REMEDY, check_room
from hookline.training.rows import RowSource
from hookline.training.run import Job, Run, load_finished
from hookline.training.run_folder import Record


def prepare(
    out: PathLike | None, options: Options, comm: Communicator, names: Iterable[str] = ("",)
) -> Path | None:
    """Check the options, and that any runs to overwrite, in `out / name`, may be. Gives `out`."""
    root = None if out is None else as_path(out)
    if root is not None and options.overwrite and comm.get_rank() == 0:
        for name in names:
            files = run_folder.training_files
            check_replaceable(root / name, "a training run", files, options.folders_read)
    options.check(has_folder=root is not None)
    return root


def check_machine(
    jobs: list[Job], options: Options, comm: Communicator
) -> tuple[torch.device, Kernels, int]:
    """The device and the back end for `jobs`, and the bytes to spare if they train together."""
    device = training_device(options.device)
    kernels = kernels_for(device, options.kernels)
    # A run whose coder is there already will only be loaded.
    recipes = [
        recipe
        for _, recipe, folder, _ in jobs
        if options.overwrite or not (folder and run_folder.result_in(folder, recipe).exists())
    ]
    buffers = {stream: size for job in jobs for stream, size in job.source.buffers().items()}
    room = check_room(recipes, jobs[0].folder is None, device, comm, sum(buffers.values()))
    return device, kernels, room


def train(
    jobs: list[Job], options: Options, comm: Communicator, sweep: Path | None = None
) -> list[AnyCoder]:
    """Each job's coder. Jobs whose sources have one origin train together. Collective."""
    with comm.agree():
        device, kernels, room = check_machine(jobs, options, comm)
    comm.check_same([job.recipe.model_dump() for job in jobs], "training settings")
    with comm.agree(patient=True):
        if comm.get_rank() == 0:
            for source in {id(job.source): job.source for job in jobs}.values():
                source.verify()
            if sweep is not None:
                claim_folder(sweep, "a sweep of SAEs", mark=".hookline-sweep")
            for job in jobs:
                if options.overwrite and job.folder is not None:
                    discard(job.folder, "a training run", run_folder.training_files)

    with ExitStack() as stack:
        # The caller may be inside inference mode or autocast, and neither suits a trainer.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(explain_out_of_memory("training", f"{REMEDY} Any checkpoint is kept."))
        coders: dict[int, AnyCoder] = {}
        groups: dict[object, dict[int, Record]] = defaultdict(dict)
        saved = dict.fromkeys(job.source for job in jobs if job.folder is not None)
        sketches = {source: comm.on_first_rank(source.sketches) for source in saved}
        for number, (source, recipe, folder, _) in enumerate(jobs):
            record = Record(recipe=recipe, kernels=(device.type, kernels.name))
            if folder is not None:
                new = record.model_copy(update={"sketches": sketches[source]})
                record = stack.enter_context(run_folder.owning(folder, new, comm))
                _refuse_other_rows(folder, record, new)
            if folder is not None and record.finished:
                say(f"{folder} is already trained.")
                coders[number] = load_finished(folder, record.recipe, device, comm)
            else:
                groups[source.origin, record.recipe.order][number] = record
        for records in groups.values():
            with ExitStack() as logs:
                runs = [
                    Run(jobs[number], record, options, device, comm, logs)
                    for number, record in records.items()
                ]
                _feed(runs, [jobs[number].source for number in records], device, room, comm)
            coders |= {number: runs.pop(0).finish() for number in records}
        return [coders[number] for number in range(len(jobs))]


def _refuse_other_rows(folder: Path, before: Record, now: Record) -> None:
    for old, new in zip(before.sketches, now.sketches, strict=True):
        if sites := new.changed_sites(old):
            raise run_folder.occupied(
                folder,
                f"a run for which the model gave other rows at {min(sites)}, though its weights "
                "are the same (is it being steered or edited, or was it then?)",
            )


def _feed(
    runs: list[Run], sources: list[RowSource], device: torch.device, room: int, comm: Communicator
) -> None:
    """Read from where the hindmost run stands. Rows, batch size and seed are common to all."""
    recipe, graphs = runs[0].recipe, Graphs()
    after = min((run.position for run in runs), key=lambda position: position.step)
    with ExitStack() as stack, progress("Training", recipe.steps, after.step) as advance:
        readers = {
            source: stack.enter_context(closing(source.batches(recipe, after, device, room, comm)))
            for source in dict.fromkeys(sources)
        }
        for batches in zip(*readers.values(), strict=True):
            by_source = dict(zip(readers, batches, strict=True))
            for run, source in zip(runs, sources, strict=True):
                run.advance(graphs, *by_source[source])
            advance(1)

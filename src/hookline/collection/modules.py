"""`collect`: any PyTorch module, over the user's own batches."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from hookline import models
from hookline._arguments import check_choice, length_of
from hookline._buckets import BucketPath
from hookline._files import PathLike, as_path
from hookline.collection.batches import MASK_KEY, BatchReader
from hookline.collection.job import Job, fill_store
from hookline.collection.layout import Layout
from hookline.collection.pt_folder import fill_pt_folder
from hookline.collection.resume import SOFTWARE, Task, stored_manifest
from hookline.collection.runner import Runner, weights_fingerprint
from hookline.errors import InputError
from hookline.hooks import expand_sites
from hookline.hooks.paths import ModelLike, as_module
from hookline.parallel import choose_device, explain_out_of_memory, get_global_communicator, unwrap
from hookline.store.codecs import DTypeLike, storage_dtype
from hookline.store.manifest import Provenance
from hookline.store.trees import digest


def collect(
    module: ModelLike | PathLike,
    paths: str | Sequence[str],
    dataloader: Iterable[Any],
    save_path: PathLike | None = None,
    dataset_name: str | None = None,
    device_name: str | None = None,
    save_input: bool = False,
    save_target: bool = False,
    save_prediction: bool = False,
    *,
    rows: str = "samples",
    pool: str | None = None,
    dtype: DTypeLike = None,
    keep_first: bool = True,
    max_norm: float | None = None,
    mask_key: str = MASK_KEY,
    format: str = "store",
    overwrite: bool = False,
) -> str:
    """Store the activations at `paths` in `save_path/dataset_name`, and return that folder.

    Batches are tensors, `(x, y)` pairs or dicts of the model's arguments. A row is one of the
    "samples", one of the real "tokens" under the mask, or one of the "patches" of a channels-first
    feature map; `pool` ("mean", "first" or "last") makes one row of each sample's real positions.
    Values keep their dtype unless `dtype` is given. The same call again resumes an unfinished
    store, and `overwrite` replaces one. `format="pt"` writes pytorch_probing's folder of chunks
    in place of a store.
    """
    if isinstance(module, str | os.PathLike):
        module = models.load_model(module, device=device_name)
    given, module = module, as_module(module)
    sites = expand_sites(module, paths)
    flags = {"target": save_target, "prediction": save_prediction, "input": save_input}
    layout = Layout(rows, pool, keep_first, max_norm, tuple(part for part in flags if flags[part]))
    encoding = storage_dtype(dtype)
    if not (isinstance(dataloader, Iterable) or hasattr(dataloader, "__getitem__")):
        raise InputError(
            f"dataloader is {dataloader!r:.60}. Give a DataLoader or a list of batches."
        )
    check_choice("format", format, ["store", "pt"])
    if format == "pt" and (layout.has_positions or encoding or max_norm):
        raise InputError('format="pt" keeps whole samples as they are. Use format="store".')
    if device_name is not None:
        module.to(choose_device(device_name))
    if dataset_name is None:
        now = datetime.now().strftime("%Y-%m-%d-%H-%M-%S-%f")
        dataset_name = get_global_communicator().broadcast_object(now)
    root = as_path(save_path or ".") / dataset_name

    runner = Runner(module, sites, predict=save_prediction, whole=format == "pt")
    with get_global_communicator().agree():
        earlier = None if overwrite or format == "pt" else stored_manifest(root)
    # A store that was begun without the tokens, the model's name or the software goes on as then.
    has_sequences = earlier is None or any(one.name == "sequence" for one in earlier.columns)
    reader = BatchReader(
        module,
        mask_key=mask_key,
        positions=layout.has_positions,
        targets=save_target,
        bare_ids=has_sequences,
        mask_is_padding=earlier is not None and SOFTWARE not in earlier.provenance.options,
    )
    batches = length_of(dataloader)
    explained = explain_out_of_memory(
        "collecting", "Lower the loader's batch_size, and collect into a new folder."
    )
    if format == "pt":
        with explained:
            read = map(reader.read, dataloader)
            fill_pt_folder(root, runner, read, layout.extras, batches, overwrite=overwrite)
    else:
        options = {"sites": sites, "dtype": encoding, "mask_key": mask_key, **layout.options}
        origin = _origin(given) if earlier is None or earlier.provenance.kind else {}
        origin = {"model": type(unwrap(module)).__name__} | origin
        job = Job(
            runner=runner,
            layout=layout,
            tasks=_tasks(dataloader, reader, layout),
            provenance=Provenance(**origin, weights=weights_fingerprint(module), options=options),
            dtype=encoding,
            batches=batches,
            labels=lambda: list(layout.labels) or None,
            overwrite=overwrite,
        )
        with explained:
            fill_store(root, job)
    if isinstance(root, BucketPath):
        return str(root)
    return os.path.join(save_path or ".", dataset_name)  # noqa: PTH118 (Path would drop a "./")


def _origin(model: Any) -> dict[str, Any]:
    """What a language model knows of itself, by which its store gets losses and readable text."""
    if getattr(unwrap(as_module(model)), "main_input_name", None) != "input_ids":
        return {}
    try:
        loaded = models.as_loaded(model)
    except InputError:  # Such as a tuned prompt, whose positions are not those of the tokens.
        return {}
    facts = {"revision": loaded.revision, "kind": loaded.kind, "causal": loaded.causal}
    return {"model": loaded.name, **facts} if loaded.kind == "text" else {}


def _tasks(dataloader: Iterable[Any], reader: BatchReader, layout: Layout) -> Iterator[Task]:
    for number, item in enumerate(dataloader):
        batch = reader.read(item)
        layout.note_labels(batch)
        mask = batch.mask
        if mask is not None and "masked" in batch.exclude:
            mask = mask.cpu() & ~batch.exclude["masked"]
        content = (batch.args, batch.kwargs, mask, batch.targets)
        yield Task(number, digest(content, number), partial(replace, batch))

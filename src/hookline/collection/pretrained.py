"""`collect_from`: a model, over data that Hookline prepares for it."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hookline import models
from hookline._console import say
from hookline._files import PathLike, as_path
from hookline._replacing import check_replaceable
from hookline.collection.comparing import weights_hash
from hookline.collection.hub_data import hub_request, is_collected
from hookline.collection.job import Job, fill_store
from hookline.collection.layout import Layout
from hookline.collection.resume import HUB, Task, is_streamed, stored_manifest
from hookline.collection.runner import Runner
from hookline.data import open_data
from hookline.data.documents import places_of
from hookline.data.mixing import sources_of
from hookline.data.parts import choose_part
from hookline.data.source import Source
from hookline.data.text import READ_AHEAD_TOKENS
from hookline.errors import HooklineWarning, InputError
from hookline.hooks import expand_sites
from hookline.models import cpu, inputs
from hookline.parallel import explain_out_of_memory, get_global_communicator
from hookline.store.codecs import DTypeLike, dtype_name, storage_dtype
from hookline.store.manifest import Provenance, store_files
from hookline.store.trees import digest


def collect_from(
    model: "models.AnyModel",
    data: Any = None,
    *,
    out: PathLike,
    sites: str | Sequence[str] | None = None,
    tokens: int | None = None,
    dtype: DTypeLike = "fp16",
    pool: str | None = None,
    max_norm: float | None = None,
    keep_first: bool = False,
    keep_special: bool = False,
    context: int | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    revision: str | None = None,
    device: str | None = None,
    model_dtype: DTypeLike = None,
    tokenizer: Any = None,
    roles: str | Sequence[str] | None = None,
    add_generation_prompt: bool = False,
    pack: bool = False,
    mix: Sequence[float] | Mapping[str, float] | None = None,
    encoding: str | None = None,
    token_dtype: str | None = None,
    tower: str | None = None,
    trust_remote_code: bool = False,
    device_map: Any = None,
    overwrite: bool = False,
) -> str:
    """Write or resume the store `out`, with a row per token or patch, and return its path.

    Args:
        model: A hub name, a folder, what `load_model` returns, or a module with its `tokenizer`.
            `revision`, `device`, `tower`, `trust_remote_code` and `device_map` are `load_model`'s.
        data: Files, folders, globs or a hub data set; or strings, conversations or token ids in a
            list, a `Dataset` or a frame. By default, the prose that ships inside Python.
        sites: By default, a middle block.
        tokens: How many rows to keep. By default, all that the data has.
        dtype: What rows are stored in. The model runs in `model_dtype`.
        pool: "mean", "first" or "last" makes one row of each sequence, and "model" is a
            sentence-transformers model's own pooling.
        roles: The speakers whose tokens give rows. The model still reads whole conversations.
        add_generation_prompt: End each conversation where the model's reply would start.
        pack: Join documents into full contexts.
        mix: A weight for each source in `data`, which is then a list or a dict of sources.
        overwrite: Replace the store in `out`, rather than resume it.
    """
    root, stored_as = as_path(out), storage_dtype(dtype)
    Layout("tokens", None if pool == "model" else pool, max_norm=max_norm)  # Refuse these early.
    comm = get_global_communicator()
    with comm.agree():
        if overwrite:
            check_replaceable(root, "a store", store_files)
        model = models.as_loaded(
            model,
            device=device,
            revision=revision,
            dtype=model_dtype,
            tokenizer=tokenizer,
            tower=tower,
            trust_remote_code=trust_remote_code,
            device_map=device_map,
        )
        asked, (model, pool) = pool, choose_part(model, data, sites, pool)
        if model.kind == "text":
            _refuse_inside(root, data, is_mix=mix is not None)
        earlier = Provenance()
        if not overwrite and (manifest := stored_manifest(root)):
            earlier = manifest.provenance
        names = expand_sites(model.module, sites or model.default_site())
        # A mean must spare the attention sink, but the token at either end is often the one
        # wanted, and a model's own pooling takes its special tokens too.
        own_mean = pool == model.pooling == "mean"
        if own_mean and asked == "mean" and _averages_less(earlier):
            own_mean = False
            warnings.warn(
                f"{root} was begun with a mean that leaves out special tokens, and it stays so. "
                "For the model's own mean, collect it again with overwrite=True (--overwrite).",
                HooklineWarning,
                stacklevel=2,
            )
        keeps_all = pool in ("first", "last") or own_mean
        if add_generation_prompt and pool == "last" and roles is not None:
            raise InputError(
                "The generation prompt belongs to no speaker, so with roles the last row would not "
                "be the one from which the reply starts. Leave out --roles."
            )
        weights = weights_hash(model.module, earlier.weights)
    choices: dict[str, Any] = {
        "tokens": tokens,
        "context": context,
        "batch_size": batch_size,
        "batch_tokens": batch_tokens,
        "keep_first": keep_first or keeps_all,
        "keep_special": keep_special or keeps_all,
        "whole_documents": pool is not None,
        "roles": roles,
        "add_generation_prompt": add_generation_prompt,
        "pack": pack,
        "mix": mix,
        "text_column": text_column,
        "label_column": label_column,
        "encoding": encoding,
        "token_dtype": token_dtype,
    }
    options: dict[str, Any] = (
        {} if model_dtype is None else {"model_dtype": dtype_name(model_dtype)}
    )
    others = [names, stored_as, pool, max_norm, weights, model.options, options]
    if request := comm.on_first_rank(lambda: hub_request(data, choices, others)):
        options[HUB] = request
        if not overwrite and comm.on_first_rank(
            partial(is_collected, root, model, data, choices, request)
        ):
            say(f"{root} is already complete.")
            return str(out)
    # The default depends on the device, and a store must resume on any.
    choices["batch_tokens"] = batch_tokens or earlier.options.get("batch_tokens")
    # A store that knows its data by a hash of all of it is recognised only by that.
    whole = earlier.data_fingerprint is not None and not is_streamed(earlier)
    source = open_data(model, data, whole=whole, comm=comm, **choices)
    if source.is_whole:
        _warn_if_short(source, tokens)
    job = job_for(model, source, names, stored_as, weights, pool, max_norm, options)
    job.overwrite = overwrite
    option = "batch_tokens (--batch-tokens)"
    if batch_size or model.kind != "text":
        option = "batch_size (--batch-size)"
    remedy = f"Collect into a new folder with a lower {option}, or with --model-dtype bf16."
    with explain_out_of_memory("collecting", remedy), cpu.tuned(model.module):
        fill_store(root, job)
    if not source.is_whole:
        _warn_if_short(source, tokens)
    return str(out)


def job_for(
    model: "models.LoadedModel",
    source: Source,
    sites: list[str],
    dtype: str | None,
    weights: str,
    pool: str | None = None,
    max_norm: float | None = None,
    more_options: Mapping[str, Any] | None = None,
) -> Job:
    first = source[0]
    layout = Layout(
        "tokens" if first.mask is not None else "patches",
        pool,
        max_norm=max_norm,
        extras=() if first.targets is None else ("target",),
    )
    options = {"sites": sites, "dtype": dtype, **layout.options, **source.options}
    job = Job(
        runner=Runner(model.module, sites, example=inputs.example(model)),
        layout=layout,
        tasks=tasks_of(source),
        provenance=Provenance(
            model=model.name,
            revision=model.revision,
            weights=weights,
            kind=model.kind,
            causal=model.causal,
            data=source.description,
            data_fingerprint=source.fingerprint,
            options={**options, **model.options, **(more_options or {})},
        ),
        dtype=dtype,
        batches=len(source),
        rows=source.samples if pool else source.rows if first.mask is not None else None,
        labels=lambda: source.labels,
        items=source.items,
    )
    if not source.is_whole:
        limit = source.options["tokens"]
        job.rows, job.batches = (
            None if pool else limit,
            limit and limit * len(source) // READ_AHEAD_TOKENS,
        )
        job.later = partial(_later_tasks, source)
        job.late_options = lambda: {n: v for n, v in source.options.items() if n == "names"}
    return job


def tasks_of(source: Source) -> Iterator[Task]:
    for number in range(len(source)):
        yield Task(number, digest(source.fingerprint, number), partial(source.__getitem__, number))


def _later_tasks(source: Source, multiple: int) -> Iterator[list[Task]]:
    first = len(source)
    for stretch in source.later(multiple):
        yield [
            Task(n, digest(so_far, n), build) for n, (so_far, build) in enumerate(stretch, first)
        ]
        first += len(stretch)


def _warn_if_short(source: Source, tokens: int | None) -> None:
    if source.exhausted:
        message = f"The data has only {source.rows:,} of the {tokens:,} tokens asked for."
        warnings.warn(f"{message} Taking those.", HooklineWarning, stacklevel=3)


def _averages_less(stored: Provenance) -> bool:
    """Whether a store holds means over only some of each sequence's tokens."""
    options = stored.options
    return options.get("pool") == "mean" and False in map(
        options.get, ("keep_first", "keep_special")
    )


def _refuse_inside(out: Path, data: Any, *, is_mix: bool) -> None:
    """On resuming, the store's own JSON files would be read as text."""
    out = out.resolve()
    sources = [] if data is None else sources_of(data) if is_mix else [data]
    folders = [Path(place).resolve() for one in sources for place in places_of(one) or () if place]
    for folder in filter(out.is_relative_to, folders):
        if not any(name.startswith(".") for name in out.relative_to(folder).parts):
            raise InputError(
                f"{out} is inside the data's folder, and would be read as data when it is "
                "resumed. Choose a folder outside, or name the data's files with a glob."
            )

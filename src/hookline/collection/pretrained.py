"""`collect_from`: a Hugging Face model, over text or images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hookline import models
from hookline._console import say
from hookline._files import PathLike, as_path
from hookline.collection.job import Job, fill_store
from hookline.collection.layout import Layout
from hookline.collection.resume import Task
from hookline.collection.runner import Runner, weights_fingerprint
from hookline.data import open_data
from hookline.errors import InputError
from hookline.hooks import expand_sites
from hookline.models import cpu, inputs
from hookline.parallel import explain_out_of_memory, get_global_communicator
from hookline.store.codecs import DTypeLike, dtype_name, storage_dtype
from hookline.store.manifest import MANIFEST, Provenance, read_manifest
from hookline.store.trees import digest


def collect_from(
    model: "PathLike | models.LoadedModel",
    data: PathLike | Sequence[PathLike] | None = None,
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
) -> str:
    """Write or resume the store `out`, with a row per token or patch, and return its path.

    `model` is a hub name, a folder or what `load_model` returns. `data` is files, folders, globs
    or a hub data set; without it, the prose that ships inside Python. `sites` defaults to a middle
    block, and `tokens` to all that the data has. `pool` ("mean", "first" or "last") makes one row
    of each sequence. Rows are stored in `dtype`, and the model runs in `model_dtype`.
    """
    encoding = storage_dtype(dtype)
    layout = Layout("tokens", pool, max_norm=max_norm)
    # A mean must spare the attention sink, but the token at either end is often the one wanted.
    at_an_end = pool in ("first", "last")
    with get_global_communicator().agree():
        model = models.as_loaded(model, device=device, revision=revision, dtype=model_dtype)
        if model.kind == "text":
            _refuse_inside(as_path(out), data)
        earlier = _stored_provenance(as_path(out))
        names = expand_sites(model.module, sites or model.default_site())
        source = open_data(
            model,
            data,
            tokens=tokens,
            context=context,
            batch_size=batch_size,
            # The default depends on the device, and a store must resume on any.
            batch_tokens=batch_tokens or earlier.options.get("batch_tokens"),
            text_column=text_column,
            label_column=label_column,
            keep_first=keep_first or at_an_end,
            keep_special=keep_special or at_an_end,
            whole_documents=pool is not None,
        )
    if source.exhausted:
        say(f"The data has only {source.rows:,} of the {tokens:,} tokens asked for. Taking those.")
    first = source[0]
    layout = replace(
        layout,
        rows="tokens" if first.mask is not None else "patches",
        extras=() if first.targets is None else ("target",),
    )
    options = {"sites": names, "dtype": encoding, **layout.options, **source.options}
    if model_dtype is not None:
        options["model_dtype"] = dtype_name(model_dtype)
    provenance = Provenance(
        model=model.name,
        revision=model.revision,
        weights=_weights(model.module, earlier.weights),
        kind=model.kind,
        causal=model.causal,
        data=source.description,
        data_fingerprint=source.fingerprint,
        options=options,
    )
    job = Job(
        runner=Runner(model.module, names, example=inputs.example(model)),
        layout=layout,
        tasks=(
            Task(number, digest(source.fingerprint, number), partial(source.__getitem__, number))
            for number in range(len(source))
        ),
        provenance=provenance,
        dtype=encoding,
        batches=len(source),
        rows=source.samples if pool else source.rows if first.mask is not None else None,
        labels=lambda: source.labels,
        items=source.items,
    )
    option = "batch_tokens (--batch-tokens)"
    if batch_size or model.kind != "text":
        option = "batch_size (--batch-size)"
    remedy = f"Collect into a new folder with a lower {option}, or with --model-dtype bf16."
    with explain_out_of_memory("collecting", remedy), cpu.tuned(model.module):
        fill_store(as_path(out), job)
    return str(out)


def _refuse_inside(out: Path, data: PathLike | Sequence[PathLike] | None) -> None:
    """On resuming, the store's own JSON files would be read as text."""
    out = out.resolve()
    places = data if isinstance(data, list | tuple) else [data]
    folders = [Path(place).resolve() for place in places if place and isinstance(place, str | Path)]
    for folder in filter(out.is_relative_to, folders):
        if not any(name.startswith(".") for name in out.relative_to(folder).parts):
            raise InputError(
                f"{out} is inside the data's folder, and would be read as data when it is "
                "resumed. Choose a folder outside, or name the data's files with a glob."
            )


def _stored_provenance(root: Path) -> Provenance:
    return read_manifest(root).provenance if (root / MANIFEST).exists() else Provenance()


def _weights(module: torch.nn.Module, stored: str | None) -> str:
    """A hash of the weights that is the same whether a bf16 checkpoint runs in bf16 or float32.

    Some stores hold a hash that was taken in the dtype that their model ran in. If `stored` is such
    a hash of these weights, it is returned, so that the store is recognised.
    """
    widened = weights_fingerprint(module, torch.float32)
    if stored is None or stored == widened:
        return widened
    others = (weights_fingerprint(module, dtype) for dtype in (None, torch.bfloat16, torch.float16))
    return stored if stored in others else widened

"""The whole job: text or images in, an evaluated SAE or transcoders and a report out."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic

from hookline import models
from hookline._arguments import optional_whole_number, whole_number
from hookline._console import say
from hookline._display import html_table, one_line
from hookline._files import PathLike, as_path, claim_folder, remove_tree
from hookline._replacing import check_replaceable, discard
from hookline._sealed import file_checksum, read_sealed, write_sealed
from hookline.analysis.evaluation import Evaluation, evaluate, outlier_warning
from hookline.analysis.highlights import Highlight, Unlabelled, with_labels
from hookline.coders import AnyCoder, SparseAutoencoderConfig
from hookline.coders.architectures import architecture_named
from hookline.collection import Stream, collect_from, stream
from hookline.data.parts import choose_part
from hookline.defaults import MODEL, RUN_TOKENS
from hookline.errors import DamagedFileError, HooklineWarning, InputError
from hookline.hooks import expand_sites
from hookline.kernels import kernels_for
from hookline.pages.report import write_report
from hookline.pages.report.page import inline
from hookline.parallel import Communicator, get_global_communicator, training_device
from hookline.store.codecs import DTypeLike
from hookline.store.manifest import store_files
from hookline.store.trees import digest
from hookline.training import train_sae, train_transcoders
from hookline.training.planning import Options, make_recipe
from hookline.training.run_folder import training_files

_MARK, _FINDINGS = ".hookline-run", "findings.json"
_SAE, _TRANSCODERS = "sae", "transcoders"


class RunResult(NamedTuple):
    """Where a run's parts are, its figures, and a few latents to look at first."""

    store: Path
    sae: Path
    report: Path
    evaluation: Evaluation
    highlights: list[Highlight]

    @property
    def coder(self) -> Path:
        """The folder of the SAE or of the transcoders. `sae` is another name for it."""
        return self.sae

    def _paths(self) -> dict[str, str]:
        return {"store": str(self.store), self.sae.name: str(self.sae), "report": str(self.report)}

    def __repr__(self) -> str:
        return one_line("RunResult", **self._paths(), evaluation=self.evaluation)

    def _repr_html_(self) -> str:
        paths = html_table("Run", self._paths().items())
        return paths + self.evaluation._repr_html_() + (inline(self.report) or "")


class _Findings(pydantic.BaseModel, frozen=True):
    version: Literal[1] = 1
    weights: int
    page_checksum: str
    evaluation: Evaluation
    highlights: list[Unlabelled]


def run(
    out: PathLike,
    model: "models.AnyModel" = MODEL,
    data: Any = None,
    *,
    site: str | None = None,
    tokens: int = RUN_TOKENS,
    text_column: str | None = None,
    label_column: str | None = None,
    dtype: DTypeLike = "fp16",
    latents: int | None = None,
    k: int | None = None,
    rows: int | None = None,
    seed: int = 0,
    device: str | None = None,
    architecture: str = "topk",
    kernels: str = "auto",
    model_dtype: DTypeLike = None,
    max_norm: float | None = None,
    tokenizer: Any = None,
    context: int | None = None,
    roles: str | Sequence[str] | None = None,
    pack: bool = False,
    mix: Sequence[float] | Mapping[str, float] | None = None,
    encoding: str | None = None,
    token_dtype: str | None = None,
    tower: str | None = None,
    trust_remote_code: bool = False,
    device_map: Any = None,
    overwrite: bool = False,
    transcoders: bool = False,
    cross_layer: bool = False,
    skip: bool = False,
    live: bool = False,
    buffer: int | None = None,
    held_out: int | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    checkpoint_every: int | None = None,
) -> RunResult:
    """Collect, train, evaluate and report into the folder `out`, skipping what is finished.

    The arguments are those of `collect_from` and `train_sae`, and `batch_size` is training's.
    With `overwrite`, nothing is skipped. With `transcoders`, every MLP of the model gets one, and
    `cross_layer` and `skip` are as for `train_transcoders`. With `live`, training reads from the
    running model, `buffer` and `held_out` are as for `stream`, and the store has only the held-out
    documents.
    """
    root, comm = as_path(out), get_global_communicator()
    transcoders = bool(transcoders or cross_layer)
    store, page = root / "store", root / "report.html"
    folder = root / (_TRANSCODERS if transcoders else _SAE)
    with comm.agree():
        if transcoders and site is not None:
            raise InputError(
                "A run with transcoders takes every MLP, so leave site out. For one of them, use "
                "`hookline collect` and then `hookline train --reads SITE --writes SITE`."
            )
        if skip and not transcoders:
            raise InputError("Only a transcoder has a skip. Give transcoders=True (--transcoders).")
        if live and (max_norm is not None or label_column is not None):
            raise InputError(
                "max_norm and label_column are for a store of all the rows, which a live run does "
                "not have. Leave them out, or leave out live (--live)."
            )
        if not live and (buffer is not None or held_out is not None):
            raise InputError("buffer and held_out are for a live run. Give live=True (--live).")
        if device is None and not isinstance(model, str | os.PathLike):
            device = str(models.as_loaded(model, tokenizer=tokenizer).device)
        counts = {"rows": rows, "batch_size": batch_size, "checkpoint_every": checkpoint_every}
        _check_training(architecture, latents, k, counts, seed, kernels, device)
        if overwrite:
            check_replaceable(root, "a run", _run_files)
        loaded = models.as_loaded(
            model,
            device=device,
            dtype=model_dtype,
            tokenizer=tokenizer,
            tower=tower,
            trust_remote_code=trust_remote_code,
            device_map=device_map,
        )
        loaded, _ = choose_part(loaded, data, site, None)
        if transcoders:
            sites = loaded.mlp_sites()
        elif len(sites := expand_sites(loaded.module, site or loaded.default_site())) > 1:
            raise InputError(
                f"{site!r} matches {len(sites)} sites, and a run takes one. For several, use "
                "`hookline collect` and then `hookline train`."
            )
        if comm.get_rank() == 0:
            claim_folder(root, "a run", mark=_MARK)
    what = f"the inputs and outputs of {len(sites) // 2} MLPs" if transcoders else sites[0]
    say(f"{'Streaming' if live else 'Collecting'} {what} of {loaded.name}.")
    reading: dict[str, Any] = {
        "sites": sites,
        "tokens": tokens,
        "text_column": text_column,
        "dtype": dtype,
        "model_dtype": model_dtype,
        "context": context,
        "batch_tokens": batch_tokens,
        "roles": roles,
        "pack": pack,
        "mix": mix,
        "encoding": encoding,
        "token_dtype": token_dtype,
    }
    source: Stream | Path = store
    with warnings.catch_warnings():
        if tokens == RUN_TOKENS:  # The default is only a limit, which nobody asked to reach.
            warnings.filterwarnings("ignore", "The data has only", HooklineWarning)
        if live:
            source = stream(loaded, data, buffer=buffer, held_out=held_out, **reading)
            # Options that do not suit the stream are refused before anything is overwritten.
            options = Options(rows=rows, batch_size=batch_size)
            make_recipe(options.open_rows(source, sites[0]), None, options)
            source.held_out(store, overwrite=overwrite)
        else:
            reading |= {"label_column": label_column, "max_norm": max_norm}
            collect_from(loaded, data, out=store, overwrite=overwrite, **reading)
    if overwrite:
        comm.on_first_rank(lambda: _discard_results(root, but=folder))
    train: Any = train_sae
    if transcoders:
        train = partial(train_transcoders, cross_layer=cross_layer, skip=skip)
    coder = train(
        source,
        architecture=architecture,
        latents=latents,
        k=k,
        rows=rows,
        batch_size=batch_size,
        checkpoint_every=checkpoint_every,
        seed=seed,
        out=folder,
        device=device,
        kernels=kernels,
        overwrite=overwrite,
    )
    findings = _analyse(root / _FINDINGS, loaded, coder, folder, store, page, comm)
    highlights = with_labels(findings.highlights, coder.labels)
    return RunResult(store, folder, page, findings.evaluation, highlights)


def _run_files(root: Path) -> list[Path]:
    if not (root / _MARK).exists():
        return []
    own = [root / name for name in (_FINDINGS, "report.html", _MARK)]
    trained = [file for name in (_SAE, _TRANSCODERS) for file in training_files(root / name)]
    return [*store_files(root / "store"), *trained, *own]


def _discard_results(root: Path, but: Path) -> None:
    """What came of the store that was replaced. Training replaces `but` itself."""
    (root / _FINDINGS).unlink(missing_ok=True)
    for folder in {root / _SAE, root / _TRANSCODERS} - {but}:
        discard(folder, "a training run", training_files)
        remove_tree(folder)  # Only its lock is left.


def _check_training(
    architecture: str,
    latents: int | None,
    k: int | None,
    counts: Mapping[str, int | None],
    seed: int,
    kernels: str,
    device: str | None,
) -> None:
    """Refuse now what training would refuse only after the long wait for collection."""
    architecture_named(architecture)
    for name, count in {"latents": latents, "k": k, **counts}.items():
        optional_whole_number(name, count)
    whole_number("seed", seed, least=0)
    if latents and k:
        # The width is not known yet, and has no bearing on whether these fit together.
        SparseAutoencoderConfig(
            n_input_features=1, n_learned_features=latents, architecture=architecture, k=k
        )
    if kernels != "auto":
        kernels_for(training_device(device), kernels)


def _analyse(
    record: Path,
    model: "models.LoadedModel",
    coder: AnyCoder,
    folder: Path,
    store: Path,
    page: Path,
    comm: Communicator,
) -> _Findings:
    """Evaluate and report on all ranks, unless `record` shows that this has been done."""
    # The page shows the labels too.
    labels = {"labels": repr(coder.labels)} if coder.labels else {}
    weights = digest(coder.state_dict() | labels)

    def recall() -> _Findings | None:
        # The record only saves time: where it is missing or damaged, the work is done again.
        with suppress(DamagedFileError, OSError):
            findings = read_sealed(record, _Findings, version=1, remedy="")
            if (findings.weights, findings.page_checksum) == (weights, file_checksum(page)):
                return findings
        return None

    if findings := comm.on_first_rank(recall):
        say(f"{page} is already written.")
        if warning := outlier_warning(findings.evaluation):
            warnings.warn(warning, HooklineWarning, stacklevel=1)
        return findings
    evaluation = evaluate(coder, store, model=model, device=model.device, comm=comm)
    report = write_report(
        folder, store, page, evaluation=evaluation, model=model, device=model.device, comm=comm
    )

    def remember() -> _Findings:
        findings = _Findings(
            weights=weights,
            page_checksum=file_checksum(page),
            evaluation=evaluation,
            highlights=list(report.highlights),
        )
        write_sealed(record, findings)
        return findings

    return comm.on_first_rank(remember)

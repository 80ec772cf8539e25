"""The whole job: text or images in, an evaluated SAE and its report out."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from hookline import models
from hookline._arguments import optional_whole_number, whole_number
from hookline._console import say
from hookline._files import PathLike, as_path, claim_folder
from hookline._sealed import file_checksum, read_sealed, write_sealed
from hookline.analysis.evaluation import Evaluation, evaluate, outlier_warning
from hookline.analysis.highlights import Highlight
from hookline.coders import SparseAutoencoder, SparseAutoencoderConfig
from hookline.coders.architectures import architecture_named
from hookline.collection import collect_from
from hookline.defaults import MODEL, RUN_TOKENS
from hookline.errors import DamagedFileError, HooklineWarning, InputError
from hookline.hooks import expand_sites
from hookline.kernels import kernels_for
from hookline.pages.report import write_report
from hookline.parallel import get_global_communicator, training_device
from hookline.store.codecs import DTypeLike
from hookline.store.trees import digest
from hookline.training import choose_config, train_sae


class RunResult(NamedTuple):
    """Where a run's parts are, its figures, and a few latents to look at first."""

    store: Path
    sae: Path
    report: Path
    evaluation: Evaluation
    highlights: list[Highlight]


class _Findings(pydantic.BaseModel, frozen=True):
    version: Literal[1] = 1
    weights: int
    page_checksum: str
    evaluation: Evaluation
    highlights: list[Highlight]


def run(
    out: PathLike,
    model: "PathLike | models.LoadedModel" = MODEL,
    data: PathLike | Sequence[PathLike] | None = None,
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
) -> RunResult:
    """Collect, train, evaluate and report into the folder `out`, skipping what is finished.

    `model` is a hub name, a folder or what `load_model` returns. The other arguments are those of
    `collect_from` and `train_sae`.
    """
    root, comm = as_path(out), get_global_communicator()
    store, folder, page = root / "store", root / "sae", root / "report.html"
    with comm.agree():
        if device is None and isinstance(model, models.LoadedModel):
            device = str(model.device)
        _check_training(architecture, latents, k, rows, seed, kernels, device)
        loaded = models.as_loaded(model, device=device, dtype=model_dtype)
        sites = expand_sites(loaded.module, site or loaded.default_site())
        if len(sites) > 1:
            raise InputError(
                f"{site!r} matches {len(sites)} sites, and a run takes one. For several, use "
                "`hookline collect` and then `hookline train`."
            )
        if comm.get_rank() == 0:
            claim_folder(root, "a run", mark=".hookline-run")
    say(f"Collecting {sites[0]} of {loaded.name}.")
    collect_from(
        loaded,
        data,
        out=store,
        sites=sites,
        tokens=tokens,
        text_column=text_column,
        label_column=label_column,
        dtype=dtype,
        max_norm=max_norm,
        model_dtype=model_dtype,
    )
    config = choose_config(store, architecture=architecture, latents=latents, k=k)
    sae = train_sae(
        store, config=config, rows=rows, seed=seed, out=folder, device=device, kernels=kernels
    )
    findings = comm.on_first_rank(
        lambda: _analyse(root / "findings.json", loaded, sae, folder, store, page)
    )
    return RunResult(store, folder, page, findings.evaluation, findings.highlights)


def _check_training(
    architecture: str,
    latents: int | None,
    k: int | None,
    rows: int | None,
    seed: int,
    kernels: str,
    device: str | None,
) -> None:
    """Refuse now what training would refuse only after the long wait for collection."""
    architecture_named(architecture)
    for name, count in {"latents": latents, "k": k, "rows": rows}.items():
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
    sae: SparseAutoencoder,
    folder: Path,
    store: Path,
    page: Path,
) -> _Findings:
    weights = digest(sae.state_dict())
    # The record only saves time: where it is missing or damaged, the work is done again.
    with suppress(DamagedFileError, OSError):
        findings = read_sealed(record, _Findings, version=1, remedy="")
        if (findings.weights, findings.page_checksum) == (weights, file_checksum(page)):
            say(f"{page} is already written.")
            if warning := outlier_warning(findings.evaluation):
                warnings.warn(warning, HooklineWarning, stacklevel=1)
            return findings
    evaluation = evaluate(sae, store, model=model)
    report = write_report(
        folder, store, page, evaluation=evaluation, model=model, device=model.device
    )
    findings = _Findings(
        weights=weights,
        page_checksum=file_checksum(page),
        evaluation=evaluation,
        highlights=report.highlights,
    )
    write_sealed(record, findings)
    return findings

"""`write_report`: gather what a page shows, do without what cannot be had, and write the file."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hookline import models
from hookline._console import format_bytes
from hookline._display import one_line
from hookline._files import PathLike, as_path, temporary_name, write_atomically, writing
from hookline.analysis.evaluation import (
    Evaluation,
    checked_model,
    evaluate,
    model_of,
    outlier_warning,
)
from hookline.analysis.examples import choose_latents, count_latents, find_examples
from hookline.analysis.highlights import Highlight, highlights
from hookline.coders import SparseAutoencoder
from hookline.coders.applying import as_sae, fitting_column
from hookline.defaults import LOSS_TOKENS, REPORT_LATENTS
from hookline.errors import HooklineError, HooklineWarning, InputError
from hookline.pages.report import contents, overview, page, weights
from hookline.parallel import choose_device, training_device
from hookline.store import Store, as_store
from hookline.store.reader import has_text, verify_before_use
from hookline.training.metrics import METRICS


class Report(NamedTuple):
    path: Path
    latents: int
    size: int
    """In bytes."""
    notes: list[str]
    """The warnings at the top of the page: what it lacks, and what may mislead."""
    highlights: list[Highlight]
    """A few latents to look at first."""

    def __repr__(self) -> str:
        facts = repr(str(self.path)), format_bytes(self.size)
        return one_line("Report", *facts, latents=self.latents, notes=self.notes or None)

    def _repr_html_(self) -> str | None:
        return page.inline(self.path)


def write_report(
    sae: SparseAutoencoder | PathLike,
    store: Store | PathLike,
    out: PathLike,
    site: str | None = None,
    *,
    latents: Iterable[int] | None = None,
    evaluation: Evaluation | None = None,
    metrics: PathLike | None = None,
    model: "models.AnyModel | None" = None,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
) -> Report:
    """Write the page `out`, which may replace an earlier report but no other file.

    Args:
        sae: An SAE, or its folder or hub name.
        latents: Those to show: at most 16,384, and by default the first so many.
        evaluation: Figures that are already measured.
        metrics: Training's `metrics.jsonl`. By default the one in the SAE's folder.
        model: The store's model, if it is already loaded or has moved.
        tokenizer: Its tokenizer, if that cannot be found by the model's name.
    """
    path, store, device = as_path(out), as_store(store), choose_device(device)
    metrics, sae = metrics or _metrics_beside(sae), as_sae(sae)
    with _noting() as notes:
        site = fitting_column(sae, store, site).name
        model = checked_model(model, tokenizer, site)
        chosen = _choose(latents, count_latents(sae))
        _claim(path)
        model, tokenizer = _load(store, model, tokenizer, device)
        if evaluation is None:
            evaluation = _evaluate(sae, store, site, model, device)
        else:  # Evaluating is what checks the store's files otherwise.
            verify_before_use(store, [site])
        examples = find_examples(sae, store, site, latents=chosen, device=device)
        first = highlights(examples, tokenizer)
        data = {
            **contents.describe(examples, tokenizer),
            **weights.describe(sae, chosen, model, training_device(device)),
            "first": first[0].latent if first else None,
        }
        summary = overview.describe(sae, examples, evaluation, metrics)
    # Figures that were passed in gave their warning when they were measured.
    if evaluation and (warning := outlier_warning(evaluation)) and warning not in notes:
        notes.insert(0, warning)
    content = page.render(summary, data, notes)
    _claim(path)
    write_atomically(path, content)
    return Report(path, len(chosen), len(content), notes, first)


def _metrics_beside(sae: object) -> Path | None:
    if not isinstance(sae, str | os.PathLike):
        return None
    path = as_path(sae)
    metrics = (path.parent if path.is_file() else path) / METRICS
    return metrics if metrics.exists() else None


def _claim(path: Path) -> None:
    """Refuse now, before the long pass, a file that is not ours or that cannot be written."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'report.html'}.")
    with writing(path):
        if path.exists() and not page.is_report(path):
            raise InputError(
                f"{path} exists and is not a Hookline report, so it was left as it is. "
                "Choose another name."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_name(path).touch()
        temporary_name(path).unlink()


@contextmanager
def _noting() -> Iterator[list[str]]:
    """Collect the block's warnings for the page, and raise each of them once when it ends."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True, action="always", category=HooklineWarning) as caught:
        yield notes
    for warning in {str(one.message): one for one in caught}.values():
        notes += [str(warning.message)] if warning.category is HooklineWarning else []
        warnings.warn(warning.message, stacklevel=4)


def _choose(latents: Iterable[int] | None, total: int) -> np.ndarray:
    if latents is None and total > REPORT_LATENTS:
        page.note(
            f"A page holds {REPORT_LATENTS:,} latents, so this one has the first {REPORT_LATENTS:,}"
            f" of {total:,}. Choose others with --latents, as in --latents "
            f"{REPORT_LATENTS}-{min(2 * REPORT_LATENTS, total) - 1}."
        )
    chosen = choose_latents(
        range(min(total, REPORT_LATENTS)) if latents is None else latents, total
    )
    if len(chosen) > REPORT_LATENTS:
        raise InputError(
            f"A page holds {REPORT_LATENTS:,} latents, and {len(chosen):,} were chosen. "
            "Divide them among several pages."
        )
    return chosen


def _load(
    store: Store, given: "models.AnyModel | None", tokenizer: Any, device: torch.device
) -> "tuple[models.LoadedModel | None, Any]":
    """A text store's model, if it is causal, and its tokenizer, as far as they can be loaded."""
    origin = store.provenance
    model = None if given is None else model_of(store, given, device, tokenizer)
    if not has_text(store):
        return model, None
    try:
        if model is None and origin.causal:
            model = model_of(store, None, device, tokenizer)
    except HooklineError as error:
        page.note(f"The model's loss and the tokens that latents promote are missing. {error}")
    try:
        if model is not None:
            return model, model.need_tokenizer()
        if tokenizer is None and (origin.kind != "text" or origin.revision is None):
            raise InputError("The store names no tokenizer. Pass one as tokenizer=.")
        return None, tokenizer or models.load_tokenizer(str(origin.model), origin.revision)
    except HooklineError as error:
        page.note(f"Tokens are shown by their ids. {error}")
        return model, None


def _evaluate(
    sae: SparseAutoencoder,
    store: Store,
    site: str,
    model: "models.LoadedModel | None",
    device: torch.device,
) -> Evaluation | None:
    tokens = LOSS_TOKENS if model else 0
    try:
        return evaluate(sae, store, site, loss_tokens=tokens, model=model, device=device)
    except InputError as error:
        page.note(f"The evaluation figures are missing. {error}")
        return None

"""`write_report`: gather what a page shows, do without what cannot be had, and write the file."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hookline import models
from hookline._console import format_bytes
from hookline._display import one_line
from hookline._files import PathLike, as_path
from hookline.analysis.diffing import Comparison, compare_models
from hookline.analysis.evaluation import evaluate
from hookline.analysis.examples import Stores, find_examples, stored_inputs
from hookline.analysis.figures import Evaluation, outlier_warning
from hookline.analysis.highlights import Highlight, highlights
from hookline.analysis.numbering import Latent, Numbering, as_text
from hookline.analysis.store_models import checked_model, given_models, model_of, tokenizer_of
from hookline.analysis.together import check_same_pass
from hookline.coders import AnyCoder, Crosscoder, Transcoder
from hookline.coders.applying import as_coder
from hookline.coders.fitting import stores_of, verify_parts
from hookline.coders.formats.sets import layer_folder
from hookline.defaults import LOSS_TOKENS, REPORT_LATENTS, REPORT_SET_LATENTS
from hookline.errors import HooklineError, HooklineWarning, InputError
from hookline.pages.page import note
from hookline.pages.report import contents, overview, page, weights
from hookline.parallel import Communicator, choose_device, given_or_alone, training_device
from hookline.store import Store, as_store
from hookline.store.reader import has_text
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
    sae: AnyCoder | PathLike,
    store: Stores,
    out: PathLike,
    site: str | None = None,
    *,
    writes: str | None = None,
    latents: Iterable[Latent] | None = None,
    evaluation: Evaluation | None = None,
    comparison: Comparison | None = None,
    metrics: PathLike | None = None,
    model: "models.AnyModel | Sequence[models.AnyModel | None] | None" = None,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    comm: Communicator | None = None,
) -> Report:
    """Write the page `out`, which may replace an earlier report but no other file.

    Args:
        sae: Any coder or a set of transcoders, or its folder or hub name.
        store: For a crosscoder, also a list of its stores or of (store, site) pairs.
        writes: The site that a transcoder predicts, by default its own.
        latents: Those to show: at most 16,384 (32,768 of a set), and by default the first so many.
            In a set, each is (layer, number), or a number to show in every layer.
        evaluation: Figures that are already measured.
        comparison: What `compare_models` has already found for a crosscoder.
        metrics: Training's `metrics.jsonl`, or its folder. By default the coder's folder.
        model: The store's model, if it is already loaded or has moved; a list for several stores.
        tokenizer: Its tokenizer, if that cannot be found by the model's name.
        comm: Ranks that divide the passes over the rows. All make the same call and get the same
            result, and only the first writes the page. By default this process does everything.
    """
    comm = given_or_alone(comm)
    with _noting() as notes:
        with comm.agree(patient=True):
            path, device, coder = as_path(out), choose_device(device), as_coder(sae)
            store = store if isinstance(store, list | tuple) else as_store(store)
            reads = stored_inputs(coder, store, site)[1]
            stores = stores_of(reads)
            sites = [[part.site for part in reads if part.store is one] for one in stores]
            given = [
                checked_model(one, tokenizer, *own)
                for one, own in zip(given_models(model, stores), sites, strict=True)
            ]
            latents = _choose(latents, Numbering(coder))
            _check_fits(coder, writes, comparison)
            if comm.get_rank() == 0:
                page.REPORT.claim(path)
        is_given = [one is not None for one in (evaluation, comparison, *given)]
        check_same_pass(comm, coder, reads, latents=latents, writes=writes, given=is_given)
        loaded, tokenizers = zip(
            *(_load(*pair, tokenizer, device, comm) for pair in zip(stores, given, strict=True)),
            strict=True,
        )
        if evaluation is None:
            evaluation = _evaluate(coder, store, site, writes, loaded, device, comm)
        else:  # Evaluating is what checks the stores' files otherwise.
            with comm.agree(patient=True):
                verify_parts(reads)
        if comparison is None and isinstance(coder, Crosscoder) and len(reads) == 2:
            comparison = compare_models(coder, store, device=device, comm=comm)
        examples = find_examples(coder, store, site, latents=latents, device=device, comm=comm)

        def write() -> tuple[int, list[str], list[Highlight]]:
            first = highlights(examples, tokenizers[0])
            by_store = dict(zip(map(id, stores), loaded, strict=True))
            site_models = [by_store[id(part.store)] for part in reads]
            data = {
                **contents.describe(examples, tokenizers[0]),
                **weights.describe(coder, examples, site_models, training_device(device)),
                "sites": overview.site_names(coder, reads),
                "compared": comparison and contents.compared(comparison, examples.latents),
                "first": as_text(first[0].latent) if first else None,
            }
            files = _metrics_files(metrics, sae, len(examples.numbering.sizes))
            summary = overview.describe(coder, reads, examples, evaluation, comparison, files)
            shown = notes()
            # Figures that were passed in gave their warning when they were measured.
            if evaluation and (warning := outlier_warning(evaluation)) and warning not in shown:
                shown.insert(0, warning)
            content = page.REPORT.render(summary, data, shown)
            page.REPORT.write(path, content)
            return len(content), shown, first

        return Report(path, len(latents), *comm.on_first_rank(write))


def _check_fits(coder: AnyCoder, writes: str | None, comparison: Comparison | None) -> None:
    if writes is not None and not isinstance(coder, Transcoder):
        raise InputError("Only a single transcoder takes writes. Leave it out.")
    if comparison is not None and not (
        isinstance(coder, Crosscoder)
        and len(comparison.kinds) == coder.config.n_learned_features
        and torch.allclose(comparison.relative_norm, coder.relative_norms.cpu(), atol=1e-4)
    ):
        raise InputError("comparison= is not of this coder. Give compare_models' result for it.")


def _metrics_files(given: PathLike | None, sae: object, layers: int) -> dict[str | None, Path]:
    """One file under None, or else that of each layer that was trained by itself."""
    if given and not as_path(given).is_dir():
        return {None: as_path(given)}
    if not isinstance(source := given or sae, str | os.PathLike):
        return {}
    folder = as_path(source).parent if as_path(source).is_file() else as_path(source)
    files = [layer_folder(folder, layer) / METRICS for layer in range(layers)]
    if any(file.exists() for file in files):
        return {str(layer): file for layer, file in enumerate(files) if file.exists()}
    return {None: folder / METRICS} if given or (folder / METRICS).exists() else {}


@contextmanager
def _noting() -> Iterator[Callable[[], list[str]]]:
    """Hold back the block's warnings, and raise each of them once when it ends.

    It yields a function that lists Hookline's own warnings so far, for the page.
    """
    with warnings.catch_warnings(record=True, action="always", category=HooklineWarning) as caught:
        ours = HooklineWarning
        yield lambda: list(dict.fromkeys(str(w.message) for w in caught if w.category is ours))
    for warning in {str(one.message): one for one in caught}.values():
        warnings.warn(warning.message, stacklevel=4)


def _choose(latents: Iterable[Latent] | None, numbering: Numbering) -> list[Latent]:
    most = REPORT_SET_LATENTS if numbering.is_set else REPORT_LATENTS
    each = widest = max(numbering.sizes)
    if latents is None and sum(numbering.sizes) > most:
        each, where = most // len(numbering.sizes), " in each layer" * numbering.is_set
        note(
            f"A page holds {most:,} latents, so this one has the first {each:,} of {widest:,}"
            f"{where}. Choose others with --latents, as in --latents "
            f"{each}-{min(2 * each, widest) - 1}."
        )
    chosen = numbering.choose(range(each) if latents is None else latents)
    if len(chosen) > most:
        raise InputError(
            f"A page holds {most:,} latents, and {len(chosen):,} were chosen. "
            "Divide them among several pages."
        )
    return list(map(numbering.name, chosen))


def _load(
    store: Store,
    given: "models.AnyModel | None",
    tokenizer: Any,
    device: torch.device,
    comm: Communicator,
) -> "tuple[models.LoadedModel | None, Any]":
    """A text store's model, if it is causal, and its tokenizer, as far as they can be loaded."""
    with comm.agree(patient=True):
        model = None if given is None else model_of(store, given, device, tokenizer)
    if not has_text(store):
        return model, None
    try:
        if model is None and store.provenance.causal:
            with comm.agree(patient=True):
                model = model_of(store, None, device, tokenizer)
    except HooklineError as error:
        model = None  # The ranks measure the loss together, so all do without it if one must.
        note(f"The model's loss and the tokens that latents promote are missing. {error}")
    try:
        # Only the rank that writes the page shows text.
        with comm.agree(patient=True):
            if comm.get_rank() != 0:
                return model, None
            return model, model.need_tokenizer() if model else tokenizer_of(store, tokenizer)
    except HooklineError as error:
        note(f"Tokens are shown by their ids. {error}")
        return model, None


def _evaluate(
    coder: AnyCoder,
    store: Stores,
    site: str | None,
    writes: str | None,
    loaded: "Sequence[models.LoadedModel | None]",
    device: torch.device,
    comm: Communicator,
) -> Evaluation | None:
    tokens = LOSS_TOKENS if any(loaded) else 0
    try:
        return evaluate(
            coder,
            store,
            site,
            writes=writes,
            loss_tokens=tokens,
            model=loaded,
            device=device,
            comm=comm,
        )
    except InputError as error:
        note(f"The evaluation figures are missing. {error}")
        return None

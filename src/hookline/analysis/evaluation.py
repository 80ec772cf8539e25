"""How well a coder stands in for the activations that it has not been trained on."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from hookline import models
from hookline._arguments import optional_whole_number, whole_number
from hookline._files import PathLike
from hookline.analysis.figures import SET, Evaluation, outlier_warning
from hookline.analysis.losses import Replacement, spliced_losses
from hookline.analysis.reconstruction import measure_reconstruction
from hookline.analysis.store_models import checked_model, given_models, has_losses, model_of
from hookline.analysis.together import check_same_pass
from hookline.coders import AnyCoder, Crosscoder, Transcoders
from hookline.coders.applying import as_coder, check_whole, placed
from hookline.coders.fitting import Fitted, Part, fit, fit_set, stores_of
from hookline.coders.held_out import choose_rows
from hookline.coders.kinds import blocks_of
from hookline.defaults import EVALUATION_ROWS, LOSS_TOKENS
from hookline.errors import HooklineWarning, InputError
from hookline.parallel import Communicator, explain_out_of_memory, given_or_alone, training_device
from hookline.store import Rows, Store
from hookline.store.column import Indices
from hookline.store.reader import verify_before_use
from hookline.store.trees import digest

_Data = Store | PathLike | torch.Tensor | np.ndarray | Mapping[str, Any]


def evaluate(
    sae: AnyCoder | PathLike,
    store: _Data | Sequence[Any],
    site: str | None = None,
    *,
    writes: str | None = None,
    subset: Rows | Indices | None = None,
    rows: int = EVALUATION_ROWS,
    loss_tokens: int = LOSS_TOKENS,
    batch_size: int | None = None,
    model: "models.AnyModel | Sequence[models.AnyModel | None] | None" = None,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    comm: Communicator | None = None,
) -> Evaluation:
    """Measure a coder on the documents that its training held out, or on `subset` of the rows.

    `sae` is any coder or a set of transcoders. A transcoder reads `site` and predicts `writes`, by
    default its own. A crosscoder takes a list of its stores, or of (store, site) pairs.

    A coder that was trained elsewhere is measured on the whole store, as it is on a tensor, an
    array or a dict of those by site. At most `rows` rows are used, evenly spread, and about
    `loss_tokens` tokens for the model's loss (0 skips it). `model`, in any form that
    `collect_from` takes, stands in for the one that the store names; for stores of several
    models it is a list. It warns if a few huge rows decide the FVU.

    With `comm`, its ranks divide the work: all make the same call, and all get the figures of one
    process. Without it, this process does everything, even inside a job.
    """
    comm = given_or_alone(comm)
    with comm.agree(patient=True):
        rows = whole_number("rows", rows)
        batch_size = optional_whole_number("batch_size", batch_size)
        loss_tokens = whole_number("loss_tokens", loss_tokens, least=0)
        coder, fitted = _placed_and_fitted(sae, store, site, writes, device)
        blocks, stores = blocks_of(coder), stores_of(fitted.reads)
        given = given_models(model, stores)
        for number, one in enumerate(stores):
            sites = [part.site for part in fitted.reads + fitted.writes if part.store is one]
            given[number] = checked_model(given[number], tokenizer, *sites)
            verify_before_use(one, sites)
        chosen, indices, held_out = choose_rows(blocks, fitted, rows, "evaluate", subset)
    check_same_pass(
        comm,
        coder,
        fitted.reads + fitted.writes,
        subset=(len(chosen), digest(torch.from_numpy(indices))),
        batch_size=batch_size,
        loss_tokens=loss_tokens,
        has_model=[one is not None for one in given],
    )
    with explain_out_of_memory("evaluating", "Lower batch_size (--batch-size)."):
        measured = measure_reconstruction(blocks, fitted, indices, batch_size, comm)

    new = partial(Evaluation, rows=len(indices), held_out=held_out, kind=blocks[0].config.kind)
    result, names = new(**measured.whole._asdict()), _part_names(fitted.writes)
    if isinstance(coder, Transcoders | Crosscoder):
        parts = {n: new(**one._asdict()) for n, one in zip(names, measured.sites, strict=True)}
        kind = SET if isinstance(coder, Transcoders) else result.kind
        result = dataclasses.replace(result, kind=kind, parts=parts)
    if warning := outlier_warning(result):
        warnings.warn(warning, HooklineWarning, stacklevel=2)

    for one, its_model in zip(stores, given, strict=True) if loss_tokens else ():
        with _loss_or_warning():
            if not has_losses(one, its_model is not None):
                continue
            with comm.agree(patient=True):
                loaded = model_of(one, its_model, device, tokenizer)
            for part, replacement in _replacements(coder, fitted, measured.means, one):
                losses = spliced_losses(
                    loaded, replacement, one, chosen, loss_tokens, comm
                )._asdict()
                if part is None:
                    result = dataclasses.replace(result, **losses)
                else:
                    name = names[part]
                    result.parts[name] = dataclasses.replace(result.parts[name], **losses)
            del loaded  # Two models need not fit in memory together.
    return result


def _placed_and_fitted(
    sae: AnyCoder | PathLike,
    data: Any,
    site: str | None,
    writes: str | None,
    device: str | torch.device | None,
) -> tuple[AnyCoder, Fitted]:
    coder = as_coder(sae)
    check_whole(coder, "Evaluate")
    # The sums need float64, as training does. On a Mac, only the model runs on the GPU.
    own_device = blocks_of(coder)[0].tied_bias.device
    coder = placed(coder, training_device(own_device if device is None else device))
    if isinstance(coder, Transcoders):
        return coder, fit_set(coder, data, site, writes, positions=True)
    return coder, fit(coder, data, site, writes, positions=True)


def _part_names(parts: Sequence[Part]) -> list[str]:
    sites = [part.site for part in parts]
    are_distinct = len(set(sites)) == len(sites)
    return sites if are_distinct else [f"{number}/{site}" for number, site in enumerate(sites)]


def _replacements(
    coder: AnyCoder, fitted: Fitted, means: Sequence[torch.Tensor], store: Store
) -> Iterator[tuple[int | None, Replacement]]:
    """What to measure in the model of `store`, and for which part. None is the coder as a whole."""
    if not isinstance(coder, Crosscoder):
        by_site = {part.site: mean for part, mean in zip(fitted.writes, means, strict=True)}
        yield None, Replacement(by_site, coder, [part.site for part in fitted.reads])
        return

    # A crosscoder also reads later sites or another model, which a pass does not have yet.
    @torch.no_grad()
    def from_store(part: int, rows: np.ndarray) -> torch.Tensor:
        code = coder.encode_sparse(fitted.inputs[rows].to(coder.tied_bias.device))
        return coder.decode_sparse(code, part=part)

    for number, (part, mean) in enumerate(zip(fitted.writes, means, strict=True)):
        if part.store is store:
            yield number, Replacement({part.site: mean}, from_store=partial(from_store, number))


@contextmanager
def _loss_or_warning() -> Iterator[None]:
    try:
        with explain_out_of_memory("measuring the loss", "Skip it with --loss-tokens 0."):
            yield
    except InputError as error:
        warnings.warn(f"The model's loss was not measured. {error}", HooklineWarning, stacklevel=4)

"""How well an SAE stands in for the activations that it has not been trained on."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch

from hookline import models
from hookline._arguments import optional_whole_number, whole_number
from hookline._console import progress
from hookline._files import PathLike
from hookline.analysis.splicing import spliced_losses
from hookline.coders import SparseAutoencoder
from hookline.coders.applying import as_sae, fitting_column, placed
from hookline.defaults import EVALUATION_ROWS, LOSS_TOKENS
from hookline.errors import HooklineWarning, InputError
from hookline.parallel import choose_device
from hookline.store import Column, Rows, Store, as_store
from hookline.store.column import Indices
from hookline.store.reader import verify_before_use
from hookline.store.rows import as_rows

_LATENT_VALUES_AT_ONCE = 1 << 23


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`held_out` is False if the SAE was not trained on this store, or was trained on all of it.

    The losses are None unless the store holds the tokens of a causal language model.
    """

    fvu: float
    l0: float
    dead_fraction: float
    rows: int
    held_out: bool
    loss_clean: float | None = None
    loss_spliced: float | None = None
    loss_ablated: float | None = None
    loss_recovered: float | None = None
    loss_tokens: int = 0

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def in_words(result: Evaluation) -> list[tuple[str, str, str]]:
    """Each figure's name, value and meaning, for the terminal and for the report."""
    which = "held-out rows" if result.held_out else "rows (no held-out split applies)"
    figures = [
        ("FVU", f"{result.fvu:.3f}", f"of the variance is unexplained, on {result.rows:,} {which}"),
        ("L0", f"{result.l0:.1f}", "latents fire on a row"),
        ("Dead", f"{result.dead_fraction:.1%}", "of the latents fire on none"),
    ]
    if result.loss_recovered is not None:
        losses = (
            f"loss {result.loss_clean:.3f} clean, {result.loss_spliced:.3f} with the SAE, "
            f"{result.loss_ablated:.3f} ablated"
        )
        figures.append(("Loss recovered", f"{result.loss_recovered:.1%}", losses))
    return figures


def evaluate(
    sae: SparseAutoencoder | PathLike,
    store: Store | PathLike,
    site: str | None = None,
    *,
    subset: Rows | Indices | None = None,
    rows: int = EVALUATION_ROWS,
    loss_tokens: int = LOSS_TOKENS,
    batch_size: int | None = None,
    model: "models.LoadedModel | PathLike | None" = None,
    device: str | torch.device | None = None,
) -> Evaluation:
    """Measure `sae` on the documents that its training held out, or on `subset` of the rows.

    An SAE that was trained elsewhere is measured on the whole store. At most `rows` rows are used,
    evenly spread, and about `loss_tokens` tokens for the model's loss (0 skips it). `model`
    stands in for the one that the store names.
    """
    rows, batch_size = whole_number("rows", rows), optional_whole_number("batch_size", batch_size)
    loss_tokens = whole_number("loss_tokens", loss_tokens, least=0)
    check_model(model)
    store, sae = as_store(store), as_sae(sae)
    if device is not None:
        sae = placed(sae, choose_device(device))
    column = fitting_column(sae, store, site, positions=True)
    verify_before_use(store, [column.name])
    held_out = _held_out(sae, store) if subset is None else None
    chosen = held_out or as_rows(range(len(store)) if subset is None else subset, len(store))
    if not chosen:
        raise InputError("There are no rows to evaluate on. Choose a subset that has some.")
    count = min(rows, len(chosen))
    indices = chosen.take(np.arange(count) * len(chosen) // count)
    fvu, l0, dead_fraction = _reconstruction(sae, column, indices, batch_size)
    result = Evaluation(fvu, l0, dead_fraction, rows=count, held_out=bool(held_out))
    if not (loss_tokens and store.provenance.causal and "token" in store):
        return result
    try:
        model = model_of(store, model, device)
        losses = spliced_losses(model, sae, store, column.name, chosen, loss_tokens)
    except InputError as error:
        warnings.warn(f"The model's loss was not measured. {error}", HooklineWarning, stacklevel=2)
        return result
    return dataclasses.replace(result, **losses._asdict())


def check_model(model: object) -> None:
    if isinstance(model, torch.nn.Module):
        raise InputError("model must be a hub name, a folder, or what hookline.load_model returns.")


def model_of(
    store: Store, model: "models.LoadedModel | PathLike | None", device: str | torch.device | None
) -> "models.LoadedModel":
    """`model`, loaded; by default the one that the store names, at that revision."""
    if isinstance(model, models.LoadedModel):
        return model
    origin = store.provenance
    name, revision = (model, None) if model else (str(origin.model), origin.revision)
    return models.load_model(name, revision=revision, device=device)


def _held_out(sae: SparseAutoencoder, store: Store) -> Rows | None:
    origin = sae.provenance
    if not origin.trained_on(store.fingerprint):
        return None
    if not origin.holdout:
        warnings.warn(
            "This SAE was trained on every row of the store, so these figures flatter it. "
            "Train with a holdout above 0, or evaluate on another store.",
            HooklineWarning,
            stacklevel=3,
        )
        return None
    return store.split(origin.holdout, origin.seed or 0)[1]


@torch.no_grad()
def _reconstruction(
    sae: SparseAutoencoder, column: Column, indices: np.ndarray, batch_size: int | None
) -> tuple[float, float, float]:
    """FVU, L0 and dead fraction, from sums over all rows, so that batches leave no trace."""
    latent_values = column.shape[1:-1].numel() * sae.config.n_learned_features
    batch_size = batch_size or max(1, _LATENT_VALUES_AT_ONCE // latent_values)
    shape = sae.tied_bias.shape
    # Sums are taken about one of the rows, which keeps a large mean from cancelling the variance.
    origin = column[int(indices[0])].double().reshape(-1, *shape)[0]
    total, fired = torch.zeros_like(origin), torch.zeros((), dtype=torch.int64)
    squares, error, count = 0.0, 0.0, 0
    with progress("Evaluating rows", len(indices)) as advance:
        for start in range(0, len(indices), batch_size):
            rows = column.gather(indices[start : start + batch_size])
            x = rows.reshape(-1, *shape)
            latents, decoded = sae(x.to(sae.tied_bias.device))
            fired = fired + latents.count_nonzero(0).cpu()
            x = x.double()
            error += float((x - decoded.cpu()).square_().sum())
            total += (x - origin).sum(0)
            squares += float((x - origin).square_().sum())
            count += len(x)
            advance(len(rows))
    variance = squares - float(total.square().sum()) / count
    if not variance > 0:
        raise InputError(
            f"The {len(indices):,} row(s) of {column.name!r} to evaluate on do not vary, so FVU "
            "has no meaning. Collect more rows, or hold out more of them."
        )
    l0 = float(fired.sum()) / (count * shape[:-1].numel())
    return error / variance, l0, float((fired == 0).double().mean())

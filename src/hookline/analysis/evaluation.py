"""How well an SAE stands in for the activations that it has not been trained on."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np
import torch

from hookline import models
from hookline._arguments import optional_whole_number, whole_number
from hookline._console import say
from hookline._display import html_table, one_line
from hookline._files import PathLike
from hookline.analysis.losses import spliced_losses
from hookline.analysis.reconstruction import OUTLIER_FACTOR, measure_reconstruction
from hookline.analysis.splice import check_one_site
from hookline.coders import SparseAutoencoder
from hookline.coders.applying import as_sae, fitting_column, fitting_tensor, placed
from hookline.collection.comparing import has_other_weights, narrow_dtype
from hookline.defaults import EVALUATION_ROWS, LOSS_TOKENS
from hookline.errors import HooklineWarning, InputError
from hookline.parallel import explain_out_of_memory, training_device
from hookline.store import Column, Rows, Store, as_store
from hookline.store.column import Indices
from hookline.store.reader import has_text, verify_before_use
from hookline.store.rows import as_rows

# Outliers decide the FVU if it is this far from the typical one, as a share of the larger.
_DECIDING_SHARE = 0.1
_NEGLIGIBLE_FVU = 0.001


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """An SAE's figures on a store.

    The losses and `kl` are means over `loss_tokens` predictions, in nats. They are None unless the
    store holds the tokens of a causal language model.
    """

    fvu: float
    """The squared error over the rows' squared distance from their mean."""
    l0: float
    dead_fraction: float
    rows: int
    held_out: bool
    """False if the SAE was not trained on this store, or was trained on all of it."""
    loss_clean: float | None = None
    loss_spliced: float | None = None
    loss_ablated: float | None = None
    """With zeros in place of the rows."""
    loss_recovered: float | None = None
    """(ablated - spliced) / (ablated - clean)."""
    loss_tokens: int = 0
    kl: float | None = None
    """KL(clean || spliced) of the next token's distribution."""
    loss_mean_ablated: float | None = None
    """With the mean of the evaluated rows in place of each."""
    fvu_typical: float | None = None
    """The FVU of the rows under `outlier_norm`, from their own mean. None if they do not vary."""
    outlier_rows: int = 0
    """How many of `rows` are not under `outlier_norm`."""
    outlier_norm: float | None = None
    """Five times the rows' median norm."""

    @property
    def outliers_decide(self) -> bool:
        """Whether `fvu` says more about a few huge rows than about the others."""
        if self.fvu_typical is None or not self.outlier_rows:
            return False
        tolerance = max(_DECIDING_SHARE * max(self.fvu, self.fvu_typical), _NEGLIGIBLE_FVU)
        return abs(self.fvu - self.fvu_typical) > tolerance

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        return one_line(
            "Evaluation",
            fvu=self.fvu,
            fvu_typical=self.fvu_typical if self.outliers_decide else None,
            l0=self.l0,
            dead_fraction=self.dead_fraction,
            loss_recovered=self.loss_recovered,
            kl=self.kl,
            rows=self.rows,
            held_out=self.held_out,
        )

    def _repr_html_(self) -> str:
        return html_table("Evaluation", in_words(self))


def in_words(result: Evaluation) -> list[tuple[str, str, str]]:
    """Each figure's name, value and meaning, for the terminal and for the report."""
    which = "held-out rows" if result.held_out else "rows (no held-out split applies)"
    figures = [
        ("FVU", f"{result.fvu:.3f}", f"of the variance is unexplained, on {result.rows:,} {which}")
    ]
    if result.outliers_decide:
        typical = f"on {result.rows - result.outlier_rows:,} of {result.rows:,} {which}"
        figures = [
            (
                "Typical FVU",
                f"{result.fvu_typical:.3f}",
                f"of the variance is unexplained, {typical}",
            ),
            ("FVU", f"{result.fvu:.3f}", f"with the {result.outlier_rows:,} huge row(s) included"),
        ]
    figures += [
        ("L0", f"{result.l0:.1f}", "latents fire on a row"),
        ("Dead", f"{result.dead_fraction:.1%}", "of the latents fire on none"),
    ]
    if result.loss_recovered is not None:
        losses = (
            f"loss {result.loss_clean:.3f} clean, {result.loss_spliced:.3f} with the SAE, "
            f"{result.loss_ablated:.3f} with zeros"
        )
        if result.loss_mean_ablated is not None:
            losses += f", {result.loss_mean_ablated:.3f} with the mean"
        figures.append(("Loss recovered", f"{result.loss_recovered:.1%}", losses))
    if result.kl is not None:
        figures.append(("KL", f"{result.kl:.3f}", "nats from the clean predictions to the SAE's"))
    return figures


def outlier_warning(result: Evaluation) -> str | None:
    """What to tell the user, if a few huge rows decide the FVU."""
    if not result.outliers_decide:
        return None
    limit = f"{result.outlier_norm:.4g}"
    return (
        f"Huge rows decide the FVU: {result.outlier_rows:,} of the {result.rows:,} have at least "
        f"{OUTLIER_FACTOR} times the median norm, as attention sinks do. It is "
        f"{result.fvu_typical:.3f} without them (fvu_typical) and {result.fvu:.3f} with them. To "
        f"drop them, run or collect into a new folder with --max-norm {limit} (max_norm={limit})."
    )


def evaluate(
    sae: SparseAutoencoder | PathLike,
    store: Store | PathLike | torch.Tensor | np.ndarray,
    site: str | None = None,
    *,
    subset: Rows | Indices | None = None,
    rows: int = EVALUATION_ROWS,
    loss_tokens: int = LOSS_TOKENS,
    batch_size: int | None = None,
    model: "models.AnyModel | None" = None,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
) -> Evaluation:
    """Measure `sae` on the documents that its training held out, or on `subset` of the rows.

    An SAE that was trained elsewhere is measured on the whole store, as it is on a tensor or an
    array. At most `rows` rows are used, evenly spread, and about `loss_tokens` tokens for the
    model's loss (0 skips it). `model`, in any form that `collect_from` takes, stands in for the
    one that the store names. It warns if a few huge rows decide the FVU.
    """
    rows, batch_size = whole_number("rows", rows), optional_whole_number("batch_size", batch_size)
    loss_tokens = whole_number("loss_tokens", loss_tokens, least=0)
    sae = as_sae(sae)
    # The sums need float64, as training does. On a Mac, only the model runs on the GPU.
    sae = placed(sae, training_device(sae.tied_bias.device if device is None else device))
    if isinstance(store, torch.Tensor | np.ndarray):
        column: Column | torch.Tensor = fitting_tensor(sae, store)
        held_out = None
    else:
        store = as_store(store)
        column = fitting_column(sae, store, site, positions=True)
        site = column.name
        model = checked_model(model, tokenizer, site)
        verify_before_use(store, [site])
        held_out = _held_out(sae, store) if subset is None else None
    chosen = held_out or as_rows(range(len(store)) if subset is None else subset, len(store))
    if not chosen:
        raise InputError("There are no rows to evaluate on. Choose a subset that has some.")
    count = min(rows, len(chosen))
    indices = chosen.take(np.arange(count) * len(chosen) // count)
    with explain_out_of_memory("evaluating", "Lower batch_size (--batch-size)."):
        figures, mean = measure_reconstruction(sae, column, indices, batch_size)
    result = Evaluation(rows=count, held_out=bool(held_out), **figures._asdict())
    if warning := outlier_warning(result):
        warnings.warn(warning, HooklineWarning, stacklevel=2)
    if not loss_tokens:
        return result
    try:
        if not isinstance(store, Store) or not _has_losses(store, model is not None):
            return result
        assert site is not None
        with explain_out_of_memory("measuring the loss", "Skip it with --loss-tokens 0."):
            loaded = model_of(store, model, device, tokenizer)
            losses = spliced_losses(loaded, sae, store, site, chosen, loss_tokens, mean)
    except InputError as error:
        warnings.warn(f"The model's loss was not measured. {error}", HooklineWarning, stacklevel=2)
        return result
    return dataclasses.replace(result, **losses._asdict())


def _has_losses(store: Store, has_model: bool) -> bool:
    """Whether the store's rows can be put back into a causal language model."""
    origin, has_tokens = store.provenance, "token" in store and has_text(store)
    if origin.kind is not None:
        if has_tokens and not origin.causal:
            say("There is no loss to measure: that needs a causal language model with its head.")
        return origin.causal and has_tokens
    if has_model and not has_tokens:
        raise InputError(
            "The store does not say which token each row is. Collect from token ids with "
            'rows="tokens", or with collect_from.'
        )
    if has_tokens and not has_model:
        say("For the model's loss, pass model=: the store does not say how to load it.")
    return has_tokens and has_model


def checked_model(
    model: "models.AnyModel | None", tokenizer: Any, site: str
) -> "models.AnyModel | None":
    """Refuse at once a module that is not the store's, which would only show after a long wait."""
    if isinstance(model, torch.nn.Module):
        model = models.as_loaded(model, tokenizer=tokenizer)
        check_one_site(model.module, site)
    return model


def model_of(
    store: Store,
    model: "models.AnyModel | None",
    device: str | torch.device | None,
    tokenizer: Any = None,
) -> "models.LoadedModel":
    """`model`, loaded; by default the one that the store names, as it was loaded then."""
    origin = store.provenance
    if model is not None and not isinstance(model, str | os.PathLike):
        return models.as_loaded(model, tokenizer=tokenizer)
    if model is None and origin.revision is None:
        raise InputError(
            f"The store was collected from a {origin.model} in memory, which cannot be loaded "
            "again. Pass it as model=, with its tokenizer=."
        )
    # A module in memory may have been loaded in a dtype that rounded its weights.
    for dtype in (origin.options.get("model_dtype"), *narrow_dtype(origin)):
        loaded = models.load_model(
            model or str(origin.model),
            revision=None if model else origin.revision,
            device=device,
            dtype=dtype,
            tokenizer=tokenizer,
            tower=origin.options.get("tower"),
        )
        if model is not None or not has_other_weights(loaded.module, origin):
            return loaded
        del loaded
    raise InputError(
        f"The store was collected from a {origin.model} that differs from its files, such as "
        "one that was trained or adapted in memory. Pass it as model=."
    )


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

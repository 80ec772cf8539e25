"""How closely a coder reconstructs stored rows: all of them, and the typical ones alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookline._console import progress
from hookline.coders import SparseAutoencoder
from hookline.errors import InputError
from hookline.store import Column

OUTLIER_FACTOR = 5
"""A row is typical if its norm is under this many times the median norm."""
_NUMBERS_AT_ONCE = 1 << 22


class Reconstruction(NamedTuple):
    """`Evaluation` describes each figure."""

    fvu: float
    l0: float
    dead_fraction: float
    fvu_typical: float | None
    outlier_rows: int
    outlier_norm: float | None


@torch.no_grad()
def measure_reconstruction(
    sae: SparseAutoencoder, column: Column | Tensor, indices: np.ndarray, batch_size: int | None
) -> tuple[Reconstruction, Tensor]:
    """The figures of the column's rows `indices`, and the mean of those rows.

    Sums over all rows are kept on the SAE's device and divided at the end, so the batch size has
    no effect and no batch is copied back.
    """
    device, shape, config = sae.tied_bias.device, sae.tied_bias.shape, sae.config
    size = batch_size or _batch_size(sae, column)

    def batches() -> Iterator[Tensor]:
        """(rows, inputs in a row, *shape). A row holds several if it is a whole sequence."""
        for start in range(0, len(indices), size):
            rows = column[indices[start : start + size]]
            yield rows.to(device).double().reshape(len(rows), -1, *shape)

    norms = torch.cat([x.flatten(1).norm(dim=1) for x in batches()]).cpu().numpy()
    # With a median of zero no row is under the limit, and none stands out from the rest either.
    limit = OUTLIER_FACTOR * float(np.median(norms)) or None
    outliers = norms >= (limit or np.inf)
    # Rows are measured from a typical one, since a large mean would cancel the variance's digits.
    middle = column[int(indices[np.argsort(norms)[(len(norms) - 1) // 2]])].double()
    origin = middle.reshape(-1, *shape)[0].to(device)

    # Each of these sums has two entries: over all rows, and over the typical ones.
    members = torch.from_numpy(np.stack([np.ones_like(outliers), ~outliers])).to(device).double()
    errors, squares = origin.new_zeros(2), origin.new_zeros(2)
    totals = origin.new_zeros(2, shape.numel())
    latents, components = config.n_learned_features, shape[:-1].numel()
    fired = torch.zeros(components, latents, dtype=torch.int64, device=device)
    with progress("Evaluating rows", len(indices)) as advance:
        for x, member in zip(batches(), members.split(size, 1), strict=True):
            code = sae.encode_sparse(x)
            errors += member @ (x - sae.decode_sparse(code, like=x)).square_().flatten(1).sum(1)
            centred = (x - origin).flatten(2)
            totals += member @ centred.sum(1)
            squares += member @ centred.square_().sum((1, 2))
            used = (code.values != 0).long()
            fired.scatter_add_(1, *(_by_component(one, components) for one in (code.indices, used)))
            advance(len(x))

    counts = members.sum(1) * (middle.numel() // shape.numel())
    variance, typical_variance = (squares - totals.square().sum(1) / counts).tolist()
    error, typical_error = errors.tolist()
    if not np.isfinite(norms).all():
        raise InputError("The rows to evaluate on hold NaN or infinity. Leave those rows out.")
    if not np.isfinite(error) and sae.tied_bias.dtype == torch.float16:
        raise InputError(
            "These rows, or their latents, overflow this SAE's float16. Evaluate sae.float(), or "
            "a copy from `hookline convert --dtype fp32`."
        )
    if not variance > 0:
        raise InputError(
            f"The {len(indices):,} row(s) to evaluate on do not vary, so FVU "
            "has no meaning. Collect more rows, or hold out more of them."
        )
    figures = Reconstruction(
        fvu=error / variance,
        l0=int(fired.sum()) / (int(counts[0]) * components),
        dead_fraction=int((fired == 0).sum()) / fired.numel(),
        fvu_typical=typical_error / typical_variance if limit and typical_variance > 0 else None,
        outlier_rows=int(outliers.sum()),
        outlier_norm=limit,
    )
    return figures, (origin + (totals[0] / counts[0]).view(shape)).float()


def _batch_size(sae: SparseAutoencoder, column: Column | Tensor) -> int:
    """Only TopK bounds a code's slots. Under a threshold, one huge row can fire most latents."""
    config = sae.config
    slots = (config.architecture == "topk" and config.k) or config.n_learned_features
    numbers = column.shape[1:-1].numel() * max(slots, config.n_input_features)
    return max(1, _NUMBERS_AT_ONCE // numbers)


def _by_component(slots: Tensor, components: int) -> Tensor:
    """(rows, inputs, [components,] slots) as (components, everything else)."""
    return (slots.movedim(2, 0) if slots.ndim == 4 else slots).reshape(components, -1)

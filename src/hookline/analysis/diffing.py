"""Which of a crosscoder's latents belong to one of two models, and which they share.

The relative norm and latent scaling are those of Minder et al. 2025 (arXiv 2504.02922).
"""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookline._arguments import optional_whole_number, whole_number
from hookline._console import progress
from hookline._display import html_table, one_line
from hookline._files import PathLike
from hookline.analysis.together import check_same_pass
from hookline.coders import Crosscoder
from hookline.coders.applying import as_coder, placed
from hookline.coders.fitting import Fitted, fit, verify_parts
from hookline.coders.held_out import choose_rows
from hookline.defaults import EVALUATION_ROWS
from hookline.errors import HooklineWarning, InputError
from hookline.kernels import Code, Kernels, kernels_for
from hookline.parallel import (
    Communicator,
    batches_of,
    divided,
    explain_out_of_memory,
    given_or_alone,
    training_device,
)
from hookline.store import Rows
from hookline.store.column import Indices
from hookline.store.trees import digest

KINDS = {
    "first": "belong to the first site alone",
    "second": "belong to the second site alone",
    "shared": "are about as strong in both",
    "unclear": "lean to one site, but not enough or not truly",
    "dead": "fire on none of the compared rows",
}
_ONLY_BELOW, _ONLY_ABOVE = 0.1, 0.9
_SHARED_FROM, _SHARED_TO = 0.4, 0.6
_RECONSTRUCTION_LIMIT, _ERROR_LIMIT = 0.5, 0.2
# A latent whose two norms differ by this factor has a relative norm of 0.4 or 0.6.
_MISLEADING_SPREADS = 1.25
_NUMBERS_AT_ONCE = 1 << 22
_ROWS_FOR_ORIGIN = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare_models` found. Each tensor has an entry for every latent.

    A ratio is NaN where it is not defined, as for a latent that never fired.
    """

    relative_norm: Tensor
    """From 0 if the latent writes only the first site to 1 if only the second."""
    reconstruction_ratio: Tensor
    """Near 1 if other latents write its direction into the other site when it fires."""
    error_ratio: Tensor
    """Near 1 if the other site has its direction when it fires, and nothing writes that."""
    density: Tensor
    """The share of the rows on which it fires."""
    kinds: list[str]
    """Each is "first", "second", "shared", "unclear" or "dead"."""
    rows: int
    held_out: bool

    @property
    def counts(self) -> dict[str, int]:
        """How many latents there are of each kind."""
        return {kind: self.kinds.count(kind) for kind in KINDS}

    def __repr__(self) -> str:
        return one_line("Comparison", **self.counts, rows=self.rows, held_out=self.held_out)

    def _repr_html_(self) -> str:
        lines = [(kind, f"{count:,}", KINDS[kind]) for kind, count in self.counts.items()]
        return html_table(f"Comparison on {self.rows:,} rows", lines)


def compare_models(
    crosscoder: Crosscoder | PathLike,
    stores: Any,
    *,
    subset: Rows | Indices | None = None,
    rows: int = EVALUATION_ROWS,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    comm: Communicator | None = None,
) -> Comparison:
    """Tell the latents that only one of a crosscoder's two sites has from those that both have.

    `stores` are the crosscoder's stores in the order of training, or a (store, site) pair or a
    tensor for each site. At most `rows` rows are used, evenly spread over `subset`, or else over
    those that training held out, or else over all. `comm` is as for `evaluate`.
    """
    comm = given_or_alone(comm)
    with comm.agree(patient=True):
        rows = whole_number("rows", rows)
        batch_size = optional_whole_number("batch_size", batch_size)
        coder = as_coder(crosscoder)
        if not isinstance(coder, Crosscoder):
            raise InputError(
                f"Comparing two models takes a crosscoder, but got a {type(coder).__name__}. Train "
                "one on their stores with train_crosscoder."
            )
        relative = coder.relative_norms.cpu()
        device = training_device(coder.tied_bias.device if device is None else device)
        coder = placed(coder, device, torch.float32)
        fitted = fit(coder, stores)
        verify_parts(fitted.reads)
        _, indices, held_out = choose_rows([coder], fitted, rows, "compare", subset)
    chosen = digest(torch.from_numpy(indices))
    check_same_pass(comm, coder, fitted.reads, subset=chosen, batch_size=batch_size)

    with explain_out_of_memory("comparing the models", "Lower batch_size."):
        batches = batches_of(len(indices), batch_size or _batch_size(coder, fitted))
        found = _measure(coder, fitted, [indices[one] for one in batches], relative > 0.5, comm)
    _warn_of_what_misleads(coder, found.spreads)
    ratios = (found.other / found.own).masked_fill_(found.own == 0, torch.nan).float()
    # A latent that does not even help its own site cannot be said to belong to it.
    helps = (found.own > 0).all(0)
    passes = helps & (ratios[0] < _RECONSTRUCTION_LIMIT) & (ratios[1] < _ERROR_LIMIT)
    tests = {
        "dead": found.density == 0,
        "first": passes & (relative < _ONLY_BELOW),
        "second": passes & (relative > _ONLY_ABOVE),
        "shared": (relative >= _SHARED_FROM) & (relative <= _SHARED_TO),
    }
    kinds = np.select([test.numpy() for test in tests.values()], list(tests), "unclear").tolist()
    return Comparison(relative, ratios[0], ratios[1], found.density, kinds, len(indices), held_out)


def _batch_size(coder: Crosscoder, fitted: Fitted) -> int:
    config = coder.config
    # Only TopK bounds a code's slots. Under a threshold, one huge row can fire most latents.
    slots = (config.architecture == "topk" and config.k) or config.n_learned_features
    numbers = fitted.inputs.shape[1:-1].numel() * max(slots, config.n_input_features)
    return max(1, _NUMBERS_AT_ONCE // numbers)


class _Measured(NamedTuple):
    own: Tensor
    """(2, L): n times the covariance of a latent with its direction's product with the
    reconstruction, and with the error, in the site that it leans to."""
    other: Tensor
    """The same in the other site."""
    density: Tensor
    """The share of the inputs on which each latent fires."""
    spreads: list[float]
    """Each site's root mean square distance from its mean."""


@torch.no_grad()
def _measure(
    coder: Crosscoder, fitted: Fitted, batches: list[np.ndarray], second: Tensor, comm: Communicator
) -> _Measured:
    """One pass of latent scaling. `second` marks the latents that lean to the second site.

    Each regression has an intercept, so that neither a site's mean nor its bias counts as a
    latent's doing. The ratio of two slopes is then that of two covariances.
    """
    device, n_latents = coder.tied_bias.device, coder.config.n_learned_features
    kernels, second = kernels_for(device), second.to(device)
    decoder = coder.directions.contiguous()
    halves = coder.split(decoder)
    comparable = halves[0].shape == halves[1].shape
    leaning = torch.where(second[:, None], halves[1], halves[0]) if comparable else None

    def encoded(numbers: np.ndarray) -> tuple[Code, Tensor]:
        """The rows' code, and the two targets: their reconstruction and its error."""
        rows = fitted.inputs[numbers]
        if not rows.isfinite().all():
            raise InputError("The rows to compare on hold NaN or infinity. Leave those out.")
        x = rows.to(coder.tied_bias).flatten(0, -2)
        code = coder.encode_sparse(x)
        decoded = kernels.decode(code, decoder)
        return code, torch.stack([decoded, x - coder.tied_bias - decoded])

    # Sums are taken from near the mean, since a large one would cancel a covariance's digits.
    first = [batches[0][:_ROWS_FOR_ORIGIN]]
    [origin] = divided(comm, first, lambda numbers: encoded(numbers)[1].mean(1, keepdim=True))
    origin = origin.to(device)

    def sums_of(numbers: np.ndarray) -> Tensor:
        code, targets = encoded(numbers)
        targets -= origin
        powers = (code.values != 0, code.values, code.values.double().square())
        parts = [
            targets.sum(1, dtype=torch.float64),
            targets.sum(0).square_().sum(0, dtype=torch.float64),
            *(_by_latent(code, power) for power in powers),
        ]
        if leaning is not None:
            parts.append(_products(kernels, code, coder.split(targets), leaning))
        return torch.cat([part.flatten() for part in parts])

    width, rows = decoder.shape[1], sum(map(len, batches))
    sizes = [2 * width, width, n_latents, n_latents, n_latents, 4 * n_latents]
    added = decoder.new_zeros(sum(sizes), dtype=torch.float64)
    with progress("Comparing the models", rows) as advance:
        for numbers, found in zip(batches, divided(comm, batches, sums_of), strict=True):
            added[: len(found)] += found.to(device)  # Without `leaning`, the products stay zero.
            advance(len(numbers))
    target_sums, row_squares, fired, sums, squares, products = added.split(sizes)
    products = products.view(2, 2, n_latents)  # (target, site, latent)

    count = rows * fitted.inputs.shape[1:-1].numel()
    means = target_sums.view(2, width) / count
    variances = coder.split(row_squares / count - means.sum(0).square())
    spreads = [float(variance.sum().clamp(min=0).sqrt()) for variance in variances]
    if leaning is not None:
        variation = squares - sums.square() / count
        for site, (mean, half) in enumerate(zip(coder.split(means), halves, strict=True)):
            products[:, site] -= sums * (mean.float() @ leaning.T)
            # The error is taken as it would be without this latent.
            products[1, site] += variation * torch.einsum("ld,ld->l", half, leaning)
    own = torch.where(second, products[:, 1], products[:, 0])
    other = torch.where(second, products[:, 0], products[:, 1])
    return _Measured(own.cpu(), other.cpu(), (fired / count).float().cpu(), spreads)


def _products(kernels: Kernels, code: Code, sites: tuple[Tensor, ...], leaning: Tensor) -> Tensor:
    """(targets, sites, L): the sum over rows of activation * (target · the latent's direction)."""
    found = [
        [
            _by_latent(code, code.values * kernels.slopes(code, target.contiguous(), leaning))
            for target in targets
        ]
        for targets in sites
    ]
    return torch.stack([torch.stack(by_target) for by_target in found], 1)


def _by_latent(code: Code, values: Tensor) -> Tensor:
    """For each latent, the sum of `values` (rows, slots) over its slots."""
    totals = values.new_zeros(code.n_latents, dtype=torch.float64)
    return totals.index_add_(0, code.indices.flatten(), values.flatten().double())


def _warn_of_what_misleads(coder: Crosscoder, spreads: list[float]) -> None:
    first, second = coder.config.widths
    if first != second:
        warnings.warn(
            f"The sites are {first:,} and {second:,} wide, so a direction of one cannot be looked "
            "for in the other. The scaling ratios are NaN, and no latent is called one site's own.",
            HooklineWarning,
            stacklevel=3,
        )
    if max(spreads) > _MISLEADING_SPREADS * min(spreads):
        larger = "first" if spreads[0] > spreads[1] else "second"
        warnings.warn(
            f"The two sites' rows lie {spreads[0]:.3g} and {spreads[1]:.3g} from their means, so "
            f"even a shared latent's relative norm leans to the {larger}, and it may be called "
            "unclear. Scale the rows alike before training, or compare sites of like size.",
            HooklineWarning,
            stacklevel=3,
        )

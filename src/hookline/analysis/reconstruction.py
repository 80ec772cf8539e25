"""How closely a coder predicts stored rows: all of them, and the typical ones alone."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookline._console import progress
from hookline.coders import Coder
from hookline.coders.fitting import Fitted, Part
from hookline.errors import InputError
from hookline.kernels import Code
from hookline.parallel import Communicator, batches_of, divided
from hookline.store.aligned import joined

OUTLIER_FACTOR = 5
"""A row is typical if its norm is under this many times the median norm."""
_NUMBERS_AT_ONCE = 1 << 22
# A batch's predictions for all the layers of a set are held together, in float64.
_PREDICTIONS_AT_ONCE = 1 << 25


class Reconstruction(NamedTuple):
    """`Evaluation` describes each figure."""

    fvu: float
    l0: float
    dead_fraction: float
    fvu_typical: float | None
    outlier_rows: int
    outlier_norm: float | None


class Measured(NamedTuple):
    whole: Reconstruction
    sites: list[Reconstruction]
    """For each site that is written. In a set, with the latents of that layer."""
    means: list[Tensor]
    """Of each site's rows."""


@torch.no_grad()
def measure_reconstruction(
    blocks: Sequence[Coder],
    fitted: Fitted,
    indices: np.ndarray,
    batch_size: int | None,
    comm: Communicator,
) -> Measured:
    """The figures of the rows `indices`. For a set, `fitted` has a read and a write for each layer.

    Each batch gives sums, which are added in order and divided at the end. So the batch size
    changes only the rounding, and the number of ranks nothing.
    """
    batches = batches_of(len(indices), batch_size or _batch_size(blocks, fitted))
    bias = blocks[0].tied_bias
    sites = [_SiteSums(part, indices, batches, bias, comm) for part in fitted.writes]
    firing = [_Firing(block) for block in blocks]
    finite = torch.ones((), dtype=torch.int64, device=bias.device)
    reads_its_targets = fitted.reads is fitted.writes

    def sums_of(batch: slice) -> Tensor:
        predicted: dict[int, Tensor] = {}
        for layer, block in enumerate(blocks):
            own = fitted.reads[layer : layer + len(block.config.input_widths)]
            inputs = [_rows(part, indices[batch], bias) for part in own]
            x = joined(inputs)
            if not reads_its_targets:
                finite.mul_(x.isfinite().all())
            firing[layer].add(code := block.encode_sparse(x))
            for part in range(len(block.config.output_widths)):
                decoded = block.decode_sparse(code, like=x, part=part).double()
                if predicted.setdefault(layer + part, decoded) is not decoded:
                    predicted[layer + part] += decoded
        by_site = []
        for number, (site, target) in enumerate(zip(sites, fitted.writes, strict=True)):
            y = inputs[number] if reads_its_targets else _rows(target, indices[batch], bias)
            by_site.append(site.of_batch(y, predicted.pop(number), batch))
        return torch.cat(by_site, 1)

    widths = [site.sums.shape[1] for site in sites]
    with progress("Evaluating rows", len(indices)) as advance:
        for batch, sums in zip(batches, divided(comm, batches, sums_of), strict=True):
            for site, its_sums in zip(sites, sums.to(bias.device).split(widths, 1), strict=True):
                site.sums += its_sums
            advance(batch.stop - batch.start)
    for one in firing:
        one.combine(comm)
    comm.all_reduce(finite, "min")

    if not (finite and all(site.finite for site in sites)):
        raise InputError("The rows to evaluate on hold NaN or infinity. Leave those rows out.")
    if bias.dtype == torch.float16 and not all(site.errors.isfinite().all() for site in sites):
        raise InputError(
            f"These rows, or their latents, overflow this {blocks[0].config.kind}'s float16. "
            "Evaluate its .float(), or a copy from `hookline convert --dtype fp32`."
        )
    # A crosscoder's sites share its one code.
    codes = firing if len(blocks) > 1 else firing * len(sites)
    figures = [site.figures(own) for site, own in zip(sites, codes, strict=True)]
    typical = [one.fvu_typical for one in figures if one.fvu_typical is not None]
    whole = Reconstruction(
        fvu=fmean(one.fvu for one in figures),
        l0=sum(one.l0 for one in firing),
        dead_fraction=sum(one.dead for one in firing) / sum(one.counts.numel() for one in firing),
        fvu_typical=fmean(typical) if len(typical) == len(figures) else None,
        outlier_rows=int(np.any([site.outliers for site in sites], 0).sum()),
        outlier_norm=sites[0].limit if len(sites) == 1 else None,
    )
    return Measured(whole, figures, [site.mean() for site in sites])


class _Firing:
    """How often each latent of one block has fired."""

    def __init__(self, block: Coder) -> None:
        shape = (block.config.n_components or 1, block.config.n_learned_features)
        self.counts = torch.zeros(shape, dtype=torch.int64, device=block.tied_bias.device)
        self._codes = 0

    def add(self, code: Code) -> None:
        used = (code.values != 0).long()
        self.counts.scatter_add_(1, self._by_component(code.indices), self._by_component(used))
        self._codes += used.shape[:-1].numel()

    def combine(self, comm: Communicator) -> None:
        """Add the other ranks' counts."""
        comm.all_reduce(self.counts)
        self._codes = int(comm.all_reduce(torch.tensor(self._codes)))

    @property
    def l0(self) -> float:
        return int(self.counts.sum()) / self._codes

    @property
    def dead(self) -> int:
        return int((self.counts == 0).sum())

    def _by_component(self, slots: Tensor) -> Tensor:
        """(rows, inputs, [components,] slots) as (components, everything else)."""
        return (slots.movedim(2, 0) if slots.ndim == 4 else slots).reshape(len(self.counts), -1)


class _SiteSums:
    """The sums behind one site's FVU. `sums` has a line for all rows, and one for the typical ones.

    A line holds the squared error, the squared distance from an origin, and then the sum of the
    rows' differences from that origin.
    """

    def __init__(
        self,
        part: Part,
        indices: np.ndarray,
        batches: list[slice],
        bias: Tensor,
        comm: Communicator,
    ) -> None:
        def norms_of(batch: slice) -> Tensor:
            return _rows(part, indices[batch], bias).flatten(1).norm(dim=1)

        self._site = part.site
        norms = torch.cat(list(divided(comm, batches, norms_of))).cpu().numpy()
        self.finite = bool(np.isfinite(norms).all())
        # With a median of zero no row is under the limit, and none stands out from the rest either.
        self.limit = OUTLIER_FACTOR * float(np.median(norms)) or None
        self.outliers = norms >= (self.limit or np.inf)
        # Rows are measured from a typical one: a large mean would cancel the variance's digits.
        with comm.agree(patient=True):
            median = np.argsort(norms, kind="stable")[[(len(norms) - 1) // 2]]
            middle = _rows(part, indices[median], bias)
        self._origin = middle[0, 0]
        members = np.stack([np.ones_like(self.outliers), ~self.outliers])
        self._members = torch.from_numpy(members).to(bias.device)
        self._counts = self._members.sum(1) * middle.shape[1]
        self.sums = middle.new_zeros(2, 2 + self._origin.numel())

    @property
    def errors(self) -> Tensor:
        return self.sums[:, 0]

    def of_batch(self, y: Tensor, predicted: Tensor, batch: slice) -> Tensor:
        """What one batch adds to `sums`. `predicted` is overwritten."""
        member = self._members[:, batch].double()
        errors = member @ predicted.sub_(y).square_().flatten(1).sum(1)
        centred = (y - self._origin).flatten(2)
        totals = member @ centred.sum(1)
        return torch.column_stack([errors, member @ centred.square_().sum((1, 2)), totals])

    def mean(self) -> Tensor:
        return (self._origin + (self.sums[0, 2:] / self._counts[0]).view_as(self._origin)).float()

    def figures(self, firing: _Firing) -> Reconstruction:
        squares, totals = self.sums[:, 1], self.sums[:, 2:]
        variance, typical = (squares - totals.square().sum(1) / self._counts).tolist()
        error, typical_error = self.errors.tolist()
        if not variance > 0:
            raise InputError(
                f"The {len(self.outliers):,} row(s) to evaluate on do not vary at {self._site!r}, "
                "so FVU has no meaning. Collect more rows, or hold out more of them."
            )
        return Reconstruction(
            fvu=error / variance,
            l0=firing.l0,
            dead_fraction=firing.dead / firing.counts.numel(),
            fvu_typical=typical_error / typical if self.limit and typical > 0 else None,
            outlier_rows=int(self.outliers.sum()),
            outlier_norm=self.limit,
        )


def _rows(part: Part, indices: np.ndarray, bias: Tensor) -> Tensor:
    """(rows, inputs in a row, [components,] width). A whole sequence's row holds several inputs."""
    rows = part.rows[indices].to(bias.device).double()
    return rows.reshape(len(rows), -1, *bias.shape[:-1], rows.shape[-1])


def _batch_size(blocks: Sequence[Coder], fitted: Fitted) -> int:
    """Only TopK bounds a code's slots. Under a threshold, one huge row can fire most latents."""
    widest = 0
    for config in (block.config for block in blocks):
        slots = (config.architecture == "topk" and config.k) or config.n_learned_features
        widest = max(widest, slots, config.n_input_features, *config.output_widths)
    size = min(_NUMBERS_AT_ONCE // widest, _PREDICTIONS_AT_ONCE // fitted.targets.shape[-1])
    return max(1, size // fitted.inputs.shape[1:-1].numel())

"""`splice`: the one way in which a coder enters a model's forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from hookline.analysis.positions import Positions, marks
from hookline.coders import Coder
from hookline.coders.normalising import row_units
from hookline.errors import InputError
from hookline.hooks import edit
from hookline.hooks.modes import evaluating
from hookline.hooks.sites import Site, find_sites
from hookline.kernels import Code


class Splice:
    """A coder's view of one pass, at the n positions that it may change.

    `inputs` (n, ..., input width) is what it reads, and `outputs` (n, ..., output width) is what
    the model computed at the site that it writes. For an SAE these are the same rows. Both are
    at least float32. `where` marks the positions. The rest is computed when it is first used.
    """

    def __init__(self, coder: Coder | None, inputs: Tensor, outputs: Tensor, where: Tensor) -> None:
        self._coder, self.where = coder, where
        self.inputs, self.outputs = _widened(inputs), _widened(outputs)

    @cached_property
    def code(self) -> Code:
        assert self._coder is not None
        return self._coder.encode_sparse(self.inputs.to(self._coder.directions.device))

    @cached_property
    def reconstruction(self) -> Tensor:
        assert self._coder is not None
        return self._coder.decode_sparse(self.code, like=self.inputs).to(self.outputs)

    @property
    def error(self) -> Tensor:
        """The error term: what the reconstruction misses of the outputs."""
        return self.outputs - self.reconstruction

    def activations(self, latents: Sequence[int]) -> Tensor:
        """(n, len(latents)): the values of these latents in the code."""
        indices, values = self.code.indices, self.code.values
        wanted, order = indices.new_tensor(latents).unique(return_inverse=True)
        # Each wanted latent gets a column, and all the others share one that is then dropped.
        columns = indices.new_full((self.code.n_latents,), len(wanted))
        columns[wanted] = torch.arange(len(wanted), device=indices.device)
        found = values.new_zeros(*values.shape[:-1], len(wanted) + 1)
        return found.scatter_add(-1, columns[indices], values)[..., order].to(self.outputs)

    def shifted(self, latents: Sequence[int], amounts: Tensor, *, error_term: bool) -> Tensor:
        """The site's rows once `latents` have each risen by `amounts` (n, len(latents))."""
        assert self._coder is not None
        # The outputs are the reconstruction plus the error term, without the rounding of that sum.
        start = self.outputs if error_term else self.reconstruction
        _, scale = row_units(self.inputs, self._coder.config.normalise)
        return start + scale * (amounts @ self._coder.directions[list(latents)].to(start))


@contextmanager
def splice(
    model: nn.Module,
    coder: Coder | None,
    rewrite: Callable[[Splice], Tensor],
    positions: Positions,
    *,
    reads: str,
    writes: str | None = None,
) -> Iterator[None]:
    """Within the block, each pass of `model` goes on from `rewrite(splice)` at the site `writes`.

    The coder's input is the site `reads`, which is also the default for `writes`. Only `positions`
    are rewritten, and all others pass through untouched. A rewrite that uses no code needs no
    coder.
    """
    writes = writes or reads
    source, written = check_one_site(model, reads), check_one_site(model, writes)
    unused: list[Tensor] = []  # The value at `reads`, until the pass arrives at `writes`.

    def read(x: Tensor) -> Tensor:
        unused[:] = [x.clone()]  # The model may write into `x` before then.
        return x

    def write(y: Tensor) -> Tensor:
        if reads != writes and not unused:
            raise InputError(
                f"The site {writes!r} ran before {reads!r}, which the coder reads. "
                "Write to a site that comes later in the pass."
            )
        where = marks(positions, written, y)
        outputs = inputs = y[where]
        if unused:
            x = unused.pop()
            inputs = x[marks(positions, source, x)]
        if coder is not None:
            _check_widths(coder, inputs, outputs)
        rows = rewrite(Splice(coder, inputs, outputs, where)).to(y)
        if not rows.isfinite().all() and outputs.isfinite().all():
            raise InputError(
                f"The new activations at {writes!r} overflow {y.dtype}. Steer by smaller amounts, "
                "or run the model in float32."
            )
        return y.index_put((where,), rows)

    with ExitStack() as stack:
        if coder is not None:
            # In training mode BatchTopK would let one position's latents depend on the others.
            stack.enter_context(evaluating(coder))
        stack.enter_context(positions.watch())
        stack.enter_context(edit(model, {reads: read} | {writes: write}))
        yield


def check_one_site(model: nn.Module, site: str) -> Site:
    if len(found := find_sites(model, site)) > 1:
        raise InputError(f"{site!r} matches {len(found)} sites. Take each in a block of its own.")
    return found[0]


def _check_widths(coder: Coder, inputs: Tensor, outputs: Tensor) -> None:
    for verb, width, rows in (
        ("takes", coder.encoder.weight.shape[-1], inputs),
        ("gives", coder.directions.shape[-1], outputs),
    ):
        if rows.shape[-1] != width:
            raise InputError(
                f"This coder {verb} activations {width} wide, but the site's are {rows.shape[-1]} "
                "wide. Use it on the model and site that it was trained on."
            )


def _widened(rows: Tensor) -> Tensor:
    return rows.to(torch.promote_types(rows.dtype, torch.float32))

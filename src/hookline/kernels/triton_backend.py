"""The kernels for NVIDIA GPUs: this file shapes the work and launches the Triton programs.

With `TRITON_INTERPRET=1` they run, slowly, on CPU tensors. Block sizes follow from the shapes and
never from timing, since another block size would give other bits after a resume.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from hookline.kernels import triton_largest, triton_sparse
from hookline.kernels.interface import Adam, ByLatent, Code, Weight
from hookline.kernels.torch_backend import TorchKernels, select_by_bfloat16, top_k


class Tile(NamedTuple):
    """A program reads `depth` rows of `block` columns at once, with `num_warps` warps."""

    depth: int
    block: int
    num_warps: int

    def within(self, n_rows: int, width: int) -> "Tile":
        """The same tile, but that narrow rows are read more at once."""
        block = min(self.block, next_power_of_2(width))
        depth = min(self.depth * self.block // block, next_power_of_2(n_rows), _DEEPEST)
        return Tile(depth, block, self.num_warps)


DECODE = Tile(8, 256, 2)
DOTS = Tile(8, 256, 2)
TOTALS = Tile(4, 256, 4)
RUNS = Tile(8, 256, 2)
_DEEPEST = 64
# The entries that `update` sums in one program, and the numbers that it reads at once.
RUN, UPDATE_READS = 64, 4096
# The numbers that one warp keeps in registers, when it updates a latent or searches scores.
UPDATED_BY_WARP, SEARCHED_BY_WARP = 256, 512
# The scores that a program reads for their maxima, and the fewest that it searches.
SCANNED, SEARCHED = 4096, 1024
# The most numbers of one row that a program can keep in registers. PyTorch takes wider rows.
WIDEST = 16_384

_PLAIN = TorchKernels()


class TritonKernels:
    name = "triton"

    def taking_cores(self) -> AbstractContextManager[object]:
        return nullcontext()

    def multiply(self, *matrices: Tensor) -> Tensor:
        return _PLAIN.multiply(*matrices)

    def select(self, inputs: Tensor, encoder: Tensor, bias: Tensor, slots: int) -> Code:
        return select_by_bfloat16(self, _largest, inputs, encoder, bias, slots)

    def decode(self, code: Code, decoder: Tensor) -> Tensor:
        (n_rows, slots), width = code.values.shape, decoder.shape[1]
        out, tile = decoder.new_empty(n_rows, width), DECODE.within(slots, width)
        _launch(
            triton_sparse.decode_rows,
            (n_rows, cdiv(width, tile.block)),
            (code.indices, code.values, decoder, out),
            slots=slots,
            width=width,
            **tile._asdict(),
        )
        return out

    def slopes(self, code: Code, errors: Tensor, decoder: Tensor) -> Tensor:
        (n_rows, slots), width = code.values.shape, decoder.shape[1]
        out, tile = decoder.new_empty(n_rows, slots), DOTS.within(slots, width)
        _launch(
            triton_sparse.dot_rows,
            (n_rows * cdiv(slots, tile.depth),),
            (code.indices, code.values, errors, decoder, out),
            slots=slots,
            width=width,
            **tile._asdict(),
        )
        return out

    def by_latent(self, code: Code) -> ByLatent:
        return _PLAIN.by_latent(code)

    def totals(self, slots: ByLatent, values: Tensor) -> Tensor:
        out = values.new_empty(len(slots.starts) - 1)
        grid = (cdiv(len(out), TOTALS.depth),)
        _launch(
            triton_sparse.total_latents, grid, (*slots, values, out, len(out)), **TOTALS._asdict()
        )
        return out

    def update(
        self,
        weight: Weight,
        slots: ByLatent,
        values: Tensor,
        rows: Tensor,
        adam: Adam,
        *,
        unit_norm: bool = False,
    ) -> None:
        n_latents, width = weight.value.shape
        if width > WIDEST or not all(tensor.is_contiguous() for tensor in weight):
            _PLAIN.update(weight, slots, values, rows, adam, unit_norm=unit_norm)
            return
        # Runs no shorter than a row's slots keep `sums` no larger than `rows`.
        run = max(RUN, next_power_of_2(values.shape[1]))
        sizes = {"slots": values.shape[1], "width": width, "run": run}
        sums = rows.new_empty(values.numel() // run, width)
        _launch(
            triton_sparse.sum_runs,
            (len(sums), cdiv(width, RUNS.block)),
            (*slots, values, rows, sums, n_latents),
            **sizes,
            **RUNS._asdict(),
        )
        block = next_power_of_2(width)
        settings = adam.rate, adam.epsilon, 1 - adam.beta1, 1 - adam.beta2
        _launch(
            triton_sparse.update_latents,
            (n_latents,),
            (*weight, *slots, values, rows, sums, *settings),
            unit_norm=unit_norm,
            **sizes,
            depth=min(max(UPDATE_READS // block, 1), 4),
            block=block,
            num_warps=_warps(block // UPDATED_BY_WARP),
        )


def _largest(scores: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """What `top_k` gives, from one reading of the scores."""
    n_rows, width = scores.shape
    # The two searches, among the groups and within n of them, are then about equally long.
    group = 1 << ((width // n).bit_length() - 1) // 2 if width >= 16 * n else 1
    n_groups = cdiv(width, group)
    if max(n_groups, n * group) > WIDEST:
        return top_k(scores, n)
    if group == 1:
        return _search(scores, n)
    maxima = scores.new_empty(n_rows, n_groups)
    block = min(SCANNED // group, next_power_of_2(n_groups))
    _launch(
        triton_largest.group_maxima,
        (n_rows, cdiv(n_groups, block)),
        (scores, maxima),
        width=width,
        group=group,
        block=block,
        num_warps=4,
    )
    return _search(scores, n, _search(maxima, n)[1], group)


def _search(
    scores: Tensor, n: int, groups: Tensor | None = None, group: int = 1
) -> tuple[Tensor, Tensor]:
    """Each row's `n` largest scores: of all, or of those in its `n` `groups` of `group` columns."""
    n_rows, width = scores.shape
    values = scores.new_empty(n_rows, n, dtype=torch.float32)
    indices = scores.new_empty(n_rows, n, dtype=torch.int64)
    block = next_power_of_2(width if groups is None else n * group)
    height = max(1, SEARCHED // block)
    _launch(
        triton_largest.keep_largest,
        (cdiv(n_rows, height),),
        (scores, groups, values, indices, n_rows),
        width=width,
        n=n,
        group=group,
        bits=8 * scores.element_size(),
        height=height,
        block=block,
        num_warps=_warps(height * block // SEARCHED_BY_WARP),
    )
    return values, indices


def _warps(wanted: int) -> int:
    return min(max(wanted, 1), 16)


def _launch(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], **sizes: int) -> None:
    """The kernels assume contiguous tensors, and any that one writes must already be so."""
    given = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*given, **sizes)

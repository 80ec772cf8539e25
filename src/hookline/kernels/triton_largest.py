"""Triton kernels that find each row's largest scores without sorting the row.

A row's n largest scores lie in the n groups of columns that have the largest maxima. So the row is
read once for the maxima, and only those groups are searched.
"""

import triton
import triton.language as tl


@triton.jit
def group_maxima(
    scores: tl.tensor,
    maxima: tl.tensor,
    width: tl.constexpr,
    group: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The largest of each `group` columns, where NaN counts as infinity. `block` groups each."""
    n_groups: tl.constexpr = (width + group - 1) // group
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * block + tl.arange(0, block)
    columns = groups[:, None] * group + tl.arange(0, group)[None, :]
    score = tl.load(scores + row * width + columns, columns < width, -float("inf")).to(tl.float32)
    largest = tl.max(tl.where(score == score, score, float("inf")), 1)
    tl.store(maxima + row * n_groups + groups, largest, groups < n_groups)


@triton.jit
def _keys(score: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Positive integers of `bits` bits that sort as the scores do, with NaN above all."""
    raw = score.to(tl.uint32, bitcast=True)
    keys = tl.where(raw >> 31 == 1, raw ^ 0xFFFFFFFF, raw | 0x80000000)
    return tl.where(score == score, keys, 0xFFFFFFFF) >> (32 - bits)


@triton.jit
def keep_largest(
    scores: tl.tensor,
    groups: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    n_rows: tl.tensor,
    width: tl.constexpr,
    n: tl.constexpr,
    group: tl.constexpr,
    bits: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Write each row's `n` largest scores and their columns. Of equals, the first are kept.

    If `group` is above 1, only the `n` groups of columns that `groups` names for a row are read.
    Scores are compared by their first `bits` bits. Each program takes `height` rows.
    """
    rows = (tl.program_id(0).to(tl.int64) * height + tl.arange(0, height))[:, None]
    places = tl.arange(0, block)[None, :]
    if group == 1:
        columns = tl.broadcast_to(places, (height, block))
        exists = (rows < n_rows) & (columns < width)
    else:
        exists = (rows < n_rows) & (places // group < n)
        chosen = tl.load(groups + rows * n + places // group, exists, 0).to(tl.int32)
        columns = chosen * group + places % group
        exists &= columns < width
    score = tl.load(scores + rows * width + columns, exists, 0.0).to(tl.float32)
    keys = tl.where(exists, _keys(score, bits), 0)

    # The n-th largest key is found one bit after another.
    level = tl.zeros((height, 1), tl.uint32)
    bit = tl.full((height, 1), 1 << (bits - 1), tl.uint32)
    for _ in range(bits):
        reaching = tl.sum((keys >= (level | bit)).to(tl.int32), 1, keep_dims=True)
        level = tl.where(reaching >= n, level | bit, level)
        bit >>= 1

    # One running sum counts both the keys above the level and, in its high half, those at it.
    above, at = keys > level, keys == level
    room = n - tl.sum(above.to(tl.int32), 1, keep_dims=True)
    counts = tl.cumsum(above.to(tl.int32) + (at.to(tl.int32) << 16), 1)
    kept = exists & (above | (at & (counts >> 16 <= room)))
    out = rows * n + ((counts & 0xFFFF) + tl.minimum(counts >> 16, room) - 1)
    tl.store(values + out, score, kept)
    tl.store(indices + out, columns, kept)

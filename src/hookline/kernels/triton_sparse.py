"""Triton kernels for products with a sparse code, and for the Adam step that they feed.

One program makes each sum, in a fixed order, so the same arguments always give the same bits. A
program reads `depth` rows at once, which hides the wait for memory, and `block` columns of each.
"""

import triton
import triton.language as tl


@triton.jit
def decode_rows(
    indices: tl.tensor,
    values: tl.tensor,
    decoder: tl.tensor,
    out: tl.tensor,
    slots: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    block: tl.constexpr,
) -> None:
    # All rows take one block of columns before the next, so that block stays in the cache.
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for first in range(0, slots, depth):
        slot = first + tl.arange(0, depth)
        value = tl.load(values + row * slots + slot, slot < slots, 0.0)[:, None]
        latent = tl.load(indices + row * slots + slot, slot < slots, 0)[:, None]
        wanted = (value != 0) & (columns[None, :] < width)
        directions = tl.load(decoder + latent * width + columns[None, :], wanted, 0.0)
        total += tl.sum(value * directions, 0)
    tl.store(out + row * width + columns, total, columns < width)


@triton.jit
def dot_rows(
    indices: tl.tensor,
    values: tl.tensor,
    vectors: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    slots: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """`vectors[row] · table[latent]` in each used slot, and zero in the others."""
    parts: tl.constexpr = (slots + depth - 1) // depth
    row = (tl.program_id(0) // parts).to(tl.int64)
    slot = tl.program_id(0) % parts * depth + tl.arange(0, depth)
    used = tl.load(values + row * slots + slot, slot < slots, 0.0) != 0
    latent = tl.load(indices + row * slots + slot, slot < slots, 0)
    total = tl.zeros((depth, block), tl.float32)
    if tl.max(used.to(tl.int32)) > 0:
        for first in range(0, width, block):
            columns = first + tl.arange(0, block)[None, :]
            vector = tl.load(vectors + row * width + columns, columns < width, 0.0)
            wanted = used[:, None] & (columns < width)
            total += vector * tl.load(table + latent[:, None] * width + columns, wanted, 0.0)
    products = tl.where(used, tl.sum(total, 1), 0.0)
    tl.store(out + row * slots + slot, products, slot < slots)


@triton.jit
def total_latents(
    starts: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    n_latents: tl.tensor,
    depth: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each latent's sum of values. A program takes `depth` latents."""
    latents = (tl.program_id(0) * depth + tl.arange(0, depth))[:, None]
    start = tl.load(starts + latents, latents < n_latents, 0)
    count = (tl.load(starts + latents + 1, latents < n_latents, 0) - start).to(tl.int32)
    total = tl.zeros((depth, block), tl.float32)
    done, most = 0, tl.max(count)
    while done < most:
        entry = done + tl.arange(0, block)[None, :]
        place = tl.load(places + start + entry, entry < count, 0)
        total += tl.load(values + place, entry < count, 0.0)
        done += block
    tl.store(out + latents, tl.sum(total, 1, keep_dims=True), latents < n_latents)


@triton.jit
def _add_entries(
    total: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    slots: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """Add `values[row, slot] * rows[row]` for each of `places[start:stop]`."""
    while start < stop:
        for ahead in tl.static_range(depth):
            exists = start + ahead < stop
            place = tl.load(places + start + ahead, exists, 0)
            row = tl.load(rows + place // slots * width + columns, exists & (columns < width), 0.0)
            total += tl.load(values + place, exists, 0.0) * row
        start += depth
    return total


@triton.jit
def sum_runs(
    starts: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    sums: tl.tensor,
    n_latents: tl.tensor,
    slots: tl.constexpr,
    width: tl.constexpr,
    run: tl.constexpr,
    depth: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Share out the gradients of busy latents, for which one program each would take too long.

    `places` is cut into runs of `run` entries, and each run within one latent gets its sum.
    """
    index = tl.program_id(0).to(tl.int64)
    start = index * run
    if start + run <= tl.load(starts + n_latents):
        # A latent's places rise. If a run of several latents rises too, its sum is never read.
        ahead = tl.arange(0, run)
        following = tl.load(places + start + tl.minimum(ahead + 1, run - 1))
        if tl.min(following - tl.load(places + start + ahead)) >= 0:
            columns = tl.program_id(1) * block + tl.arange(0, block)
            total = tl.zeros((block,), tl.float32)
            total = _add_entries(
                total, start, start + run, places, values, rows, columns, slots, width, depth
            )
            tl.store(sums + index * width + columns, total, columns < width)


@triton.jit
def update_latents(
    weight: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    starts: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    sums: tl.tensor,
    rate: tl.tensor,
    epsilon: tl.tensor,
    gain1: tl.tensor,
    gain2: tl.tensor,
    unit_norm: tl.constexpr,
    slots: tl.constexpr,
    width: tl.constexpr,
    run: tl.constexpr,
    depth: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Build a latent's gradient in registers and apply it. `sums` is from `sum_runs`."""
    latent = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    own, inside = latent * width + columns, columns < width
    start, stop = tl.load(starts + latent), tl.load(starts + latent + 1)
    # These are read once, so they should not push `rows` out of the cache.
    value = tl.load(weight + own, inside, 0.0, eviction_policy="evict_first")
    first = tl.load(first_moment + own, inside, 0.0, eviction_policy="evict_first")
    second = tl.load(second_moment + own, inside, 0.0, eviction_policy="evict_first")

    # The latent's entries are some before its whole runs, those runs, and some after them.
    index, last = (start + run - 1) // run, stop // run
    head = tl.where(index < last, index * run, stop)
    tail = tl.where(index < last, last * run, stop)
    gradient = tl.zeros((block,), tl.float32)
    gradient = _add_entries(
        gradient, start, head, places, values, rows, columns, slots, width, depth
    )
    while index < last:
        for ahead in tl.static_range(depth):
            wanted = (index + ahead < last) & inside
            gradient += tl.load(sums + (index + ahead) * width + columns, wanted, 0.0)
        index += depth
    gradient = _add_entries(
        gradient, tail, stop, places, values, rows, columns, slots, width, depth
    )

    if unit_norm:
        gradient -= tl.sum(gradient * value) * value
    first += gain1 * (gradient - first)
    second += gain2 * (gradient * gradient - second)
    value -= tl.load(rate) * first / (tl.sqrt(second) + tl.load(epsilon))
    if unit_norm:
        value *= 1 / tl.sqrt(tl.sum(tl.where(inside, value * value, 0.0)))
    tl.store(weight + own, value, inside, eviction_policy="evict_first")
    tl.store(first_moment + own, first, inside, eviction_policy="evict_first")
    tl.store(second_moment + own, second, inside, eviction_policy="evict_first")

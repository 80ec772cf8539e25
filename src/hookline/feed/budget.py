"""Choosing an order, and the size of its window, from the memory that a loader may use."""

import math

from hookline._console import format_bytes
from hookline.errors import InputError
from hookline.feed.order import Strategy
from hookline.feed.schedule import Schedule
from hookline.feed.table import Table
from hookline.feed.threads import BATCHES_AHEAD
from hookline.memory import available_memory
from hookline.parallel import Communicator

DEFAULT_BUDGET = 2 << 30
# Larger blocks are read faster, and smaller ones mix better.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 64 << 10, 128 << 10
# In a bucket a block is a request, so blocks grow for as long as a window still has this many.
_BLOCKS_FROM_A_BUCKET, _LARGEST_REQUEST = 256, 4 << 20
# Ranks that cannot talk to each other may not go by their machines, which can differ.
_EXACT_ON_ANY_MACHINE = 8 << 30


def exact_limit(budget: int | None, world_size: int, comm: Communicator | None) -> int:
    """The most bytes that are shuffled exactly. Every rank gets the same answer."""
    if budget is not None:
        return budget
    if comm is not None:
        return min(comm.all_gather_object(available_memory())) // 2
    return available_memory() // 2 if world_size == 1 else _EXACT_ON_ANY_MACHINE


def choose_strategy(
    table: Table, order: str, limit: int, budget: int | None, batch: int
) -> Strategy:
    """`batch` is the number of rows per step that `budget` has to serve."""
    size = len(table.rows) * table.stored_row_bytes
    if table.is_remote and not table.is_resident:
        # Every rank would download all rows and hold a copy, where on a disk they share a cache.
        limit = budget or DEFAULT_BUDGET
        if order == "exact" and budget is not None and size > budget:
            raise InputError(
                f"The exact order holds rows from a bucket in memory, and {format_bytes(size)} "
                f"exceed the memory budget of {format_bytes(budget)}. Raise it, or drop order=."
            )
    if order == "auto":
        order = "exact" if table.is_resident or size <= limit else "blocked"
    if order == "exact":
        return Strategy("exact")
    if table.is_resident:
        raise InputError("The blocked order is for rows on disk. For a tensor, drop order=.")
    per_step, besides = _costs(table, batch)
    smallest, largest = (_rows_in(table, size) for size in (_SMALLEST_BLOCK, _LARGEST_BLOCK))
    # A fifth is left for the readers' scratch space and the allocator's slack.
    steps = ((budget or DEFAULT_BUDGET) * 4 // 5 - besides) // per_step
    # A block with fewer rows than the window has steps seldom gives one batch two of them.
    if budget is None:
        # With many wide columns, blocks shrink before the window outgrows the default budget.
        of_all_columns = -(-_SMALLEST_BLOCK // table.stored_row_bytes)
        smallest = min(smallest, max(of_all_columns, steps * 2 // 3))
        steps = max(steps, math.ceil(smallest * 3 / 2))
    elif steps < 1:
        needed = math.ceil((besides + per_step) * 5 / 4)
        raise InputError(
            f"A memory budget of {format_bytes(budget)} cannot hold batches of {batch:,} of these "
            f"rows. Give memory_budget={needed:_} (far more, to mix well), or smaller batches."
        )
    block = min(max(smallest, steps * 2 // 3), largest)
    if table.is_remote:
        window = min(steps * batch, len(table.rows))
        block = max(block, min(window // _BLOCKS_FROM_A_BUCKET, _rows_in(table, _LARGEST_REQUEST)))
    return Strategy("blocked", block, steps)


def may_hold(table: Table, budget: int | None, world_size: int) -> bool:
    """Whether rows from a disk may be copied to memory. The ranks' copies share the default."""
    size = len(table.rows) * table.stored_row_bytes
    return size <= min(budget or DEFAULT_BUDGET // world_size, available_memory() // 2) * 4 // 5


def memory_needed(table: Table, strategy: Strategy, schedule: Schedule) -> int:
    """What this rank holds. Rows that are in memory already cost nothing."""
    if table.is_resident or strategy.order == "sequential":
        return 0
    if strategy.order == "exact":
        return schedule.rows * table.stored_row_bytes
    per_step, besides = _costs(table, min(len(schedule.slots), schedule.rows))
    return min(strategy.window_steps, schedule.full_steps) * per_step + besides


def check_fits(table: Table, strategy: Strategy, schedule: Schedule) -> None:
    """What is held by default goes by the rows, not the machine, and the kernel would kill us."""
    needed = memory_needed(table, strategy, schedule)
    if (strategy.order == "blocked" or table.is_remote) and needed > (free := available_memory()):
        raise InputError(
            f"Shuffling these rows in batches of {len(schedule.slots):,} needs "
            f"{format_bytes(needed)} of memory, and {format_bytes(free)} is free. Use "
            + ("smaller batches" if strategy.order == "blocked" else "the blocked order")
            + ", or give the Loader a memory_budget."
        )


def _rows_in(table: Table, size: int) -> int:
    return -(-size // max(column.row_bytes for column in table.stored.values()))


def _costs(table: Table, batch: int) -> tuple[int, int]:
    """Bytes for each step of the two windows, and for the batches that are on their way."""
    stored = max(1, batch * table.stored_row_bytes)
    decoded = batch * sum(column.decoded_bytes for column in table.stored.values())
    # Two batches are with the consumer, and one is the epoch's short last one.
    on_their_way = (BATCHES_AHEAD + 3) * (stored + decoded)
    # A window also holds a spare row per slot, and the rest of its first and last blocks.
    edges = stored + 2 * _rows_in(table, _LARGEST_BLOCK) * table.stored_row_bytes
    return 2 * stored, on_their_way + 2 * edges

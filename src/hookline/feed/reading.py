"""The two ways of turning an order into batches: row by row, and window by window."""

import operator
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from hookline.feed.delivery import BatchColumns, Delivery
from hookline.feed.order import BlockedOrder, Order, Window
from hookline.feed.permutation import Indices
from hookline.feed.schedule import Schedule
from hookline.feed.table import Table
from hookline.feed.threads import batch_threads, map_ahead, thread_pool

_DISK_THREADS = 4  # each announces a task's blocks at once, so a few keep the disk's queue full
_TASK_BYTES = 4 << 20
_TASK_ROWS = 16_384


def by_rows(
    table: Table, schedule: Schedule, order: Order, steps: range, delivery: Delivery, mapped: bool
) -> Generator[BatchColumns, None, None]:
    batches = schedule.batches(steps, lambda places: table.rows.take(order(places)))
    jobs = (delivery.gather(rows, mapped) for rows in batches)
    if table.is_collective:
        # From another thread, a gather's messages would race the consumer's own collectives.
        yield from map(delivery.deliver, map(operator.call, jobs))
    else:
        with thread_pool(batch_threads()) as pool:
            yield from map(delivery.deliver, map_ahead(pool, operator.call, jobs))


def by_windows(
    table: Table, schedule: Schedule, order: BlockedOrder, steps: range, delivery: Delivery
) -> Generator[BatchColumns, None, None]:
    """Hand out one window's batches while the next window is read."""
    buffers = [_WindowBuffer(table, schedule, order) for _ in range(2)]
    windows = order.windows_from(steps.start)
    with thread_pool(_DISK_THREADS) as disk, thread_pool(batch_threads()) as pool:
        buffers[0].load(next(windows, None), disk)
        if schedule.full_steps in steps:
            # The short last batch is split among the ranks differently, so it is read by itself.
            rows = table.rows.take(order(schedule.last_places()))
            last = disk.submit(delivery.gather(rows, mapped=False))
        while buffers[0].window is not None:
            current, following = buffers
            following.load(next(windows, None), disk)
            yield from current.batches(steps.start, delivery, pool)
            buffers.reverse()
        if schedule.full_steps in steps:
            yield delivery.deliver(last.result())


class _WindowBuffer:
    """The blocks that hold this rank's strips of one window, in their order on the disk."""

    def __init__(self, table: Table, schedule: Schedule, order: BlockedOrder) -> None:
        self._table, self._schedule, self._order = table, schedule, order
        self._columns = table.stored
        strips = (order.longest_window + 1) * len(schedule.slots)
        capacity = min(strips + 2 * order.block_rows, schedule.rows)
        # NumPy arrays, which threads may write to whatever the consumer's grad mode.
        self._raw = {
            name: np.empty((capacity, column.row_bytes), np.uint8)
            for name, column in self._columns.items()
        }
        self.window: Window | None = None

    def load(self, window: Window | None, disk: ThreadPoolExecutor) -> None:
        self.window = window
        if window is None:
            return
        slots, size = self._schedule.slots, self._order.block_rows
        start, stop = (int(window.strip_start(slot)) for slot in (slots.start, slots.stop))
        self._first_block = start // size
        blocks = self._order.source_blocks(np.arange(self._first_block, -(-stop // size)))
        self._blocks = np.sort(blocks)
        self._shelves = np.searchsorted(self._blocks, blocks)
        # The epoch's one short block sorts last.
        held = min(-(-stop // size) * size, self._schedule.rows) - self._first_block * size
        row_bytes = sum(column.row_bytes for column in self._columns.values())
        task = max(1, min(_TASK_BYTES // row_bytes, _TASK_ROWS, max(size, held // 16)))
        self._reads = [
            disk.submit(self._read, first, min(first + task, held))
            for first in range(0, held, task)
        ]

    def _rows(self, held: Indices) -> Indices:
        """The row numbers at these indices of the buffer."""
        shelves, offsets = np.divmod(held, self._order.block_rows)
        return self._table.rows.take(self._order.positions(self._blocks[shelves], offsets))

    def _read(self, start: int, stop: int) -> None:
        rows = self._rows(np.arange(start, stop))
        for name, column in self._columns.items():
            column.read_into(rows, torch.from_numpy(self._raw[name][start:stop]), mapped=False)

    def batches(
        self, start: int, delivery: Delivery, pool: ThreadPoolExecutor
    ) -> Generator[BatchColumns, None, None]:
        window, size = self.window, self._order.block_rows
        assert window is not None

        def find(places: Indices) -> Indices:
            blocks, offsets = np.divmod(
                window.locate(*np.divmod(places, self._schedule.batch)), size
            )
            return self._shelves[blocks - self._first_block] * size + offsets

        for read in self._reads:
            read.result()
        raw = {name: torch.from_numpy(array) for name, array in self._raw.items()}
        steps = range(max(start, window.steps.start), window.steps.stop)
        jobs = (
            delivery.pick(raw, held, partial(self._rows, held))
            for held in self._schedule.full_batches(steps, find)
        )
        yield from map(delivery.deliver, map_ahead(pool, operator.call, jobs))

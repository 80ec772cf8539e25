"""The ways of turning an order into batches: row by row, window by window, or from memory."""

import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from hookline.feed.delivery import BatchColumns, Delivery
from hookline.feed.order import BlockedOrder, Order, Window
from hookline.feed.permutation import Indices
from hookline.feed.schedule import LastBatchPolicy, Schedule
from hookline.feed.table import Table
from hookline.feed.threads import BATCHES_AHEAD, batch_threads, map_ahead, thread_pool
from hookline.store.ranges import REQUESTS_AT_ONCE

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
        with thread_pool(BATCHES_AHEAD if table.is_remote else batch_threads()) as pool:
            yield from _delivered(jobs, delivery, pool)


def by_windows(
    table: Table, schedule: Schedule, order: BlockedOrder, steps: range, delivery: Delivery
) -> Generator[BatchColumns, None, None]:
    """Hand out one window's batches while the next window is read."""
    buffers = [_WindowBuffer(table, schedule, order) for _ in range(2)]
    windows = order.windows_from(steps.start)
    # The rows of a short last batch lie in the last window, but not in the strips of the ranks
    # that take them. So unless one rank holds all strips, they are read by themselves.
    holds_all = schedule.world_size == 1 and schedule.policy == LastBatchPolicy.PARTIAL
    last_is_held = holds_all and steps.start < schedule.full_steps
    last = None
    with _readers(table) as readers, thread_pool(batch_threads()) as pool:
        buffers[0].load(next(windows, None), readers)
        if schedule.full_steps in steps and not last_is_held:
            rows = table.rows.take(order(schedule.last_places()))
            last = readers.submit(delivery.gather(rows, mapped=False))
        while (window := buffers[0].window) is not None:
            current, following = buffers
            following.load(next(windows, None), readers)
            stop = steps.stop if last_is_held and following.window is None else window.steps.stop
            own = range(max(steps.start, window.steps.start), stop)
            yield from _delivered(current.jobs(own, delivery), delivery, pool)
            buffers.reverse()
        if last is not None:
            yield delivery.deliver(last.result())


class HeldRows:
    """All the chosen rows in the host's memory: read and checked once, and then only shuffled."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._raw: BatchColumns | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldRows, (self._table,)

    def batches(
        self, schedule: Schedule, order: Order, steps: range, delivery: Delivery
    ) -> Generator[BatchColumns, None, None]:
        rows = self._table.rows
        if self._raw is None:
            buffer = _Buffer(self._table, len(rows))
            with _readers(self._table) as readers:
                buffer.fill([range(len(rows))], _task_rows(self._table), rows.take, readers)
                self._raw = buffer.filled()
        jobs = (
            delivery.pick(self._raw, places, partial(rows.take, places))
            for places in schedule.batches(steps, order)
        )
        with thread_pool(batch_threads()) as pool:
            yield from _delivered(jobs, delivery, pool)


def _delivered(
    jobs: Iterable[Callable[[], Any]], delivery: Delivery, pool: ThreadPoolExecutor
) -> Iterator[BatchColumns]:
    return map(delivery.deliver, map_ahead(pool, operator.call, jobs))


def _readers(table: Table) -> AbstractContextManager[ThreadPoolExecutor]:
    # A thread announces all of a task's blocks to a disk at once, so a few keep its queue full.
    return thread_pool(REQUESTS_AT_ONCE if table.is_remote else max(2, batch_threads()))


def _task_rows(table: Table) -> int:
    return max(1, min(_TASK_BYTES // table.stored_row_bytes, _TASK_ROWS))


class _Buffer:
    """Room for the stored bytes of `capacity` rows, which reading threads fill."""

    def __init__(self, table: Table, capacity: int) -> None:
        self._columns = table.stored
        # NumPy arrays, which threads may write to whatever the consumer's grad mode.
        self._raw = {
            name: np.empty((capacity, column.row_bytes), np.uint8)
            for name, column in self._columns.items()
        }
        self._reads: list[Future[None]] = []

    def fill(
        self,
        parts: Iterable[range],
        task: int,
        rows_at: Callable[[Indices], Indices],
        readers: ThreadPoolExecutor,
    ) -> None:
        """Start reading `parts` of the buffer, which are cut at each multiple of `task`."""

        def read(start: int, stop: int) -> None:
            rows = rows_at(np.arange(start, stop))
            for name, column in self._columns.items():
                column.read_into(rows, torch.from_numpy(self._raw[name][start:stop]), mapped=False)

        self._reads = []
        for part in filter(None, parts):
            cuts = range((part.start // task + 1) * task, part.stop, task)
            edges = pairwise([part.start, *cuts, part.stop])
            self._reads += [readers.submit(read, start, stop) for start, stop in edges]

    def filled(self) -> BatchColumns:
        for read in self._reads:
            read.result()
        return {name: torch.from_numpy(array) for name, array in self._raw.items()}


class _WindowBuffer:
    """The blocks that hold this rank's strips of one window, in their order in the store."""

    def __init__(self, table: Table, schedule: Schedule, order: BlockedOrder) -> None:
        self._table, self._schedule, self._order = table, schedule, order
        strips = (order.longest_window + 1) * len(schedule.slots)
        self._buffer = _Buffer(table, min(strips + 2 * order.block_rows, schedule.rows))
        self.window: Window | None = None

    def load(self, window: Window | None, readers: ThreadPoolExecutor) -> None:
        self.window = window
        if window is None:
            return
        slots, size = self._schedule.slots, self._order.block_rows
        start, stop = (int(window.strip_start(slot)) for slot in (slots.start, slots.stop))
        self._first_block = start // size
        blocks = self._order.source_blocks(np.arange(self._first_block, -(-stop // size)))
        self._blocks = np.sort(blocks)
        self._shelves = np.searchsorted(self._blocks, blocks)
        # What the first and last blocks have beyond the strips is another rank's or window's.
        edges = [0, len(blocks) * size]
        if start < stop:
            first, last = self._in_buffer(np.array([start, stop - 1])).tolist()
            edges += [first - first % size, first, last + 1, last - last % size + size]
        edges.sort()
        parts = list(map(range, edges[::2], edges[1::2])) if start < stop else []
        task = min(_task_rows(self._table), max(size, (stop - start) // 16))
        # In a bucket a block is one request, which nothing is gained by cutting or grouping.
        self._buffer.fill(parts, size if self._table.is_remote else task, self._rows, readers)

    def _in_buffer(self, in_stream: Indices) -> Indices:
        blocks, offsets = np.divmod(in_stream, self._order.block_rows)
        return self._shelves[blocks - self._first_block] * self._order.block_rows + offsets

    def _rows(self, held: Indices) -> Indices:
        """The row numbers at these indices of the buffer."""
        shelves, offsets = np.divmod(held, self._order.block_rows)
        return self._table.rows.take(self._order.positions(self._blocks[shelves], offsets))

    def jobs(self, steps: range, delivery: Delivery) -> Iterator[Callable[[], Any]]:
        window, raw = self.window, self._buffer.filled()
        assert window is not None

        def find(places: Indices) -> Indices:
            return self._in_buffer(window.locate(*np.divmod(places, self._schedule.batch)))

        for held in self._schedule.batches(steps, find):
            yield delivery.pick(raw, held, partial(self._rows, held))

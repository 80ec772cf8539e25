"""The two ways of turning an order into batches: row by row, and window by window."""

from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from hookline.feed.columns import StoredColumn
from hookline.feed.order import BlockedOrder, Order, Window
from hookline.feed.permutation import Indices
from hookline.feed.schedule import Schedule
from hookline.feed.table import Table
from hookline.feed.threads import batch_threads, map_ahead, thread_pool

Batch = dict[str, torch.Tensor]
Finish = Callable[[Batch], Batch]

_DISK_THREADS = 8  # they mostly wait, and a disk needs several requests at once to reach its rate
_TASK_BYTES = 4 << 20
_TASK_ROWS = 16_384


def by_rows(
    table: Table, schedule: Schedule, order: Order, steps: range, finish: Finish, in_sequence: bool
) -> Generator[Batch, None, None]:
    def build(rows: Indices) -> Batch:
        return finish(
            {
                name: c.read(rows)
                if in_sequence and isinstance(c, StoredColumn)
                else c.gather(rows)
                for name, c in table.columns.items()
            }
        )

    batches = schedule.batches(steps, lambda places: table.rows.take(order(places)))
    if table.is_collective:
        # From another thread, a gather's messages would race the consumer's own collectives.
        yield from map(build, batches)
    else:
        with thread_pool(batch_threads()) as pool:
            yield from map_ahead(pool, build, batches)


def by_windows(
    table: Table, schedule: Schedule, order: BlockedOrder, steps: range, finish: Finish
) -> Generator[Batch, None, None]:
    """Hand out one window's batches while the next window is read."""
    buffers = [_WindowBuffer(table, schedule, order) for _ in range(2)]
    windows = order.windows_from(steps.start)
    with thread_pool(_DISK_THREADS) as disk, thread_pool(batch_threads()) as pool:
        buffers[0].load(next(windows, None), disk)
        if schedule.full_steps in steps:
            # The short last batch is split among the ranks differently, so it is read by itself.
            rows = table.rows.take(order(schedule.last_places()))
            last = {name: disk.submit(column.read, rows) for name, column in table.stored.items()}
        while buffers[0].window is not None:
            current, following = buffers
            following.load(next(windows, None), disk)
            yield from current.batches(steps.start, finish, pool)
            buffers.reverse()
        if schedule.full_steps in steps:
            yield finish({name: future.result() for name, future in last.items()})


class _WindowBuffer:
    """The bytes of this rank's strips of one window at a time."""

    def __init__(self, table: Table, schedule: Schedule, order: BlockedOrder) -> None:
        self._table, self._schedule, self._order = table, schedule, order
        self._capacity = (order.longest_window + 1) * len(schedule.slots)
        # Through NumPy, so that threads may write to it whatever the consumer's grad mode.
        self._raw = {
            name: np.empty((self._capacity, column.row_bytes), np.uint8)
            for name, column in table.stored.items()
        }
        self._reads: list[Future[None]] = []
        self._first = 0
        self.window: Window | None = None

    def load(self, window: Window | None, disk: ThreadPoolExecutor) -> None:
        self.window = window
        if window is None:
            return
        slots = self._schedule.slots
        self._first, stop = (int(window.strip_start(slot)) for slot in (slots.start, slots.stop))
        row_bytes = max(1, sum(raw.shape[1] for raw in self._raw.values()))
        size = max(1, min(_TASK_BYTES // row_bytes, _TASK_ROWS))
        self._reads = [
            disk.submit(self._read, start, min(start + size, stop))
            for start in range(self._first, stop, size)
        ]

    def _rows(self, places: Indices) -> Indices:
        return self._table.rows.take(self._order.stream(places))

    def _read(self, start: int, stop: int) -> None:
        rows = self._rows(np.arange(start, stop))
        for name, column in self._table.stored.items():
            raw = self._raw[name][start - self._first : stop - self._first]
            column.read_into(rows, torch.from_numpy(raw))

    def batches(
        self, start: int, finish: Finish, pool: ThreadPoolExecutor
    ) -> Generator[Batch, None, None]:
        window = self.window
        assert window is not None
        for read in self._reads:
            read.result()
        steps = range(max(start, window.steps.start), window.steps.stop)
        places = self._schedule.full_batches(
            steps, lambda places: window.locate(*np.divmod(places, self._schedule.batch))
        )
        yield from map_ahead(pool, partial(self._build, finish), places)

    def _build(self, finish: Finish, places: Indices) -> Batch:
        held, rows = torch.from_numpy(places - self._first), partial(self._rows, places)
        return finish(
            {
                name: column.decode(torch.from_numpy(self._raw[name]).index_select(0, held), rows)
                for name, column in self._table.stored.items()
            }
        )

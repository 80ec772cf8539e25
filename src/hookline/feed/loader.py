"""The Loader: shuffled, resumable batches of rows."""

import warnings
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, get_worker_info

from hookline._arguments import check_choice, optional_whole_number, whole_number
from hookline._console import format_bytes
from hookline.errors import HooklineWarning, InputError, StateError
from hookline.feed import budget, reading
from hookline.feed.delivery import (
    BatchColumns,
    Delivery,
    DeviceDelivery,
    HostDelivery,
    KeptRows,
    bytes_to_keep,
)
from hookline.feed.order import BlockedOrder, Strategy
from hookline.feed.schedule import LastBatchPolicy, Schedule
from hookline.feed.state import NextPass, State, check_alike, read_state
from hookline.feed.table import Data, Names, Resident, Table
from hookline.parallel import Communicator, check_communicator, choose_device, explain_out_of_memory


@dataclass
class _Progress:
    """How far the caller has come, and where this process expects the next pass to start."""

    epoch: int
    step: int
    upcoming: tuple[int, int]


class Loader(IterableDataset[Any]):
    """Batches of rows from stores or tensors. Each `for` is one epoch, in a new order.

    Args:
        store: A store or its path, a list of those (read as one), a tensor, a
            `WholeMemoryTensor`, or a dict of tensors or of stores' columns (read side by side).
        columns: One name gives tensors and a list of names gives dicts. The default is the store's
            only site.
        batch_size: Rows per step on each rank.
        dtype: Applies to floating columns; a value that would overflow it is an error.
        device: Where the batches arrive. Rows travel to a GPU as stored, and are decoded there.
        last_batch_policy: "partial", "fill" (wrap round to the epoch's first rows) or "drop".
        global_batch_size: Rows per step over all ranks, in place of `batch_size`. The global
            batches and the state are then the same at any number of ranks.
        subset: The rows to use: a part of `store.split()`, a mask, indices or a range. For
            several stores, also a list with a part of each one's split.
        order: "exact" is a full shuffle, for rows that fit in memory. "blocked" shuffles blocks of
            rows and then a window of them. "auto" goes by size.
        memory_budget: Bytes that this loader may hold; rows beyond it get the blocked order.
        memory: The column's rows already in memory, from `Column.to_whole_memory`, or a dict of
            name to those. They are read from there and decoded as the store would. Or
            "device", to keep the chosen rows in the memory of `device`: see `keep_on_device`.
        comm: Gives `rank` and `world_size`, and lets "auto" go by the smallest machine's memory.
            With it, all ranks must build the loader together.
    """

    def __init__(
        self,
        store: Data,
        columns: Names = None,
        batch_size: int = 4096,
        seed: int = 0,
        shuffle: bool = True,
        dtype: torch.dtype | None = None,
        device: str | torch.device | None = None,
        rank: int = 0,
        world_size: int = 1,
        last_batch_policy: LastBatchPolicy | str = "partial",
        *,
        global_batch_size: int | None = None,
        subset: Any = None,
        order: Literal["auto", "exact", "blocked"] = "auto",
        memory_budget: int | None = None,
        memory: Resident | Mapping[str, Resident] | Literal["device"] | None = None,
        comm: Communicator | None = None,
    ) -> None:
        if comm is not None:
            check_communicator(comm)
            rank, world_size = comm.get_rank(), comm.get_size()
        world_size, rank = (
            whole_number("world_size", world_size),
            whole_number("rank", rank, least=0),
        )
        if rank >= world_size:
            raise InputError(f"rank is {rank}. With world_size={world_size} it must be below that.")
        if global_batch_size is None:
            budgeted = whole_number("batch_size", batch_size)
            batch = budgeted * world_size
        else:
            # As for one rank, so that the window, and with it the order, is the same on any number.
            budgeted = batch = whole_number("global_batch_size", global_batch_size)
        check_choice("last_batch_policy", last_batch_policy, [p.value for p in LastBatchPolicy])
        check_choice("order", order, ["auto", "exact", "blocked"])
        self._seed = whole_number("seed", seed, least=None)
        self._budget = optional_whole_number("memory_budget", memory_budget)
        self._device = None if device is None else choose_device(device)
        if isinstance(memory, str) and memory != "device":
            raise InputError(
                f"memory is {memory!r}. Give 'device', or rows from Column.to_whole_memory."
            )
        keep = isinstance(memory, str)
        loaded = None if isinstance(memory, str) else memory
        self._table = Table(store, columns, subset, dtype, loaded)
        self._delivery = _delivery(self._table, self._device)
        self._kept: KeptRows | None = None
        self._held: reading.HeldRows | None = None
        self._has_run_an_epoch = False
        self._schedule = Schedule(
            len(self._table.rows), batch, rank, world_size, LastBatchPolicy(last_batch_policy)
        )
        self._order_is_fixed = order != "auto"
        self._strategy = Strategy("sequential")
        if shuffle:
            limit = budget.exact_limit(self._budget, world_size, comm)
            self._strategy = budget.choose_strategy(
                self._table, order, limit, self._budget, budgeted
            )
        self._next_pass = NextPass()
        self._move_to(0, 0)
        together = comm or Communicator.alone()
        check_alike(together.all_gather_object(self._state()))
        with together.agree():
            if keep:
                self.keep_on_device()
            elif self._budget is None:
                budget.check_fits(self._table, self._strategy, self._schedule)

    @property
    def batch_size(self) -> int:
        """Rows in a full batch on this rank."""
        return len(self._schedule.slots)

    @property
    def last_batch_policy(self) -> LastBatchPolicy:
        return self._schedule.policy

    @property
    def order(self) -> str:
        """The order in use: "exact", "blocked" or, without shuffling, "sequential"."""
        return self._strategy.order

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one once a loop has run to its end."""
        return self._upcoming()[0] if self._workers_moved_on() else self._progress.epoch

    @property
    def device_bytes(self) -> int:
        """The device memory that `keep_on_device` takes: the chosen rows, as they are stored."""
        return bytes_to_keep(self._table)

    def keep_on_device(self) -> None:
        """Load the chosen rows into the device's memory, and take later epochs' batches from there.

        The order, the state and the batches stay the same. Each rank holds all the chosen rows.
        """
        if self._device is None:
            raise InputError("The Loader has no device to keep its rows on. Give it device=.")
        if self._kept is None:
            with explain_out_of_memory("loading rows", "Leave out memory='device'."):
                self._kept = KeptRows(self._table, self._device)

    def __len__(self) -> int:
        """Batches in a whole epoch; the same on every rank."""
        return self._schedule.steps

    def __repr__(self) -> str:
        return (
            f"Loader({list(self._table.columns)}, {self._schedule.rows:,} rows, "
            f"{len(self):,} batches of {self.batch_size:,}, {self.order} order)"
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` run `epoch`. If a loaded state is within it, that place is kept."""
        upcoming, step = self._upcoming()
        self._move_to(whole_number("epoch", epoch, least=0), step if epoch == upcoming else 0)

    def state_dict(self) -> dict[str, Any]:
        """Plain values that resume after the last batch handed to the caller, on any rank."""
        if self._workers_moved_on():
            raise StateError(
                "DataLoader workers read ahead of you, so the Loader cannot know which batches you "
                "have had. Use num_workers=0 (the Loader has threads of its own), or call "
                "set_epoch first to save the start of an epoch."
            )
        return self._state().model_dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` give the rest of the saved epoch, in the saved order."""
        saved = read_state(state, self._state(), same_order=self._order_is_fixed)
        if saved.step > len(self):
            raise InputError(
                f"The loader state is at step {saved.step}, and an epoch has {len(self)} steps. "
                "Give load_state_dict what Loader.state_dict returned."
            )
        strategy = Strategy(saved.order, saved.block_rows, saved.window_steps)
        needed = budget.memory_needed(self._table, strategy, self._schedule)
        if self._kept is None and self._budget is not None and needed > self._budget:
            warnings.warn(
                f"The saved {saved.order} order is kept, and it needs {format_bytes(needed)}: "
                f"more than the memory budget of {format_bytes(self._budget)}.",
                HooklineWarning,
                stacklevel=2,
            )
        self._strategy = strategy
        self._move_to(saved.epoch, saved.step)

    def _upcoming(self) -> tuple[int, int]:
        """The epoch and step at which the next `for` starts."""
        return self._next_pass.get()

    def _state(self) -> State:
        return State(
            epoch=self._progress.epoch,
            step=self._progress.step,
            rows=self._schedule.rows,
            stores=self._table.fingerprint,
            subset=self._table.subset_fingerprint,
            seed=self._seed,
            shuffle=self.order != "sequential",
            global_batch_size=self._schedule.batch,
            last_batch_policy=self._schedule.policy.value,
            **asdict(self._strategy),
        )

    def _move_to(self, epoch: int, step: int) -> None:
        self._next_pass.set(epoch, step)
        self._progress = _Progress(epoch, step, upcoming=(epoch, step))

    def _workers_moved_on(self) -> bool:
        return get_worker_info() is not None or self._upcoming() != self._progress.upcoming

    def __iter__(self) -> Generator[Any, None, None]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        epoch, step = self._next_pass.claim(worker, workers)
        self._progress = _Progress(epoch, step, upcoming=(epoch + 1, 0))
        if self.order == "blocked" or (self.order == "exact" and self._table.is_remote):
            # Each worker would read and hold all the same rows, so the first one does it all.
            steps = range(len(self) if worker else step, len(self))
        else:
            steps = range(step + worker, len(self), workers)
        return self._hand_out(steps, self._progress, in_worker=info is not None)

    def _hand_out(
        self, steps: range, progress: _Progress, in_worker: bool
    ) -> Generator[Any, None, None]:
        on_cuda = self._device is not None and self._device.type == "cuda"
        if in_worker and (self._table.is_collective or on_cuda):
            raise StateError(
                "DataLoader workers can use neither a distributed tensor nor CUDA. "
                "Use num_workers=0, or iterate over the Loader itself."
            )
        if steps:
            with closing(self._read(progress.epoch, steps)) as batches:
                for batch in batches:
                    progress.step += 1
                    yield batch if self._table.as_dict else next(iter(batch.values()))
            self._has_run_an_epoch = True
        progress.epoch, progress.step = progress.epoch + 1, 0

    def _read(self, epoch: int, steps: range) -> Generator[BatchColumns, None, None]:
        table, schedule, delivery = self._table, self._schedule, self._delivery
        order = self._strategy.order_of(schedule.rows, schedule.batch, self._seed, epoch)
        if (kept := self._kept) is not None:
            return (kept.batch(positions) for positions in schedule.batches(steps, order))
        if isinstance(order, BlockedOrder) and not table.is_resident:
            return reading.by_windows(table, schedule, order, steps, delivery)
        if self.order == "exact" and (self._held or self._is_worth_holding()):
            self._held = self._held or reading.HeldRows(table)
            return self._held.batches(schedule, order, steps, delivery)
        return reading.by_rows(table, schedule, order, steps, delivery, self.order == "exact")

    def _is_worth_holding(self) -> bool:
        """A bucket is too slow for scattered rows. From a disk, a copy pays only when reused."""
        table = self._table
        if table.is_resident or table.is_remote:
            return not table.is_resident
        is_reused = self._has_run_an_epoch and get_worker_info() is None
        return is_reused and budget.may_hold(table, self._budget, self._schedule.world_size)


def _delivery(table: Table, device: torch.device | None) -> Delivery:
    if device is not None and device.type == "cuda":
        return DeviceDelivery(table, device)
    return HostDelivery(table, device)

"""The tensor's public face."""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from hookline._arguments import optional_whole_number
from hookline._files import PathLike
from hookline.errors import InputError, StateError
from hookline.memory import parts, rows
from hookline.memory.exchange import Exchange
from hookline.memory.layout import Layout, check_dtype
from hookline.parallel import Communicator


class WholeMemoryTensor:
    """A 1-D or 2-D tensor whose rows belong to the ranks of a communicator.

    Make one with `create_wholememory_tensor`. File calls are collective; so are `gather` and
    `scatter` on a "distributed" tensor. Views are writable and copy nothing.
    """

    def __init__(
        self, comm: Communicator, memory_type: str, layout: Layout, held: Tensor, serial: int
    ) -> None:
        self.memory_type = memory_type
        self.memory_location = held.device.type
        self._comm = comm
        self._layout = layout
        self._serial = serial
        self._spread = memory_type == "distributed" and comm.get_size() > 1
        self._exchange = Exchange(comm, layout, serial)
        self._held: Tensor | None = held  # This rank's rows if they are spread, else all rows.
        self._parent: WholeMemoryTensor | None = None
        self._children: weakref.WeakSet[WholeMemoryTensor] = weakref.WeakSet()

    def __repr__(self) -> str:
        return (
            f"WholeMemoryTensor(shape={self.shape}, dtype={self.dtype}, {self.memory_type!r} on "
            f"{self.memory_location!r}, ranks={self._comm.get_size()})"
        )

    def __getstate__(self) -> object:
        if self._comm.get_size() > 1:  # A copy would be private, and still look shared.
            raise StateError(
                "A WholeMemoryTensor over several ranks cannot be copied or pickled. "
                "Use gather for a copy of rows, or to_file_prefix to save them."
            )
        return super().__getstate__()

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        return self._layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    def dim(self) -> int:
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self._layout.strides

    def storage_offset(self) -> int:
        return self._layout.offset

    def get_comm(self) -> Communicator:
        return self._comm

    def gather(self, indice: Tensor, *, force_dtype: torch.dtype | None = None) -> Tensor:
        """A copy of the rows at `indice`, on its device. A negative index gives a row of zeros."""
        with self._checking():
            held = self._rows()
            indice = rows.checked_indices(indice, len(self))
            if force_dtype is not None:
                check_dtype(force_dtype)
        select = self._exchange.gather if self._spread else rows.select
        return rows.converted(select(held, indice), force_dtype or self.dtype).to(indice.device)

    def scatter(self, input_tensor: Tensor, indice: Tensor) -> None:
        """Write row i of `input_tensor` at `indice[i]`, unless that is negative.

        Other ranks see a write to shared memory for certain after the next `barrier()`.
        """
        with self._checking():
            held = self._rows()
            indice = rows.checked_indices(indice, len(self))
            values = rows.checked_values(input_tensor, len(indice), self._layout)
        assign = self._exchange.scatter if self._spread else rows.assign
        assign(held, indice, values)

    def get_sub_tensor(self, starts: Iterable[int], ends: Iterable[int]) -> "WholeMemoryTensor":
        """A window on the same memory. Ends are exclusive, and -1 stands for the edge."""
        window = self._layout.window(starts, ends)
        layout = self._layout.cut(window)
        if self._spread:
            rank = self._comm.get_rank()
            first = max(window[0].start - self._layout.bounds[rank], 0)
            window = (slice(first, first + len(layout.rows_of(rank))), *window[1:])
        held = self._rows()[window]
        child = WholeMemoryTensor(self._comm, self.memory_type, layout, held, self._serial)
        child._parent = self  # Keeps the chain from the root alive, for `_release` to follow.
        self._children.add(child)
        return child

    def get_local_tensor(self, host_view: bool = False) -> tuple[Tensor, int]:
        """This rank's rows, and the number of the first."""
        owned = self._layout.rows_of(self._comm.get_rank())
        view = self._view(host_view)
        return (view if self._spread else view[owned.start : owned.stop]), owned.start

    def get_global_tensor(self, host_view: bool = False) -> tuple[Tensor, int]:
        """All rows, and 0."""
        if (self.memory_type, self.memory_location) == ("chunked", "cuda"):
            raise InputError(
                "A 'chunked' tensor on 'cuda' has no global view. Use get_all_chunked_tensor."
            )
        return self._view_of_all(host_view), 0

    def get_all_chunked_tensor(self, host_view: bool = False) -> tuple[list[Tensor], list[int]]:
        """Each rank's rows, and the number of each one's first."""
        bounds = list(self._layout.bounds)
        return list(self._view_of_all(host_view).tensor_split(bounds[1:-1])), bounds[:-1]

    def from_filelist(
        self, filelist: PathLike | Iterable[PathLike], round_robin_size: int = 0
    ) -> None:
        """Load the files' rows in order, or dealt to the ranks `round_robin_size` at a time.

        Rows past the files' end keep their values.
        """
        parts.load(self._comm, self._layout, self._mine_together(), filelist, round_robin_size)

    def from_file_prefix(self, file_prefix: PathLike, part_count: int | None = None) -> None:
        """Load what `to_file_prefix` wrote on `part_count` ranks; by default, on as many as now."""
        with self._comm.agree():
            count = optional_whole_number("part_count", part_count) or self._comm.get_size()
            names = [parts.part_name(file_prefix, part, count) for part in range(count)]
        self.from_filelist(names)

    def local_to_file(self, filename: PathLike) -> None:
        """Write this rank's rows, without header or padding, replacing the file atomically."""
        parts.save(self._comm, self._mine_together(), filename)

    def to_file_prefix(self, file_prefix: PathLike) -> None:
        """Write each rank's rows to `{file_prefix}_part_{rank}_of_{ranks}`."""
        with self._comm.agree():
            name = parts.part_name(file_prefix, self._comm.get_rank(), self._comm.get_size())
        self.local_to_file(name)

    def _rows(self) -> Tensor:
        if self._held is None:
            raise StateError(
                "This WholeMemoryTensor was destroyed. Destroy a tensor only after its last use, "
                "and that of its sub-tensors."
            )
        return self._held

    def _view(self, host_view: bool) -> Tensor:
        if host_view and self.memory_location != "cpu":
            raise InputError("The host cannot view memory on 'cuda'. Pass host_view=False.")
        # A tensor object of the caller's own, so that `requires_grad_` or `t_` never reach ours.
        return self._rows().detach()

    def _view_of_all(self, host_view: bool) -> Tensor:
        if self.memory_type == "distributed":
            raise InputError(
                "A 'distributed' tensor has no view of other ranks' rows. "
                "Use gather or get_local_tensor."
            )
        return self._view(host_view)

    def _mine_together(self) -> Tensor:
        """This rank's rows, once every rank has arrived with the same tensor."""
        with self._comm.agree():
            mine, _ = self.get_local_tensor()
        self._comm.check_same((self._serial, self._layout), "tensors")
        return mine

    def _checking(self) -> AbstractContextManager[None]:
        return self._exchange.checking() if self._spread else nullcontext()

    def _release(self) -> None:
        self._held = None
        self._exchange.release()
        for child in list(self._children):
            child._release()

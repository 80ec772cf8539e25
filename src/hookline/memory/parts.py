"""Part files: rows back to back, with no header and no padding."""

import os
import stat
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from hookline._arguments import as_list, whole_number
from hookline._files import PathLike, as_path, atomic_path, writing
from hookline._tensors import as_bytes
from hookline.errors import DamagedFileError, InputError, WriteError
from hookline.memory.layout import Layout
from hookline.parallel import Communicator

# Rows that cannot go straight between a file and their place pass through a buffer of this size.
BUFFER_BYTES = 16 << 20


class PartFiles:
    """Files read as one run of rows. Only one is open at a time, so there may be any number."""

    def __init__(self, filelist: PathLike | Iterable[PathLike], row_bytes: int) -> None:
        self.paths = [as_path(name) for name in as_list(filelist)]
        if not self.paths:
            raise InputError("The list of files is empty. Name at least one.")
        self.row_bytes = row_bytes
        self.starts = [0, *accumulate(_count_rows(path, row_bytes) for path in self.paths)]
        self.rows = self.starts[-1]

    def read_into(self, rows: Tensor, first: int) -> None:
        """Fill `rows` with the files' rows from number `first` on."""
        if rows.is_contiguous() and rows.is_cpu:
            self._read(rows, first)
            return
        step = max(BUFFER_BYTES // self.row_bytes, 1)
        for start in range(0, len(rows), step):
            place = rows[start : start + step]
            place.copy_(self._read(torch.empty(place.shape, dtype=rows.dtype), first + start))

    def _read(self, rows: Tensor, first: int) -> Tensor:
        missing = as_bytes(rows).numpy().data
        while missing:
            number = bisect_right(self.starts, first) - 1
            count = min(self.starts[number + 1] - first, len(missing) // self.row_bytes)
            path, size = self.paths[number], count * self.row_bytes
            try:
                with path.open("rb") as file:
                    file.seek((first - self.starts[number]) * self.row_bytes)
                    whole = file.readinto(missing[:size]) == size
            except OSError as error:
                raise DamagedFileError(
                    f"Cannot read {path}: {error.strerror}. Check the file and its permissions."
                ) from error
            if not whole:
                raise DamagedFileError(
                    f"{path} became shorter while it was being read. Load it once it is written."
                )
            missing, first = missing[size:], first + count
        return rows


def load(
    comm: Communicator,
    layout: Layout,
    mine: Tensor,
    filelist: PathLike | Iterable[PathLike],
    round_robin_size: int,
) -> None:
    """Fill `mine`, this rank's rows. Nothing changes on any rank unless the files fit."""
    rank, ranks = comm.get_rank(), comm.get_size()
    with comm.agree():
        stripe = whole_number("round_robin_size", round_robin_size, least=0)
        files = PartFiles(filelist, layout.row_bytes)
        count = _share(files.rows, layout, rank, stripe)
    sizes = [(path.name, stop) for path, stop in zip(files.paths, files.starts[1:], strict=True)]
    comm.check_same((stripe, sizes), "files or round_robin_size")
    with comm.agree():
        if stripe and ranks > 1:
            _read_stripes(files, mine[:count], rank, ranks, stripe)
        else:
            files.read_into(mine[:count], layout.bounds[rank])


def save(comm: Communicator, mine: Tensor, filename: PathLike) -> None:
    """Write this rank's rows. No file is replaced until every rank has written its own."""
    with comm.agree():
        path = as_path(filename).resolve()
        with writing(path):
            if path.exists() and not path.is_file():
                raise WriteError(f"{path} is a folder or a device. Choose the name of a file.")
    paths = comm.all_gather_object(path)
    with comm.agree():
        if sum(paths[rank] == path for rank in comm.ranks_on_this_host()) > 1:
            raise InputError(
                f"Several ranks would write {path}. Give each its own name, or use to_file_prefix."
            )
    step = max(BUFFER_BYTES // (mine.shape[1:].numel() * mine.element_size()), 1)
    with (
        comm.agree(),  # On the renaming.
        atomic_path(path) as temporary,
        comm.agree(),  # On the writing.
        writing(path),
        temporary.open("wb") as file,
    ):
        for rows in mine.split(step):
            file.write(as_bytes(rows.cpu()).numpy().data)


def part_name(prefix: PathLike, part: int, count: int) -> str:
    as_path(prefix)
    return f"{os.fspath(prefix)}_part_{part}_of_{count}"


def _count_rows(path: Path, row_bytes: int) -> int:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Every rank must see every file; for files "
            "saved by another number of ranks, pass that number as part_count."
        ) from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is a folder or a device. List the files that hold the rows.")
    rows, extra = divmod(status.st_size, row_bytes)
    if extra:
        raise InputError(
            f"{path} ends in a partial row: its {status.st_size:,} bytes are not a multiple of a "
            f"row's {row_bytes:,}. Check the dtype and the width, and that the file is whole."
        )
    return rows


def _share(rows: int, layout: Layout, rank: int, stripe: int) -> int:
    """How many of the files' `rows` go to `rank`."""
    if rows > layout.shape[0]:
        raise InputError(
            f"The files hold {rows:,} rows, and the tensor only {layout.shape[0]:,}. "
            "Make a larger tensor, or load fewer files."
        )
    owned = layout.rows_of(rank)
    if not stripe:
        return len(range(owned.start, min(owned.stop, rows)))
    rounds, rest = divmod(rows, stripe * (len(layout.bounds) - 1))
    count = rounds * stripe + min(max(rest - rank * stripe, 0), stripe)
    if count > len(owned):
        raise InputError(
            f"round_robin_size {stripe} deals {count:,} rows to rank {rank}, which owns "
            f"{len(owned):,}. Use a smaller size, a larger tensor or a tensor_entry_partition."
        )
    return count


def _read_stripes(files: PartFiles, mine: Tensor, rank: int, ranks: int, stripe: int) -> None:
    """Read long stripes one by one. Short ones are picked out of a buffer of whole rounds."""
    rounds = max(BUFFER_BYTES // (stripe * ranks * files.row_bytes), 1)
    for start in range(0, len(mine), rounds * stripe):
        place = mine[start : start + rounds * stripe]
        first = start * ranks + rank * stripe
        if len(place) <= stripe:
            files.read_into(place, first)
            continue
        local = torch.arange(len(place))
        wanted = local // stripe * stripe * ranks + local % stripe
        span = torch.empty(int(wanted[-1]) + 1, *mine.shape[1:], dtype=mine.dtype)
        files.read_into(span, first)
        place.copy_(span[wanted])

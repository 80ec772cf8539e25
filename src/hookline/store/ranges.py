"""Shard files in a bucket."""

from functools import partial
from typing import cast

import numpy as np

from hookline._buckets import BucketPath, side_by_side
from hookline.errors import DamagedFileError
from hookline.store.integrity import damaged, size_problem
from hookline.store.units import Run, UnitFiles

REQUESTS_AT_ONCE = 32


class BucketFiles(UnitFiles):
    """Each run is a ranged request, and they are made side by side."""

    # A request costs about as much as a few hundred kilobytes more of an answer.
    gap_bytes, run_bytes, piece_bytes = 256 << 10, 8 << 20, 128 << 20
    at_once = REQUESTS_AT_ONCE

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        side_by_side(partial(self._read_run, out), self.runs(indices), self.at_once)

    def _read_run(self, out: np.ndarray, run: Run) -> None:
        path = self.path(run.shard)
        try:
            with self.filling(run, out) as content:
                cast(BucketPath, path).read_into(run.offset, content)
        except (OSError, DamagedFileError) as error:
            problem = size_problem(path, int(self.sizes[run.shard]))
            raise damaged([problem or f"{path} changed while it was being read"]) from error

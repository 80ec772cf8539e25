"""Background threads that work ahead of the consumer and end with its loop."""

import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

BATCHES_AHEAD = 4
_NAME = "hookline-feed"


def _run_operators_serially() -> None:
    """Keep this thread from starting an OpenMP team of its own.

    A second team competes with the consumer's, and makes GNU OpenMP stop spinning between the
    consumer's operators. `torch.set_num_threads` would also change every thread started later.
    """
    torch.get_num_threads()  # PyTorch sets a thread's count on first use, which would undo ours
    with suppress(AttributeError, OSError):  # a build without OpenMP
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(threads, _NAME, initializer=_run_operators_serially)
    exiting = sys.is_finalizing  # by then Python has joined the threads and is emptying modules
    try:
        yield pool
    finally:
        if not exiting():
            # The garbage collector may close a dropped loop from one of that loop's own threads.
            from_inside = threading.current_thread().name.startswith(_NAME)
            pool.shutdown(wait=not from_inside, cancel_futures=True)


def batch_threads() -> int:
    return min(torch.get_num_threads(), BATCHES_AHEAD)


def map_ahead(
    pool: ThreadPoolExecutor, work: Callable[[Task], Result], tasks: Iterable[Task]
) -> Iterator[Result]:
    """`map(work, tasks)`, a few results ahead. An error is raised in its own result's turn."""
    futures = (pool.submit(work, task) for task in tasks)
    pending = deque(islice(futures, BATCHES_AHEAD))
    while pending:
        pending[0].result()
        pending.extend(islice(futures, 1))
        yield pending.popleft().result()

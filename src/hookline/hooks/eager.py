"""Run compiled models eagerly while they are hooked.

A compiled graph does not notice hooks that were added after it was traced, and would skip them.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_lock = threading.Lock()
_stance = ExitStack()
_holders = 0


@contextmanager
def eager() -> Iterator[None]:
    """The stance is process-wide and blocks may end in any order, so the last out restores it."""
    global _holders
    with _lock:
        if not _holders:
            # `set_stance` takes effect, and notes what to restore, when it is constructed.
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _stance.close()

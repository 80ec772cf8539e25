"""Notes and progress on stderr: from rank 0 only, and only where someone is watching."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

# Control characters and direction overrides would let a user's text rewrite the terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LOG_LINES = 15

_verbose: ContextVar[bool] = ContextVar("verbose", default=False)


def printable(text: str, *, keep_newlines: bool = False) -> str:
    """`text` with every character that a terminal would act on written as an escape."""
    lines = text.split("\n") if keep_newlines else [text]
    return "\n".join(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], line) for line in lines)


def format_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def first_few(items: Iterable[object], most: int, show: Callable[[object], str] = repr) -> str:
    """A list for a message, which says how many it leaves out."""
    items = list(items)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(show, items[:most])) + rest


def is_first_rank() -> bool:
    """Whether this process is alone, or is rank 0 of the communicator's process group."""
    # Importing PyTorch takes seconds, and a process that has not done so has joined no job.
    dist = sys.modules.get("torch.distributed")
    return not (dist and dist.is_available() and dist.is_initialized() and dist.get_rank())


@contextmanager
def verbose() -> Iterator[None]:
    """Report even when stderr is a file or a pipe, as the command line does."""
    token = _verbose.set(True)
    try:
        yield
    finally:
        _verbose.reset(token)


def _interactive() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def _watched() -> bool:
    return is_first_rank() and (_verbose.get() or _interactive())


def say(message: str) -> None:
    if _watched():
        print(printable(message, keep_newlines=True), file=sys.stderr, flush=True)


@contextmanager
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a bar with the time remaining. Yields a function that advances it by some amount."""
    if not _watched():
        yield lambda amount: None
    elif not _interactive():
        yield _log_lines(description, total, done)
    else:
        from rich import progress as bars
        from rich.console import Console

        with bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            redirect_stdout=False,
            refresh_per_second=2,
        ) as bar:
            task = bar.add_task(printable(description), total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)


def _log_lines(description: str, total: int | None, done: int) -> Callable[[int], None]:
    """A log file gets an occasional line in place of a bar."""
    first = done
    started = printed = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        if done == first or (now - printed < _SECONDS_BETWEEN_LOG_LINES and done != total):
            return
        printed = now
        if total is None:
            say(f"{description}: {done:,}")
        else:
            left = timedelta(seconds=round((now - started) * max(total - done, 0) / (done - first)))
            say(f"{description}: {done:,} of {total:,}, {left} remaining")

    return advance


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__

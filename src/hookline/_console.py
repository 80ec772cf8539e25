"""Notes and progress: from rank 0 only, and only where someone is watching."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from html import escape
from typing import Any

# Control characters and direction overrides would let a user's text rewrite the terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LOG_LINES, _SECONDS_BETWEEN_REDRAWS = 15, 0.5

Advance = Callable[[int], None]

_verbose: ContextVar[bool] = ContextVar("verbose", default=False)
_displays: list[Any] = []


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


def _in_notebook() -> bool:
    """Whether a Jupyter kernel runs this code. A script may import IPython all the same."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _in_terminal() -> bool:
    # While bars show, stderr is Rich's stand-in, which in older releases denies being a terminal.
    return bool(_displays) or (sys.stderr is not None and sys.stderr.isatty())


def _watched() -> bool:
    return is_first_rank() and (_verbose.get() or _in_notebook() or _in_terminal())


def say(message: str) -> None:
    if _watched():
        print(printable(message, keep_newlines=True), file=sys.stderr, flush=True)


@contextmanager
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Show a bar with the time remaining. Yields a function that advances it by some amount."""
    if not _watched():
        yield lambda amount: None
    else:
        show = _notebook_bar if _in_notebook() else _terminal_bar if _in_terminal() else _log_lines
        with show(_Count(printable(description), total, done)) as advance:
            yield advance


class _Count:
    """How far some work has come."""

    def __init__(self, description: str, total: int | None, done: int) -> None:
        self.description, self.total = description, total
        self.done = self._first = done
        self._started = self._shown = time.monotonic()

    def add(self, amount: int, every: float) -> bool:
        """Whether to show the count now: `every` so many seconds, and at its end."""
        self.done += amount
        if not amount or (time.monotonic() - self._shown < every and self.done != self.total):
            return False
        self._shown = time.monotonic()
        return True

    def __str__(self) -> str:
        if self.total is None:
            return f"{self.description}: {self.done:,}"
        text = f"{self.description}: {self.done:,} of {self.total:,}"
        if not self._first < self.done < self.total:
            return text
        pace = (time.monotonic() - self._started) / (self.done - self._first)
        return f"{text}, {timedelta(seconds=round(pace * (self.total - self.done)))} remaining"


@contextmanager
def _log_lines(count: _Count) -> Iterator[Advance]:
    """A log file gets an occasional line in place of a bar."""
    yield lambda amount: say(str(count)) if count.add(amount, _SECONDS_BETWEEN_LOG_LINES) else None


@contextmanager
def _notebook_bar(count: _Count) -> Iterator[Advance]:
    """One output that is updated in place. Rich's bar would need ipywidgets here."""
    from IPython.display import display

    def content(ended: bool = False) -> dict[str, str]:
        # A bar with no value sways, which suits work of unknown length for as long as it runs.
        total = count.total or (ended and max(count.done, 1))
        amounts = f' value="{count.done}" max="{total}"' if total else ""
        html = f"<progress{amounts}></progress> <code>{escape(str(count))}</code>"
        return {"text/plain": str(count), "text/html": html}

    def advance(amount: int) -> None:
        if count.add(amount, _SECONDS_BETWEEN_REDRAWS):
            output.update(content(), raw=True)

    output = display(content(), raw=True, display_id=True)
    try:
        yield advance
    finally:
        output.update(content(ended=True), raw=True)


@contextmanager
def _terminal_bar(count: _Count) -> Iterator[Advance]:
    from rich import progress as bars
    from rich.console import Console

    with ExitStack() as stack:
        # Two displays would draw over each other, so work within other work joins its display.
        if not _displays:
            display = bars.Progress(
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(),
                bars.MofNCompleteColumn(),
                bars.TimeRemainingColumn(elapsed_when_finished=True),
                console=Console(stderr=True),
                redirect_stdout=False,
                refresh_per_second=1 / _SECONDS_BETWEEN_REDRAWS,
            )
            _displays.append(stack.enter_context(display))
            stack.callback(_displays.clear)
        shown = _displays[0]
        task = shown.add_task(count.description, total=count.total, completed=count.done)
        yield lambda amount: shown.advance(task, amount)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__

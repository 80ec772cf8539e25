"""The report as a file, and as a notebook's output."""

from pathlib import Path

from hookline._console import format_bytes
from hookline._display import html_table
from hookline.pages.page import LARGEST_INLINE_BYTES, Page

REPORT = Page("report", ("data", "examples", "detail", "filters", "list", "main"))
# A frame is narrow, so the figures and plots would fill it: there the latents come first.
_IN_A_FRAME = "body { display: flex; flex-flow: column } .overview { order: 1; margin: 14px 0 }"


def inline(path: Path) -> str | None:
    if not REPORT.is_at(path):
        return None
    if (size := path.stat().st_size) > LARGEST_INLINE_BYTES:
        reason = f"At {format_bytes(size)}, it is too large to keep in a notebook."
        remedy = "Open it in a browser, or write a report of fewer latents=."
        return html_table(f"Report {path}", [(reason,), (remedy,)])
    return REPORT.framed(path.read_bytes(), 900, _IN_A_FRAME)

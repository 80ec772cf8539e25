"""Joins the template, style, scripts and data into one HTML file that loads nothing else."""

import base64
import hashlib
import json
import warnings
import zlib
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from hookline import __version__
from hookline._console import format_bytes
from hookline._display import html_table
from hookline.errors import HooklineWarning

LARGEST_INLINE_BYTES = 20_000_000
_MARK = '<meta name="generator" content="Hookline report">'
# A frame's links would otherwise lead to the notebook's own address. And a frame is narrow, so the
# figures and plots would fill it: there the latents come first.
_IN_A_FRAME = (
    '<base href="about:srcdoc">'
    "<style>body { display: flex; flex-direction: column }"
    ".overview { order: 1; margin: 14px 0 }</style>"
)
_SCRIPTS = ("data", "elements", "examples", "detail", "filters", "list", "main")


def note(reason: str) -> None:
    """Warn that the page lacks something. `write_report` also prints the warning on the page."""
    warnings.warn(reason, HooklineWarning, stacklevel=2)


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return start.startswith(b"<!doctype html>") and _MARK.encode() in start


def inline(path: Path) -> str | None:
    """The report as a notebook's output, in a frame that can reach neither it nor the kernel."""
    if not is_report(path):
        return None
    if (size := path.stat().st_size) > LARGEST_INLINE_BYTES:
        reason = f"At {format_bytes(size)}, it is too large to keep in a notebook."
        remedy = "Open it in a browser, or write a report of fewer latents=."
        return html_table(f"Report {path}", [(reason,), (remedy,)])
    html = path.read_text(encoding="utf-8").replace(_MARK, _MARK + _IN_A_FRAME, 1)
    return (
        '<iframe sandbox="allow-scripts" title="Hookline report" width="100%" height="900" '
        f'style="border:0" srcdoc="{escape(html)}"></iframe>'
    )


def render(summary: dict[str, Any], data: dict[str, Any], notes: list[str]) -> bytes:
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    html = environment.from_string(_asset("page.html")).render(
        **summary,
        notes=notes,
        mark=_MARK,
        version=__version__,
        style=_asset("page.css"),
        script=script,
        script_hash=to_base64(hashlib.sha256(script.encode()).digest()),
        # Without a "<", no text can end the element that holds the data.
        data=json.dumps(data, default=_pack, separators=(",", ":")).replace("<", "\\u003c"),
    )
    return html.encode(errors="backslashreplace")


def to_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _pack(array: np.ndarray) -> dict[str, str]:
    """An array as compressed bytes, which a browser reads far faster than a list of numbers."""
    name, code = "Float32", "<f4"
    if array.dtype.kind != "f":
        fits = np.abs(array).max(initial=0) < 2**31
        name, code = ("Int32", "<i4") if fits else ("Float64", "<f8")
    return {"type": name, "deflated": to_base64(zlib.compress(array.astype(code).tobytes(), 4))}


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")

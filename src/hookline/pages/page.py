"""What all pages share: one HTML file of template, style, scripts and data, which loads nothing."""

import base64
import hashlib
import json
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from hookline import __version__
from hookline._files import local_copy, temporary_name, write_atomically, writing
from hookline.errors import HooklineWarning, InputError

LARGEST_INLINE_BYTES = 20_000_000
_SHARED_SCRIPTS = ("unpack", "elements", "passages", "latents")


@dataclass(frozen=True)
class Page:
    """A kind of page, whose files are in `pages/<kind>/assets/`.

    Its `page.html` extends `assets/base.html`, its `page.css` follows the shared style, and its
    scripts follow the shared ones in one module, where `data` holds what `render` was given.
    """

    kind: str
    scripts: Sequence[str] = ()

    @property
    def _mark(self) -> str:
        return f'<meta name="generator" content="Hookline {self.kind}">'

    def render(
        self, fields: Mapping[str, Any], data: Mapping[str, Any], notes: Sequence[str] = ()
    ) -> bytes:
        """`fields` are for the template. `data` is JSON, whose dicts may also hold NumPy arrays."""
        own = f"{self.kind}/assets"
        names = [f"assets/{name}.js" for name in _SHARED_SCRIPTS]
        script = _joined(*names, *(f"{own}/{name}.js" for name in self.scripts))
        environment = jinja2.Environment(
            loader=jinja2.FunctionLoader(_joined), autoescape=True, undefined=jinja2.StrictUndefined
        )
        html = environment.get_template(f"{own}/page.html").render(
            **fields,
            notes=notes,
            mark=self._mark,
            version=__version__,
            style=_joined("assets/base.css", f"{own}/page.css"),
            script=script,
            script_hash=to_base64(hashlib.sha256(script.encode()).digest()),
            # Without a "<", no text can end the element that holds the data.
            data=json.dumps(data, default=_pack, separators=(",", ":")).replace("<", "\\u003c"),
        )
        return html.encode(errors="backslashreplace")

    def is_at(self, path: Path) -> bool:
        """Whether the file is a page of this kind."""
        if not path.is_file():
            return False
        with local_copy(path) as local, local.open("rb") as file:
            start = file.read(256)
        return start.startswith(b"<!doctype html>") and self._mark.encode() in start

    def claim(self, path: Path) -> None:
        """Refuse, before any long work, a file that is not ours or that cannot be written."""
        if path.is_dir():
            example = path / f"{self.kind}.html"
            raise InputError(f"{path} is a folder. Name a file, such as {example}.")
        with writing(path):
            if path.exists() and not self.is_at(path):
                raise InputError(
                    f"{path} exists and is not a Hookline {self.kind}, so it was left as it is. "
                    "Choose another name."
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_name(path).touch()
            temporary_name(path).unlink()

    def write(self, path: Path, content: bytes) -> None:
        """Write a page, which may replace an earlier one of its kind but no other file."""
        self.claim(path)
        write_atomically(path, content)

    def framed(self, content: bytes, height: int, style: str = "") -> str:
        """The page as a notebook's output, in a frame that can reach neither it nor the kernel."""
        # A frame's links would otherwise lead to the notebook's own address.
        head = f'{self._mark}<base href="about:srcdoc"><style>{style}</style>'
        html = content.decode().replace(self._mark, head, 1)
        return (
            f'<iframe sandbox="allow-scripts" title="Hookline {self.kind}" width="100%" '
            f'height="{height}" style="border:0" srcdoc="{escape(html)}"></iframe>'
        )


def note(reason: str) -> None:
    """Warn that the page lacks something. `write_report` also prints the warning on the page."""
    warnings.warn(reason, HooklineWarning, stacklevel=2)


def without_folders(name: str) -> str:
    """Shorten absolute paths to their last part, since the page will be read on other machines."""
    return ", ".join(Path(one).name if Path(one).is_absolute() else one for one in name.split(", "))


def to_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _pack(array: np.ndarray) -> dict[str, str]:
    """An array as compressed bytes, which a browser reads far faster than a list of numbers."""
    name, code = "Float32", "<f4"
    if array.dtype.kind != "f":
        fits = np.abs(array).max(initial=0) < 2**31
        name, code = ("Int32", "<i4") if fits else ("Float64", "<f8")
    return {"type": name, "deflated": to_base64(zlib.compress(array.astype(code).tobytes(), 4))}


def _joined(*names: str) -> str:
    return "\n".join(Path(__file__).parent.joinpath(name).read_text("utf-8") for name in names)

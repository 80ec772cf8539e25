"""How a result shows itself in a notebook or as text."""

from collections.abc import Iterable, Sequence
from html import escape

from hookline._console import printable

# Notebooks typeset whatever stands between dollar signs, except under these classes.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"


def html_table(title: str, rows: Iterable[Sequence[object]]) -> str:
    """A table whose rows each begin with a heading. Cells show as text, whatever they hold."""
    lines = "".join(
        f"<tr>{_cell('th', first)}{''.join(_cell('td', cell) for cell in rest)}</tr>"
        for first, *rest in rows
    )
    return f'<table class="{_NO_MATHS}">{_cell("caption", title)}{lines}</table>'


def as_html(text: object) -> str:
    return escape(printable(str(text)))


def _cell(tag: str, text: object) -> str:
    return f'<{tag} style="text-align:left">{as_html(text)}</{tag}>'


def one_line(kind: str, *facts: object, **named: object) -> str:
    """A repr of the facts that are known, with numbers to three digits."""
    shown = [str(fact) for fact in facts if fact] + [
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r}"
        for name, value in named.items()
        if value is not None
    ]
    return printable(f"{kind}({', '.join(shown)})")


def text_table(title: str, rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns under a title. The first row heads them, and an empty column is left out."""
    from rich.cells import cell_len

    columns = [[printable(str(cell)) for cell in column] for column in zip(*rows, strict=True)]
    padded = []
    for column in (column for column in columns if any(column[1:])):
        width = max(map(cell_len, column))
        padded.append([cell + " " * (width - cell_len(cell)) for cell in column])
    lines = ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
    return "\n".join([printable(title), *lines])

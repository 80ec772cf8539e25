"""Small plots as SVG text, to write to a file or to put inside a page."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from hookline._console import printable
from hookline.pages.axes import Axis, fit_axis, named_axis, shorten

Point = tuple[float, float]

_LIGHT = ("#4f46e5", "#ea580c", "#0d9488", "#db2777", "#65a30d", "#0284c7", "#a16207", "#64748b")
_DARK = ("#a5b4fc", "#fb923c", "#2dd4bf", "#f472b6", "#a3e635", "#38bdf8", "#facc15", "#94a3b8")
# Light colours are attributes, so that a viewer without CSS still draws them.
_STYLE = (
    "@media (prefers-color-scheme:dark){.hl-plot .paper{fill:#191b22}.hl-plot .grid{stroke:#2b2e39}"
    ".hl-plot text{fill:#9aa1b2}.hl-plot .strong{fill:#e8eaf0}"
    + "".join(f".hl-plot .s{number}{{color:{colour}}}" for number, colour in enumerate(_DARK))
    + "}"
)
_DASHES = ("none", "6 4", "2 4")
_CHARACTER = 6.8  # the width of an average character, to leave room for text
_MOST_MARKERS = 40
_NOT_XML = re.compile("[\ufffe\uffff]")


class _Canvas:
    """A titled frame with two axes, and the marks drawn in it."""

    def __init__(self, x: Axis, y: Axis, size: tuple[int, int], slanted: bool = False) -> None:
        self.x, self.y, self.slanted = x, y, slanted
        self.width, height = size
        self.left = 36 + _CHARACTER * max(map(len, y.ticks.values()))
        self.right, self.top, self.bottom = self.width - 22, 46, height - 50
        self.height = height + (0.5 * _CHARACTER * max(map(len, x.ticks.values())) * slanted)
        self.label_y = self.height - 13
        self.marks: list[str] = []

    def at(self, x: float, y: float) -> Point:
        return (
            round(self.left + self.x.fraction(x) * (self.right - self.left), 1),
            round(self.bottom - self.y.fraction(y) * (self.bottom - self.top), 1),
        )

    def add_legend(self, names: Iterable[str]) -> None:
        x, y = self.left, self.height + 6
        for number, name in enumerate(names):
            name = shorten(name, int((self.right - self.left - 26) / _CHARACTER))
            width = 26 + _CHARACTER * len(name)
            if x > self.left and x + width > self.right:
                x, y = self.left, y + 20
            self.marks.append(_series(number, f'<path d="M{x:.0f} {y - 4:.0f}h18"/>'))
            self.marks.append(_text(name, x + 24, y, "start"))
            x += width + 14
        self.height = y + 16

    def svg(self, title: str, x_label: str, y_label: str) -> str:
        middle = (self.top + self.bottom) / 2
        size = f'width="{self.width}" height="{self.height:.0f}"'
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" class="hl-plot" role="img" {size} '
            f'viewBox="0 0 {self.width} {self.height:.0f}" aria-label="{_escape(title)}" '
            'font-family="system-ui,sans-serif" font-size="12" fill="#5b6274">',
            f'<style>{_STYLE}</style><rect class="paper" {size} rx="10" fill="#fff"/>',
            _text(title, 16, 26, "start", 'class="strong" fill="#1b1e28" font-weight="600"'),
            *self._grid(),
            _text(x_label, (self.left + self.right) / 2, self.label_y, "middle"),
            _text(y_label, 20, middle, "middle", f'transform="rotate(-90 20 {middle:.0f})"'),
            *self.marks,
            "</svg>",
        ]
        return "\n".join(parts)

    def _grid(self) -> Iterable[str]:
        for value, label in self.y.ticks.items():
            y = self.at(self.x.low, value)[1]
            yield f'<path class="grid" stroke="#e6e8ee" d="M{self.left:.0f} {y}H{self.right}"/>'
            yield _text(label, self.left - 8, y + 4, "end")
        for value, label in self.x.ticks.items():
            x, y = self.at(value, self.y.low)[0], self.bottom + 18
            yield f'<path class="grid" stroke="#e6e8ee" d="M{x} {self.bottom}v5"/>'
            if self.slanted:
                yield _text(label, x, y, "end", f'transform="rotate(-30 {x} {y})"')
            else:
                yield _text(label, x, y, "middle")


def line_plot(
    series: Mapping[str, Sequence[Point]],
    *,
    title: str,
    x_label: str,
    y_label: str,
    log_x: bool = False,
    log_y: bool = False,
    x_names: Sequence[str] | Mapping[float, str] | None = None,
    size: tuple[int, int] = (640, 380),
) -> str:
    """Draw each series as a line through its points, in their order.

    `x_names` labels the x values 0, 1, 2... (or those that it maps) in place of numbers. A point
    that the axes cannot hold (undefined, or not positive on a log axis) is left out.
    """
    shown = {
        name: [(x, y) for x, y in points if _fits(x, log_x) and _fits(y, log_y)]
        for name, points in series.items()
    }
    xs = [x for points in shown.values() for x, _ in points]
    ys = [y for points in shown.values() for _, y in points]
    x_axis = named_axis(x_names, xs, log_x) if x_names else fit_axis(xs, log_x, snap=False)
    longest = max(map(len, x_axis.ticks.values()))
    crowded = bool(x_names) and longest * _CHARACTER > (size[0] - 90) / len(x_axis.ticks)
    canvas = _Canvas(x_axis, fit_axis(ys, log_y, snap=True), size, slanted=crowded)
    for number, (name, points) in enumerate(shown.items()):
        canvas.marks.append(_series(number, _line(canvas, name, points)))
    if list(shown) not in ([], [y_label]):
        canvas.add_legend(shown)
    return canvas.svg(title, x_label, y_label)


def histogram_plot(
    edges: Sequence[float],
    counts: Sequence[int],
    *,
    title: str,
    x_label: str,
    y_label: str,
    log_x: bool = False,
    size: tuple[int, int] = (640, 380),
) -> str:
    """Draw a bar of `counts[i]` between `edges[i]` and `edges[i + 1]`."""
    canvas = _Canvas(
        fit_axis(edges, log_x, snap=False), fit_axis([0, 1, *counts], False, True), size
    )
    bars = []
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        (left, top), (right, bottom) = canvas.at(low, count), canvas.at(high, 0)
        bars.append(
            f'<rect x="{left + 0.5:.1f}" y="{top}" width="{max(right - left - 1, 0.5):.1f}" '
            f'height="{bottom - top:.1f}" rx="1.5" fill="currentColor" stroke="none">'
            f"<title>{low:.2g} to {high:.2g}: {count:,}</title></rect>"
        )
    canvas.marks.append(_series(0, "".join(bars)))
    return canvas.svg(title, x_label, y_label)


def _line(canvas: _Canvas, name: str, points: list[Point]) -> str:
    places = [canvas.at(x, y) for x, y in points]
    marks = ['<polyline points="{}"/>'.format(" ".join(f"{x},{y}" for x, y in places))]
    if len(points) <= _MOST_MARKERS:
        marks += [
            f'<circle cx="{x}" cy="{y}" r="3.5" fill="currentColor" stroke="none">'
            f"<title>{_escape(name)}: {point[0]:.4g}, {point[1]:.4g}</title></circle>"
            for (x, y), point in zip(places, points, strict=True)
        ]
    return "".join(marks)


def _series(number: int, marks: str) -> str:
    turn, colour = divmod(number, len(_LIGHT))
    return (
        f'<g class="s{colour}" color="{_LIGHT[colour]}" fill="none" stroke="currentColor" '
        'stroke-width="2" stroke-linejoin="round" stroke-linecap="round" '
        f'stroke-dasharray="{_DASHES[turn % len(_DASHES)]}">{marks}</g>'
    )


def _fits(value: float | None, log: bool) -> bool:
    return value is not None and math.isfinite(value) and (value > 0 or not log)


def _escape(text: str) -> str:
    return escape(_NOT_XML.sub("\ufffd", printable(str(text))))


def _text(text: str, x: float, y: float, anchor: str, attributes: str = "") -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {attributes}>{_escape(text)}</text>'
    )

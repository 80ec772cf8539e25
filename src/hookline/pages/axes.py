"""A plot's axes: their ranges, ticks and labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hookline._console import printable


@dataclass(frozen=True)
class Axis:
    """A range of values, and the places on it that get a label."""

    low: float
    high: float
    ticks: dict[float, str]
    log: bool = False

    def fraction(self, value: float) -> float:
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def fit_axis(values: Sequence[float], log: bool, snap: bool) -> Axis:
    """An axis that holds `values`. With `snap` it ends on ticks."""
    low, high = min(values, default=1.0), max(values, default=1.0)
    if math.isclose(low, high):
        low, high = sorted((low / 2, high * 1.5 or 1))
    ticks = _log_ticks(low, high) if log else _even_ticks(low, high)
    if snap:
        low, high = ticks[0], ticks[-1]
    inside = [tick for tick in ticks if low <= tick <= high] or [low, high]
    return Axis(low, high, {tick: _number(tick, log) for tick in inside}, log)


def named_axis(names: Sequence[str] | Mapping[float, str], xs: list[float], log: bool) -> Axis:
    ticks = list(names.items() if isinstance(names, Mapping) else enumerate(names))
    span = fit_axis([*xs, *(x for x, _ in ticks)], log, snap=False)
    shown = ticks[:: math.ceil(len(ticks) / 20)]
    margin = 0 if log else (span.high - span.low) / 14
    labels = {x: shorten(name, 24) for x, name in shown}
    return Axis(span.low - margin, span.high + margin, labels, log)


def _even_ticks(low: float, high: float) -> list[float]:
    """Round numbers from at most `low` to at least `high`."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= high - low)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    if high / low > 300:
        stride = math.ceil((last - first) / 6)
        return [10.0**power for power in range(first, last + stride, stride)]
    factors = (1, 2, 5) if high / low > 5 else (1, 1.5, 2, 3, 5, 7)
    ticks = [factor * 10.0**power for power in range(first - 1, last + 2) for factor in factors]
    start = max(tick for tick in ticks if tick <= low)
    stop = min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if start <= tick <= stop]


def _number(value: float, log: bool) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    short = f"{value:.0e}".replace("e-0", "e-")
    return short if log and value < 0.01 and math.isclose(float(short), value) else f"{value:g}"


def shorten(text: str, most: int) -> str:
    """The end of a long name, which is where the paths of sites differ."""
    text = printable(str(text))
    return text if len(text) <= most else "…" + text[1 - most :]

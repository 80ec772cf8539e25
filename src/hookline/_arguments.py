"""Checks of callers' arguments, so that one mistake gets one message wherever it is made."""

import math
import operator
import os
from collections.abc import Iterable
from typing import Any

from hookline.errors import InputError

# Beyond this, sums of counts would overflow NumPy's and PyTorch's integers.
_TOO_LARGE = 2**62


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as an int, of any size if `least` is None. Floats such as `2e9` pass."""
    try:
        whole = isinstance(value, float) and value.is_integer()
        number = int(value) if whole else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise InputError(f"{name} is {value!r:.60}. Give a whole number.")
    if least is not None and number < least:
        raise InputError(f"{name} is {number}. Give {least} or more.")
    if least is not None and number >= _TOO_LARGE:
        raise InputError(f"{name} is {value!r:.60}. Give a number below 2**62.")
    return number


def optional_whole_number(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value)


def seconds_from_environment(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"{name} is {text!r:.60}. Give a number of seconds above 0, or unset it.")
    return seconds


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise InputError(f"{name} is {value!r}. Choose from: {', '.join(map(repr, choices))}.")


def as_list(value: Any) -> list[Any]:
    """One value or several, as a list. A string is one value."""
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return list(value) if several else [value]


def length_of(batches: Any) -> int | None:
    """A `DataLoader` always has `__len__`, and raises from it when its data set has none."""
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None

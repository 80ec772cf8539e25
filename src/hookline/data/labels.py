"""Labels: integers stay integers, floats stay floats, and anything else becomes an id."""

import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from hookline.errors import HooklineWarning, InputError

_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})")
# A code such as 007, or an id too long for int64, matches neither pattern and becomes a class name.
_FLOAT = re.compile(r"[+-]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[+-]?[0-9]+)?", re.I)
_LOCAL_NUMBER = re.compile(r"[-+\u2212($€£ ]*\d[\d.,'\u2019\s]*[-%)$€£ ]*")
_NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "\\n", "inf", "-inf"}


def is_number(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text) or (_FLOAT.fullmatch(text) and math.isfinite(float(text))))


class Labels:
    """Works out the labels' type. Call `add` with each as text, then `settle`, then `encode`."""

    def __init__(self) -> None:
        self.names: list[str] | None = None
        self._ids: dict[str, int] = {}
        self._whole = True
        self._a_number: str | None = None
        self._words: dict[str, str] = {}  # Non-numeric label -> where it first appears.

    def add(self, label: str, where: str) -> None:
        if is_number(label):
            self._a_number = label
            self._whole = self._whole and bool(_INTEGER.fullmatch(label))
        else:
            self._words.setdefault(label, where)

    def settle(self, again: Callable[[], Iterable[str]]) -> None:
        """Decide between numbers and class names.

        `add` keeps no numeric labels, as there may be millions. If they turn out to be class names,
        `again` is called to list all the labels once more.
        """
        if not self._words:
            return
        self._refuse_disguised_numbers()
        self.names = sorted(set(again()) if self._a_number else self._words)
        self._ids = {name: number for number, name in enumerate(self.names)}
        spellings: dict[str, str] = {}
        for name in self.names:
            plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            if (other := spellings.setdefault(plain, name)) != name:
                _warn(f"The labels {other!r} and {name!r} look alike, but are two classes.")
                break

    def _refuse_disguised_numbers(self) -> None:
        label, where = next(iter(self._words.items()))
        if self._a_number and all(word.casefold() in _NO_VALUE for word in self._words):
            raise InputError(
                f"{where}: the label is {label!r}, where the others are numbers. "
                "Give this record a label, or remove it."
            )
        if all(word.isascii() and word.isdigit() for word in self._words):
            return
        if all(_LOCAL_NUMBER.fullmatch(word) for word in self._words):
            raise InputError(
                f"{where}: the label {label!r} may be a number, but which one is ambiguous. Write "
                "numbers plainly, as in -1234.5, or start the names of classes with a letter."
            )
        if self._a_number:
            _warn(
                f"{where}: the label {label!r} is not a number, so all labels are taken as names "
                f"of classes, {self._a_number!r} too."
            )

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        if self.names is not None:
            return np.array([self._ids[label] for label in labels], dtype=np.int64)
        if self._whole:
            return np.array([int(label) for label in labels], dtype=np.int64)
        return np.array([float(label) for label in labels])


def _warn(message: str) -> None:
    warnings.warn(message, HooklineWarning, stacklevel=2)

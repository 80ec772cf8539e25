"""A coder's latents as one run of numbers, which goes through a set one layer after another."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from hookline._arguments import as_list
from hookline.analysis.attaching import latent_number
from hookline.coders import AnyCoder, Transcoders
from hookline.coders.kinds import blocks_of
from hookline.errors import InputError

Latent = int | tuple[int, int]
"""As `steer` takes it: a number, or in a set a layer and the number within it."""


class Numbering:
    """Any coder but a set is one layer. Its components, if any, follow one another too."""

    def __init__(self, coder: AnyCoder) -> None:
        self._coder, self.is_set = coder, isinstance(coder, Transcoders)
        self.labels: Mapping[Any, str] = coder.labels
        self.sizes = [block.labels.total for block in blocks_of(coder)]
        self.starts = np.cumsum([0, *self.sizes])
        """Each layer's first number, and then the total."""

    def layers_of(self, numbers: Any) -> ndarray:
        return np.searchsorted(self.starts, numbers, "right") - 1

    def name(self, number: int) -> Latent:
        layer = int(self.layers_of(number))
        return (layer, int(number - self.starts[layer])) if self.is_set else int(number)

    def label(self, number: int) -> str | None:
        return self.labels.get(self.name(number))

    def by_layer(self, numbers: ndarray) -> list[ndarray]:
        """For each layer, those of `numbers` that are its own, counted from its first latent."""
        return [numbers[(a <= numbers) & (numbers < b)] - a for a, b in pairwise(self.starts)]

    def as_list(self, given: Any) -> list[Any]:
        """One latent, or several. In a set, a tuple of two numbers is one."""
        if getattr(given, "ndim", None) == 0 or (self.is_set and is_pair(given)):
            return [given]
        return as_list(given)

    def choose(self, latents: Iterable[Latent]) -> ndarray:
        """The numbers of `latents`, sorted, once each. A bare number is chosen in every layer."""
        return np.unique(np.array(self.in_order(latents), np.int64))

    def in_order(self, latents: Iterable[Latent]) -> list[int]:
        if not isinstance(latents, Iterable):
            raise InputError(f"latents is {latents!r}. Give a list or a range of latents' numbers.")
        if not (chosen := [number for latent in latents for number in self._numbers(latent)]):
            last = max(self.sizes) - 1
            raise InputError(f"No latents were chosen. Choose some from 0 to {last}.")
        return chosen

    def _numbers(self, latent: Any) -> Iterator[int]:
        if isinstance(latent, tuple | list) and not self.is_set:
            raise InputError("Only a set of transcoders has layers. Give latents by number alone.")
        if self.is_set and isinstance(latent, tuple | list | str):
            yield latent_number(self._coder, latent)
            return
        latent, most = (
            latent.item() if isinstance(latent, torch.Tensor) else latent,
            max(self.sizes),
        )
        if not isinstance(latent, int | np.integer) or not 0 <= latent < most:
            raise InputError(f"There is no latent {latent!r}. Choose from 0 to {most - 1}.")
        for start, size in zip(self.starts, self.sizes, strict=False):
            if latent < size:
                yield int(start + latent)


def is_number(given: Any) -> bool:
    return isinstance(given, Real) or getattr(given, "ndim", None) == 0


def is_pair(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and all(map(is_number, given))


def as_text(latent: Latent) -> str:
    """As the page and the command line write it: 127, or 3/127."""
    return "/".join(map(str, latent)) if isinstance(latent, tuple) else str(latent)

"""What people call a coder's latents: a mapping from latent to text that checks both."""

from collections.abc import Iterator, MutableMapping, Sequence
from numbers import Integral
from typing import Any

from hookline._console import printable
from hookline.errors import InputError


def counted(what: str, given: Any, total: int) -> int:
    """`given` as the number of one of `total` latents or layers."""
    number = given.item() if getattr(given, "ndim", None) == 0 else given
    if isinstance(number, bool) or not isinstance(number, Integral) or not 0 <= int(number) < total:
        raise InputError(f"There is no {what} {number!r:.60}. Choose from 0 to {total - 1}.")
    return int(number)


def layer_and_latent(name: Any, sizes: Sequence[int]) -> tuple[int, int]:
    """`name` as a latent of a set whose layers have these sizes."""
    if not isinstance(name, tuple | list) or len(name) != 2:
        raise InputError(
            "A set's latent is named by its layer and its number there, as in (3, 127), or 3/127 "
            f"on the command line, but one is {name!r}."
        )
    layer = counted("layer", name[0], len(sizes))
    return layer, counted("latent", name[1], sizes[layer])


def labelled(name: object, label: str | None) -> str:
    """A latent's name as a terminal shows it: 7 ("juries")."""
    return f'{name} ("{printable(label)}")' if label else str(name)


class Labels(MutableMapping[int, str]):
    """The labels of one coder's `total` latents, in the order of their numbers."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._texts: dict[int, str] = {}

    def __getitem__(self, latent: int) -> str:
        return self._texts[counted("latent", latent, self.total)]

    def __setitem__(self, latent: int, text: str) -> None:
        number = counted("latent", latent, self.total)
        if not isinstance(text, str) or not text.strip():
            raise InputError(
                f"The label of latent {number} is {text!r:.60}. Give some text, or remove the "
                "label with del."
            )
        self._texts[number] = str(text)

    def __delitem__(self, latent: int) -> None:
        del self._texts[counted("latent", latent, self.total)]

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._texts))

    def __len__(self) -> int:
        return len(self._texts)

    def clear(self) -> None:
        self._texts.clear()

    def __repr__(self) -> str:
        return repr(dict(self))


class SetLabels(MutableMapping[tuple[int, int], str]):
    """A view of the labels of a set's layers, by (layer, latent)."""

    def __init__(self, layers: Sequence[Labels]) -> None:
        self._layers = layers

    def _find(self, name: Any) -> tuple[Labels, int]:
        layer, latent = layer_and_latent(name, [one.total for one in self._layers])
        return self._layers[layer], latent

    def __getitem__(self, name: tuple[int, int]) -> str:
        labels, latent = self._find(name)
        if latent not in labels:
            raise KeyError(name)
        return labels[latent]

    def __setitem__(self, name: tuple[int, int], text: str) -> None:
        labels, latent = self._find(name)
        labels[latent] = text

    def __delitem__(self, name: tuple[int, int]) -> None:
        labels, latent = self._find(name)
        del labels[latent]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((layer, latent) for layer, own in enumerate(self._layers) for latent in own)

    def __len__(self) -> int:
        return sum(map(len, self._layers))

    def clear(self) -> None:
        for labels in self._layers:
            labels.clear()

    def __repr__(self) -> str:
        return repr(dict(self))


def replace(labels: MutableMapping[Any, str], given: Any, blank: MutableMapping[Any, str]) -> None:
    """Make `labels` a copy of `given`. All are tried on `blank` first, so an error changes none."""
    if not hasattr(given, "items"):
        raise InputError(f"labels is a {type(given).__name__}. Give a dict from latent to text.")
    blank.update(given.items())
    labels.clear()
    labels.update(blank)

"""What the trainer knows of its rows, wherever they come from."""

from collections.abc import Generator
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pydantic
import torch
from torch import Tensor

from hookline.coders.coder import as_read
from hookline.coders.config import spans
from hookline.collection.comparing import Sketch
from hookline.feed.state import State as LoaderState
from hookline.parallel import Communicator
from hookline.store.aligned import joined
from hookline.training.settings import Recipe


class InStream(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The buffer that a run on a stream has come to."""

    places: list[Any]
    """For each stream, the `Place` of the buffer's first row."""
    length: pydantic.PositiveInt
    """The rows in an epoch, as far as that is known."""
    epoch: pydantic.NonNegativeInt = 0
    first_row: pydantic.NonNegativeInt = 0
    used: pydantic.NonNegativeInt = 0
    checksum: str | None = None
    """Of the buffer's tokens."""


class Ending(NamedTuple):
    """The rest of a run whose data has ended early."""

    seen: int
    """The step after which that was seen."""
    last: int
    anew: bool
    """Whether the steps between have a whole schedule of their own, or only cool down."""


class Position(pydantic.BaseModel, frozen=True, extra="forbid"):
    """How far a run has come."""

    step: int = 0
    rows: int = 0
    loader: dict[str, Any] | None = None
    stream: InStream | None = None
    ending: Ending | None = None

    def last_step(self, recipe: Recipe) -> int:
        return self.ending.last if self.ending else recipe.steps

    def schedule(self, recipe: Recipe) -> tuple[Recipe, int]:
        """The recipe whose schedule the step that leads here follows, and its number in that."""
        if self.ending and self.ending.anew:
            seen, last, _ = self.ending
            return recipe.shortened(last - seen), self.step - seen
        return recipe, self.step

    @property
    def is_cooling(self) -> bool:
        return self.ending is not None and not self.ending.anew

    def rate(self, recipe: Recipe) -> float:
        """The learning rate of the step that leads here."""
        rate = Recipe.rate_at(*self.schedule(recipe))
        if self.ending and self.is_cooling:
            rate *= (self.ending.last - self.step + 1) / (self.ending.last - self.ending.seen)
        return rate

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.step and not self.stream) or self.loader:
            loader = LoaderState.model_validate(self.loader)
            batch = max(1, loader.global_batch_size)
            rows = loader.epoch * loader.rows + min(loader.step * batch, loader.rows)
            if (count_steps(rows, max(1, loader.rows), batch), rows) != (self.step, self.rows):
                raise ValueError("the run and its loader are not at the same place")
        return self


def count_steps(rows: int, available: int, batch_size: int) -> int:
    """Every epoch ends with a short batch, and so may the run."""
    epochs, rest = divmod(rows, available)
    return epochs * -(-available // batch_size) + -(-rest // batch_size)


def in_drawn_order(
    own: Tensor, lengths: list[int], drawn: np.ndarray, comm: Communicator
) -> Tensor:
    """The rows at the places `drawn`, of which each rank holds a rising stretch. Collective."""
    return comm.all_gather(own.cpu(), lengths)[torch.from_numpy(drawn.argsort().argsort())]


class Pair(NamedTuple):
    """Some rows as a coder reads them, and as it should write them. For an SAE they are one.

    Several sites lie side by side.
    """

    inputs: Tensor
    targets: Tensor

    def as_read(self, recipe: Recipe) -> "Pair":
        """After any norm that the coder applies to each row. An SAE's targets have it too."""
        if recipe.writes is None:
            return Pair(*[as_read(self.inputs, recipe.config)] * 2)
        configs = [recipe.config, *(layer.config for layer in recipe.later)]
        if not any(getattr(config, "input_norm", None) for config in configs):
            return self
        layers = zip(spans(tuple(one.n_input_features for one in configs)), configs, strict=True)
        return Pair(joined([as_read(self.inputs[:, at], one) for at, one in layers]), self.targets)

    def components(self) -> list["Pair"]:
        """A pair of matrices for each independent coder."""
        if self.inputs.ndim == 2:
            return [self]
        return list(map(Pair, self.inputs.unbind(1), self.targets.unbind(1)))


Batches = Generator[tuple[Pair, list[int], Position], None, None]
"""This rank's float32 part of each batch, every rank's number of rows, and the position after."""


class Site(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Of one row."""

    @property
    def width(self) -> int:
        return max(self.shape[-1:], default=1)


class RowSource(Protocol):
    """Stores, tensors and streams implement this."""

    total: int
    """The rows, with those that are held out."""
    reads: list[Site]
    """One site, or each of a crosscoder's, or one for each layer of a cross-layer transcoder."""
    writes: list[Site]
    """What is predicted from each of `reads`. It is empty if those are reconstructed."""
    keeps_rows: bool
    """Whether a second pass reads the same rows, rather than computing them again."""

    @property
    def origin(self) -> object:
        """Sources that have one origin are read in one pass."""

    def __len__(self) -> int:
        """The rows to train on."""

    def steps_for(self, rows: int, batch_size: int) -> int:
        """The number of batches in a run of `rows`."""

    def identity(self) -> dict[str, Any]:
        """The fields of a `Recipe` that say which rows these are, and which are held out."""

    def buffers(self) -> dict[object, int]:
        """The bytes that each stream's buffer will take on this rank's device."""

    def verify(self) -> None:
        """Raise if the rows are damaged."""

    def sketches(self) -> tuple[Sketch, ...]:
        """For rows that no checksum can identify, since they are computed anew each time."""

    def sample(
        self, count: int, seed: int, layer: int = 0, comm: Communicator | None = None
    ) -> Pair:
        """Up to `count` of a layer's training rows at random, in any dtype, alike on all ranks.

        With `comm` it is collective.
        """

    def batches(
        self, recipe: Recipe, after: Position, device: torch.device, room: int, comm: Communicator
    ) -> Batches:
        """The rest of the run's batches. They may take `room` bytes of the device's memory."""

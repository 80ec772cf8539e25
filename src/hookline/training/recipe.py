"""Everything that decides what a run learns."""

from functools import cached_property
from typing import Annotated

import pydantic

from hookline._files import PathLike
from hookline.coders import Provenance, SparseAutoencoderConfig
from hookline.coders.config import Count
from hookline.errors import InputError
from hookline.kernels import Adam

_WARM_UP, _DECAY = 0.02, 0.5


def default_k(width: int, latents: int) -> int:
    return max(1, min(32, width // 8, latents // 2))


def count_steps(rows: int, available: int, batch_size: int) -> int:
    """Every epoch ends with a short batch, and so may the run."""
    epochs, rest = divmod(rows, available)
    return epochs * -(-available // batch_size) + -(-rest // batch_size)


class Recipe(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Two runs of one recipe give one autoencoder, so a run resumes only under its own."""

    config: SparseAutoencoderConfig
    provenance: Provenance
    stored_dtype: str
    rows: Count
    batch_size: Count
    learning_rate: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
    steps: Count

    @property
    def site(self) -> str:
        return self.provenance.site or ""

    @property
    def seed(self) -> int:
        return self.provenance.seed or 0

    @cached_property
    def k(self) -> int:
        config = self.config
        return config.k or default_k(config.n_input_features, config.n_learned_features)

    @property
    def dead_after(self) -> int:
        """A latent is dead after the rows in which an average one would have fired 200 times."""
        return max(200 * self.config.n_learned_features // self.k, 2 * self.batch_size)

    @property
    def quiet_after(self) -> int:
        """After this many rows without firing, a latent's bias is raised until it fires."""
        return max(12 * self.config.n_learned_features // self.k, 4096)

    @property
    def bias_gain(self) -> float:
        """How much faster a bias learns: a step of the weights moves a whole row's sum."""
        return max(1, 0.4 * self.config.n_input_features**0.5)

    @property
    def auxiliary_k(self) -> int:
        return max(1, min(256, self.config.n_input_features // 2))

    def adam(self, step: int) -> Adam:
        warming = step / max(1, _WARM_UP * self.steps)
        decaying = (self.steps - step + 1) / (_DECAY * self.steps)
        return Adam(self.learning_rate * min(1, warming, decaying), step)

    def tracking_rate(self, batch_rows: int) -> float:
        """Running averages span the last fortieth of the run, when the weights hardly move."""
        return min(1, max(0.01, 40 / self.steps)) * batch_rows / self.batch_size

    def resamples_at(self, step: int) -> bool:
        """Not late in the run, when a new latent would have no time to settle."""
        return step % max(self.steps // 8, 25) == 0 and step <= 0.65 * self.steps

    def check_matches(self, saved: "Recipe", folder: PathLike) -> None:
        old, new = saved._settings(), self._settings()
        changes = [f"{n} was {old[n]!r} and is now {new[n]!r}" for n in new if old[n] != new[n]]
        if changes:
            raise InputError(
                f"{folder} holds a run with other settings: {'; '.join(changes)}. Give the same "
                "ones to carry on with it, or choose another folder."
            )

    def _settings(self) -> dict[str, object]:
        own = self.model_dump(exclude={"config", "provenance"})
        return self.config.model_dump() | self.provenance.model_dump() | own

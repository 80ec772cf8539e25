"""Everything that decides what a run learns: `Tuning` for researchers, `Recipe` for the trainer."""

from typing import Annotated, Any, Literal, Self

import pydantic

from hookline._sealed import summarise
from hookline.coders.config import AnyConfig, Provenance
from hookline.coders.formats.checkpoint import Layer
from hookline.errors import InputError

Positive = Annotated[float, pydantic.Field(gt=0, le=1e30)]
NotNegative = Annotated[float, pydantic.Field(ge=0, le=1e30)]
# Unlike a config's counts, these may be written as 1e7.
Count = Annotated[int, pydantic.Field(gt=0, lt=2**62)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Decay = Annotated[float, pydantic.Field(ge=0, lt=1)]
Order = Literal["exact", "blocked"]


class Tuning(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Training's hyperparameters. The defaults need no tuning, and None suits one to the run."""

    betas: tuple[Decay, Decay] = (0.7, 0.99)
    """Adam's decay rates."""
    epsilon: Positive = 1e-8
    """Adam's epsilon, for a loss that is summed over the batch."""
    warm_up: Share = 0.02
    """The share of the steps over which the learning rate rises from zero."""
    decay: Share = 0.5
    """The share of the steps over which it falls to zero at the end."""
    bias_gain: Positive | None = None
    """How much faster the encoder's bias learns than its weights. By default 0.4 · √width."""
    skip_gain: Positive = 0.1
    """The learning rate of a transcoder's skip, as a share of the others'.

    A faster skip lowers the error a little, but takes common features before latents find them.
    """
    freeze_decoder: bool = False
    """Whether the decoder's directions stay as they start. With a random start, a baseline."""

    whiten: bool = True
    """Whether the strongest directions of the encoder's input are shrunk."""
    whitening_axes: Count = 256
    """The most directions that are shrunk. They are never more than a sixth of the width."""
    whitening_ridge: Positive = 0.05
    """Added to each direction's variance before its fourth root is divided out."""
    outlier_factor: Annotated[Positive, pydantic.Field(ge=1)] | None = 5.0
    """A row beyond this many median norms weighs as one of that size. None weighs all alike."""
    sample_rows: Annotated[Count, pydantic.Field(ge=2)] = 16_384
    """The rows on which the mean, the scale and the whitening are fitted."""
    order: Order | None = None
    """The `Loader`'s order. By default exact for up to 4 GiB of rows, and else blocked."""
    memory_budget: Count | None = None
    """The `Loader`'s, in bytes over all ranks. A larger one mixes the blocked order better."""

    start: Literal["rows", "random"] = "rows"
    """Whether latents start along rows of the data, or in random directions."""
    start_noise: NotNegative = 0.8
    """The length of the noise that is added to each starting row of length 1."""
    start_choices: Count = 4
    """The rows that are considered for each latent."""
    start_pickiness: NotNegative = 8.0
    """A row's chance is its cosine distance from the latents so far, to this power."""

    slots: Count | None = None
    """The most latents of one row that a step trains. TopK always has k."""
    threshold_rate: Share | None = None
    """How fast BatchTopK's threshold follows the cutoff. By default 40 / steps, at least 0.01."""
    penalty_steering: NotNegative = 0.03
    """How fast the L1 or L0 penalty moves until k latents a row are active."""
    threshold_steering: Decay = 0.1
    """How fast JumpReLU's thresholds move together to the same end."""
    bandwidth: Annotated[float, pydantic.Field(gt=0, le=2)] = 1.0
    """The width of JumpReLU's straight-through estimator, in thresholds."""

    dead_after: Count | None = None
    """Idle rows that make a latent dead. By default, those of 200 firings of an average one."""
    auxiliary_weight: NotNegative = 0.0
    """The weight of the AuxK loss, for TopK and BatchTopK. Gao et al. 2024 use 1/32."""
    auxiliary_k: Count | None = None
    """The dead latents that AuxK uses on a row. By default half the width, at most 256."""

    restarts: bool | None = None
    """Whether useless latents restart on what the others miss. By default, unless fine-tuning."""
    restart_every: Count | None = None
    """The steps between rounds of restarts. By default a 128th of the run, and at least 32."""
    restart_until: Share = 0.7
    """The share of the run in which latents restart. Later ones would have no time to settle."""
    restart_rows: Annotated[Count, pydantic.Field(ge=2)] = 4096
    """The most residuals that are kept for a round. A step gives at most a quarter of its rows."""
    restart_stride: Count = 4
    """Half of the residuals make candidates for new latents, and one in this many is a seed."""
    restart_neighbours: Annotated[Count, pydantic.Field(ge=2)] = 8
    """The residuals that a candidate is the mean of, and those on which it is then scored."""
    restart_likeness: Decay = 0.5
    """The cosine above which two candidates are taken for one feature."""
    usage_span: Count = 3
    """A latent is judged over this many times the steps whose residuals are kept."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.restarts and self.freeze_decoder:
            raise ValueError("restarts would change a frozen decoder. Leave one of them out")
        return self

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except pydantic.ValidationError as error:
            raise InputError(
                f"The tuning is not valid: {summarise(error)}. Its fields are: "
                f"{', '.join(Tuning.model_fields)}."
            ) from None


def suited_rate(width: int, steps: int, *, fine_tuning: bool) -> float:
    """Higher for narrow inputs, whose weights are larger, and lower for long runs."""
    rate = 4e-3 * (768 / max(width, 48)) ** 0.5 * min(1, (500 / steps) ** 0.5)
    return float(f"{rate / (10 if fine_tuning else 1):.3g}")


class Recipe(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Two runs of one recipe give one coder, so a run resumes only under its own."""

    config: AnyConfig
    provenance: Provenance
    stored_dtype: str
    rows: Count
    batch_size: Count
    learning_rate: pydantic.PositiveFloat
    steps: Count
    # Version 1 of a run's folder has none of the fields below, and is read with these values.
    tuning: Tuning = Tuning(betas=(0.7, 0.999), warm_up=0.02, decay=0.5, outlier_factor=None)
    writes: str | None = None
    """The column to predict, if that is not the one that the coder reads."""
    order: Order | Literal["buffered"] | None = None
    stream: dict[str, Any] = {}
    """The options of the stream that gives the rows, if one does."""
    rows_checksum: str | None = None
    subset_checksum: str | None = None
    own_seed: int | None = None
    """The run's seed, if its held-out rows are those of another: see `provenance`."""
    start_from: str | None = None
    """A checksum of the weights that are fine-tuned."""
    later: tuple[Layer, ...] = ()
    """A cross-layer transcoder's other layers. `config` and `provenance` are then its first's."""

    def layers(self) -> list["Recipe"]:
        """A recipe for each block of latents."""
        first = self.model_copy(update={"later": ()})
        later = ({**dict(layer), "writes": layer.provenance.writes[0]} for layer in self.later)
        return [first, *(first.model_copy(update=changes) for changes in later)]

    @property
    def site(self) -> str:
        origin = self.provenance
        return origin.site or ", ".join(source.site for source in origin.sources) or "rows"

    @property
    def own_width(self) -> int:
        """Of what the coder writes, without a cross-layer transcoder's later layers."""
        config = self.config
        return config.output_width if self.writes is None else config.output_widths[0]

    @property
    def seed(self) -> int:
        return (self.provenance.seed or 0) if self.own_seed is None else self.own_seed

    @property
    def k(self) -> int:
        config = self.config
        return config.k or default_k(config.n_input_features, config.n_learned_features)

    @property
    def slots(self) -> int:
        """The width of a step's code: enough that hardly any row wants more."""
        config, k = self.config, self.k
        if config.architecture == "topk":
            return k
        enough = 3 * k + 16 if config.l1_coefficient is None else max(config.output_width, 1024)
        return min(self.tuning.slots or enough, config.n_learned_features)

    @property
    def prefixes(self) -> list[int]:
        """Matryoshka's prefixes, without that of all latents."""
        return [end for end in self.config.prefixes if end < self.config.n_learned_features]

    @property
    def auxiliary_k(self) -> int:
        """0 without AuxK."""
        wanted = self.tuning.auxiliary_k or max(1, min(256, self.config.output_width // 2))
        return min(wanted, self.config.n_learned_features) if self.tuning.auxiliary_weight else 0

    @property
    def dead_after(self) -> int:
        usual = max(200 * self.config.n_learned_features // self.k, 2 * self.batch_size)
        return self.tuning.dead_after or usual

    @property
    def bias_gain(self) -> float:
        """Adam moves each weight about equally, so together they outrun a bias of equal rate."""
        return self.tuning.bias_gain or max(1, 0.4 * self.config.n_input_features**0.5)

    @property
    def pace(self) -> float:
        """Below 1 for a tiny learning rate, which should not let thresholds move fast either."""
        return min(1, self.learning_rate / 1e-4)

    @property
    def restart_every(self) -> int:
        return self.tuning.restart_every or max(32, self.steps // 128)

    @property
    def has_restarts(self) -> bool:
        usual = self.start_from is None and not self.tuning.freeze_decoder
        return usual if self.tuning.restarts is None else self.tuning.restarts

    @property
    def misses_shape(self) -> tuple[int, int, int]:
        """The steps whose residuals are kept, the rows of each, and the numbers for a row.

        Where the target is not the input, a row's input follows its residual.
        """
        config, most = self.config, self.tuning.restart_rows
        steps = max(2, min(self.restart_every, 128, most))
        rows = min(most // steps, -(-self.batch_size // 4)) if self.has_restarts else 0
        return steps, rows, self.own_width + config.n_input_features * bool(self.writes)

    def restarts_after(self, step: int) -> bool:
        is_due = step % self.restart_every == 0 and step <= self.tuning.restart_until * self.steps
        return is_due and self.has_restarts

    def rate_at(self, step: int) -> float:
        """The learning rate of `step`, counted from 1."""
        warming = step / max(1, self.tuning.warm_up * self.steps)
        decaying = (self.steps - step + 1) / max(1, self.tuning.decay * self.steps)
        return self.learning_rate * min(1, warming, decaying)

    def shortened(self, steps: int) -> "Recipe":
        """With the schedule of a run of `steps`. A learning rate that was chosen stays."""
        width, fine_tuning = self.config.n_input_features, self.start_from is not None
        usual, rate = (suited_rate(width, n, fine_tuning=fine_tuning) for n in (self.steps, steps))
        # Rounds stay far enough apart that each has residuals of its own.
        every = self.tuning.restart_every or max(self.misses_shape[0], steps // 128)
        return self.model_copy(
            update={
                "steps": steps,
                "learning_rate": rate if self.learning_rate == usual else self.learning_rate,
                "tuning": self.tuning.model_copy(update={"restart_every": every}),
            }
        )

    def changes_since(self, saved: "Recipe") -> list[str]:
        """How this differs from a folder's recipe, in words."""
        old, new = saved._by_name(), self._by_name()
        if saved.order is None:
            # Version 1 had no tuning, so its run answers to a call that gives none.
            old |= _named(Tuning()) | {name: new[name] for name in ("order", "rows_checksum")}
        # Earlier runs do not record their pooling, which the rows' checksum covers in any case.
        if "pool" not in old:
            new.pop("pool", None)
        new |= {name: None for name in old if name not in new}
        return [
            f"{n} was {old.get(n)!r} and is now {new[n]!r}" for n in new if old.get(n) != new[n]
        ]

    def _by_name(self) -> dict[str, object]:
        own = self.model_dump(exclude={"config", "provenance", "tuning", "later", "stream"})
        own |= {f"the stream's {name}": value for name, value in self.stream.items()}
        own["later_layers"] = [layer.provenance.site for layer in self.later]
        return self.config.model_dump() | self.provenance.model_dump() | own | _named(self.tuning)


def _named(tuning: Tuning) -> dict[str, object]:
    return {f"tuning.{name}": value for name, value in tuning}


def default_k(width: int, latents: int) -> int:
    return max(1, min(32, width // 8, latents // 2))

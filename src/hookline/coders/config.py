"""What a coder is, and where it came from."""

from itertools import accumulate, pairwise
from numbers import Integral
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic

from hookline._sealed import summarise
from hookline.coders.architectures import architecture_named
from hookline.coders.normalising import Normalise
from hookline.errors import InputError


def _plain_integer(value: Any) -> Any:
    """Let NumPy's integers through the strict check, which is there for `True` and `"3"`."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


Count = Annotated[int, pydantic.Field(gt=0, strict=True), pydantic.BeforeValidator(_plain_integer)]


class CoderConfig(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The shape of a coder and how it is kept sparse."""

    kind: ClassVar[str] = "SAE"
    """What messages call the coder."""
    n_input_features: Count
    n_learned_features: Count
    n_components: Count | None = None
    """Independent coders along the inputs' second-to-last axis."""
    architecture: str = "relu"
    k: Count | None = None
    """Active latents per row: at most (topk), on average (batchtopk) or as training's target."""
    prefixes: tuple[Count, ...] = ()
    """Matryoshka: the first this many latents are also trained to reconstruct on their own."""
    l1_coefficient: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] | None = None
    """A fixed weight for relu's penalty, in place of steering it toward `k`."""
    subtract_bias: bool = True
    """Whether the tied bias is taken from the input before encoding."""
    normalise: Normalise | None = None
    """Read each row with a mean of 0, with a norm of √width, or with mean 0 and deviation 1."""

    def __init__(
        self,
        n_input_features: int | None = None,
        n_learned_features: int | None = None,
        n_components: int | None = None,
        **options: Any,
    ) -> None:
        try:
            super().__init__(
                n_input_features=n_input_features,
                n_learned_features=n_learned_features,
                n_components=n_components,
                **options,
            )
        except pydantic.ValidationError as error:
            problems = summarise(error).replace("Value error, ", "").rstrip(".")
            raise InputError(f"The {self.kind}'s config is not valid: {problems}.") from None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        latents = self.n_learned_features
        if self.k is not None and self.k > latents:
            raise ValueError(f"k is {self.k}, but there are only {latents} latents. Lower k")
        if any(a >= b for a, b in pairwise(self.prefixes)) or max((0, *self.prefixes)) > latents:
            raise ValueError(
                f"prefixes must rise and stay within the {latents} latents, "
                f"but they are {list(self.prefixes)}"
            )
        architecture = architecture_named(self.architecture)
        for option in ("k", "prefixes", "l1_coefficient"):
            if getattr(self, option) not in (None, ()) and option not in architecture.options:
                raise ValueError(f"{self.architecture} takes no {option}. Leave it out")
        if architecture.needs_k and self.k is None:
            raise ValueError(f"{self.architecture} needs k. Give it a value")
        if self.k is not None and self.l1_coefficient is not None:
            raise ValueError("relu takes k or l1_coefficient, not both. Leave one out")
        return self

    @pydantic.model_serializer(mode="wrap")
    def _without_empty(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So that version 1 files, and the checksums of recipes, are as they were without it."""
        return {name: value for name, value in dump(self).items() if name != "normalise" or value}

    @property
    def input_widths(self) -> tuple[int, ...]:
        """Of each site that the coder reads. It takes their rows side by side."""
        return (self.n_input_features,)

    @property
    def output_widths(self) -> tuple[int, ...]:
        """Of each site that the coder writes. It gives their rows side by side."""
        return self.input_widths

    @property
    def output_width(self) -> int:
        return sum(self.output_widths)

    @property
    def has_skip(self) -> bool:
        return False

    @property
    def cross_layer(self) -> bool:
        """Whether this is one layer of a cross-layer set, which predicts only as a whole."""
        return False


class SparseAutoencoderConfig(CoderConfig, frozen=True):
    """A coder that reconstructs its own input."""


class TranscoderConfig(CoderConfig, frozen=True):
    """A coder that predicts other activations than those it reads."""

    kind: ClassVar[str] = "transcoder"
    n_output_features: Count
    skip: bool = False
    """Whether a linear map of the input is added to the prediction."""
    later_widths: tuple[Count, ...] = ()
    """In a cross-layer set, the widths of the later layers' sites, which the latents write too."""
    earlier_layers: Annotated[int, pydantic.Field(ge=0)] = 0
    """In a cross-layer set, how many layers come before this one. They write its site too."""
    input_norm: Literal["rms", "layer"] | None = None
    """A norm without gain or bias that the input passes first. Some published ones have it."""
    norm_epsilon: Annotated[float, pydantic.Field(gt=0, le=1)] = 1e-6
    n_components: None = None
    subtract_bias: Literal[False] = False
    normalise: None = None

    @property
    def output_widths(self) -> tuple[int, ...]:
        return (self.n_output_features, *self.later_widths)

    @property
    def has_skip(self) -> bool:
        return self.skip

    @property
    def cross_layer(self) -> bool:
        return bool(self.later_widths or self.earlier_layers)


class CrosscoderConfig(CoderConfig, frozen=True):
    """A coder that reconstructs several sites from one code."""

    kind: ClassVar[str] = "crosscoder"
    widths: Annotated[tuple[Count, ...], pydantic.Field(min_length=2)]
    """Of each site. They add up to `n_input_features`."""
    n_components: None = None
    subtract_bias: Literal[False] = False
    normalise: None = None

    @pydantic.model_validator(mode="after")
    def _adds_up(self) -> Self:
        if sum(self.widths) != self.n_input_features:
            raise ValueError(f"n_input_features must be the widths' sum, {sum(self.widths)}")
        return self

    @property
    def input_widths(self) -> tuple[int, ...]:
        return self.widths


def _kind_of(config: Any) -> str:
    fields = dict(config) if isinstance(config, dict | CoderConfig) else {}
    if "n_output_features" in fields:
        return "transcoder"
    return "crosscoder" if "widths" in fields else "SAE"


AnyConfig = Annotated[
    Annotated[SparseAutoencoderConfig, pydantic.Tag("SAE")]
    | Annotated[TranscoderConfig, pydantic.Tag("transcoder")]
    | Annotated[CrosscoderConfig, pydantic.Tag("crosscoder")],
    pydantic.Discriminator(_kind_of),
]
"""The type of a file's field that holds a config of any kind."""


def shapes_of(config: CoderConfig) -> dict[str, tuple[int, ...]]:
    """The tensors of a coder's state dict."""
    components = () if config.n_components is None else (config.n_components,)
    latents = config.n_learned_features
    vectors = ["encoder.bias", *architecture_named(config.architecture).vector_names]
    skip = {"skip.weight": (config.output_widths[0], config.n_input_features)}
    return {
        "tied_bias": (*components, config.output_width),
        "encoder.weight": (*components, latents, config.n_input_features),
        "decoder.weight": (*components, config.output_width, latents),
        **dict.fromkeys(vectors, (*components, latents)),
        **(skip if config.has_skip else {}),
    }


def spans(widths: tuple[int, ...]) -> list[slice]:
    """Where each site lies among rows that are side by side."""
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


class Source(pydantic.BaseModel, frozen=True, extra="forbid"):
    """One of a crosscoder's sites."""

    site: str
    model: str | None = None
    revision: str | None = None
    store: int = 0
    """Which of the crosscoder's stores held it, counted in the order that they were given."""


class Provenance(pydantic.BaseModel, frozen=True, extra="forbid"):
    """What a coder was trained on, as far as that is known."""

    model: str | None = None
    revision: str | None = None
    site: str | None = None
    """The site that an SAE or a transcoder reads."""
    writes: tuple[str, ...] = ()
    """The site that a transcoder predicts, and in a cross-layer set the later ones."""
    sources: tuple[Source, ...] = ()
    """A crosscoder's sites."""
    store_fingerprint: str | None = None
    """Those of several stores are joined by commas."""
    holdout: float | None = None
    seed: int | None = None
    pool: str | None = None
    """How each row was made from a document's tokens, if it was."""

    @pydantic.model_serializer(mode="wrap")
    def _without_empty(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So that the files of other coders still open where these fields are unknown."""
        later = ("pool", "writes", "sources")
        return {name: value for name, value in dump(self).items() if name not in later or value}

    def trained_on(self, store_fingerprint: str) -> bool:
        return store_fingerprint in (self.store_fingerprint or "").split(",")

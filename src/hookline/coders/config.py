"""What an autoencoder is, and where it came from."""

from itertools import pairwise
from numbers import Integral
from typing import Annotated, Any, Self

import pydantic

from hookline._sealed import summarise
from hookline.coders.architectures import architecture_named
from hookline.errors import InputError


def _plain_integer(value: Any) -> Any:
    """Let NumPy's integers through the strict check, which is there for `True` and `"3"`."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


Count = Annotated[int, pydantic.Field(gt=0, strict=True), pydantic.BeforeValidator(_plain_integer)]


class SparseAutoencoderConfig(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The shape of an autoencoder and how it is kept sparse."""

    n_input_features: Count
    n_learned_features: Count
    n_components: Count | None = None
    """Independent autoencoders along the inputs' second-to-last axis."""
    architecture: str = "relu"
    k: Count | None = None
    """Active latents per row: at most (topk), on average (batchtopk) or as training's target."""
    prefixes: tuple[Count, ...] = ()
    """Matryoshka: the first this many latents are also trained to reconstruct on their own."""
    l1_coefficient: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] | None = None
    """A fixed weight for relu's penalty, in place of steering it toward `k`."""
    subtract_bias: bool = True
    """Whether the tied bias is taken from the input before encoding."""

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
            raise InputError(f"The SAE's config is not valid: {problems}.") from None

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
        architecture_named(self.architecture).check(self)
        return self


class Provenance(pydantic.BaseModel, frozen=True, extra="forbid"):
    """What an autoencoder was trained on, as far as that is known."""

    model: str | None = None
    revision: str | None = None
    site: str | None = None
    store_fingerprint: str | None = None
    holdout: float | None = None
    seed: int | None = None

"""Which latents fire on each token of one prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hookline import models
from hookline._arguments import optional_whole_number, whole_number
from hookline.analysis.numbering import Latent, Numbering
from hookline.analysis.prompt_passes import Attached, Passes
from hookline.analysis.prompts import Prompt, token_text
from hookline.coders import Crosscoder, Transcoders
from hookline.errors import InputError
from hookline.kernels import Code
from hookline.models.inputs import logits_of

_PREDICTIONS = 5


class Firing(NamedTuple):
    """One latent on one token."""

    site: str
    """The site that the latent writes. Of several, the first."""
    position: int
    latent: Latent
    activation: float
    token: str
    label: str | None
    coder: int
    """Its place in a list of coders."""


class LayerCode(NamedTuple):
    """A coder's code, or that of one layer of a set, with a row for each position."""

    coder: int
    site: str
    first: int
    """The number that the coder has for this layer's first latent."""
    code: Code


class Activity:
    """The codes of a prompt's tokens. Positions that are left out have no active latent."""

    def __init__(
        self,
        model: "models.LoadedModel",
        coders: Sequence[Attached],
        prompt: Prompt,
        *,
        as_list: bool,
    ) -> None:
        self.tokens, self.ids, self.kept = prompt.tokens, prompt.ids, prompt.kept
        self._coders, self._as_list = [one.coder for one in coders], as_list
        self._numberings = list(map(Numbering, self._coders))
        self.model_name, self.n_coders = model.name, len(coders)
        self.layers: list[LayerCode] = []
        with torch.no_grad():
            output, layers = Passes(model, prompt.ids[None], prompt.kept[None]).read(coders)
            for number, at, reading, _ in layers:
                is_repeat = any(one.coder == number for one in self.layers)
                # A crosscoder has one code for all its sites.
                if not (is_repeat and isinstance(self._coders[number], Crosscoder)):
                    code = self._at_every_position(reading.code, at.site)
                    self.layers.append(LayerCode(number, at.site, reading.block.latents[0], code))
        self.predictions: list[tuple[str, float]] = []
        """The likeliest next tokens with their probabilities, if the model is causal."""
        if model.causal:
            last = logits_of(output)[0, -1].double().softmax(0)
            chances, ids = last.topk(min(_PREDICTIONS, len(last)))
            texts = [token_text(model, id) for id in ids.tolist()]
            self.predictions = list(zip(texts, chances.tolist(), strict=True))

    def _at_every_position(self, code: Code, site: str) -> Code:
        if not code.values.isfinite().all():
            raise InputError(
                f"The latents at {site!r} are NaN or infinite. Run the model and the coder in "
                "float32."
            )
        indices, values = (
            part.cpu().new_zeros(len(self.kept), part.shape[1]).index_put((self.kept,), part.cpu())
            for part in (code.indices, code.values)
        )
        return Code(indices, values, code.n_latents)

    @property
    def code(self) -> Code | list:
        """(positions, slots). A set has a list with each layer's, and a list of coders a list."""
        codes: list[Code | list[Code]] = []
        for number, coder in enumerate(self._coders):
            own = [layer.code for layer in self.layers if layer.coder == number]
            codes.append(own if isinstance(coder, Transcoders) else own[0])
        return codes if self._as_list else codes[0]

    def at(self, position: int, n: int | None = None) -> list[Firing]:
        """The latents on one token: site by site, the `n` strongest of each, or all."""
        position, count = whole_number("position", position, None), len(self.tokens)
        if not -count <= position < count:
            raise InputError(f"There is no position {position}. Choose from 0 to {count - 1}.")
        n = optional_whole_number("n", n)
        return [one for layer in self.layers for one in self._firing(layer, position % count, n)]

    def top(self, n: int | None = 10) -> list[Firing]:
        """The `n` strongest latents of the whole prompt, each where it is strongest."""
        strongest: dict[tuple[int, Latent], Firing] = {}
        n = optional_whole_number("n", n)
        # Whatever is among the n strongest of all is so on its own token too.
        firings = (one for position in range(len(self.tokens)) for one in self.at(position, n))
        for one in sorted(firings, key=lambda one: -abs(one.activation)):
            strongest.setdefault((one.coder, one.latent), one)
        return list(strongest.values())[:n]

    def _firing(self, layer: LayerCode, position: int, n: int | None) -> list[Firing]:
        indices, values = layer.code.indices[position], layer.code.values[position]
        order = values.abs().argsort(descending=True, stable=True)[: values.count_nonzero()][:n]
        numbering, token = self._numberings[layer.coder], self.tokens[position]
        numbers = (indices[order] + layer.first).tolist()
        return [
            Firing(
                layer.site,
                position,
                numbering.name(j),
                value,
                token,
                numbering.label(j),
                layer.coder,
            )
            for j, value in zip(numbers, values[order].tolist(), strict=True)
        ]

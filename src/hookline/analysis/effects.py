"""`Attribution`: the scores that `attribute` gives, and ways to read them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookline._arguments import optional_whole_number
from hookline._display import html_table, one_line, text_table
from hookline.analysis.numbering import Latent, Numbering, as_text
from hookline.analysis.terms import ERROR, SKIP
from hookline.coders import AnyCoder
from hookline.errors import InputError

_SHOWN = 10


class Effect(NamedTuple):
    """What one activation does to the target."""

    site: str
    """The site that the latent writes. For a cross-layer latent, the first of them."""
    position: int
    latent: Latent | None
    """None for an error term or a skip."""
    score: float
    """How far the target would fall if the activation were zero, or the baseline's."""
    token: str
    activation: float
    baseline_activation: float
    label: str | None
    coder: int
    """Its place in a list of coders."""
    prompt: int
    """Its place in a list of prompts."""


class LatentEffect(NamedTuple):
    """A latent's scores, summed over each prompt's positions and averaged over all the prompts."""

    site: str
    latent: Latent
    score: float
    prompts: int
    """How many prompts it has a score in."""
    label: str | None
    coder: int


class Question(NamedTuple):
    """One prompt, and what was explained of it."""

    tokens: list[str]
    target: str
    """In words, such as `logit(' Paris') - logit(' Rome')`."""
    value: float
    """The target in the plain model."""
    baseline_value: float | None
    """The target after the contrasting prompt."""


class Scores(NamedTuple):
    """Columns with an entry for each term."""

    prompt: Tensor
    layer: Tensor
    position: Tensor
    latent: Tensor
    activation: Tensor
    baseline_activation: Tensor
    score: Tensor
    listed: Tensor
    """False where a limit left a term with only its gradient's estimate."""


class Attribution:
    """The effect of each active latent at each position. Iterating gives all, largest first."""

    def __init__(
        self,
        method: str,
        prompts: list[Question],
        layers: Sequence[tuple[int, str]],
        coders: Sequence[AnyCoder],
        scores: Scores,
    ) -> None:
        self.method, self.prompts = method, prompts
        self._layers, self._scores = layers, scores
        self._numberings = list(map(Numbering, coders))
        self._is_latent = (scores.latent >= 0) & scores.listed

    def top(self, n: int | None = _SHOWN, *, prompt: int | None = None) -> list[Effect]:
        """The `n` largest effects by size, of all the prompts or of one. None gives them all."""
        chosen = self._is_latent
        if prompt is not None:
            if prompt not in range(count := len(self.prompts)):
                raise InputError(f"There is no prompt {prompt!r}. Choose from 0 to {count - 1}.")
            chosen = chosen & (self._scores.prompt == prompt)
        return self._effects(chosen, n)

    def by_latent(self, n: int | None = _SHOWN) -> list[LatentEffect]:
        """The `n` latents that matter most over all positions and prompts."""
        table, chosen = self._scores, self._is_latent
        total = max(int(one.starts[-1]) for one in self._numberings)
        keys, owners = (table.layer * total + table.latent)[chosen].unique(return_inverse=True)
        count = len(self.prompts)
        means = table.score.new_zeros(len(keys)).index_add_(0, owners, table.score[chosen]) / count
        prompts = ((owners * count + table.prompt[chosen]).unique() // count).bincount()
        found = []
        for at in _by_size(means, n).tolist():
            layer, number = divmod(int(keys[at]), total)
            coder, site = self._layers[layer]
            name, label = self._named(coder, number)
            found.append(LatentEffect(site, name, float(means[at]), int(prompts[at]), label, coder))
        return found

    @property
    def errors(self) -> list[Effect]:
        """The error term's effect at each site and position, largest first."""
        return self._effects((self._scores.latent == ERROR) & self._scores.listed, None)

    @property
    def skips(self) -> list[Effect]:
        """Against a contrasting prompt, the same for a transcoder's skip or an SAE's own norm."""
        return self._effects((self._scores.latent == SKIP) & self._scores.listed, None)

    @property
    def error_share(self) -> float:
        """The error terms' part in the summed sizes of all scores: what no latent explains."""
        sizes = self._scores.score.abs()
        return float(sizes[self._scores.latent == ERROR].sum() / (sizes.sum() or 1))

    def _effects(self, chosen: Tensor, n: int | None) -> list[Effect]:
        places = chosen.nonzero()[:, 0]
        places = places[_by_size(self._scores.score[places], n)]
        effects = []
        for row in zip(*(column[places].tolist() for column in self._scores), strict=True):
            prompt, layer, position, number, activation, baseline, score, _ = row
            coder, site = self._layers[layer]
            name, label = self._named(coder, number) if number >= 0 else (None, None)
            token = self.prompts[prompt].tokens[position]
            effects.append(
                Effect(
                    site, position, name, score, token, activation, baseline, label, coder, prompt
                )
            )
        return effects

    def _named(self, coder: int, number: int) -> tuple[Latent, str | None]:
        return self._numberings[coder].name(number), self._numberings[coder].label(number)

    def __len__(self) -> int:
        return int(self._is_latent.sum())

    def __iter__(self) -> Iterator[Effect]:
        return iter(self.top(None))

    def as_dict(self, n: int | None = None) -> dict[str, Any]:
        """As JSON can hold it, with the `n` largest effects of each kind, or all."""
        kinds = {"effects": self.top(n), "errors": self.errors[:n], "skips": self.skips[:n]}
        return {
            "method": self.method,
            "prompts": [one._asdict() for one in self.prompts],
            "error_share": self.error_share,
            **{kind: [one._asdict() for one in effects] for kind, effects in kinds.items()},
        }

    @property
    def facts(self) -> list[str]:
        """What was explained and how, in a few words each."""
        first, count = self.prompts[0], len(self.prompts)
        what = f"{first.target} = {first.value:.2f}" if count == 1 else f"{count:,} prompts"
        if count == 1 and first.baseline_value is not None:
            what += f" ({first.baseline_value:.2f} in the baseline)"
        return [what, f"{self.method} scores", f"error share {self.error_share:.0%}"]

    def _table(self) -> Sequence[Sequence[object]]:
        if len(self.prompts) > 1:
            return [("Mean score", "Latent", "Site", "Prompts", "Label")] + [
                (f"{one.score:+.3f}", as_text(one.latent), one.site, one.prompts, one.label or "")
                for one in self.by_latent()
            ]
        contrasts = self.prompts[0].baseline_value is not None
        return [("Score", "Latent", "Site", "Token", "Activation", "Label")] + [
            (
                f"{one.score:+.3f}",
                as_text(one.latent),  # type: ignore[arg-type]
                one.site,
                f"{one.position} {one.token!r}",
                f"{one.activation:.3g}" + contrasts * f" (baseline {one.baseline_activation:.3g})",
                one.label or "",
            )
            for one in self.top()
        ]

    def __str__(self) -> str:
        return text_table("; ".join(self.facts), self._table())

    def _repr_html_(self) -> str:
        return html_table("; ".join(self.facts), self._table())

    def __repr__(self) -> str:
        facts = self.method, f"{len(self.prompts):,} prompt(s)", f"{len(self):,} effects"
        return one_line("Attribution", *facts, error_share=self.error_share)


def _by_size(scores: Tensor, n: int | None) -> Tensor:
    order = torch.argsort(scores.abs(), descending=True, stable=True)
    return order[: optional_whole_number("n", n)]

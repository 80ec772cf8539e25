"""`inspect`: the latents on each token of a prompt, to print, to show in a notebook or to save."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hookline import models
from hookline._arguments import whole_number
from hookline._display import one_line
from hookline._files import PathLike, as_path
from hookline.analysis.activity import Activity
from hookline.analysis.attaching import latent_number
from hookline.analysis.attribution import attribute
from hookline.analysis.effects import Attribution
from hookline.analysis.numbering import Latent
from hookline.analysis.prompt_passes import Attached, Coders, attach_all
from hookline.analysis.prompts import Prompt, PromptLike, is_several, read_prompt
from hookline.analysis.targets import TargetLike, Token
from hookline.coders.labels import counted
from hookline.errors import InputError
from hookline.pages.catalogue import About, Catalogue
from hookline.pages.prompt import printing, writing


class Inspection(Activity):
    """What `inspect` returns. `why` is the attribution, if there was a target."""

    def __init__(
        self,
        model: "models.LoadedModel",
        coders: Sequence[Attached],
        prompt: Prompt,
        catalogue: Catalogue,
        why: Attribution | None,
        *,
        as_list: bool,
    ) -> None:
        super().__init__(model, coders, prompt, as_list=as_list)
        self.why, self._catalogue = why, catalogue

    def about(self, latent: Latent, coder: int = 0) -> About:
        """A latent's label, the tokens that it promotes and suppresses, and its top examples."""
        coder = counted("coder", coder, len(self._coders))
        key = coder, self._numberings[coder].name(latent_number(self._coders[coder], latent))
        return self._catalogue.describe([key])[key]

    def save(self, path: PathLike, *, top: int = writing.TOP) -> Path:
        """Write an offline page, with the `top` strongest latents of each token at each site."""
        path, top = as_path(path), whole_number("top", top)
        writing.claim(path)
        writing.PROMPT.write(path, writing.page(self, self.why, self._catalogue, top))
        return path

    def as_text(self, top: int = printing.TOP) -> str:
        """What `print` shows, with the `top` strongest latents of each token at each site."""
        return printing.text(self, self.why, self._catalogue, whole_number("top", top))

    def as_dict(self, top: int | None = None) -> dict[str, Any]:
        """As JSON can hold it, with the `top` strongest latents of each token and site, or all."""
        firings = [one for position in range(len(self.tokens)) for one in self.at(position, top)]
        return {
            "model": self.model_name,
            "tokens": self.tokens,
            "ids": self.ids.tolist(),
            "kept": self.kept.tolist(),
            "predictions": self.predictions,
            "latents": [one._asdict() for one in firings],
            "attribution": None if self.why is None else self.why.as_dict(),
        }

    def __str__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return writing.frame(writing.page(self, self.why, self._catalogue, writing.TOP))

    def __repr__(self) -> str:
        counts = f"{len(self.tokens):,} tokens", f"{len(self.layers)} site(s)"
        return one_line("Inspection", *counts, model=self.model_name)


def inspect(
    model: "models.AnyModel",
    coder: Coders,
    prompt: PromptLike,
    *,
    store: Any = None,
    target: TargetLike = None,
    versus: Token | None = None,
    method: str | None = None,
    baseline: PromptLike = None,
    steps: int | None = None,
    limit: int | None = None,
    site: str | None = None,
    writes: str | None = None,
    tokenizer: Any = None,
    other_model: bool = False,
) -> Inspection:
    """The latents that fire on each token of a text, a conversation or a list of token ids.

    Args:
        coder: Any coder or set, or a list of them.
        store: Where to find each latent's top examples. For several coders, also one for each.
        target: With this or any of the five arguments after it, the latents are also scored as
            by `attribute`, which describes them and the rest.
    """
    if is_several(prompt):
        raise InputError("inspect takes one prompt, and this is a list of them. Give each in turn.")
    loaded = models.as_loaded(model, tokenizer=tokenizer)
    coders = attach_all(loaded, coder, site, writes, other_model=other_model)
    read, given = read_prompt(loaded, prompt), [one.coder for one in coders]
    catalogue, why = Catalogue(loaded, given, store, site), None
    asked: dict[str, Any] = {"target": target, "versus": versus, "method": method}
    asked |= {"baseline": baseline, "steps": steps, "limit": limit}
    if asked := {name: value for name, value in asked.items() if value is not None}:
        why = attribute(loaded, given, prompt, site=site, writes=writes, other_model=True, **asked)
    return Inspection(loaded, coders, read, catalogue, why, as_list=isinstance(coder, list | tuple))

"""`LoadedModel`: a model with its tokenizer or preprocessor, of any family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from hookline._arguments import check_choice
from hookline.errors import InputError
from hookline.hooks import SiteInfo, list_sites
from hookline.hooks.paths import named_submodules
from hookline.models import families, inputs, language, mlps, placement
from hookline.models.hub import Checkpoint, processor_of, quiet, tokenizer_of
from hookline.models.inputs import Kind
from hookline.models.parts import TOWERS, Tower, has_towers, trunk
from hookline.models.plain import Observed, is_plain, observe
from hookline.models.preparers import Preparers
from hookline.models.sentences import EMBEDDING_SITE, Embedder, Recipe, recipe_in_files
from hookline.parallel import unwrap


@dataclass(frozen=True, eq=False, repr=False)
class LoadedModel:
    """What `load_model` returns.

    A model that was loaded by name is in eval mode, and has its head if it is causal. One that was
    in memory is the user's own module, as it was, without any wrapper around it.
    """

    module: Any
    _checkpoint: Checkpoint | None
    """None for a module that came from no files, or whose files have gone."""
    _given: Preparers = field(default_factory=Preparers)
    _tower: str | None = None
    _recipe: Recipe | None = None

    def __repr__(self) -> str:
        return f"LoadedModel({self.name!r}, revision={self.revision!r}, kind={self.kind!r})"

    @property
    def name(self) -> str:
        """The hub name or the absolute folder; without either, the module's class."""
        if self._checkpoint:
            return self._checkpoint.name
        return getattr(self.module, "name_or_path", None) or type(self.module).__name__

    @property
    def revision(self) -> str | None:
        """The hub's commit, or a hash of the folder's config and weights."""
        return self._checkpoint.revision if self._checkpoint else None

    @property
    def reloadable(self) -> bool:
        """Whether `name` can be loaded. A module may have been trained further since it was."""
        return self._checkpoint is not None

    @property
    def options(self) -> dict[str, Any]:
        """What `load_model` needs, beside the name and the revision, to load it again."""
        return {"tower": self._tower} if self._tower else {}

    @cached_property
    def kind(self) -> Kind:
        if is_plain(self.module):
            return self._given.kind
        return "text and images" if has_towers(self.module) else families.kind(self.module)

    @cached_property
    def causal(self) -> bool:
        """Whether the model gives the next token's logits at every position."""
        if self.kind != "text":
            return False
        return self.observed.causal if is_plain(self.module) else families.writes(self.module)

    @property
    def takes_padding(self) -> bool:
        """Whether a sequence's rows stay the same when it is padded to share a batch."""
        return not is_plain(self.module) or inputs.takes_mask(self) or self.causal

    @cached_property
    def observed(self) -> Observed:
        """What running a plain module shows of it."""
        return observe(self.module, self.tokenizer)

    @property
    def device(self) -> torch.device:
        """Where its inputs go."""
        return placement.device_of(self.module)

    @property
    def dtype(self) -> torch.dtype:
        return placement.dtype_of(self.module)

    @property
    def tokenizer(self) -> Any:
        """None if the model reads no text, or if it has none and so reads only token ids."""
        return self._tokenizer_or_reason[0]

    def need_tokenizer(self) -> Any:
        """The tokenizer, or an error that says why there is none."""
        tokenizer, reason = self._tokenizer_or_reason
        if tokenizer is None:
            raise InputError(reason)
        return tokenizer

    @cached_property
    def _tokenizer_or_reason(self) -> tuple[Any, str]:
        if "text" not in self.kind:
            return None, f"{self.name} takes {self.kind}, and not text."
        if self._given.tokenizer is not None or self._checkpoint is None:
            return self._given.tokenizer, f"{self.name} has no tokenizer. Pass one as tokenizer=."
        try:
            return tokenizer_of(self._checkpoint), ""
        except InputError as error:
            return None, str(error)

    @cached_property
    def processor(self) -> Any:
        """What turns an image or a sound into the model's input. None for text."""
        if self.kind == "text":
            return None
        kind = "audio" if self.kind == "audio" else "images"
        if (given := getattr(self._given, kind)) is not None:
            return given
        if self._checkpoint is None:
            raise InputError(f"{self.name} takes {kind}. Pass its processor as tokenizer=.")
        return processor_of(self._checkpoint, kind)

    @property
    def has_own_processor(self) -> bool:
        """Whether `processor` comes from the model's files, and was not given."""
        return self._given.images is None and self._given.audio is None

    @property
    def pooling(self) -> str | None:
        """How a sentence-transformers model pools, such as "mean" or "first". None for others."""
        return self._embedding.pooling if self._embedding else None

    @cached_property
    def _embedding(self) -> Recipe | None:
        if self._recipe or self._checkpoint is None or self.kind != "text":
            return self._recipe
        return recipe_in_files(self._checkpoint)

    def embedder(self) -> "LoadedModel":
        """A sentence-transformers model whose default site is its `sentence_embedding`."""
        if isinstance(self.module, Embedder):
            return self
        if (recipe := self._embedding) is None:
            raise InputError(
                f"{self.name} is not a sentence-transformers model, so it has no pooling of its "
                "own. Choose mean, first or last."
            )
        return replace(self, module=Embedder(self.module, recipe), _recipe=recipe)

    def tower(self, tower: str) -> "LoadedModel":
        """The "text" or "vision" half of a model such as CLIP."""
        check_choice("tower", tower, TOWERS)
        if has_towers(self.module):
            return replace(self, module=Tower(self.module, tower), _tower=tower)
        if self.kind != ("text" if tower == "text" else "images"):
            raise InputError(
                f"{self.name} has no {tower} tower to choose: Hookline gives it only {self.kind}. "
                "Leave out --tower, or pass your own batches to hookline.collect."
            )
        return self

    def default_site(self) -> str:
        """The middle block: of the encoder or the language model, where there are other parts."""
        if isinstance(self.module, Embedder):
            return EMBEDDING_SITE
        if has_towers(self.module):
            raise InputError(f"{self.name} has two towers. Choose one: --tower text or vision.")
        scope = self.module
        if inputs.is_encoder_decoder(scope):
            scope = scope.get_encoder()
        elif self.kind == "text":
            scope = getattr(trunk(scope), "language_model", scope)
        holders = (nn.ModuleList, nn.Sequential) if is_plain(self.module) else (nn.ModuleList,)
        stacks = [part for part in scope.modules() if isinstance(part, holders) and len(part)]
        if not stacks:
            raise InputError(
                f"{self.name} has no stack of blocks to take the middle of. "
                "Choose a site with --site; `hookline sites` lists them."
            )
        blocks = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()))
        middle = unwrap(blocks[(len(blocks) - 1) // 2])
        return next(path for path, part in named_submodules(self.module).items() if part is middle)

    def mlp_sites(self) -> list[str]:
        """Every MLP's input and then what it adds to the residual stream, layer by layer."""
        return mlps.sites_of(self.module, self.name)

    def sites(self) -> list[SiteInfo]:
        """Every site, with the shape of its output for a small input."""
        if has_towers(self.module):
            return [site for tower in TOWERS for site in self.tower(tower).sites()]
        with quiet():
            return list_sites(self.module, **inputs.on_device(self, inputs.example(self)))

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        max_new_tokens: int = 40,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> str:
        """What the model writes after a text, or its reply in a conversation.

        Temperature 0 always takes the likeliest token.
        """
        return language.generate(self, prompt, max_new_tokens, temperature, seed)

"""`LoadedModel`: a Hugging Face model with its tokenizer or preprocessor, of any family."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from hookline.errors import InputError
from hookline.hooks import SiteInfo, list_sites
from hookline.models import inputs, language
from hookline.models.hub import Checkpoint, quiet, tokenizer_of
from hookline.models.inputs import Kind


@dataclass(frozen=True, eq=False, repr=False)
class LoadedModel:
    """What `load_model` returns. `module` is in eval mode; a causal model has its head."""

    module: Any
    _checkpoint: Checkpoint
    revision: str
    kind: Kind
    causal: bool

    def __repr__(self) -> str:
        return f"LoadedModel({self.name!r}, revision={self.revision!r}, kind={self.kind!r})"

    @property
    def name(self) -> str:
        """The hub name, or the absolute folder."""
        return self._checkpoint.name

    @property
    def device(self) -> torch.device:
        return self.module.device

    @cached_property
    def tokenizer(self) -> Any:
        """None, unless the model reads text."""
        return tokenizer_of(self._checkpoint) if self.kind == "text" else None

    @cached_property
    def processor(self) -> Any:
        """What turns an image or a sound into the model's input. None for text."""
        if self.kind == "text":
            return None
        auto_class = "AutoImageProcessor" if self.kind == "images" else "AutoFeatureExtractor"
        return self._checkpoint.load(auto_class, "preprocessor")

    def default_site(self) -> str:
        """The middle block (of the encoder, where there is also a decoder)."""
        scope = self.module
        if scope.config.is_encoder_decoder:
            scope = scope.get_encoder()
        stacks = [part for part in scope.modules() if isinstance(part, nn.ModuleList) and len(part)]
        if not stacks:
            raise InputError(
                f"{self.name} has no stack of blocks to take the middle of. "
                "Choose a site with --site; `hookline sites` lists them."
            )
        blocks = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()))
        middle = blocks[(len(blocks) - 1) // 2]
        return next(path for path, part in self.module.named_modules() if part is middle)

    def sites(self) -> list[SiteInfo]:
        """Every site, with the shape of its output for a small input."""
        with quiet():
            return list_sites(self.module, **inputs.on_device(self, inputs.example(self)))

    def generate(
        self, prompt: str, *, max_new_tokens: int = 40, temperature: float = 0.0, seed: int = 0
    ) -> str:
        """What the model writes after `prompt`. Temperature 0 always takes the likeliest token."""
        return language.generate(self, prompt, max_new_tokens, temperature, seed)

"""A Hugging Face model, with what Hookline needs to know about it. No code is per model."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hookline.errors import InputError
from hookline.hooks import SiteInfo, list_sites
from hookline.sources.batch import Batch
from hookline.sources.hub import Checkpoint, quiet, tokenizer_of

Kind = Literal["text", "images", "audio"]


@dataclass(frozen=True, eq=False, repr=False)
class LoadedModel:
    """What `load_model` returns. `module` is in eval mode; a causal model has its head."""

    module: Any
    checkpoint: Checkpoint
    revision: str
    kind: Kind
    causal: bool

    def __repr__(self) -> str:
        return f"LoadedModel({self.name!r}, revision={self.revision!r}, kind={self.kind!r})"

    @property
    def name(self) -> str:
        """The hub name, or the absolute folder."""
        return self.checkpoint.name

    @property
    def device(self) -> torch.device:
        return self.module.device

    @cached_property
    def tokenizer(self) -> Any:
        """None, unless the model reads text."""
        return tokenizer_of(self.checkpoint) if self.kind == "text" else None

    @cached_property
    def processor(self) -> Any:
        """What turns an image or a sound into the model's input. None for text."""
        if self.kind == "text":
            return None
        auto_class = "AutoImageProcessor" if self.kind == "images" else "AutoFeatureExtractor"
        return self.checkpoint.load(auto_class, "preprocessor")

    @cached_property
    def max_context(self) -> int | None:
        """The longest sequence that a text model takes, if it states one."""
        limit = getattr(self.module.config.get_text_config(), "max_position_embeddings", None)
        if limit is None or limit <= 0:
            stated = self.tokenizer.model_max_length
            return stated if stated < 10**9 else None
        # RoBERTa and its kin count positions from one past the padding index.
        table = getattr(getattr(self.module, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        return limit if padding is None else limit - padding - 1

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

    def example(self) -> Batch:
        """A batch of one small input, on the CPU like every batch."""
        if self.kind == "text":
            return self.pad([torch.tensor(self.tokenizer.encode("A small example."))])
        if self.kind == "images":
            from PIL import Image

            inputs = self.processor(images=Image.new("RGB", (224, 224)), return_tensors="pt")
        else:
            rate = self.processor.sampling_rate
            inputs = self.processor([0.0] * rate, sampling_rate=rate, return_tensors="pt")
        main = inputs[self.module.main_input_name]
        return Batch(kwargs=self.arguments(main), documents=torch.zeros(1, dtype=torch.int64))

    def arguments(self, main: Tensor, mask: Tensor | None = None) -> dict[str, Any]:
        """The keywords of a forward pass on `main`: token ids, pixels or sound."""
        config = self.module.config
        main = main.to(self.module.dtype) if main.is_floating_point() else main
        keywords: dict[str, Any] = {self.module.main_input_name: main}
        if mask is not None:
            keywords["attention_mask"] = mask.long()
        if self.causal or "use_cache" in self._parameters:
            keywords["use_cache"] = False
        if config.is_encoder_decoder and "decoder_input_ids" in self._parameters:
            start = getattr(config, "decoder_start_token_id", None) or 0
            keywords["decoder_input_ids"] = torch.full((len(main), 1), start, device=main.device)
        return keywords

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(self.module.forward).parameters)

    def pad(self, sequences: Sequence[Tensor]) -> Batch:
        """Sequences of ids as one batch, padded on the right: see its `tokens` and `mask`."""
        filler = self.tokenizer.pad_token_id
        if filler is None or filler >= self.vocabulary:
            filler = 0
        ids = nn.utils.rnn.pad_sequence(list(sequences), True, filler).long()
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(one) for one in sequences])[:, None]
        numbers = torch.arange(len(ids))
        return Batch(kwargs=self.arguments(ids, mask), documents=numbers, mask=mask, tokens=ids)

    @cached_property
    def vocabulary(self) -> int:
        """How many token ids the model has embeddings for."""
        return len(self.module.get_input_embeddings().weight)

    @torch.no_grad()
    def run(self, batch: Batch) -> Any:
        """The model's output for `batch`, without gradients."""
        with quiet():
            return self.module(**self._on_device(batch))

    def sites(self) -> list[SiteInfo]:
        """Every site, with the shape of its output for `example()`."""
        with quiet():
            return list_sites(self.module, **self._on_device(self.example()))

    def _on_device(self, batch: Batch) -> dict[str, Any]:
        return {
            name: value.to(self.device) if isinstance(value, Tensor) else value
            for name, value in batch.kwargs.items()
        }

    def logits(self, ids: Tensor, mask: Tensor) -> Tensor:
        """(B, T, vocabulary) on the model's device, for `ids` and `mask` of shape (B, T)."""
        self._need_causal("Predicting tokens")
        numbers = torch.arange(len(ids))
        return self.run(Batch(kwargs=self.arguments(ids, mask), documents=numbers)).logits

    @torch.no_grad()
    def unembedding(self) -> Tensor | None:
        """(vocabulary, width) float32 on the CPU: what a direction adds to each logit.

        The final norm's gain and centring are folded in; its division by the input's size is not.
        """
        head = self.module.get_output_embeddings() if self.causal else None
        if head is None:
            return None
        weight = head.weight.detach().to("cpu", torch.float32, copy=True)
        if (norm := self._final_norm()) is None:
            return weight
        module, width = norm
        if width != weight.shape[1]:
            return None
        # Measured, not read from the weights, since some norms store the gain and some gain - 1.
        signs = 1 - 2 * (torch.arange(width) % 2.0)
        probes = 16 * torch.stack([signs, -signs, signs + 1])
        up, down, shifted = module(probes.to(self.device, self.module.dtype)).float().cpu()
        weight *= (up - down) / 2 * signs
        centres = (shifted - up).norm() < 0.1 * (up - down).norm()
        return weight.sub_(weight.mean(1, keepdim=True)) if centres else weight

    def _final_norm(self) -> tuple[nn.Module, int] | None:
        """The last normalisation that runs, and its width."""
        ran: list[tuple[nn.Module, int]] = []
        handles = [
            part.register_forward_pre_hook(lambda norm, args: ran.append((norm, args[0].shape[-1])))
            for part in self.module.modules()
            if type(part).__name__.endswith("Norm")
        ]
        try:
            self.run(self.example())
        finally:
            for handle in handles:
                handle.remove()
        return ran[-1] if ran else None

    def generate(
        self, prompt: str, *, max_new_tokens: int = 40, temperature: float = 0.0, seed: int = 0
    ) -> str:
        """What the model writes after `prompt`. Temperature 0 always takes the likeliest token."""
        self._need_causal("Generating text")
        if max_new_tokens < 1 or not 0 <= temperature < math.inf:
            raise InputError(
                "Generating needs at least 1 new token and a temperature of 0 or more, "
                f"not {max_new_tokens} and {temperature}."
            )
        ids = self._prompt_ids(prompt, max_new_tokens)
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        inputs = torch.tensor([ids], device=self.device)
        cuda = [self.device] if self.device.type == "cuda" else []
        with quiet(), torch.random.fork_rng(cuda):
            torch.manual_seed(seed)
            written = self.module.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=max_new_tokens,
                do_sample=temperature > 0,
                **sampling,
            )
        # Decoded alone, the continuation would lose its first space with some tokenizers.
        before = self.tokenizer.decode(ids, skip_special_tokens=True)
        return self.tokenizer.decode(written[0], skip_special_tokens=True)[len(before) :]

    def _prompt_ids(self, prompt: str, room: int) -> list[int]:
        ids = self.tokenizer.encode(prompt, verbose=False) or [self.tokenizer.bos_token_id]
        if ids == [None]:
            raise InputError(f"The prompt is empty, and {self.name} has no start token. Give one.")
        if self.max_context is not None and len(ids) + room > self.max_context:
            raise InputError(
                f"The prompt's {len(ids):,} tokens and {room:,} new ones do not fit the "
                f"{self.max_context:,} positions of {self.name}. Ask for fewer."
            )
        return ids

    def _need_causal(self, purpose: str) -> None:
        if not self.causal:
            raise InputError(
                f"{purpose} needs a causal language model, such as distilbert/distilgpt2, "
                f"and {self.name} is a {type(self.module).__name__}."
            )

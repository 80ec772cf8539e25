"""Building the inputs of a Hugging Face model, and running it on them."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from hookline.models.batch import Batch
from hookline.models.hub import quiet

Kind = Literal["text", "images", "audio"]


class Pretrained(Protocol):
    """What it takes to prepare a model's inputs and run it. `LoadedModel` has all of it."""

    @property
    def module(self) -> Any: ...

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> Kind: ...

    @property
    def causal(self) -> bool: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def tokenizer(self) -> Any: ...

    @property
    def processor(self) -> Any: ...


def max_context(model: Pretrained) -> int | None:
    """The longest sequence that a text model takes, if it states one."""
    limit = getattr(model.module.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or limit <= 0:
        stated = model.tokenizer.model_max_length
        return stated if stated < 10**9 else None
    # RoBERTa-style models number positions from padding_idx + 1, so fewer tokens fit their table.
    table = getattr(getattr(model.module, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def example(model: Pretrained) -> Batch:
    """A batch of one small input. Like every batch, it is on the CPU until it is run."""
    if model.kind == "text":
        return pad(model, [torch.tensor(model.tokenizer.encode("A small example."))])
    if model.kind == "images":
        from PIL import Image

        inputs = model.processor(images=Image.new("RGB", (224, 224)), return_tensors="pt")
    else:
        rate = model.processor.sampling_rate
        inputs = model.processor([0.0] * rate, sampling_rate=rate, return_tensors="pt")
    main = inputs[model.module.main_input_name]
    return Batch(kwargs=arguments(model, main), documents=torch.zeros(1, dtype=torch.int64))


def arguments(model: Pretrained, main: Tensor, mask: Tensor | None = None) -> dict[str, Any]:
    """The keyword arguments of a forward pass. `main` holds the token ids, pixels or sound."""
    config = model.module.config
    main = main.to(model.module.dtype) if main.is_floating_point() else main
    keywords: dict[str, Any] = {model.module.main_input_name: main}
    if mask is not None:
        keywords["attention_mask"] = mask.long()
    if model.causal or "use_cache" in _parameters(model):
        keywords["use_cache"] = False
    if config.is_encoder_decoder and "decoder_input_ids" in _parameters(model):
        start = getattr(config, "decoder_start_token_id", None) or 0
        keywords["decoder_input_ids"] = torch.full((len(main), 1), start, device=main.device)
    return keywords


def _parameters(model: Pretrained) -> set[str]:
    return set(inspect.signature(model.module.forward).parameters)


def pad(model: Pretrained, sequences: Sequence[Tensor]) -> Batch:
    """Sequences of token ids as one batch, padded on the right."""
    filler = model.tokenizer.pad_token_id
    if filler is None or filler >= vocabulary(model):
        filler = 0
    ids = nn.utils.rnn.pad_sequence(list(sequences), True, filler).long()
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(one) for one in sequences])[:, None]
    numbers = torch.arange(len(ids))
    return Batch(kwargs=arguments(model, ids, mask), documents=numbers, mask=mask, tokens=ids)


def vocabulary(model: Pretrained) -> int:
    """How many token ids the model has embeddings for."""
    return len(model.module.get_input_embeddings().weight)


def find_patches(model: Pretrained, pixels: Tensor) -> dict[str, Any] | None:
    """A vision model's patch size, grid of patches and number of special tokens before them.

    `pixels` is (1, channels, height, width). None if the model does not keep one grid throughout.
    """
    config = model.module.config
    if not (size := getattr(config, "patch_size", None)):
        return None
    height, width = (size, size) if isinstance(size, int) else size
    grid = [pixels.shape[-2] // height, pixels.shape[-1] // width]
    # A config gives the number of register tokens, but not of class and distillation tokens. So
    # run the model, and count the positions that are not patches.
    states = run(model, Batch(kwargs=arguments(model, pixels), documents=torch.tensor([0])))[0]
    special = states.shape[1] - math.prod(grid)
    if states.dim() != 3 or not 0 <= special <= 2 + getattr(config, "num_register_tokens", 0):
        return None
    return {"size": [height, width], "grid": grid, "special": special}


@torch.no_grad()
def run(model: Pretrained, batch: Batch) -> Any:
    """The model's output for `batch`, without gradients."""
    with quiet():
        return model.module(**on_device(model, batch))


def on_device(model: Pretrained, batch: Batch) -> dict[str, Any]:
    return {
        name: value.to(model.device) if isinstance(value, Tensor) else value
        for name, value in batch.kwargs.items()
    }

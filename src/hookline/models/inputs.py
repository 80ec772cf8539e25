"""Building the inputs of a model, and running it on them."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from hookline.errors import InputError
from hookline.hooks import values
from hookline.hooks.modes import evaluating
from hookline.models.batch import Batch
from hookline.models.hub import quiet
from hookline.models.parts import Tower, trunk
from hookline.models.plain import Observed, input_name, is_plain

# A model with two towers takes "text and images" until one of them is chosen.
Kind = Literal["text", "images", "audio", "text and images"]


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
    def dtype(self) -> torch.dtype: ...

    @property
    def observed(self) -> Observed: ...

    @property
    def tokenizer(self) -> Any: ...

    def need_tokenizer(self) -> Any: ...

    @property
    def processor(self) -> Any: ...


def max_context(model: Pretrained) -> int | None:
    """The longest sequence that a text model takes, if it states one."""
    if is_plain(model.module):
        limit = model.observed.positions
    elif limit := getattr(model.module, "max_seq_length", None):  # A sentence embedder's own.
        return limit
    else:
        limit = getattr(model.module.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or limit <= 0:
        stated = getattr(model.tokenizer, "model_max_length", math.inf)
        return int(stated) if stated < 10**9 else None
    # RoBERTa-style models number positions from padding_idx + 1, so fewer tokens fit their table.
    table = getattr(getattr(trunk(model.module), "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def example(model: Pretrained) -> Batch:
    """A batch of one small input. Like every batch, it is on the CPU until it is run."""
    _check_one_input(model)
    if model.kind == "text":
        ids = [0, 1, 1] if model.tokenizer is None else model.tokenizer.encode("A small example.")
        return pad(model, [torch.tensor(ids[: max_context(model)])])
    if model.kind == "images":
        from PIL import Image

        image = Image.new("RGB", (224, 224))
        main = model.processor(images=image, return_tensors="pt")["pixel_values"]
    else:
        main = sound_input(model, [[0.0] * model.processor.sampling_rate])
    return Batch(kwargs=arguments(model, main), documents=torch.zeros(1, dtype=torch.int64))


def _check_one_input(model: Pretrained) -> None:
    module = trunk(model.module) if isinstance(model.module, Tower) else model.module
    supplied = (input_name(model.module), "attention_mask", "decoder_input_ids")
    for name, one in inspect.signature(module.forward).parameters.items():
        optional = one.default is not one.empty or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        if not optional and name not in supplied:
            raise InputError(
                f"{model.name} also needs {name!r}, which Hookline cannot prepare. Pass the model "
                "and your own batches to hookline.collect."
            )


def sound_input(model: Pretrained, clips: Sequence[Any]) -> Tensor:
    """The model's input for mono clips at its own sampling rate."""
    processor = model.processor
    prepared = processor(clips, sampling_rate=processor.sampling_rate, return_tensors="pt")
    return prepared[processor.model_input_names[0]]


def arguments(model: Pretrained, main: Tensor, mask: Tensor | None = None) -> dict[str, Any]:
    """The keyword arguments of a forward pass. `main` holds the token ids, pixels or sound."""
    module, parameters = model.module, _parameters(model)
    main = main.to(model.dtype) if main.is_floating_point() else main
    keywords: dict[str, Any] = {input_name(module): main}
    if mask is not None and takes_mask(model):
        keywords["attention_mask"] = mask.long()
    if "use_cache" in parameters or (not is_plain(module) and model.causal):
        keywords["use_cache"] = False
    if "decoder_input_ids" in parameters and is_encoder_decoder(module):
        start = getattr(module.config, "decoder_start_token_id", None) or 0
        keywords["decoder_input_ids"] = torch.full((len(main), 1), start, device=main.device)
    return keywords


def is_encoder_decoder(module: Any) -> bool:
    return not is_plain(module) and getattr(module.config, "is_encoder_decoder", False)


def takes_mask(model: Pretrained) -> bool:
    """Whether the model can be told where the padding is."""
    if is_plain(model.module):
        return "attention_mask" in _parameters(model)
    return not _reads_its_padding(model)


def _reads_its_padding(model: Pretrained) -> bool:
    """SigLIP is trained on texts padded to its full length, and its tokenizer gives no mask."""
    return (
        not is_plain(model.module)
        and model.module.config.model_type.startswith("siglip")
        and "attention_mask" not in getattr(model.tokenizer, "model_input_names", ())
    )


def _parameters(model: Pretrained) -> set[str]:
    return set(inspect.signature(model.module.forward).parameters)


def pad(model: Pretrained, sequences: Sequence[Tensor]) -> Batch:
    """Sequences of token ids as one batch, padded on the right."""
    config = getattr(model.module, "config", None)
    filler = getattr(config if model.tokenizer is None else model.tokenizer, "pad_token_id", None)
    if filler is None or not 0 <= filler < vocabulary(model):
        filler = 0
    ids = nn.utils.rnn.pad_sequence(list(sequences), True, filler).long()
    if _reads_its_padding(model):
        ids = nn.functional.pad(ids, (0, (max_context(model) or 0) - ids.shape[1]), value=filler)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(one) for one in sequences])[:, None]
    numbers = torch.arange(len(ids))
    return Batch(kwargs=arguments(model, ids, mask), documents=numbers, mask=mask, tokens=ids)


def vocabulary(model: Pretrained) -> int:
    """How many token ids the model has embeddings for."""
    if is_plain(model.module):
        return model.observed.vocabulary or len(model.need_tokenizer())
    if not hasattr(model.module, "get_input_embeddings"):  # It is a part of a model.
        return model.module.config.get_text_config().vocab_size
    return len(model.module.get_input_embeddings().weight)


def head_of(model: Pretrained) -> Any:
    """The linear layer that gives a causal model's logits, or None."""
    if not model.causal:
        return None
    return model.observed.head if is_plain(model.module) else model.module.get_output_embeddings()


def find_patches(model: Pretrained, pixels: Tensor) -> dict[str, Any] | None:
    """A vision model's patch size, grid of patches and number of special tokens before them.

    `pixels` is (1, channels, height, width). None if the model does not keep one grid throughout.
    """
    _check_one_input(model)
    config = getattr(model.module, "config", None)
    if not (size := getattr(config, "patch_size", None)):
        return None
    height, width = (size, size) if isinstance(size, int) else size
    grid = [pixels.shape[-2] // height, pixels.shape[-1] // width]
    # A config gives the number of register tokens, but not of class and distillation tokens. So
    # run the model, and count the positions that are not patches.
    batch = Batch(kwargs=arguments(model, pixels), documents=torch.tensor([0]))
    states = values.main_tensor(_call(trunk(model.module), on_device(model, batch)))
    special = states.shape[1] - math.prod(grid)
    if states.dim() != 3 or not 0 <= special <= 2 + getattr(config, "num_register_tokens", 0):
        return None
    return {"size": [height, width], "grid": grid, "special": special}


def run(model: Pretrained, batch: Batch) -> Any:
    """The model's output for `batch`, in eval mode and without gradients."""
    return _call(model.module, on_device(model, batch))


def _call(module: nn.Module, keywords: dict[str, Any]) -> Any:
    with quiet(), evaluating(module), torch.no_grad():
        return module(**keywords)


def logits_of(output: Any) -> Tensor:
    """A language model's logits, whether it returns them bare, in a tuple or by name."""
    named = values.parts(output).get("logits")
    return named if isinstance(named, Tensor) else values.main_tensor(output)


def on_device(model: Pretrained, batch: Batch) -> dict[str, Any]:
    return {
        name: value.to(model.device) if isinstance(value, Tensor) else value
        for name, value in batch.kwargs.items()
    }

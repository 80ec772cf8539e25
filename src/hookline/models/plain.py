"""What a plain module that reads token ids shows of itself when it runs, having no config."""

import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookline._console import first_line
from hookline.errors import HooklineError, InputError
from hookline.hooks import values
from hookline.hooks.eager import eager
from hookline.hooks.handles import Removable, all_or_none
from hookline.hooks.modes import evaluating
from hookline.models.placement import device_of

# Two sequences that differ only at their last token, and that could not be positions.
_TRIALS = ([1, 0, 0, 1, 0], [1, 0, 0, 1, 1])


class Observed(NamedTuple):
    vocabulary: int | None
    """The size of the `nn.Embedding` that is given the token ids."""
    positions: int | None
    """The size of the one that is given 0, 1, 2, ..."""
    causal: bool
    """Whether it gives logits at every position, which no later token changes."""
    head: nn.Linear | None
    """The layer whose output it returns."""


def is_plain(module: nn.Module) -> bool:
    """False for a transformers model, or a part of one."""
    return not (hasattr(module, "main_input_name") and hasattr(module, "config"))


def input_name(module: Any) -> str:
    """The argument of `forward` that takes the token ids, the pixels or the sound."""
    if not is_plain(module):
        return module.main_input_name
    parameters = inspect.signature(module.forward).parameters
    named = (name for name, one in parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD)
    return "input_ids" if "input_ids" in parameters else next(named, "input_ids")


def observe(module: nn.Module, tokenizer: Any) -> Observed:
    looked_up: dict[tuple[int, ...], int] = {}
    last: deque[tuple[nn.Linear, Tensor]] = deque(maxlen=1)

    def note(table: nn.Embedding, args: tuple[Tensor, ...]) -> None:
        for indices in args:
            looked_up.setdefault(tuple(indices.flatten().tolist()), table.num_embeddings)

    def hooks() -> Iterator[Removable]:
        for part in module.modules():
            if isinstance(part, nn.Embedding):
                yield part.register_forward_pre_hook(note)
            elif isinstance(part, nn.Linear):
                yield part.register_forward_hook(lambda layer, _, y: last.append((layer, y)))

    with all_or_none(hooks()):
        one, other = (_output(module, ids) for ids in _TRIALS)
    length = len(_TRIALS[0])
    vocabulary = looked_up.get(tuple(_TRIALS[0]))
    least_logits = len(tokenizer) if tokenizer is not None else vocabulary
    causal = (
        one is not None
        and (one.ndim, one.shape[:2]) == (3, (1, length))
        and one.shape[2] in (vocabulary, least_logits)
        and torch.allclose(one[:, :-1], other[:, :-1], atol=1e-5)
    )
    head = next((layer for layer, output in last if output is other), None)
    return Observed(vocabulary, looked_up.get(tuple(range(length))), causal, head)


def _output(module: nn.Module, sequence: list[int]) -> Any:
    ids = torch.tensor([sequence], device=device_of(module))
    keywords = {input_name(module): ids}
    if "attention_mask" in inspect.signature(module.forward).parameters:
        keywords["attention_mask"] = torch.ones_like(ids)
    try:
        with eager(), evaluating(module), torch.no_grad():
            return values.main_tensor(module(**keywords))
    except HooklineError:
        raise
    except Exception as error:  # The user's own code may raise anything.
        raise InputError(
            f"{type(module).__name__} failed on token ids of shape {tuple(ids.shape)} "
            f"({first_line(error)}). If it takes images or audio, pass its processor as "
            "tokenizer=. For any other input, give your own batches to hookline.collect."
        ) from error

"""Many prompts for one attribution, and the prompts that they are contrasted with."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import groupby

from hookline import models
from hookline.analysis.prompts import Prompt, PromptLike, is_several, read_prompt
from hookline.errors import HooklineWarning, InputError


def read_prompts(
    model: "models.LoadedModel", given: PromptLike, what: str = "Prompt"
) -> list[Prompt]:
    prompts = []
    for number, one in enumerate(given if is_several(given) else [given]):
        try:
            prompts.append(read_prompt(model, one))
        except InputError as error:
            if not is_several(given) and what == "Prompt":
                raise
            raise InputError(f"{what} {number}: {error}") from None
    if not prompts:
        raise InputError("The list of prompts is empty. Give one or more.")
    return prompts


def read_baselines(
    model: "models.LoadedModel", given: PromptLike, prompts: Sequence[Prompt]
) -> list[Prompt]:
    baselines = read_prompts(model, given, "Baseline")
    baselines *= 1 if is_several(given) else len(prompts)
    if len(baselines) != len(prompts):
        raise InputError(
            f"baseline lists {len(baselines)} prompts for {len(prompts)}. Give one for all, or one "
            "for each."
        )
    for prompt, other in zip(prompts, baselines, strict=True):
        if len(prompt) != len(other):
            raise InputError(
                f"A baseline is compared position by position, but it has {len(other)} tokens, "
                f"{other.tokens!r:.300}, and the prompt {len(prompt)}, {prompt.tokens!r:.300}. "
                "Give one of the same length."
            )
        differs, both = prompt.ids != other.ids, prompt.kept & other.kept
        if not differs.any():
            raise InputError("The baseline has the same tokens as the prompt. Give another.")
        if not both.any():
            raise InputError(
                "Every position is left out of the prompt or of its baseline. Give two that have "
                "their special tokens in the same places."
            )
        if unseen := (differs & ~both).nonzero()[:, 0].tolist():
            warnings.warn(
                f"The baseline differs from the prompt at position {unseen[0]}, which is left out, "
                "so the scores miss part of the difference. Let them differ only in ordinary "
                "tokens after the first.",
                HooklineWarning,
                stacklevel=3,
            )
    return baselines


def of_one_length(prompts: Sequence[Prompt], tokens: int) -> Iterator[list[int]]:
    """The numbers of prompts that can share a pass of so many `tokens`, without padding."""
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
    for length, group in groupby(order, key=lambda number: len(prompts[number])):
        numbers, size = list(group), max(tokens // length, 1)
        yield from (numbers[start : start + size] for start in range(0, len(numbers), size))

"""What `inspect`, `attribute` and `trace` are given: a prompt, a target, a model and its coder."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from hookline import models
from hookline._console import first_few
from hookline.analysis.attaching import name_of
from hookline.coders import AnyCoder
from hookline.coders.applying import is_same
from hookline.coders.kinds import blocks_of
from hookline.data.tokens import special_ids, token_texts, wrapping
from hookline.errors import HooklineWarning, InputError
from hookline.models import inputs, language
from hookline.models.passes import configured_special_ids

PromptLike = Any
"""A text, a conversation as `[{"role", "content"}, ...]`, or token ids."""


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Tensor
    """(positions,), on the CPU."""
    tokens: list[str]
    """Each position's text. A character that spans several tokens goes to the last of them."""
    kept: Tensor
    """(positions,): False where collection leaves a token out, so that no coder has seen it."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def text(self) -> str:
        return "".join(self.tokens)


def read_prompt(model: "models.LoadedModel", given: PromptLike) -> Prompt:
    """A conversation ends where the reply begins, or inside a last turn that is the assistant's."""
    if model.kind != "text":
        raise InputError(f"{model.name} takes {model.kind}. A prompt needs a model of text.")
    if hasattr(given, "tolist"):
        given = given.tolist()[0] if _is_batch_of_one(given) else given.tolist()
    if not isinstance(given, str | list | tuple):
        raise _not_a_prompt(given)
    if all(isinstance(turn, Mapping) and turn.get("content") == "" for turn in given):
        raise InputError("The prompt is empty. Give a text, a conversation or token ids.")
    is_chat = isinstance(given[0], Mapping)
    if isinstance(given, str):
        ids = language.encode_prompt(model, given)
    elif is_chat:
        is_open = isinstance(given[-1], Mapping) and given[-1].get("role") == "assistant"
        ids = language.encode_prompt(model, given, unfinished=is_open)
    elif all(map(_is_id, given)):
        ids = list(map(int, given))
    else:
        raise _not_a_prompt(given)
    if (limit := inputs.max_context(model)) is not None and len(ids) > limit:
        raise InputError(
            f"The prompt's {len(ids):,} tokens do not fit the {limit:,} positions of "
            f"{model.name}. Give a shorter one."
        )
    _check_ids(model, ids, "The prompt")
    left_out = _left_out(model, is_chat)
    kept = [position > 0 and id not in left_out for position, id in enumerate(ids)]
    if not any(kept):
        raise InputError(
            "The prompt has no token for a coder to read: the first position and special tokens "
            "are left out, as they are in collection. Give a longer one."
        )
    tokens = _texts(model, ids)
    if not is_chat and getattr(model.tokenizer, "chat_template", None):
        _warn_of_turn_markers(ids, tokens, left_out - _left_out(model, is_chat=True))
    return Prompt(torch.tensor(ids), tokens, torch.tensor(kept))


def is_several(given: Any) -> bool:
    """Whether this is a list of prompts, and not one prompt."""
    if getattr(given, "ndim", 0) > 1:
        return not _is_batch_of_one(given)
    is_list = isinstance(given, list | tuple) and len(given) > 0
    return is_list and not (isinstance(given[0], Mapping) or _is_id(given[0]))


def token_id(model: "models.LoadedModel", given: str | int, name: str = "target") -> int:
    """The one token that a text or an id stands for. `name` is the argument's, for messages."""
    given = given.item() if getattr(given, "ndim", None) == 0 else given  # type: ignore[union-attr]
    if _is_id(given):
        ids = [int(given)]
    elif isinstance(given, str) and _is_printed_id(model, given):
        ids = [int(given[1:-1])]
    elif isinstance(given, str) and given:
        language.check_unicode(given, f"The {name}")
        ids = _as_continuation(model.need_tokenizer(), given)
    else:
        raise InputError(f"The {name} is {given!r:.60}. Give a token's text or its id.")
    if len(ids) != 1:
        pieces = first_few((f"{token_text(model, id)!r} ({id})" for id in ids), 12, str)
        raise InputError(
            f"The {name} {given!r:.60} is {len(ids)} tokens: {pieces or 'none'}. Give one token, "
            "such as the first of these, by its text or by its id in angle brackets, as in "
            f"'<{ids[0] if ids else 0}>'. Most words begin with a space."
        )
    is_unknown = isinstance(given, str) and ids[0] == model.tokenizer.unk_token_id
    if is_unknown and given != model.tokenizer.unk_token:
        raise InputError(f"{model.name} has no token for the {name} {given!r}. Give another.")
    _check_ids(model, ids, f"The {name}")
    return ids[0]


def token_text(model: "models.LoadedModel", id: int) -> str:
    """The token's text, or its id if it holds only part of a character."""
    # Some tokenizers drop the first token's leading space, so this one is decoded second.
    text = _texts(model, [id, id])[1]
    return text if text and "\ufffd" not in text else f"<{id}>"


def check_model(model: "models.LoadedModel", coder: AnyCoder) -> None:
    """Refuse a coder that names another model. A crosscoder may name several."""
    for block in blocks_of(coder):
        origins = [one for one in block.provenance.sources or [block.provenance] if one.model]
        if not origins or any(one.revision and one.revision == model.revision for one in origins):
            continue
        names = [(str(one.model), name_of(model, one.model)) for one in origins]
        if not any(used is None or is_same("model", own, used) for own, used in names):
            trained = " and ".join(dict.fromkeys(own for own, _ in names))
            raise InputError(
                f"This {block.config.kind} was trained on {trained}, and the model is "
                f"{model.name}, where its latents may mean nothing. Use its own model. If this "
                "one is a copy or a fine-tune of that, pass other_model=True (--other-model)."
            )
        if model.revision and all(one.revision for one in origins):
            warnings.warn(
                f"This {block.config.kind} was trained on revision {origins[0].revision} of "
                f"{model.name}, and this is {model.revision}. Load the model with that revision=.",
                HooklineWarning,
                stacklevel=2,
            )
            return


def _is_id(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_printed_id(model: "models.LoadedModel", text: str) -> bool:
    """A command's arguments are all text, and there "13" is a token's text and "<13>" its id."""
    if not re.fullmatch(r"<[0-9]{1,9}>", text):
        return False
    return model.tokenizer is None or text not in model.tokenizer.get_vocab()


def _is_batch_of_one(ids: Any) -> bool:
    """A tokenizer gives one text's ids in this shape."""
    return getattr(ids, "ndim", None) == 2 and len(ids) == 1


def _not_a_prompt(given: Any) -> InputError:
    return InputError(
        f"The prompt is {given!r:.60}. Give one text, one list of token ids, or one conversation, "
        'as in [{"role": "user", "content": text}]. Of a tokenizer\'s result, give its input_ids.'
    )


def _check_ids(model: "models.LoadedModel", ids: Sequence[int], what: str) -> None:
    size = inputs.vocabulary(model)
    if outside := [id for id in ids if not 0 <= id < size]:
        raise InputError(
            f"{what} has the token id {outside[0]:,}, and {model.name} has only {size:,} tokens, "
            "numbered from 0. Use its own tokenizer."
        )


def _left_out(model: "models.LoadedModel", is_chat: bool) -> set[int]:
    """In a conversation only the start token is left out, since the other markers are collected."""
    if model.tokenizer is None:
        return set(configured_special_ids(model.module))
    before, after = wrapping(model.tokenizer)
    return set(before) if is_chat else {*before, *after, *special_ids(model.tokenizer)}


def _warn_of_turn_markers(ids: list[int], tokens: list[str], markers: set[int]) -> None:
    """A conversation that the caller has rendered arrives as a text or as ids."""
    if places := [position for position, id in enumerate(ids) if position and id in markers]:
        warnings.warn(
            f"The prompt has {len(places)} special token(s), such as {tokens[places[0]]!r}, "
            "which are left out and get no latents. If they mark a conversation's turns, give its "
            'messages instead (--chat), as in [{"role": "user", "content": text}].',
            HooklineWarning,
            stacklevel=3,
        )


def _texts(model: "models.LoadedModel", ids: Sequence[int]) -> list[str]:
    if model.tokenizer is None:
        return [f"<{id}>" for id in ids]
    return token_texts(model.tokenizer, ids)


def _as_continuation(tokenizer: Any, text: str) -> list[int]:
    """SentencePiece puts a space before a text, so this one is encoded after a line break."""
    start, whole = (tokenizer.encode(one, add_special_tokens=False) for one in ("\n", "\n" + text))
    if whole[: len(start)] == start:
        return whole[len(start) :]
    return tokenizer.encode(text, add_special_tokens=False)

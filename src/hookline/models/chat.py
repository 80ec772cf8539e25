"""Conversations as the text that a chat model reads, written by its own template."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from hookline._console import first_line
from hookline.errors import InputError

Messages = Sequence[Mapping[str, Any]]
# A template is a program, and one that meets a message that it does not expect just fails.
_REFUSALS = (TemplateError, LookupError, TypeError, ValueError)
_TAKES_STRINGS: dict[str, bool] = {}


def check_template(tokenizer: Any, model: str) -> None:
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(
            f"{model} has no chat template, so it is not known how it reads a conversation. Use a "
            "chat model (often named Instruct), set `tokenizer.chat_template`, or give plain text."
        )


def check_messages(prompt: Any) -> None:
    is_list = isinstance(prompt, Sequence) and len(prompt) > 0
    if not (is_list and all(isinstance(one, Mapping) and "role" in one for one in prompt)):
        raise InputError(
            f"The prompt is {prompt!r:.60}. Give one text, or one conversation, as in "
            '[{"role": "user", "content": text}].'
        )


def render(
    tokenizer: Any, messages: Messages, *, reply: bool = False, unfinished: bool = False
) -> str:
    """With `reply`, the text ends with the generation prompt, after which the model would write.

    With `unfinished`, it ends with the last message's own text, which the model would continue.
    The template writes any BOS itself, so the text must be tokenised without special tokens.
    """
    try:
        return tokenizer.apply_chat_template(
            shaped(tokenizer, messages),
            tokenize=False,
            add_generation_prompt=reply,
            continue_final_message=unfinished,
        )
    except _REFUSALS as error:
        raise InputError(
            f"The model's chat template refuses this conversation: {first_line(error)}. "
            "Give it the roles, in the order, that the model was trained on."
        ) from error


def shaped(tokenizer: Any, messages: Messages) -> list[Mapping[str, Any]]:
    """The messages as the template takes them: some multimodal ones read only lists of parts."""
    template = tokenizer.get_chat_template()
    if template not in _TAKES_STRINGS:
        as_parts = _shows(tokenizer, [{"type": "text", "text": "a probe"}])
        _TAKES_STRINGS[template] = not as_parts or _shows(tokenizer, "a probe")
    if _TAKES_STRINGS[template]:
        return list(messages)
    return [
        {**one, "content": [{"type": "text", "text": one["content"]}]}
        if isinstance(one.get("content"), str)
        else one
        for one in messages
    ]


def _shows(tokenizer: Any, content: object) -> bool:
    with suppress(*_REFUSALS):
        turn = {"role": "user", "content": content}
        return "a probe" in tokenizer.apply_chat_template([turn], tokenize=False)
    return False

"""Conversations as the text that a chat model reads, written by its own template."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from hookline._console import first_line
from hookline.errors import InputError

Messages = Sequence[Mapping[str, Any]]


def check_template(tokenizer: Any, model: str) -> None:
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(
            f"{model} has no chat template, so it is not known how it reads a conversation. Use a "
            "chat model (often named Instruct), set `tokenizer.chat_template`, or give plain text."
        )


def render(tokenizer: Any, messages: Messages, *, reply: bool = False) -> str:
    """With `reply`, the text ends with the generation prompt, after which the model would write.

    The template writes any BOS itself, so the text must be tokenised without special tokens.
    """
    try:
        return tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=reply
        )
    # A template is a program, and one that meets a message that it does not expect just fails.
    except (TemplateError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"The model's chat template refuses this conversation: {first_line(error)}. "
            "Give it the roles, in the order, that the model was trained on."
        ) from error

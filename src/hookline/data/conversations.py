"""Tokenising a conversation, and finding out who speaks each token.

A turn is a message's text and the marker that closes it. Whatever else the template writes, such
as the header before a turn, has the role "template".
"""

import re
from bisect import bisect
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from hookline.data.sequences import ROLES, TEMPLATE, Ids
from hookline.data.tokens import special_ids
from hookline.errors import InputError
from hookline.models.chat import Messages, check_template, render, shaped

_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
# Stands in for a message's text. Unicode promises that these two are never characters.
_STAND_IN = "\ufdd0\ufdd1"


class _Turn(NamedTuple):
    """Places in the whole text: the message is `start:stop`, and its closing marker `stop:end`."""

    start: int
    stop: int
    end: int


class Spoken(NamedTuple):
    """One conversation's tokens. `names` are what the numbers in `roles` stand for."""

    ids: Ids
    roles: Ids
    names: list[str]
    unwritten: int
    answered: int


class Conversations:
    """Tokenises conversations for one model. `roles` names the numbers that it gives speakers."""

    def __init__(self, tokenizer: Any, model: str, *, reply: bool) -> None:
        check_template(tokenizer, model)
        if not tokenizer.is_fast:
            raise InputError(
                f"The tokenizer of {model} cannot say where in a text each token lies, so the "
                "speakers cannot be told apart. Load its fast version (use_fast=True)."
            )
        self._tokenizer, self._reply = tokenizer, reply
        self._has_tag = bool(_GENERATION_TAG.search(tokenizer.get_chat_template()))
        markers = map(re.escape, tokenizer.convert_ids_to_tokens(sorted(special_ids(tokenizer))))
        self._marker = re.compile(f"(?:{'|'.join(markers) or '(?!)'})\\s*")
        self.roles = list(ROLES)
        self.unwritten = 0
        """How many messages the template has left out."""
        self.answered = 0
        """How many conversations got a generation prompt straight after the assistant's turn."""

    def tokenise(self, messages: Messages, room: int | None = None) -> tuple[Ids, Ids]:
        """The token ids, and the role of each of the first `room`."""
        self.answered += self._reply and messages[-1]["role"] == "assistant"
        text = render(self._tokenizer, messages, reply=self._reply)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, stops = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        # Some tokenizers leave a token's leading spaces out of its offsets.
        starts = np.minimum(starts, np.append(0, stops[:-1]))
        roles, reached = np.full(len(starts), TEMPLATE, np.int32), 0
        needed = stops[:room].max(initial=0)
        for number, message in enumerate(messages):
            # Each turn costs a rendering of all the others, so those that are cut off are spared.
            if reached > needed:
                break
            if (turn := self._find_turn(text, messages, number)) is None:
                self.unwritten += 1
                continue
            if turn.start < reached:
                raise InputError(
                    f"The chat template mixes message {number} up with an earlier one, so the "
                    "speakers cannot be told apart. Render the text yourself, and give that."
                )
            reached = turn.stop
            # A token that straddles the message's edge, such as " Hello", is the speaker's.
            within = (stops > turn.start) & ((starts < turn.stop) | (stops <= turn.end))
            roles[within] = self._number(message["role"])
        if self._has_tag:
            self._follow_tag(messages, roles)
        return np.array(encoded["input_ids"], np.int32), roles[:room]

    def apart(self, messages: Messages, room: int) -> Spoken:
        """`tokenise` without any effect on this object, so that any rank can do it at any time."""
        own = copy(self)
        own.roles, own.unwritten, own.answered = list(ROLES), 0, 0
        return Spoken(*own.tokenise(messages, room), own.roles, own.unwritten, own.answered)

    def adopt(self, spoken: Spoken) -> tuple[Ids, Ids]:
        """What `tokenise` would have given and counted."""
        self.unwritten += spoken.unwritten
        self.answered += spoken.answered
        return spoken.ids, np.array(list(map(self._number, spoken.names)), np.int32)[spoken.roles]

    def _number(self, role: str) -> int:
        if role not in self.roles:
            self.roles.append(role)
        return self.roles.index(role)

    def _find_turn(self, text: str, messages: Messages, number: int) -> _Turn | None:
        """Render the conversation with a stand-in for one message: what changes is that message.

        Searching for the message's text would be misled by a header or an earlier turn that has
        the same words, and by templates that trim a message or drop its reasoning.
        """
        before, message, after = messages[:number], messages[number], messages[number + 1 :]
        # Tool calls are part of what a speaker says, but later messages may refer to them.
        for kept in ({"role": message["role"]}, message):
            stand_in = {**kept, "content": _STAND_IN}
            marked = self._render([*before, stand_in, *after], self._reply)
            if _STAND_IN in marked:
                break
        else:
            return None
        head, _, tail = marked.partition(_STAND_IN)
        start = _shared(head, text)
        stop = len(text) - _shared(tail[::-1], text[start:][::-1])
        end = stop + self._closing([*before, stand_in], text[stop:])
        if message["role"] == "assistant":
            # All that follows the generation prompt is the model's to write, such as `<think>`.
            prompt = self._render(before, reply=True)
            if prompt and text[:start].startswith(prompt) and prompt != self._render(before):
                start = len(prompt)
        return _Turn(start, stop, end)

    def _closing(self, so_far: Messages, following: str) -> int:
        """How much of the text after a message closes its turn: what would, if it were the last."""
        as_last = self._render(so_far)
        closing = as_last.partition(_STAND_IN)[2]
        shared, marker = _shared(closing, following), self._marker.match(following)
        if not (marker and closing.strip()) or shared == marker.end():
            return shared
        # Some templates close the last turn with another marker, or always add the next header.
        if shared < marker.end() or as_last == self._render(so_far, reply=True):
            return marker.end()
        return shared

    def _render(self, messages: Messages, reply: bool = False) -> str:
        """Empty if the template refuses, as some do for a conversation's beginning alone."""
        with suppress(InputError):
            return render(self._tokenizer, messages, reply=reply)
        return ""

    def _follow_tag(self, messages: Messages, roles: Ids) -> None:
        """A template with `{% generation %}` tags says itself which tokens are the assistant's."""
        tagged = self._tokenizer.apply_chat_template(
            shaped(self._tokenizer, messages),
            add_generation_prompt=self._reply,
            return_dict=True,
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"verbose": False},
        )
        assistant = self._number("assistant")
        roles[roles == assistant] = TEMPLATE
        roles[np.array(tagged["assistant_masks"], bool)] = assistant


def _shared(one: str, other: str) -> int:
    """How many characters two texts begin with alike."""
    return bisect(range(1, len(one) + 1), False, key=lambda n: not other.startswith(one[:n]))

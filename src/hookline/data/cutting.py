"""From documents to sequences: text and token ids are cut or packed, and conversations rendered."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from hookline.data.conversations import Conversations
from hookline.data.labels import Labels
from hookline.data.records import Document
from hookline.data.sequences import ROLES, TEXT, Ids, Sequence
from hookline.data.tokens import tokenise, wrapping
from hookline.errors import HooklineWarning, InputError
from hookline.models import inputs
from hookline.models.loaded import LoadedModel

_USUAL_CONTEXT = 128
_LONG_CONTEXT = 2048

# Some of a document's tokens, and the document's number for each.
_Run = tuple[Ids, NDArray[np.int64]]


class Cutter:
    """Makes the sequences of any number of sources, and keeps count of what it meets.

    With `whole`, a sequence is to give one row, and so should be a whole document.
    """

    def __init__(
        self, model: LoadedModel, context: int | None, *, whole: bool, pack: bool, reply: bool
    ) -> None:
        limit = inputs.max_context(model)
        if context and limit and context > limit:
            raise InputError(
                f"A context of {context:,} tokens is longer than the {limit:,} that {model.name} "
                f"takes. Use --context {limit} or less."
            )
        longest = limit or _LONG_CONTEXT
        self._text_context = context or (longest if whole else min(longest, _USUAL_CONTEXT))
        # A conversation needs its beginning, and token ids come in the lengths that a user chose.
        self._long_context = context or (longest if whole else min(longest, _LONG_CONTEXT))
        self.context = self._text_context
        """The longest that a sequence so far could have been."""
        self.prefix, self.suffix = wrapping(model.tokenizer) if model.tokenizer else ([], [])
        self.labels, self.has_conversations = Labels(), False
        self._model, self._vocabulary = model, inputs.vocabulary(model)
        self._whole, self._pack, self._reply = whole, pack, reply
        self._first_empty = ""
        self._n_empty = self._continued = self._n_cut = self._cut_tokens = 0

    @cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self._model.need_tokenizer(), self._model.name, reply=self._reply)

    @property
    def roles(self) -> list[str]:
        return self._conversations.roles if self.has_conversations else list(ROLES)

    def sequences(self, documents: Iterable[tuple[int, Document]]) -> Iterator[Sequence]:
        """The sequences of one source, whose documents come with their numbers."""
        if self._pack:
            runs = (run for entry in self._tokenised(documents) for run in self._separated(*entry))
            yield from self._cut(runs, self._text_context, wrapped=True)
            return
        for number, document, pieces in self._tokenised(documents):
            count = 0
            for count, sequence in enumerate(self._of_document(number, document, pieces), 1):
                if count == 1 and document.label is not None:
                    self.labels.add(document.label, document.where)
                self._continued += count == 2
                yield sequence._replace(label=document.label)
            if count == 0:
                self._note_empty(document)

    def _tokenised(
        self, documents: Iterable[tuple[int, Document]]
    ) -> Iterator[tuple[int, Document, Iterator[Ids]]]:
        """Each document with its token ids, in pieces. A conversation has none yet."""
        for is_text, run in groupby(documents, key=lambda entry: _is_text(entry[1])):
            if not is_text:
                yield from ((n, one, self._checked(one.ids or (), one)) for n, one in run)
                continue
            tokenised = tokenise(self._model.need_tokenizer(), run)
            for (number, document), pieces in groupby(tokenised, key=lambda entry: entry[:2]):
                yield number, document, self._checked((entry[2] for entry in pieces), document)

    def _checked(self, pieces: Iterable, document: Document) -> Iterator[Ids]:
        for piece in filter(len, map(np.asarray, pieces)):
            if not 0 <= piece.min() <= piece.max() < self._vocabulary:
                found = int(piece.min() if piece.min() < 0 else piece.max())
                problem, remedy = "the tokenizer gives", "Use its own tokenizer."
                if document.ids is not None:
                    problem = "the data has"
                    remedy = "Give ids from its own tokenizer, and check a .bin's --token-dtype."
                raise InputError(
                    f"{document.where}: {problem} id {found:,}, and {self._model.name} has only "
                    f"{self._vocabulary:,} embeddings, numbered from 0. {remedy}"
                )
            yield piece.astype(np.int32)

    def _of_document(
        self, number: int, document: Document, pieces: Iterator[Ids]
    ) -> Iterable[Sequence]:
        if document.messages is not None:
            return [self._of_conversation(number, document)] if document.messages else []
        if self._reply:
            raise InputError(
                f"{document.where} is not a conversation, so it has no generation prompt. Give "
                '[{"role": "user", "content": text}], or leave out add_generation_prompt.'
            )
        if document.ids is None:
            return self._cut(_numbered(self._bare(pieces), number), self._text_context, True)
        self.context = self._long_context
        return self._cut(_numbered(pieces, number), self._long_context, wrapped=False)

    def _of_conversation(self, number: int, document: Document) -> Sequence:
        conversations, self.has_conversations = self._conversations, True
        room = self.context = self._long_context
        try:
            ids, roles = conversations.tokenise(document.messages or [], room)
        except InputError as error:
            raise InputError(f"{document.where}: {error}") from error
        if not list(self._checked([ids], document)):
            raise InputError(
                f"{document.where}: the chat template writes nothing for this conversation. "
                "Give it the roles that the model was trained on."
            )
        if cut := max(len(ids) - room, 0):
            if self._whole or self._reply:
                raise InputError(
                    f"{document.where}: this conversation has {len(ids):,} tokens, and the context "
                    f"holds {room:,}, so its end would be lost. Shorten it, or raise --context."
                )
            self._n_cut, self._cut_tokens = self._n_cut + 1, self._cut_tokens + cut
        return Sequence(ids[:room], np.full(len(roles), number), roles, cut=cut)

    def _bare(self, pieces: Iterator[Ids]) -> Iterator[Ids]:
        """Without the tokens that wrap a sequence, which a text may have spelled out already."""
        if (last := next(pieces, None)) is None:
            return
        if last[: len(self.prefix)].tolist() == self.prefix:
            last = last[len(self.prefix) :]
        for piece in pieces:
            yield last
            last = piece
        ends_wrapped = self.suffix and last[-len(self.suffix) :].tolist() == self.suffix
        yield last[: -len(self.suffix)] if ends_wrapped else last

    def _separated(self, number: int, document: Document, pieces: Iterator[Ids]) -> Iterator[_Run]:
        """A document's tokens for packing: they end with one separator."""
        if document.messages:
            raise InputError(
                f"{document.where} is a conversation, and packing would cut its turns off from "
                "their beginning. Leave out --pack."
            )
        last = None
        for ids in filter(len, self._bare(pieces)):
            last = ids[-1]
            yield from _numbered([ids], number)
        if last is None:
            self._note_empty(document)
        elif self._separator not in (None, last):
            yield from _numbered([np.array([self._separator], np.int32)], number)

    @cached_property
    def _separator(self) -> int | None:
        """None for a module without a tokenizer, whose token ids are joined as they are."""
        if (tokenizer := self._model.tokenizer) is None:
            return None
        for found in (tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.bos_token_id):
            if found is not None:
                return int(found)
        raise InputError(
            f"The tokenizer of {self._model.name} has no end-of-text token to put between "
            "documents. Set `tokenizer.eos_token`, or leave out --pack."
        )

    def _cut(self, runs: Iterable[_Run], context: int, wrapped: bool) -> Iterator[Sequence]:
        prefix, suffix = (self.prefix, self.suffix) if wrapped else ([], [])
        room = context - len(prefix) - len(suffix)

        def sequence(ids: Ids, documents: NDArray[np.int64]) -> Sequence:
            whole = np.concatenate([prefix, ids, suffix], dtype=np.int32, casting="unsafe")
            nearest = np.arange(-len(prefix), len(ids) + len(suffix)).clip(0, len(ids) - 1)
            roles = np.full(len(whole), TEXT, np.int32)
            return Sequence(whole, documents[nearest], roles, suffix=len(suffix))

        ids, documents = np.empty(0, np.int32), np.empty(0, np.int64)
        for more, numbers in runs:
            ids, documents = np.concatenate([ids, more]), np.concatenate([documents, numbers])
            while len(ids) >= room:
                yield sequence(ids[:room], documents[:room])
                ids, documents = ids[room:], documents[room:]
        if len(ids):
            yield sequence(ids, documents)

    def _note_empty(self, document: Document) -> None:
        self._n_empty, self._first_empty = self._n_empty + 1, self._first_empty or document.where

    def warn(self) -> None:
        """Tell of whatever was passed over or cut."""
        unwritten = self.has_conversations and self._conversations.unwritten
        answered = self.has_conversations and self._conversations.answered
        for count, message in (
            (
                self._n_empty,
                f"Empty documents were passed over: {self._n_empty:,}, the first at "
                f"{self._first_empty}.",
            ),
            (
                self._whole and self._continued,
                f"Documents longer than the context of {self.context:,} tokens: "
                f"{self._continued:,}. Each needs several sequences, and so gives several rows.",
            ),
            (
                self._n_cut,
                f"Conversations longer than the context of {self.context:,} tokens: "
                f"{self._n_cut:,}. Their last {self._cut_tokens:,} tokens in all were cut off. To "
                "keep those, raise --context.",
            ),
            (
                unwritten,
                f"The model's chat template leaves out {unwritten:,} of the messages, so it never "
                "sees them. Check that it knows all their roles.",
            ),
            (
                answered,
                f"Conversations that end with the assistant's turn: {answered:,}. The generation "
                "prompt starts a second reply after it. For the start of that turn, drop it.",
            ),
        ):
            if count:
                warnings.warn(message, HooklineWarning, stacklevel=5)


def _is_text(document: Document) -> bool:
    return document.messages is None and document.ids is None


def _numbered(pieces: Iterable[Ids], number: int) -> Iterator[_Run]:
    return ((ids, np.full(len(ids), number)) for ids in pieces)

"""From documents to sequences: text and token ids are cut or packed, and conversations rendered."""

import warnings
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as SequenceOf
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hookline.data.bookmarks import Bookmark
from hookline.data.conversations import Conversations, Spoken
from hookline.data.labels import Labels
from hookline.data.records import Document
from hookline.data.sequences import ROLES, TEXT, Ids, Sequence
from hookline.data.sharing import Sharing
from hookline.data.tokens import Piece, groups, pieces_of, tokenise, wrapping
from hookline.errors import HooklineWarning, InputError
from hookline.models import inputs
from hookline.models.loaded import LoadedModel

_USUAL_CONTEXT = 128
_LONG_CONTEXT = 2048


class _Run(NamedTuple):
    """Some tokens of the document `number`. A separator has no bookmark of its own."""

    ids: Ids
    number: int
    mark: Bookmark | None


_Tokenised = Iterator[tuple[Piece, Any]]
"""A document's pieces, each with its ids or, for a conversation, as `Spoken`."""


class Cutter:
    """Makes the sequences of any number of sources, and keeps count of what it meets.

    With `whole`, a sequence is to give one row, and so should be a whole document.
    """

    def __init__(
        self,
        model: LoadedModel,
        context: int | None,
        sharing: Sharing,
        *,
        whole: bool,
        pack: bool,
        reply: bool,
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
        self._sharing, self._whole, self._pack, self._reply = sharing, whole, pack, reply
        self._first_empty, self._told = "", set[str]()
        self._n_empty = self._continued = self._n_cut = self._cut_tokens = 0

    @cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self._model.need_tokenizer(), self._model.name, reply=self._reply)

    @property
    def roles(self) -> list[str]:
        return self._conversations.roles if self.has_conversations else list(ROLES)

    def sequences(self, documents: Iterable[tuple[int, Document]]) -> Iterator[Sequence]:
        """The sequences of one source, whose documents come with their numbers."""
        by_document = groupby(self._tokenised(documents), key=lambda entry: entry[0].document)
        if self._pack:
            runs = (run for entry in by_document for run in self._separated(*entry))
            yield from self._cut(runs, self._text_context, wrapped=True)
            return
        for document, pieces in by_document:
            count = 0
            for count, sequence in enumerate(self._of_document(document, pieces), 1):
                if count == 1 and document.label is not None:
                    self.labels.add(document.label, document.where)
                self._continued += count == 2
                yield sequence._replace(label=document.label)
            if count == 0:
                self._note_empty(document)

    def _tokenised(self, documents: Iterable[tuple[int, Document]]) -> _Tokenised:
        for group in groups(piece for entry in documents for piece in pieces_of(*entry)):
            words = [piece for piece in group if piece.text or piece.document.messages]
            done = (
                self._sharing.map(self._tokenise, words, partial(_checksum, words)) if words else []
            )
            results = iter(done)
            for piece in group:
                yield piece, next(results) if piece.text or piece.document.messages else piece.ids

    def _tokenise(self, pieces: SequenceOf[Piece]) -> list[Any]:
        texts = [piece for piece in pieces if piece.text]
        ids = iter(tokenise(self._model.need_tokenizer(), texts) if texts else ())
        return [next(ids) if piece.text else self._spoken(piece.document) for piece in pieces]

    def _spoken(self, document: Document) -> Spoken:
        if self._pack:
            raise InputError(
                f"{document.where} is a conversation, and packing would cut its turns off from "
                "their beginning. Leave out --pack."
            )
        conversations = self._conversations
        try:
            return conversations.apart(document.messages or [], self._long_context)
        except InputError as error:
            raise InputError(f"{document.where}: {error}") from error

    def _runs(self, pieces: _Tokenised) -> Iterator[_Run]:
        for piece, ids in pieces:
            if ids is not None and len(ids):
                yield _Run(self._checked(ids, piece.document), piece.number, piece.mark)

    def _checked(self, ids: np.ndarray, document: Document) -> Ids:
        if not 0 <= ids.min() <= ids.max() < self._vocabulary:
            found = int(ids.min() if ids.min() < 0 else ids.max())
            problem, remedy = "the tokenizer gives", "Use its own tokenizer."
            if document.ids is not None:
                problem = "the data has"
                remedy = "Give ids from its own tokenizer, and check a .bin's --token-dtype."
            raise InputError(
                f"{document.where}: {problem} id {found:,}, and {self._model.name} has only "
                f"{self._vocabulary:,} embeddings, numbered from 0. {remedy}"
            )
        return ids.astype(np.int32, copy=False)

    def _of_document(self, document: Document, pieces: _Tokenised) -> Iterable[Sequence]:
        if document.messages is not None:
            return [self._of_conversation(*next(pieces))] if document.messages else []
        if self._reply:
            raise InputError(
                f"{document.where} is not a conversation, so it has no generation prompt. Give "
                '[{"role": "user", "content": text}], or leave out add_generation_prompt.'
            )
        if document.ids is None:
            return self._cut(self._bare(self._runs(pieces)), self._text_context, wrapped=True)
        self.context = self._long_context
        return self._cut(self._runs(pieces), self._long_context, wrapped=False)

    def _of_conversation(self, piece: Piece, spoken: Spoken) -> Sequence:
        document, self.has_conversations = piece.document, True
        room = self.context = self._long_context
        ids, roles = self._conversations.adopt(spoken)
        if not len(ids):
            raise InputError(
                f"{document.where}: the chat template writes nothing for this conversation. "
                "Give it the roles that the model was trained on."
            )
        self._checked(ids, document)
        if cut := max(len(ids) - room, 0):
            if self._whole or self._reply:
                raise InputError(
                    f"{document.where}: this conversation has {len(ids):,} tokens, and the context "
                    f"holds {room:,}, so its end would be lost. Shorten it, or raise --context."
                )
            self._n_cut, self._cut_tokens = self._n_cut + 1, self._cut_tokens + cut
        numbers = np.full(len(roles), piece.number)
        return Sequence(ids[:room], numbers, roles, cut=cut, mark=piece.mark)

    def _bare(self, runs: Iterator[_Run]) -> Iterator[_Run]:
        """Without the tokens that wrap a sequence, which a text may have spelled out already."""
        if (last := next(runs, None)) is None:
            return
        is_start = not (last.mark and last.mark.at)
        if is_start and last.ids[: len(self.prefix)].tolist() == self.prefix:
            last = last._replace(ids=last.ids[len(self.prefix) :])
        for run in runs:
            yield last
            last = run
        ends_wrapped = self.suffix and last.ids[-len(self.suffix) :].tolist() == self.suffix
        yield last._replace(ids=last.ids[: -len(self.suffix)]) if ends_wrapped else last

    def _separated(self, document: Document, pieces: _Tokenised) -> Iterator[_Run]:
        """A document's tokens for packing: they end with one separator."""
        last = None
        for run in self._bare(self._runs(pieces)):
            if len(run.ids):
                yield (last := run)
        if last is None:
            self._note_empty(document)
        elif self._separator not in (None, last.ids[-1]):
            yield _Run(np.array([self._separator], np.int32), last.number, None)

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
        """Where reading has started at a bookmark, the first run's says how many tokens to drop."""
        prefix, suffix = (self.prefix, self.suffix) if wrapped else ([], [])
        room = context - len(prefix) - len(suffix)
        ids, documents = np.empty(0, np.int32), np.empty(0, np.int64)
        # `start` is the next sequence's place in `ids`, and `marks` have the runs' places there.
        start, marks = 0, list[tuple[int, Bookmark]]()

        def sequence() -> Sequence:
            own = ids[start : start + room]
            whole = np.concatenate([prefix, own, suffix], dtype=np.int32, casting="unsafe")
            nearest = np.arange(-len(prefix), len(own) + len(suffix)).clip(0, len(own) - 1)
            roles = np.full(len(whole), TEXT, np.int32)
            while len(marks) > 1 and marks[1][0] <= start:
                del marks[0]
            mark = marks[0][1]._replace(tokens=start - marks[0][0])
            return Sequence(whole, documents[start + nearest], roles, suffix=len(suffix), mark=mark)

        for run in runs:
            if run.mark is not None:
                marks.append((len(ids), run.mark))
                start += run.mark.tokens
            ids = np.concatenate([ids, run.ids])
            documents = np.concatenate([documents, np.full(len(run.ids), run.number)])
            while len(ids) - start >= room:
                yield sequence()
                start += room
            if used := min(start, len(ids)):
                ids, documents, start = ids[used:], documents[used:], start - used
                marks = [(place - used, mark) for place, mark in marks]
        if start < len(ids):
            yield sequence()

    def _note_empty(self, document: Document) -> None:
        self._n_empty, self._first_empty = self._n_empty + 1, self._first_empty or document.where

    def warn(self) -> None:
        """Tell of whatever was passed over or cut, unless that has been told already."""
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
            if count and message not in self._told:
                self._told.add(message)
                warnings.warn(message, HooklineWarning, stacklevel=5)


def _checksum(pieces: list[Piece]) -> int:
    return xxhash.xxh3_64_intdigest(ascii([p.text or p.document.messages for p in pieces]).encode())

"""`Corpus`: text, conversations or token ids, read as a stream of sequences from any place."""

import dataclasses
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch

from hookline._console import first_few
from hookline.data.bookmarks import Bookmark
from hookline.data.cutting import Cutter
from hookline.data.mixing import Mix
from hookline.data.records import Document
from hookline.data.sequences import ROLES, TEXT, Selection, Sequence
from hookline.data.sharing import Sharing
from hookline.data.tokens import special_ids
from hookline.errors import HooklineWarning, InputError
from hookline.models import inputs
from hookline.models.batch import Batch
from hookline.models.loaded import LoadedModel
from hookline.models.passes import configured_special_ids

Opener = Callable[[Bookmark | None], Generator[Document, None, None]]
"""Gives one source's documents, from its start or from a bookmark."""


class Progress(NamedTuple):
    """How far reading has come. `rows` and `marks` have an entry for each source."""

    sequences: int
    rows: tuple[int, ...]
    marks: tuple[Bookmark | None, ...]
    """Where the source's latest sequence starts."""


class Entry(NamedTuple):
    """A sequence, the number of its positions that give rows, and the progress with it."""

    sequence: Sequence
    rows: int
    after: Progress


class Corpus:
    """One source of documents, or one for each part of the `mix`. Nothing of them is kept."""

    def __init__(
        self,
        model: LoadedModel,
        sources: list[Opener],
        mix: Mix | None,
        description: str,
        options: dict[str, Any],
        sharing: Sharing,
    ) -> None:
        self.model, self.description, self.sharing = model, description, sharing
        self._sources, self._mix, self._options = sources, mix, options
        self.cutter = Cutter(
            model,
            options["context"],
            sharing,
            whole=options["whole_documents"],
            pack=bool(options.get("pack")),
            reply=bool(options.get("add_generation_prompt")),
        )
        self._selection = _choose_selection(model, self.cutter, options)
        self._roles_seen = set[int]()

    @property
    def options(self) -> dict[str, Any]:
        """As they were given, and with what reading has found so far."""
        names = {"role": list(self.cutter.roles)} if self.cutter.has_conversations else {}
        names |= {"source": self._mix.names} if self._mix else {}
        found = {"context": self.cutter.context} | ({"names": names} if names else {})
        return self._options | found

    def read(self, after: Progress | None = None) -> Generator[Entry, None, None]:
        """The sequences in reading order. Take them inside `with sharing.together():`."""
        count = len(self._sources)
        after = after or Progress(0, (0,) * count, (None,) * count)
        number, rows, marks = after.sequences, list(after.rows), list(after.marks)
        with ExitStack() as stack:
            streams = []
            for place, (source, mark) in enumerate(zip(self._sources, marks, strict=True)):
                documents = self._spoken(stack.enter_context(closing(source(mark))))
                # With several sources, their documents are numbered in turns.
                numbered = map(_numbering(place, count), documents)
                streams.append(self.cutter.sequences(numbered))
                if mark is not None:
                    next(streams[-1], None)
            for sequence in streams[0] if self._mix is None else self._mix.of(streams, rows):
                kept = int(self.kept(sequence).sum())
                rows[sequence.source] += min(kept, 1) if self._options["whole_documents"] else kept
                marks[sequence.source] = sequence.mark
                progress = Progress(number + 1, tuple(rows), tuple(marks))
                yield Entry(sequence._replace(number=number), kept, progress)
                number += 1

    def kept(self, sequence: Sequence) -> np.ndarray:
        """Which of its positions give rows."""
        return self._selection.kept(sequence, self.cutter.roles)

    def _spoken(self, documents: Iterator[Document]) -> Iterator[Document]:
        """Refuse at once what `roles` leaves nothing of, since there may be no end to it."""
        wanted = self._selection.roles
        for document in documents:
            if wanted and ROLES[TEXT] not in wanted and document.messages is None:
                raise InputError(
                    f"{document.where} is not a conversation, so it has no speakers. Leave out "
                    "--roles, add 'text' to them, or choose another column with --text-column."
                )
            yield document

    def note_roles(self, sequence: Sequence) -> None:
        """Call this with each sequence that `check_rows` is to go by."""
        self._roles_seen.update(np.unique(sequence.roles).tolist() if sequence.roles[0] else [TEXT])

    def check_rows(self, sequences: int, rows: int) -> None:
        """Say why there are no rows, if there are none, and name any speaker who has none."""
        if sequences == 0:
            raise InputError(f"There is no text in {self.description}: it is empty. Check --data.")
        if (wanted := self._selection.roles) is not None:
            found = [self.cutter.roles[number] for number in sorted(self._roles_seen)]
            absent = [role for role in wanted if role not in found]
            problem = f"No token of {self.description} has the role {first_few(absent, 5)}"
            if absent == wanted:
                raise InputError(f"{problem}. Choose from: {first_few(found, 12)}.")
            if absent:
                message = f"{problem}. Its roles are: {first_few(found, 12)}."
                warnings.warn(message, HooklineWarning, stacklevel=4)
        if rows == 0:
            raise InputError(
                f"Every token of {self.description} is special or the first of its sequence, and "
                "those are left out. Give longer texts, or use --keep-first or --keep-special."
            )

    def batch(self, sequences: list[Sequence], *, with_roles: bool = False) -> Batch:
        batch = inputs.pad(self.model, [torch.from_numpy(one.ids) for one in sequences])
        assert batch.tokens is not None
        assert batch.mask is not None
        marks = np.zeros((2, *batch.mask.shape), np.int64)
        marks[:, batch.mask.numpy()] = np.concatenate(
            [(s.documents, s.roles) for s in sequences], 1
        )
        documents, roles = torch.from_numpy(marks)

        columns = {"document": documents} if self._options.get("pack") else {}
        if with_roles:
            columns["role"] = roles.int()
        if self._mix is not None:
            columns["source"] = torch.tensor([one.source for one in sequences], dtype=torch.int32)
        reasons = self._selection.exclude(batch.tokens.numpy(), marks[1], self.cutter.roles)
        labels = [one.label for one in sequences if one.label is not None]
        return dataclasses.replace(
            batch,
            documents=documents[:, 0],
            sequences=torch.tensor([one.number for one in sequences]),
            exclude={why: torch.from_numpy(where) & batch.mask for why, where in reasons.items()},
            targets=torch.from_numpy(self.cutter.labels.encode(labels)) if labels else None,
            columns=columns,
            cut=sum(one.cut for one in sequences),
        )


def _numbering(first: int, step: int) -> Callable[[Document], tuple[int, Document]]:
    return lambda document: (first + step * document.mark.document, document)


def _choose_selection(model: LoadedModel, cutter: Cutter, options: dict[str, Any]) -> Selection:
    shortest = max(len(cutter.prefix), not options["keep_first"]) + len(cutter.suffix) + 1
    if cutter.context < shortest:
        raise InputError(
            f"A context of {cutter.context} leaves no room for text beside the first position and "
            f"the special tokens. Use --context {shortest} or more."
        )
    tokenizer = model.tokenizer
    named = special_ids(tokenizer) if tokenizer else configured_special_ids(model.module)
    special = np.isin(np.arange(inputs.vocabulary(model)), [*named, *cutter.prefix, *cutter.suffix])
    return Selection(
        special, cutter.prefix, options["keep_first"], options["keep_special"], options.get("roles")
    )

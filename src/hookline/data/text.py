"""Text, conversations and token ids as a source of batches, read once before the model runs."""

import dataclasses
import json
import warnings
import zlib
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
import xxhash

from hookline._console import first_few, progress
from hookline.data.cutting import Cutter
from hookline.data.grouping import group
from hookline.data.mixing import Mix
from hookline.data.records import Document
from hookline.data.sequences import ROLES, TEXT, Selection, Sequence
from hookline.data.spool import Spool
from hookline.data.tokens import special_ids
from hookline.errors import HooklineWarning, InputError
from hookline.models import inputs
from hookline.models.batch import Batch
from hookline.models.loaded import LoadedModel
from hookline.models.passes import configured_special_ids


class TextSource:
    """A `Source` of tokens. They are kept in a temporary file, at four bytes each.

    `sources` has one iterable of documents, or one for each part of the `mix`.
    """

    items = None

    def __init__(
        self,
        model: LoadedModel,
        sources: list[Iterable[Document]],
        mix: Mix | None,
        description: str,
        options: dict[str, Any],
    ) -> None:
        self.description, self.options = description, options
        self.rows = self.samples = 0
        self._model, self._mix = model, mix
        self._cutter = cutter = Cutter(
            model,
            options["context"],
            whole=options["whole_documents"],
            pack=bool(options.get("pack")),
            reply=bool(options.get("add_generation_prompt")),
        )
        self._selection = _choose_selection(model, cutter, options)
        self._digest, self._roles_seen = xxhash.xxh3_64(), set[int]()
        self._headers, self._ids, self._marks = Spool(), Spool(), Spool()

        # With several sources, their documents are numbered in turns.
        streams = [
            cutter.sequences(zip(count(place, len(sources)), self._spoken(documents), strict=False))
            for place, documents in enumerate(sources)
        ]
        sequences = self._survey(streams[0] if mix is None else mix.of(streams, self._rows_of))
        sizes = options["batch_size"], options["batch_tokens"]
        for batch in group(sequences, *sizes, padded=model.takes_padding):
            self._spool(batch)
        self._check_rows()
        cutter.warn()
        cutter.labels.settle(lambda: (x for n in range(len(self)) for x in self._header(n)[1]))
        self.labels = cutter.labels.names
        self.fingerprint = self._digest.hexdigest()
        self.exhausted = options["tokens"] is not None and self.rows < options["tokens"]
        names = {"role": cutter.roles} if cutter.has_conversations else {}
        names |= {"source": mix.names} if mix else {}
        self.options = options | {"context": cutter.context} | ({"names": names} if names else {})

    def _spoken(self, documents: Iterable[Document]) -> Iterator[Document]:
        """Refuse at once what `roles` leaves nothing of, since there may be no end to it."""
        wanted = self._selection.roles
        for document in documents:
            if wanted and ROLES[TEXT] not in wanted and document.messages is None:
                raise InputError(
                    f"{document.where} is not a conversation, so it has no speakers. Leave out "
                    "--roles, add 'text' to them, or choose another column with --text-column."
                )
            yield document

    def _rows_of(self, sequence: Sequence) -> int:
        rows = int(self._selection.kept(sequence, self._cutter.roles).sum())
        return min(rows, 1) if self.options["whole_documents"] else rows

    def _survey(self, sequences: Iterable[Sequence]) -> Iterator[Sequence]:
        """Yield the sequences in reading order up to the token limit, and count and hash them."""
        limit = self.options["tokens"]
        with progress("Reading tokens", None) as advance:
            for sequence in sequences:
                kept = self._selection.kept(sequence, self._cutter.roles)
                rows = int(kept.sum())
                if limit and self.rows + rows > limit and not self.options["whole_documents"]:
                    rows = limit - self.rows
                    sequence = sequence.shortened(kept, rows)
                ids, documents, roles, label = sequence[:4]
                self._digest.update(f"{documents[0]} {len(ids)} {label!a}".encode() + ids.tobytes())
                if roles[0] or documents[0] != documents[-1]:
                    self._digest.update(documents.tobytes() + roles.tobytes())
                    self._roles_seen.update(np.unique(roles).tolist())
                else:
                    self._roles_seen.add(int(roles[0]))
                yield sequence._replace(number=self.samples)
                self.samples += 1
                self.rows += rows
                advance(rows)
                if limit and self.rows >= limit:
                    return

    def _spool(self, batch: list[Sequence]) -> None:
        header = [(one.number, one.label, len(one.ids), one.source, one.cut) for one in batch]
        self._headers.append(json.dumps(header).encode())
        self._ids.append(b"".join(one.ids.tobytes() for one in batch))
        marks = np.concatenate([(one.documents, one.roles) for one in batch], 1, dtype=np.int64)
        # They come in long runs, and so shrink to almost nothing.
        self._marks.append(zlib.compress(marks.tobytes(), 1))

    def _check_rows(self) -> None:
        if self.samples == 0:
            raise InputError(f"There is no text in {self.description}: it is empty. Check --data.")
        if (wanted := self._selection.roles) is not None:
            found = [self._cutter.roles[number] for number in sorted(self._roles_seen)]
            absent = [role for role in wanted if role not in found]
            problem = f"No token of {self.description} has the role {first_few(absent, 5)}"
            if absent == wanted:
                raise InputError(f"{problem}. Choose from: {first_few(found, 12)}.")
            if absent:
                message = f"{problem}. Its roles are: {first_few(found, 12)}."
                warnings.warn(message, HooklineWarning, stacklevel=4)
        if self.rows == 0:
            raise InputError(
                f"Every token of {self.description} is special or the first of its sequence, and "
                "those are left out. Give longer texts, or use --keep-first or --keep-special."
            )

    def _header(self, number: int) -> list[tuple[Any, ...]]:
        return list(zip(*json.loads(self._headers[number]), strict=True))

    def __len__(self) -> int:
        return len(self._headers)

    def __iter__(self) -> Iterator[Batch]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> Batch:
        sequences, labels, lengths, sources, cut = self._header(number)
        ids = torch.frombuffer(bytearray(self._ids[number]), dtype=torch.int32)
        batch = inputs.pad(self._model, ids.split(lengths))
        assert batch.tokens is not None
        assert batch.mask is not None
        marks = np.zeros((2, *batch.mask.shape), np.int64)
        spooled = np.frombuffer(zlib.decompress(self._marks[number]), np.int64)
        marks[:, batch.mask.numpy()] = spooled.reshape(2, -1)
        documents, roles = torch.from_numpy(marks)

        columns = {"document": documents} if self.options.get("pack") else {}
        if self._cutter.has_conversations:
            columns["role"] = roles.int()
        if self._mix is not None:
            columns["source"] = torch.tensor(sources, dtype=torch.int32)
        reasons = self._selection.exclude(batch.tokens.numpy(), marks[1], self._cutter.roles)
        targets = None if labels[0] is None else self._cutter.labels.encode(labels)
        return dataclasses.replace(
            batch,
            documents=documents[:, 0],
            sequences=torch.tensor(sequences),
            exclude={why: torch.from_numpy(where) & batch.mask for why, where in reasons.items()},
            targets=None if targets is None else torch.from_numpy(targets),
            columns=columns,
            cut=sum(cut),
        )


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

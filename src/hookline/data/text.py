"""Text as a source of batches. It is read and tokenised once, before the model runs."""

import dataclasses
import json
import warnings
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
import xxhash

from hookline._console import progress
from hookline.data.labels import Labels
from hookline.data.records import Document
from hookline.data.sequences import Framing, Ids, Sequence, group
from hookline.data.spool import Spool
from hookline.data.tokens import special_ids, tokenise, wrapping
from hookline.errors import HooklineWarning, InputError
from hookline.models import inputs
from hookline.models.batch import Batch
from hookline.models.loaded import LoadedModel

_USUAL_CONTEXT = 128
_CONTEXT_WITHOUT_A_LIMIT = 2048


def choose_framing(
    model: LoadedModel, context: int | None, *, whole: bool, keep_first: bool, keep_special: bool
) -> Framing:
    limit = inputs.max_context(model)
    if context is None:
        longest = limit or _CONTEXT_WITHOUT_A_LIMIT
        context = longest if whole else min(longest, _USUAL_CONTEXT)
    if limit is not None and context > limit:
        raise InputError(
            f"A context of {context:,} tokens is longer than the {limit:,} that {model.name} "
            f"takes. Use --context {limit} or less."
        )
    prefix, suffix = wrapping(model.tokenizer)
    shortest = max(len(prefix), not keep_first) + len(suffix) + 1
    if context < shortest:
        raise InputError(
            f"A context of {context} leaves no room for text beside the first position and the "
            f"special tokens. Use --context {shortest} or more."
        )
    special = np.isin(
        np.arange(inputs.vocabulary(model)), [*special_ids(model.tokenizer), *prefix, *suffix]
    )
    return Framing(context, prefix, suffix, special, keep_first, keep_special)


class TextSource:
    """A `Source` of text. Token ids are kept in a temporary file, at four bytes each."""

    items = None

    def __init__(
        self,
        model: LoadedModel,
        documents: Iterable[Document],
        framing: Framing,
        description: str,
        options: dict[str, Any],
    ) -> None:
        self.description, self.options = description, options
        self.rows = self.samples = 0
        self._model, self._framing = model, framing
        self._labels = Labels()
        self._digest = xxhash.xxh3_64()
        self._empty, self._first_empty = 0, ""
        self._continued = 0
        self._headers, self._ids = Spool(), Spool()

        sequences = self._survey(documents)
        for batch in group(sequences, options["batch_size"], options["batch_tokens"]):
            header = [(one.number, one.document, one.label, len(one.ids)) for one in batch]
            self._headers.append(json.dumps(header).encode())
            self._ids.append(b"".join(one.ids.tobytes() for one in batch))
        self._report()
        self._labels.settle(lambda: (x for n in range(len(self)) for x in self._header(n)[2]))
        self.labels = self._labels.names
        self.fingerprint = self._digest.hexdigest()
        self.exhausted = options["tokens"] is not None and self.rows < options["tokens"]

    def _survey(self, documents: Iterable[Document]) -> Iterator[Sequence]:
        """Yield the sequences in reading order up to the token limit, and count and hash them."""
        limit = self.options["tokens"]
        with progress("Reading tokens", None) as advance:
            for number, label, ids in self._cut(documents):
                rows = int(self._framing.kept(ids).sum())
                if limit and self.rows + rows > limit and not self.options["whole_documents"]:
                    rows = limit - self.rows
                    ids = self._framing.shorten(ids, rows)
                self._digest.update(f"{number} {len(ids)} {label!a}".encode() + ids.tobytes())
                yield Sequence(self.samples, number, label, ids)
                self.samples += 1
                self.rows += rows
                advance(rows)
                if limit and self.rows >= limit:
                    return

    def _cut(self, documents: Iterable[Document]) -> Iterator[tuple[int, str | None, Ids]]:
        tokenised = tokenise(self._model.tokenizer, documents)
        for (number, document), pieces in groupby(tokenised, key=lambda entry: entry[:2]):
            count = 0
            for count, ids in enumerate(self._framing.cut(entry[2] for entry in pieces), 1):
                self._check_vocabulary(ids, document)
                if count == 1 and document.label is not None:
                    self._labels.add(document.label, document.where)
                self._continued += count == 2
                yield number, document.label, ids
            if count == 0:
                self._empty += 1
                self._first_empty = self._first_empty or document.where

    def _check_vocabulary(self, ids: Ids, document: Document) -> None:
        if (largest := int(ids.max())) >= inputs.vocabulary(self._model):
            raise InputError(
                f"{document.where}: the tokenizer gives id {largest:,}, and {self._model.name} has "
                f"only {inputs.vocabulary(self._model):,} embeddings. Use its own tokenizer."
            )

    def _report(self) -> None:
        if self.samples == 0:
            raise InputError(f"There is no text in {self.description}: it is empty. Check --data.")
        if self.rows == 0:
            raise InputError(
                f"Every token of {self.description} is special or the first of its sequence, and "
                "those are left out. Give longer texts, or use --keep-first or --keep-special."
            )
        if self._empty:
            message = (
                f"Empty documents were passed over: {self._empty:,}, "
                f"the first at {self._first_empty}."
            )
            warnings.warn(message, HooklineWarning, stacklevel=4)
        if self._continued and self.options["whole_documents"]:
            message = (
                f"Documents longer than the context of {self._framing.context:,} tokens: "
                f"{self._continued:,}. Each needs several sequences, and so gives several rows."
            )
            warnings.warn(message, HooklineWarning, stacklevel=4)

    def _header(self, number: int) -> list[tuple[Any, ...]]:
        return list(zip(*json.loads(self._headers[number]), strict=True))

    def __len__(self) -> int:
        return len(self._headers)

    def __iter__(self) -> Iterator[Batch]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> Batch:
        sequences, documents, labels, lengths = self._header(number)
        ids = torch.frombuffer(bytearray(self._ids[number]), dtype=torch.int32)
        batch = inputs.pad(self._model, ids.split(lengths))
        assert batch.tokens is not None
        assert batch.mask is not None
        reasons = self._framing.exclude(batch.tokens.numpy())
        return dataclasses.replace(
            batch,
            documents=torch.tensor(documents),
            sequences=torch.tensor(sequences),
            exclude={why: torch.from_numpy(where) & batch.mask for why, where in reasons.items()},
            targets=None if labels[0] is None else torch.from_numpy(self._labels.encode(labels)),
        )

"""A corpus as a source of numbered batches, for a store."""

import json
import warnings
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain

import numpy as np
import xxhash

from hookline._console import progress
from hookline.data.corpus import Corpus, Entry
from hookline.data.grouping import group
from hookline.data.sequences import Sequence
from hookline.data.source import PARTIAL, Later
from hookline.data.spool import Spool
from hookline.errors import HooklineWarning
from hookline.models.batch import Batch

READ_AHEAD_TOKENS = 1 << 20
_STRETCH_TOKENS = 1 << 19


class TextSource:
    """A `Source` of tokens. Its first batches are read ahead, into a temporary file.

    So most faults in the data show before the model runs, and small data is known exactly. With
    `whole`, all of it is read ahead. `options` replace the corpus's own.
    """

    items = None

    def __init__(
        self,
        corpus: Corpus,
        entries: Generator[Entry, None, None],
        *,
        whole: bool,
        **options: int | None,
    ) -> None:
        self.description, self._corpus, self._given = corpus.description, corpus, options
        self.rows = self.samples = 0
        self._digest, self._all_read = xxhash.xxh3_64(), False
        self._headers, self._ids, self._marks = Spool(), Spool(), Spool()
        sizes = self.options["batch_size"], self.options["batch_tokens"]
        self._unread = group(self._survey(entries), *sizes, padded=corpus.model.takes_padding)

        tokens = 0
        with progress("Reading tokens", None) as advance:
            for batch in self._unread:
                tokens += (size := self._spool(batch))
                advance(size)
                if tokens >= READ_AHEAD_TOKENS and self.rows and not (whole or self._all_read):
                    break
        self.is_whole, self._with_roles = self._all_read, corpus.cutter.has_conversations
        if self.is_whole:
            self._finish()
        labels = corpus.cutter.labels
        labels.settle(lambda: (one[1] for n in range(len(self)) for one in self._header(n)))
        self.labels = labels.names
        self.fingerprint = PARTIAL * (not self.is_whole) + self._digest.hexdigest()

    @property
    def options(self) -> dict:
        return self._corpus.options | self._given

    @property
    def exhausted(self) -> bool:
        return self._all_read and self.rows < (self.options["tokens"] or 0)

    def _survey(self, entries: Generator[Entry, None, None]) -> Iterator[Sequence]:
        """Yield the sequences in reading order up to the token limit, and count and hash them."""
        limit, may_cut = self.options["tokens"], not self.options["whole_documents"]
        with closing(entries):
            for sequence, rows, _ in entries:
                if limit and self.rows + rows > limit and may_cut:
                    rows = limit - self.rows
                    sequence = sequence.shortened(self._corpus.kept(sequence), rows)
                ids, documents, roles, label = sequence[:4]
                self._digest.update(f"{documents[0]} {len(ids)} {label!a}".encode() + ids.tobytes())
                if roles[0] or documents[0] != documents[-1]:
                    self._digest.update(documents.tobytes() + roles.tobytes())
                self._corpus.note_roles(sequence)
                self.samples += 1
                self.rows += rows
                self._all_read = bool(limit and self.rows >= limit)
                yield sequence
                if self._all_read:
                    return
        self._all_read = True

    def _finish(self) -> None:
        self._corpus.check_rows(self.samples, self.rows)
        self._corpus.cutter.warn()
        if self._corpus.cutter.has_conversations and not self._with_roles:
            warnings.warn(
                f"The first {READ_AHEAD_TOKENS:,} tokens had no conversation, so the store has no "
                "column of roles. For one, put conversations first, or use --mix.",
                HooklineWarning,
                stacklevel=2,
            )

    def later(self, multiple: int) -> Iterator[list[Later]]:
        number, ended = len(self), self.is_whole
        while not ended:
            stretch, tokens, ended = list[Later](), 0, True
            with self._corpus.sharing.together():
                for batch in self._unread:
                    stretch.append((self._digest.hexdigest(), partial(self._batch, batch)))
                    number, tokens = number + 1, tokens + sum(len(one.ids) for one in batch)
                    if tokens >= _STRETCH_TOKENS and number % multiple == 0:
                        ended = False
                        break
                if ended:
                    self._finish()
            yield stretch

    def _spool(self, batch: list[Sequence]) -> int:
        header = [(one.number, one.label, len(one.ids), one.source, one.cut) for one in batch]
        self._headers.append(json.dumps(header).encode())
        self._ids.append(b"".join(one.ids.tobytes() for one in batch))
        marks = np.concatenate([(one.documents, one.roles) for one in batch], 1, dtype=np.int64)
        # They come in long runs, and so shrink to almost nothing.
        self._marks.append(zlib.compress(marks.tobytes(), 1))
        return marks.shape[1]

    def _header(self, number: int) -> list[list]:
        return json.loads(self._headers[number])

    def __len__(self) -> int:
        return len(self._headers)

    def __iter__(self) -> Iterator[Batch]:
        yield from (self[number] for number in range(len(self)))
        yield from (build() for _, build in chain.from_iterable(self.later(1)))

    def __getitem__(self, number: int) -> Batch:
        ids = np.frombuffer(bytearray(self._ids[number]), np.int32)
        marks = np.frombuffer(zlib.decompress(self._marks[number]), np.int64).reshape(2, -1)
        sequences, start = [], 0
        for place, label, length, source, cut in self._header(number):
            own = slice(start, start := start + length)
            roles = marks[1, own].astype(np.int32)
            fields = {"label": label, "cut": cut, "source": source, "number": place}
            sequences.append(Sequence(ids[own], marks[0, own], roles, **fields))
        return self._batch(sequences)

    def _batch(self, sequences: list[Sequence]) -> Batch:
        return self._corpus.batch(sequences, with_roles=self._with_roles)

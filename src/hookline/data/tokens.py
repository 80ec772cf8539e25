"""Tokenising documents of any length piece by piece, and turning token ids back into text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hookline.data.bookmarks import Bookmark
from hookline.data.records import Document
from hookline.errors import InputError

_PIECE = 16_384  # Characters.
_OVERLAP = 32
_LARGEST_GROUP = 1 << 18  # The tokenizer holds far more than the ids of a group while it works.
# Places to end a piece where no token is likely to be split, best first. Each pattern matches up
# to the last such place.
_CUTS = [
    re.compile(f".*{place}", re.DOTALL)
    for place in (r"\w(?=\s)", r"\S(?= )", r"[^\W\d_](?=[,.;:\u3002\uff0c])")
]


class Piece(NamedTuple):
    """Some of a document's text or ids, or a whole conversation."""

    number: int
    document: Document
    mark: Bookmark
    """Its `overlap` is tokenised too and then dropped, because tokenizers treat the start of a
    text specially."""
    text: str = ""
    ids: np.ndarray | None = None

    @property
    def size(self) -> int:
        spoken = sum(len(message["content"]) for message in self.document.messages or ())
        return spoken + len(self.text) + (0 if self.ids is None else len(self.ids)) + 64


def tokenise(tokenizer: Any, pieces: Sequence[Piece]) -> list[np.ndarray]:
    """The ids of each piece of text."""
    results, texts = [], [piece.mark.overlap + piece.text for piece in pieces]
    for piece, ids in zip(pieces, _encode(tokenizer, texts), strict=True):
        if piece.mark.overlap:
            [seen] = _encode(tokenizer, [piece.mark.overlap])
            clean = ids[: len(seen)] == seen
            ids = ids[len(seen) :] if clean else _encode(tokenizer, [piece.text])[0]
        results.append(np.array(ids, np.int32))
    return results


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    return tokenizer(texts, add_special_tokens=False, **options)["input_ids"]


def pieces_of(number: int, document: Document) -> Iterator[Piece]:
    """Even an empty document has one piece."""
    mark, rest = document.mark, ""
    for ids in document.ids or ():
        # A copy, since the data's owner may reuse its memory before the piece's turn comes.
        yield Piece(number, document, mark, ids=np.array(ids))
        mark = mark._replace(at=mark.at + len(ids), tokens=0)
    for chunk in document.chunks:
        rest, start = rest + chunk, 0
        while len(rest) - start > _PIECE:
            matches = (pattern.match(rest, start, start + _PIECE) for pattern in _CUTS)
            stop = next((match.end() for match in matches if match), start + _PIECE)
            yield Piece(number, document, mark, text := rest[start:stop])
            at, start = mark.at + len(text), stop
            spot = document.spot_of(at) if document.spot_of else mark.spot
            mark = mark._replace(spot=spot, at=at, overlap=text[-_OVERLAP:], tokens=0)
        rest = rest[start:]
    if document.ids is None or not mark.at:
        yield Piece(number, document, mark, rest if mark.overlap or rest.strip() else "")


def groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Group the pieces for the tokenizer, whose threads need large groups to keep busy.

    Groups start small and grow, so that a request for few tokens does not read much more text.
    """
    group: list[Piece] = []
    size, wanted = 0, _PIECE // 4
    for piece in pieces:
        group.append(piece)
        size += piece.size
        if size >= wanted:
            yield group
            group, size, wanted = [], 0, min(wanted * 3 // 2, _LARGEST_GROUP)
    if group:
        yield group


def wrapping(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    bare, wrapped = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    for start in range(len(wrapped)):
        if bare and wrapped[start : start + len(bare)] == bare:
            return wrapped[:start], wrapped[start + len(bare) :]
    raise InputError(
        f"The tokenizer of {tokenizer.name_or_path} does not simply put special tokens around a "
        "text. Tokenise the data yourself and pass the batches to hookline.collect."
    )


def special_ids(tokenizer: Any) -> set[int]:
    """All special tokens. `all_special_ids` omits unnamed ones, such as a chat template's."""
    added = tokenizer.added_tokens_decoder
    return {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}


def token_texts(tokenizer: Any, ids: Sequence[int] | Any) -> list[str]:
    """One string per token, which together are the decoded text.

    A character that spans tokens goes to the last of them; the others may be empty.
    """
    ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)

    def decode(start: int, stop: int) -> str:
        if hasattr(tokenizer, "backend_tokenizer"):  # Several times faster on a few ids.
            return tokenizer.backend_tokenizer.decode(ids[start:stop], skip_special_tokens=False)
        return tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False)

    whole, ends = decode(0, len(ids)), [0]
    # Each token is decoded together with the one before, because its spacing depends on that one.
    # Text that ends in U+FFFD is an incomplete character, and waits for the next token.
    previous = settled = length = 0
    for stop in range(1, len(ids)):
        text = decode(previous, stop)
        if not text.endswith("\ufffd"):
            length += max(len(text) - len(decode(previous, settled)), 0)
            previous, settled = settled, stop
        ends.append(length)
    ends.append(len(whole))
    return [whole[ends[i] : ends[i + 1]] for i in range(len(ids))]

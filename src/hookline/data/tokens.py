"""Tokenising documents of any length piece by piece, and turning token ids back into text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hookline.data.records import Document
from hookline.errors import InputError

_PIECE = 16_384  # Characters.
_OVERLAP = 32
_LARGEST_GROUP = 1 << 20
# Places to end a piece where no token is likely to be split, best first. Each pattern matches up
# to the last such place.
_CUTS = [
    re.compile(f".*{place}", re.DOTALL)
    for place in (r"\w(?=\s)", r"\S(?= )", r"[^\W\d_](?=[,.;:\u3002\uff0c])")
]


class _Piece(NamedTuple):
    number: int
    document: Document
    # The end of the previous piece. It is tokenised too and then dropped, because tokenizers treat
    # the start of a text specially.
    overlap: str
    text: str


def tokenise(
    tokenizer: Any, documents: Iterable[tuple[int, Document]]
) -> Iterator[tuple[int, Document, list[int]]]:
    """Yield (number, document, ids) for each piece. Even an empty document has one piece."""
    pieces = (piece for entry in documents for piece in _pieces(*entry))
    for group in _groups(pieces):
        texts = [piece.overlap + piece.text for piece in group]
        for piece, ids in zip(group, _encode(tokenizer, texts), strict=True):
            if piece.overlap:
                [seen] = _encode(tokenizer, [piece.overlap])
                clean = ids[: len(seen)] == seen
                ids = ids[len(seen) :] if clean else _encode(tokenizer, [piece.text])[0]
            yield piece.number, piece.document, ids


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    return tokenizer(texts, add_special_tokens=False, **options)["input_ids"]


def _pieces(number: int, document: Document) -> Iterator[_Piece]:
    overlap = rest = ""
    for chunk in document.chunks:
        rest, start = rest + chunk, 0
        while len(rest) - start > _PIECE:
            matches = (pattern.match(rest, start, start + _PIECE) for pattern in _CUTS)
            stop = next((match.end() for match in matches if match), start + _PIECE)
            yield _Piece(number, document, overlap, text := rest[start:stop])
            overlap, start = text[-_OVERLAP:], stop
        rest = rest[start:]
    yield _Piece(number, document, overlap, rest if overlap or rest.strip() else "")


def _groups(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Group the pieces for the tokenizer, whose threads need large groups to keep busy.

    Groups start small and grow, so that a request for few tokens does not read much more text.
    """
    group: list[_Piece] = []
    size, wanted = 0, _PIECE // 4
    for piece in pieces:
        group.append(piece)
        size += len(piece.text) + 64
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

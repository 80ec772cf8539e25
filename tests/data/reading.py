"""Sample records, and reading data into plain values that a test can compare."""

import io
import json

import fsspec.compression

from hookline.data.documents import read_documents
from hookline.data.records import Reading

RECORDS = [("Café, s\u2019il; vous", "a"), ('She said "no"\nand left', "b"), ("plain", "a")]
OBJECTS = [{"id": n, "text": text, "label": label} for n, (text, label) in enumerate(RECORDS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in OBJECTS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def read(data, text=None, label=None, **options):
    """Each document's text, messages or ids, with its label."""
    documents = read_documents(data, Reading(text, label, **options))
    return [(_content(document), document.label) for document in documents]


def contents(data, **options):
    return [content for content, _ in read(data, **options)]


def _content(document):
    if document.ids is not None:
        return [number for piece in document.ids for number in piece.tolist()]
    return "".join(document.chunks) if document.messages is None else document.messages


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def zstd(content):
    packed = io.BytesIO()
    with fsspec.compression.compr["zstd"](packed, mode="wb") as file:
        file.write(content)
    return packed.getvalue()

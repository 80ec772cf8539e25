"""The default corpus: the prose that ships inside Python. No module is imported to read it."""

import ast
import os
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import xxhash

from hookline.data.records import Document

DESCRIPTION = "Python's documentation topics and docstrings"

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
# The modules of `encodings` all repeat one generated docstring, and `pydoc_data` holds only data.
_NOT_PROSE = {"encodings", "pydoc_data"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def python_prose() -> Iterator[Document]:
    """A document per help topic and per module, shuffled so that any prefix is a fair sample."""
    root = Path(sysconfig.get_path("stdlib"))
    topics = _topics(root / "pydoc_data" / "topics.py")
    seen: set[int] = set()
    for name in sorted([*topics, *_modules(root)], key=_hash):
        # Topics quote each other at length. Repeats would leak from training into evaluation.
        paragraphs = []
        for text in [topics[name]] if name in topics else _docstrings(root / name):
            for paragraph in text.strip().split("\n\n"):
                if paragraph.strip() and (key := _hash(" ".join(paragraph.split()))) not in seen:
                    seen.add(key)
                    paragraphs.append(paragraph)
        if paragraphs:
            text = "\n\n".join(paragraphs).encode(errors="backslashreplace").decode()
            yield Document(name, (text,))


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))


def _modules(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        folders[:] = [n for n in folders if n.isidentifier() and n not in _NOT_LIBRARY | _NOT_PROSE]
        inside = Path(folder).relative_to(root)
        yield from ((inside / name).as_posix() for name in files if name.endswith(".py"))


def _parse(path: Path) -> ast.Module:
    """The file's syntax tree, or an empty one: Linux distributions remove or patch some files."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def _topics(path: Path) -> dict[str, str]:
    for node in _parse(path).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "topics":
            return ast.literal_eval(node.value)
    return {}


def _docstrings(path: Path) -> Iterator[str]:
    pending: list[ast.AST] = [_parse(path)]
    while pending:
        node = pending.pop()
        if isinstance(node, _DOCUMENTED) and (text := ast.get_docstring(node)):
            yield text
        # Only statements hold definitions. Skipping expressions saves walking most of the tree.
        blocks = (getattr(node, name, []) for name in ("body", "handlers", "orelse", "finalbody"))
        pending += reversed([child for block in blocks for child in block])

"""Finding damaged files, and reporting all of them at once."""

from collections.abc import Iterable
from pathlib import Path

import xxhash

from hookline._sealed import file_checksum
from hookline.errors import DamagedFileError
from hookline.store.manifest import REPAIR, ShardFile


def size_problem(path: Path, size: int) -> str | None:
    try:
        found = path.stat().st_size
    except FileNotFoundError:
        return f"{path} is missing"
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})"
    return None if found == size else f"{path} has {found:,} bytes and should have {size:,}"


def content_problem(file: ShardFile) -> str | None:
    if problem := size_problem(file.path, file.size):
        return problem
    try:
        intact = file_checksum(file.path) == file.checksum
    except OSError as error:
        return f"{file.path} cannot be read ({error.strerror})"
    return None if intact else f"{file.path} does not match its checksum"


def raise_problems(problems: Iterable[str | None]) -> None:
    if found := [problem for problem in problems if problem]:
        raise DamagedFileError("\n  ".join(["The store is damaged:", *found]) + f"\n{REPAIR}")


def read_checked(path: Path, checksum: str) -> bytes:
    """The whole of a small file, if it still has its checksum."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DamagedFileError(f"{path} cannot be read ({error.strerror}). {REPAIR}") from error
    if xxhash.xxh3_64_hexdigest(content) != checksum:
        raise DamagedFileError(f"{path} does not match its checksum. {REPAIR}")
    return content

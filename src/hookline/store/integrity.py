"""Finding damaged files, and reporting all of them at once."""

from collections.abc import Iterable
from pathlib import Path

import xxhash

from hookline._buckets import BucketPath
from hookline._sealed import file_checksum
from hookline.errors import DamagedFileError
from hookline.store.manifest import REPAIR, ShardFile


def size_problem(path: Path, size: int) -> str | None:
    try:
        found = path.stat().st_size
    except FileNotFoundError:
        found = None
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})"
    return wrong_size(path, found, size)


def wrong_size(path: Path, found: int | None, size: int) -> str | None:
    if found is None:
        return f"{path} is missing"
    return None if found == size else f"{path} has {found:,} bytes and should have {size:,}"


def content_problem(file: ShardFile) -> str | None:
    if problem := size_problem(file.path, file.size):
        return problem
    try:
        intact = file_checksum(file.path, file.checksum) == file.checksum
    except OSError as error:
        return f"{file.path} cannot be read ({error.strerror})"
    return None if intact else f"{file.path} does not match its checksum"


def damaged(problems: Iterable[str]) -> DamagedFileError:
    return DamagedFileError("\n  ".join(["The store is damaged:", *problems]) + f"\n{REPAIR}")


def raise_problems(problems: Iterable[str | None]) -> None:
    if found := [problem for problem in problems if problem]:
        raise damaged(found)


def read_checked(path: Path, checksum: str) -> bytes:
    """The whole of a small file, if it still has its checksum."""
    try:
        content = path.read_bytes(checksum) if isinstance(path, BucketPath) else path.read_bytes()
    except OSError as error:
        raise DamagedFileError(f"{path} cannot be read ({error.strerror}). {REPAIR}") from error
    if xxhash.xxh3_64_hexdigest(content) != checksum:
        raise DamagedFileError(f"{path} does not match its checksum. {REPAIR}")
    return content

"""Writes that survive a crash, and reads that notice damage."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import xxhash

from hookline.errors import DamagedFileError, HooklineError, InputError, StateError, WriteError

PathLike = str | os.PathLike[str]
Model = TypeVar("Model", bound=pydantic.BaseModel)

TEMPORARY_SUFFIX = ".hookline-tmp"
LOCK_NAME = ".hookline-lock"


def as_path(path: PathLike) -> Path:
    """A path that a user gave, with `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for an unknown user)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that names the file and the remedy."""
    try:
        yield
    except HooklineError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some disk space and run the same command again."
        else:
            remedy = "Make the folder writable, or choose another one."
        failure = WriteError(f"Cannot write {path}: {error.strerror or error}. {remedy}")
        failure.errno = error.errno
        raise failure from error


def temporary_name(path: Path) -> Path:
    return path.with_name(path.name + TEMPORARY_SUFFIX)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """Give the finished temporary file of `path` its real name, durably."""
    sync(temporary_name(path))
    temporary_name(path).replace(path)
    sync(path.parent)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block succeeds."""
    try:
        with writing(path):
            yield temporary_name(path)
            publish(path)
    finally:
        with suppress(OSError):
            temporary_name(path).unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def claim_folder(folder: Path, what: str) -> None:
    """Create `folder` for a new `what`, refusing one that holds anything else."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and {what} needs a folder. Choose another path.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        names = sorted(entry.name for entry in folder.iterdir())
    others = [name for name in names if name != LOCK_NAME and not name.endswith(TEMPORARY_SUFFIX)]
    if others:
        raise InputError(
            f"{folder} already holds other files (such as {others[0]!r}), so {what} was not "
            "written there. Choose a new or empty folder."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The system releases the lock if the process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / LOCK_NAME, thread_local=False)
    with writing(folder):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise StateError(
                f"Another writer is using {folder}. Wait for it to finish, stop it, or choose "
                "another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()


def file_checksum(path: Path) -> str:
    """The file's XXH3 64-bit hash, in hexadecimal."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def json_checksum(content: Any) -> str:
    """A hash of JSON content that does not depend on key order or spacing."""
    return xxhash.xxh3_64_hexdigest(
        json.dumps(content, sort_keys=True, separators=(",", ":")).encode()
    )


def write_sealed(path: Path, content: pydantic.BaseModel) -> None:
    """Write `content` as JSON with its own checksum, so that any later change shows."""
    fields = content.model_dump(mode="json")
    sealed = {**fields, "checksum": json_checksum(fields)}
    write_atomically(path, json.dumps(sealed, indent=1).encode())


def read_sealed(path: Path, model: type[Model], *, version: int, remedy: str) -> Model:
    """Read what `write_sealed` wrote. `version` is the newest format version that we know."""
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise DamagedFileError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is not valid JSON ({error}). {remedy}") from error
    if not isinstance(fields, dict):
        raise DamagedFileError(f"{path} does not hold a JSON object. {remedy}")
    found = fields.get("version")
    if isinstance(found, int) and found > version:
        raise InputError(
            f"{path} has format version {found}, and this Hookline reads up to version {version}. "
            "Upgrade Hookline to open it."
        )
    if fields.pop("checksum", None) != json_checksum(fields):
        raise DamagedFileError(
            f"{path} does not match its checksum: it was changed after it was written. {remedy}"
        )
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        raise DamagedFileError(f"{path} is inconsistent ({summarise(error)}). {remedy}") from error


def summarise(error: pydantic.ValidationError) -> str:
    """The first few complaints of a validation error, on one line."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors()[:3]
    )

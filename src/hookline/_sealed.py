"""Reads that notice damage: checksums, and JSON that is checked against a model."""

import json
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import xxhash

from hookline._buckets import BucketPath
from hookline._files import write_atomically
from hookline.errors import DamagedFileError, InputError

Model = TypeVar("Model", bound=pydantic.BaseModel)


def file_checksum(path: Path, expected: str | None = None) -> str:
    """The file's XXH3 64-bit hash, in hexadecimal. The `expected` one may save a download."""
    if isinstance(path, BucketPath):
        return path.checksum(expected)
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


def write_sealed(path: Path, content: pydantic.BaseModel, *, unique: bool = False) -> None:
    """Write `content` as JSON with its own checksum, so that any later change shows.

    In a bucket a `unique` file ends in random white space, which gives it an ETag of its own. A
    late request to delete an earlier file of the same content then leaves this one alone.
    """
    fields = content.model_dump(mode="json")
    text = json.dumps({**fields, "checksum": json_checksum(fields)}, indent=1)
    if unique and isinstance(path, BucketPath):
        text += "".join(secrets.choice(" \t") for _ in range(64))
    write_atomically(path, text.encode())


def read_sealed(path: Path, model: type[Model], *, version: int, remedy: str) -> Model:
    """Read what `write_sealed` wrote. `version` is the newest format version that we know."""
    fields = _parse(path, remedy)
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
    return _validate(path, fields, model, remedy)


def read_json(path: Path, model: type[Model], remedy: str) -> Model:
    """Read another program's file, which has no checksum."""
    return _validate(path, _parse(path, remedy), model, remedy)


def read_yaml(path: Path, model: type[Model], remedy: str) -> Model:
    import yaml

    try:
        return _validate(path, _parse(path, remedy, yaml.safe_load, "YAML"), model, remedy)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise DamagedFileError(f"{path} is not valid YAML ({cause}). {remedy}") from error


def _parse(
    path: Path, remedy: str, parse: Callable[[bytes], Any] = json.loads, language: str = "JSON"
) -> Any:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise DamagedFileError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is not valid {language} ({error}). {remedy}") from error


def _validate(path: Path, fields: Any, model: type[Model], remedy: str) -> Model:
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

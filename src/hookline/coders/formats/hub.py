"""Fetching one coder from the Hugging Face hub: `owner/repository[@revision][/subfolder]`."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from hookline._console import first_line
from hookline.errors import InputError

# The hub's own references have slashes in them. Any other revision writes a slash as %2F.
_REVISION = r"refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+"
_NAME = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)(?:@({_REVISION}))?(?:/(.*))?")


class HubName(NamedTuple):
    repository: str
    revision: str | None
    inside: PurePosixPath


def parse(source: str) -> HubName | None:
    """The parts of a hub name. None if it must be a local path, as when its first folder exists."""
    found = _NAME.fullmatch(source)
    if not found or ".." in source.split("/") or Path(source.partition("/")[0]).exists():
        return None
    revision = found[2] and unquote(found[2])
    return HubName(found[1], revision, PurePosixPath((found[3] or "").lstrip("/")))


def download(name: HubName, files: Iterable[PurePath], inside: Iterable[str] = ()) -> Path:
    """Fetch those of `files` that exist, and give the repository's local folder.

    What matches the patterns `inside`, in the named subfolder, is fetched too.
    """
    import huggingface_hub

    patterns = [glob.escape(str(file)) for file in files]
    patterns += [str(PurePosixPath(glob.escape(str(name.inside)), one)) for one in inside]
    try:
        folder = huggingface_hub.snapshot_download(
            name.repository, revision=name.revision, allow_patterns=patterns
        )
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = first_line(error)
        raise InputError(
            f"{name.repository} is not a folder here, and fetching it from the Hugging Face hub "
            f"failed ({cause}). Check the spelling and the connection; a private or gated "
            "repository needs `hf auth login`."
        ) from error
    return Path(folder)


def is_address(text: str) -> bool:
    return text.startswith("hf://")


def download_address(address: str) -> Path:
    """Fetch `hf://owner/repository/file[?revision=name]`, as circuit-tracer's configs spell it."""
    place, _, query = address.removeprefix("hf://").partition("?")
    found = _NAME.fullmatch(place)
    if not found or not found[3]:
        raise InputError(f"{address} is no file's address. Write hf://owner/repository/file.")
    revision = parse_qs(query).get("revision", [found[2]])[0]
    name = HubName(found[1], revision, PurePosixPath(found[3]))
    if not (path := download(name, [name.inside]) / name.inside).is_file():
        raise InputError(f"The hub has no file {address}. Correct the config that lists it.")
    return path


def list_files(name: HubName) -> list[str]:
    """The repository's files, for suggestions in an error message. Empty if the request fails."""
    import huggingface_hub

    try:
        return huggingface_hub.list_repo_files(name.repository, revision=name.revision)
    except Exception:
        return []

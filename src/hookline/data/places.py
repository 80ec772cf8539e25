"""What the names that a user gives stand for: texts, hub data sets, or files of some format."""

import glob
import os
import re
from itertools import groupby
from pathlib import Path
from typing import Any

from hookline._console import first_few, say
from hookline.data.files import absolute, find_files, is_saved_data_set
from hookline.errors import InputError

PLAIN, SAVED = "plain text", "a saved data set"
TOKEN_FILES = {".bin": "raw token ids", ".npy": "a NumPy array"}
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), PLAIN),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
    ".csv": "CSV",
    ".tsv": "TSV",
    ".parquet": "Parquet",
    **TOKEN_FILES,
}
_COMPRESSED = {".gz", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(@[\w./-]+)?(:[^:/]*){0,2}")

_STRINGS_SEEN = 1000
# One line that ends in an extension, starts as paths do, or is one word with a slash or a star.
_LIKE_A_PATH = re.compile(r".*[^\s.]\.[A-Za-z][A-Za-z0-9]{0,7}|[.~]{0,2}/\w.*|[^\s<]*[/\\*][^\s>]*")
# One word, or words with a slash among them and no punctuation: a folder, perhaps.
_LIKE_A_NAME = re.compile(r"[\w.~-]*\w|[\w .()~*-]+/[\w .()/*-]*[\w)/*]")


def places_of(data: Any) -> list[str] | None:
    """The paths, globs and hub names that `data` gives, or None if it is data in memory."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if not isinstance(data, list | tuple):
        return None
    if not data:
        raise InputError("data must be paths or documents, and this list is empty. Fill it.")
    if not all(isinstance(item, str | os.PathLike) for item in data):
        return None
    if any(isinstance(item, os.PathLike) for item in data) or _are_paths(data[:_STRINGS_SEEN]):
        return [os.fspath(place) for place in data]
    return None


def _are_paths(strings: list[str] | tuple[str, ...]) -> bool:
    """Tell paths from texts so that a mistyped path is never taken for a text."""
    paths = {string for string in strings if _is_like_a_path(string)}
    texts = [one for one in strings if one not in paths and not _LIKE_A_NAME.fullmatch(one[:4096])]
    if not texts:
        return True
    if 10 * len(paths) >= len(set(strings)):
        raise InputError(
            f"It is not clear whether this list holds paths or texts: {min(paths)!r:.80} looks "
            f"like a path, and no file is called {texts[0]!r:.80}. If they are paths, mend that "
            "one. If they are texts, pass {'text': texts}."
        )
    return False


def _is_like_a_path(string: str) -> bool:
    if not string.strip() or len(string) > 4096 or "\n" in string or "\0" in string:
        return False
    if _LIKE_A_PATH.fullmatch(string) or _HUB_NAME.fullmatch(string):
        return True
    path = str(absolute(string))
    return os.path.exists(path) or any(glob.iglob(path))  # noqa: PTH110, PTH207


def is_data_file(item: Any) -> bool:
    return isinstance(item, str) and _is_readable(Path(item)) and os.path.isfile(item)  # noqa: PTH113


def is_hub_name(place: str) -> bool:
    """Whether `place` has the form owner/name, and is not more likely a mistyped path.

    It is taken for a path if a folder `owner` exists here, or if it has a data file's extension.
    """
    match = _HUB_NAME.fullmatch(place)
    return bool(match and not absolute(match[1]).exists() and not _is_readable(Path(place)))


def hub_parts(specification: str) -> tuple[str, str, str, str]:
    """The name, revision, config and split of `owner/name[@revision][:config[:split]]`."""
    repository, config, split = [*specification.split(":"), "", ""][:3]
    name, _, revision = repository.partition("@")
    return name, revision, config, split


def find_parts(places: list[str]) -> list[Path | str]:
    """The files and saved data sets of `places` as paths, and their hub names as strings."""
    parts: list[Path | str] = []
    for on_hub, members in groupby(places, key=is_hub_name):
        run = list(members)
        parts += run if on_hub else find_files(run, _is_readable, "text files", _sift)
    return parts


def format_of(path: Path) -> str:
    return SAVED if path.is_dir() else _FORMATS.get(extension(path), PLAIN)


def extension(path: Path) -> str:
    """The extension that says what the file holds, which comes before one for compression."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSED


def _is_readable(path: Path) -> bool:
    return extension(path) in _FORMATS or is_saved_data_set(path)


def _sift(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The data among a folder's files, and the files that deserve a warning as they are not."""
    about = [file for file in files if _ABOUT_THE_DATA.fullmatch(file.name)]
    rest = [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)]
    readable = [file for file in rest if _is_readable(file)]
    # Beside other data, a .bin or .npy file more likely holds weights or embeddings.
    data = [file for file in readable if extension(file) not in TOKEN_FILES] or readable
    if not rest or (data and all(_FORMATS.get(file.suffix.lower()) == PLAIN for file in data)):
        # Among plain text files, a README is one more.
        data = [file for file in files if _FORMATS.get(file.suffix.lower()) == PLAIN]
        rest = files
    elif about and data:
        say(f"Not read, as they describe the data: {first_few((f.name for f in about), 3)}.")
    return data, sorted(set(rest) - set(data))

"""`BucketPath`: the part of `pathlib.Path` that makes sense for the objects in a bucket."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import total_ordering
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, NoReturn

import xxhash

from hookline._buckets import objects
from hookline._buckets.objects import Address
from hookline._buckets.requests import Reply, persist
from hookline.errors import InputError


class Entry(NamedTuple):
    """What a bucket says of an object. `st_size` is named as in `os.stat_result`."""

    st_size: int
    etag: str


@total_ordering
class BucketPath:
    """`s3://bucket/key`. It holds no connection, so it can be pickled, and used after a fork.

    A folder exists while some key lies under it. A missing object raises `FileNotFoundError`, and
    every other failure `BucketError`.
    """

    __slots__ = ("address",)

    def __init__(self, bucket: str, key: str = "") -> None:
        self.address = Address(bucket, key)

    @classmethod
    def parse(cls, location: str) -> "BucketPath":
        """From what follows `s3://`. Errors do not repeat it, since it may hold a password."""
        bucket, _, key = location.partition("/")
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", bucket) or "?" in key:
            raise InputError(
                "An s3:// path is a bucket's name and then a key, as in s3://bucket/folder, with "
                "no credentials or query. Give credentials as AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and another server as AWS_ENDPOINT_URL."
            )
        return cls(bucket) / key

    def __str__(self) -> str:
        return str(self.address)

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __fspath__(self) -> NoReturn:
        """Whatever needs a real file gets this error, and so never makes a folder called `s3:`."""
        raise InputError(
            f"{self} is in a bucket, but this needs a path on a disk. Give one, and copy the files "
            "to or from the bucket."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketPath) and self.address == other.address

    def __lt__(self, other: "BucketPath") -> bool:
        return self.parts < other.parts

    def __hash__(self) -> int:
        return hash(self.address)

    def __truediv__(self, inside: str | os.PathLike[str]) -> "BucketPath":
        names = f"{self.address.key}/{os.fspath(inside)}".split("/")
        if ".." in names:
            raise InputError(f"A path in {self} cannot hold '..'. Write it out in full.")
        return BucketPath(self.address.bucket, "/".join(n for n in names if n not in ("", ".")))

    @property
    def parts(self) -> tuple[str, ...]:
        return f"s3://{self.address.bucket}", *filter(None, self.address.key.split("/"))

    @property
    def name(self) -> str:
        return self.address.key.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.address.bucket, self.address.key.rpartition("/")[0])

    @property
    def parents(self) -> tuple["BucketPath", ...]:
        return (self.parent, *self.parent.parents) if self.address.key else ()

    def with_name(self, name: str) -> "BucketPath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "BucketPath":
        return self.with_name(self.stem + suffix)

    def match(self, pattern: str) -> bool:
        return PurePosixPath(self.address.key).match(pattern)

    def absolute(self) -> "BucketPath":
        return self

    resolve = absolute

    def is_relative_to(self, other: object) -> bool:
        return other in (self, *self.parents)

    def relative_to(self, other: "BucketPath") -> PurePosixPath:
        return PurePosixPath(*self.parts).relative_to(PurePosixPath(*other.parts))

    def stat(self) -> Entry:
        reply = self._head()
        return Entry(reply["ContentLength"], reply["ETag"])

    def _head(self) -> Reply:
        if not self.address.key:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return persist(f"look for {self}", lambda: self.address.send("head_object"))

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self) -> bool:
        return bool(next(objects.pages(self.address, MaxKeys=1)).get("Contents"))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_symlink(self) -> bool:
        return False

    def listing(self, prefix: str = "") -> dict["BucketPath", Entry]:
        """Every object under this folder, at any depth, whose name there begins with `prefix`."""
        return {
            BucketPath(self.address.bucket, one["Key"]): Entry(one["Size"], one["ETag"])
            for page in objects.pages(self.address, prefix)
            for one in page.get("Contents", ())
            if not one["Key"].endswith("/")  # Consoles show a folder by an empty object so named.
        }

    def iterdir(self) -> Iterator["BucketPath"]:
        return self.glob("*")

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        """Lists one level at a time, and only where the pattern could match. There is no `**`."""
        first, _, rest = pattern.partition("/")
        literal = re.split(r"[*?\[]", first)[0]
        if rest and literal == first:
            yield from (self / first).glob(rest)
            return
        for page in objects.pages(self.address, literal, Delimiter="/"):
            keys = [one["Prefix"] for one in page.get("CommonPrefixes", ())]
            keys += [] if rest else [one["Key"] for one in page.get("Contents", ())]
            for name in (key.removeprefix(self.address.prefix).rstrip("/") for key in keys):
                if name and fnmatchcase(name, first):
                    yield from (self / name).glob(rest) if rest else [self / name]

    def read_into(self, start: int, out: Any) -> None:
        """Fill the buffer `out` from byte `start` on. The caller must check what arrives."""
        objects.read_into(self.address, start, memoryview(out).cast("B"))

    def read_bytes(self, expected: str | None = None) -> bytes:
        """What the bucket holds. The `expected` checksum may save a request. It is not enforced."""
        return objects.read(self.address, expected)[0]

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def checksum(self, expected: str | None = None) -> str:
        return objects.download(self.address, None, expected)["Checksum"]

    def was_uploaded_with(self, checksum: str) -> bool:
        """Whether the object's own metadata gives this checksum. Its bytes are not read."""
        with suppress(FileNotFoundError):
            return self._head()["Metadata"].get(objects.CHECKSUM) == checksum
        return False

    def download(self, to: Path, expected: str | None = None) -> None:
        with to.open("wb") as file:
            objects.download(self.address, file, expected)

    def write_bytes(self, content: bytes) -> None:
        checksum = xxhash.xxh3_64_hexdigest(content)
        objects.upload(self.address, len(content), checksum, lambda at, n: content[at : at + n])

    def upload(self, source: Path) -> None:
        digest = xxhash.xxh3_64()
        with source.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
            size, checksum, number = file.tell(), digest.hexdigest(), file.fileno()
            objects.upload(self.address, size, checksum, lambda at, n: os.pread(number, n, at))

    def touch(self) -> None:
        if not self.is_file():
            self.write_bytes(b"")

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            objects.delete([(self.address, self.stat().etag)])
        except FileNotFoundError:
            if not missing_ok:
                raise

    def remove(self, files: Iterable["BucketPath"] | None = None) -> None:
        """Delete those of `files` that lie under this folder, or else all that do."""
        chosen = None if files is None else set(files)
        if chosen is None or chosen:
            found = self.listing().items()
            objects.delete([(f.address, e.etag) for f, e in found if not chosen or f in chosen])

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket has no folders to make."""

    def rmdir(self) -> None:
        """A folder goes with its last object."""

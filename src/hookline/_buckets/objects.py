"""Reading, listing, writing and deleting objects, so that a flipped byte is never believed."""

import base64
import hashlib
import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import xxhash

from hookline._buckets.requests import (
    Garbled,
    Refused,
    Reply,
    file_system,
    persist,
    send,
    side_by_side,
)
from hookline._fencing import confirm
from hookline.errors import BucketError, DamagedFileError

PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000
_MOST_DELETIONS = 1000
# An upload leaves its checksum in the object's metadata under this name.
CHECKSUM = "hookline-xxh3"
# The same wrong bytes this many times are what the bucket holds, not what the network made of it.
_SAME_FAULTS = 3
_ALTERED = "its bytes were altered on the way"


class Address(NamedTuple):
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    @property
    def prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def send(self, operation: str, receive: Any = None, **fields: Any) -> Reply:
        return send(operation, receive, Bucket=self.bucket, Key=self.key, **fields)


def read_into(address: Address, start: int, out: memoryview) -> None:
    end = start + len(out)
    short = DamagedFileError(f"{address} is cut short: it should have {end:,} bytes or more.")

    async def receive(reply: Reply) -> None:
        if reply["ContentLength"] < len(out):
            raise short
        if not reply.get("ContentRange", "").startswith(f"bytes {start}-{end - 1}/"):
            raise Garbled("the server sent another range than was asked for")
        done = 0
        while chunk := await reply["Body"].read(1 << 20):
            out[done : done + len(chunk)] = chunk
            done += len(chunk)

    def attempt() -> None:
        address.send("get_object", receive, Range=f"bytes={start}-{end - 1}")

    try:
        if len(out):
            persist(f"read {address}", attempt)
    except Refused as refusal:
        raise (short if refusal.code == "InvalidRange" else refusal) from None


def download(address: Address, file: BinaryIO | None, expected: str | None = None) -> Reply:
    """Copy the object into `file`, if one is given. The reply gains its "Checksum".

    A copy is believed if it has the `expected` checksum, or the one that its upload left. Another
    program's upload leaves none, and then the same bytes must arrive more than once.
    """
    seen: Counter[str] = Counter()

    async def receive(reply: Reply) -> None:
        digest = xxhash.xxh3_64()
        while chunk := await reply["Body"].read(1 << 20):
            digest.update(chunk)
            if file:
                file.write(chunk)
        reply["Checksum"] = digest.hexdigest()

    def attempt() -> Reply:
        if file:
            file.seek(0)
            file.truncate()
        reply = address.send("get_object", receive)
        found, known = reply["Checksum"], {expected, reply["Metadata"].get(CHECKSUM)} - {None}
        seen[found] += 1
        if found not in known and seen[found] < (_SAME_FAULTS if known else 2):
            raise Garbled(_ALTERED)
        return reply

    return persist(f"read {address}", attempt)


def read(address: Address, expected: str | None = None) -> tuple[bytes, Reply]:
    reply = download(address, file := io.BytesIO(), expected)
    return file.getvalue(), reply


def pages(folder: Address, prefix: str = "", **fields: Any) -> Iterator[Reply]:
    """The listing of the keys under `folder` that begin with `prefix`, a thousand at a time."""
    fields |= {"Bucket": folder.bucket, "Prefix": folder.prefix + prefix}

    def entries(page: Reply) -> set[object]:
        files = {(one["Key"], one["Size"], one["ETag"]) for one in page.get("Contents", ())}
        return {*files, *(one["Prefix"] for one in page.get("CommonPrefixes", ()))}

    def attempt() -> Reply:
        try:
            page = send("list_objects_v2", **fields)
            # A listing has no checksum. Without TLS to vouch for it, a second one must bear it out.
            if not file_system().s3.meta.endpoint_url.startswith("https:"):
                again = send("list_objects_v2", **fields)
                if entries(page) - entries(again) or page["IsTruncated"] != again["IsTruncated"]:
                    raise Garbled("no two listings agreed")
        except (KeyError, ValueError) as error:
            if isinstance(error, ValueError) and "endpoint" in str(error):
                raise
            raise Garbled("its listing was altered on the way") from None
        return page

    while True:
        yield (page := persist(f"list {folder}", attempt))
        if not page["IsTruncated"]:
            return
        # The last name has been borne out, as the server's own token for the next page has not.
        names = [one["Key"] for one in page.get("Contents", ())]
        if names and "Delimiter" not in fields:
            fields["StartAfter"] = names[-1]
        else:
            fields["ContinuationToken"] = page["NextContinuationToken"]


def upload(address: Address, size: int, checksum: str, source: Callable[[int, int], bytes]) -> None:
    """Store the bytes that `source(start, count)` gives. The object appears whole, or not at all.

    Even a small object is a multipart upload, because another process can cancel one of those. The
    lease is confirmed after the upload is opened, and whoever takes the lease over cancels all that
    are open. So a writer that freezes, at whatever point, can commit nothing once it is replaced.
    """
    doing, part_bytes = f"write {address}", max(PART_BYTES, -(-size // _MOST_PARTS))

    def ask(operation: str, **fields: Any) -> Reply:
        return persist(doing, lambda: address.send(operation, **fields))

    def put_part(upload_id: str, number: int) -> dict[str, object]:
        start = (number - 1) * part_bytes
        content = source(start, min(part_bytes, size - start))
        fields = {"UploadId": upload_id, "PartNumber": number}
        etag = persist(doing, lambda: put(address, "upload_part", content, **fields))
        return {"PartNumber": number, "ETag": etag}

    def attempt() -> None:
        if not (opened := ask("create_multipart_upload", Metadata={CHECKSUM: checksum})).get(
            "UploadId"
        ):
            raise Garbled(_ALTERED)
        upload_id, numbers = opened["UploadId"], range(1, max(1, -(-size // part_bytes)) + 1)
        try:
            parts = side_by_side(lambda n: put_part(upload_id, n), numbers, _PARTS_AT_ONCE)
            confirm(address)
            ask("complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts})
        except BaseException as error:
            with suppress(Exception):
                address.send("abort_multipart_upload", UploadId=upload_id)
            # Also the answer to a second try at a commit whose first had landed.
            if isinstance(error, Refused) and error.code.startswith(("NoSuchUp", "InvalidPart")):
                raise Garbled(f"the server answered {error.code}") from None
            raise

    persist(doing, attempt)


def put(address: Address, operation: str, content: bytes, **fields: Any) -> str:
    """One try at sending `content`, which the server checks against its MD5. Gives the ETag."""
    md5 = hashlib.md5(content, usedforsecurity=False).digest()
    reply = address.send(
        operation, Body=io.BytesIO(content), ContentMD5=base64.b64encode(md5).decode(), **fields
    )
    # Some servers ignore Content-MD5. The ETag shows what they got, unless they encrypted it.
    is_encrypted = "ServerSideEncryption" in reply or "SSECustomerAlgorithm" in reply
    if not is_encrypted and reply["ETag"].strip('"') != md5.hex():
        raise Garbled(_ALTERED)
    return reply["ETag"]


def cancel_uploads(folder: Address) -> None:
    """Abort every multipart upload that is open under `folder`."""
    doing = f"cancel the unfinished uploads in {folder}"

    def cancel(upload: Reply) -> None:
        address = Address(folder.bucket, upload["Key"])
        try:
            persist(
                doing, lambda: address.send("abort_multipart_upload", UploadId=upload["UploadId"])
            )
        except Refused as refusal:
            if refusal.code != "NoSuchUpload":
                raise

    def listed() -> list[Reply]:
        reply = send("list_multipart_uploads", Bucket=folder.bucket, Prefix=folder.prefix)
        return reply.get("Uploads", [])

    def attempt() -> None:
        side_by_side(cancel, uploads := listed())
        if uploads and listed():
            raise Garbled("some are still open")

    persist(doing, attempt)


def delete(versions: Sequence[tuple[Address, str]]) -> None:
    """Delete each object if it still has this ETag, so that a late request spares newer ones."""

    def delete_one(version: tuple[Address, str]) -> None:
        address, etag = version
        try:
            persist(f"delete {address}", lambda: address.send("delete_object", IfMatch=etag))
        except FileNotFoundError:
            pass
        except Refused as refusal:
            if refusal.code != "PreconditionFailed":
                raise
            confirm(address)
            raise BucketError(
                f"{address} changed while it was being deleted. Stop whatever else writes there, "
                "and run the same command again."
            ) from None

    for first in range(0, len(versions), _MOST_DELETIONS):
        confirm(versions[first][0])
        side_by_side(delete_one, versions[first : first + _MOST_DELETIONS], 64)

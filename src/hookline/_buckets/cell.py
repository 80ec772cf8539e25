"""An object that is changed by compare-and-swap, with S3's conditional writes."""

import xxhash

from hookline._buckets import objects
from hookline._buckets.objects import Address
from hookline._buckets.requests import Refused, persist
from hookline.errors import BucketError


class ObjectCell:
    """The object `name` in `folder`, as the home of a lease. Its version is its ETag."""

    def __init__(self, folder: Address, name: str) -> None:
        self._folder, self._address = folder, Address(folder.bucket, folder.prefix + name)

    def read(self) -> tuple[str, str] | None:
        try:
            content, reply = objects.read(self._address)
        except FileNotFoundError:
            return None
        return content.decode(errors="replace"), reply["ETag"]

    def swap(self, version: str | None, text: str) -> bool:
        if self._put(version, text):
            return True
        # A try whose reply was lost may have landed, and then it is what failed the next one.
        found = self.read()
        return found is not None and found[0] == text

    def _put(self, version: str | None, text: str) -> bool:
        content = text.encode()
        fields = {
            "Metadata": {objects.CHECKSUM: xxhash.xxh3_64_hexdigest(content)},
            **({"IfMatch": version} if version else {"IfNoneMatch": "*"}),
        }
        try:
            persist(
                f"write {self._address}",
                lambda: objects.put(self._address, "put_object", content, **fields),
            )
        except FileNotFoundError:
            return False
        except Refused as refusal:
            if refusal.code == "PreconditionFailed":
                return False
            raise (self._unfit() if refusal.code == "NotImplemented" else refusal) from None
        return True

    def clear(self, version: str) -> None:
        # A try at opening an upload whose reply was lost leaves one that nobody will finish.
        objects.cancel_uploads(self._folder)
        objects.delete([(self._address, version)])

    def shut_out_others(self, text: str) -> None:
        # The object exists, and has no such ETag, so a server that keeps conditions refuses both.
        if self._put(None, text) or self._put(f'"{"0" * 32}"', text):
            raise self._unfit()
        objects.cancel_uploads(self._folder)

    def _unfit(self) -> BucketError:
        return BucketError(
            f"The server of {self._folder} does not honour conditional writes (If-None-Match and "
            "If-Match), so a second writer could not be kept out. Upgrade the server, or write to "
            "a disk and copy the finished folder to the bucket."
        )

"""Requests to S3 through fsspec: which failures are tried again, and how the rest are reported."""

import errno
import os
import random
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from hookline._arguments import seconds_from_environment
from hookline._extras import import_extra
from hookline.errors import BucketError

T = TypeVar("T")
Item = TypeVar("Item")
Reply = dict[str, Any]

CONNECTIONS = 128
_RETRY_SECONDS = 60.0
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_PROFILE", *_SECRETS)
# Besides these, a request is sent again after any status from 500 up, but for "not implemented".
_PASSING = {
    *("408", "429", "RequestTimeout", "SlowDown", "ConditionalRequestConflict", "OperationAborted"),
    *("BadDigest", "IncompleteBody", "MalformedXML", "XAmzContentSHA256Mismatch"),
}
_CREDENTIALS = (
    "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE), and what "
    "they may do in the bucket."
)

_REMEDIES = {
    "NoSuchBucket": "Create the bucket, or check its name.",
    "NotImplemented": "Upgrade the server, or use a disk and copy the files.",
    **dict.fromkeys(
        ("301", "PermanentRedirect", "AuthorizationHeaderMalformed"),
        "Set AWS_DEFAULT_REGION to the bucket's region, and check AWS_ENDPOINT_URL.",
    ),
}
# Refusals that Hookline asks for. Any other may be one of these with a flipped byte.
_EXPECTED = {"PreconditionFailed", "NoSuchUpload", "InvalidRange"}

_systems: dict[tuple[object, ...], Any] = {}


class Garbled(Exception):
    """The bytes that arrived are not the ones that were sent, so another try may succeed."""


class Refused(BucketError):
    """The server understood the request and said no. `code` is its name for the reason."""

    code = ""


def file_system() -> Any:
    """This process's connections. A forked child has none of its parent's threads, so needs new."""
    key = (os.getpid(), *map(os.environ.get, _SETTINGS))
    if key not in _systems:
        s3fs = import_extra("s3fs", "s3", "An s3:// path")
        import fsspec.config

        config = {
            "max_pool_connections": CONNECTIONS,
            **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
            # Hookline retries and checks for itself, in ways that every S3 server supports.
            "retries": {"total_max_attempts": 1},
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        }
        system = s3fs.S3FileSystem(config_kwargs=config, skip_instance_cache=True)
        system.retries = 1
        _systems.setdefault(key, system)
    return _systems[key]


def send(
    operation: str, receive: Callable[[Reply], Awaitable[None]] | None = None, **fields: Any
) -> Reply:
    """One try of one request. `receive` reads the reply's body."""
    from fsspec.asyn import sync

    system = file_system()

    async def exchange() -> Reply:
        reply = await system._call_s3(operation, **fields)
        if receive:
            try:
                await receive(reply)
            finally:
                reply["Body"].close()
        return reply

    return sync(system.loop, exchange)


def persist(doing: str, attempt: Callable[[], T]) -> T:
    """Call `attempt` until it succeeds, is refused, or has kept failing for too long.

    Only a missing object raises an `OSError`. Callers take those for damage, which a failure of the
    network is not.
    """
    failed_at, pause, refusals = None, 0.02, set(_EXPECTED)
    while True:
        try:
            return attempt()
        except Exception as error:
            cause = _passing_cause(doing, error, refusals)
        failed_at = failed_at or time.monotonic()
        patience = seconds_from_environment("HOOKLINE_RETRY_SECONDS", _RETRY_SECONDS)
        if time.monotonic() - failed_at > patience:
            raise BucketError(
                f"Cannot {doing}, after trying for {patience:g} seconds: {cause}. Check the "
                "network and AWS_ENDPOINT_URL, and run the same command again. "
                "HOOKLINE_RETRY_SECONDS sets how long to try."
            )
        # The pause is random, so that ranks that failed together do not come back together.
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        pause = min(2 * pause, 5, patience / 10)


def _passing_cause(doing: str, error: Exception, believed: set[str]) -> str:
    """Describe `error` if another try may succeed, and otherwise raise what it means.

    A refusal is raised only if it is among the `believed`, which it then joins.
    """
    if isinstance(error, Garbled):
        return str(error)
    file_system()  # Without the extra, this says so before the imports below fail.
    import aiohttp
    import botocore.exceptions as boto
    from botocore.parsers import ResponseParserError

    # s3fs turns the server's answers into OSErrors. What is raised here drops the library's own
    # error, whose text may hold a key or the endpoint's password.
    answer = error.__cause__ if isinstance(error, OSError) else error
    if isinstance(answer, boto.ClientError):
        details = answer.response.get("Error", {})
        status = answer.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = str(details.get("Code") or status)
        cause = _without_secrets(f"{code} ({str(details.get('Message')).rstrip('.')})")
        if code in _PASSING or str(status) in _PASSING or (status >= 500 and status != 501):
            return f"the server answered {cause}"
        # The reply to a HEAD has no body, and so gives only its status.
        if code == "NoSuchKey" or (code, answer.operation_name) == ("404", "HeadObject"):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
        if code not in believed:
            believed.add(code)
            return f"the server answered {cause}"
        if code == "404":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
        remedy = _REMEDIES.get(code, _CREDENTIALS)
        refusal = Refused(f"Cannot {doing}: the server answered {cause}. {remedy}")
        refusal.code = code
        raise refusal from None
    cause = _without_secrets(" ".join(str(error).split()).rstrip(".") or type(error).__name__)
    network = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
    lower = (aiohttp.ClientError, ResponseParserError, ConnectionError, TimeoutError)
    if isinstance(error, (*network, *lower)):
        return cause[:300]
    if isinstance(error, boto.BotoCoreError) or "Invalid endpoint" in cause:
        raise BucketError(f"Cannot {doing}: {cause}. {_CREDENTIALS}") from None
    raise error


def _without_secrets(text: str) -> str:
    for secret in map(os.environ.get, _SECRETS):
        text = text.replace(secret, "***") if secret and len(secret) > 3 else text
    return re.sub(r"://\S*@", "://", text)


def side_by_side(work: Callable[[Item], T], items: Iterable[Item], at_once: int = 16) -> list[T]:
    """`work` for each item, on threads, since a request spends most of its time waiting."""
    items = list(items)
    if len(items) < 2:
        return list(map(work, items))
    results: list[Any] = [None] * len(items)
    waiting, stop = iter(range(len(items))), threading.Event()

    def drain() -> None:
        try:
            while not stop.is_set() and (number := next(waiting, None)) is not None:
                results[number] = work(items[number])
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(at_once, thread_name_prefix="hookline-bucket") as pool:
        try:
            for thread in [pool.submit(drain) for _ in range(min(at_once, len(items)))]:
                thread.result()
        finally:
            stop.set()
    return results

"""A real S3 server on loopback, and a proxy in front of it that adds delay and faults.

`python -m tests.buckets --delay 0.03` runs both, prints the proxy's URL and a bucket's, and stops
when its input closes. `in_background` does that from Python.
"""

import argparse
import base64
import hashlib
import http.client
import io
import logging
import os
import random
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

HOST = "127.0.0.1"
KEY, SECRET = "dummy-access-key", "dummy-secret-key"
FAULTS = (
    "busy",  # Answers 503, and the server sees nothing.
    "cut_request",  # Drops the connection, and the server sees nothing.
    "lose_reply",  # Drops the connection once the server has done the work.
    "cut_reply",  # The same, after half of the reply's body.
    "flip_request",
    "flip_reply",
)


def isolate(endpoint=f"http://{HOST}:0"):
    """Leave this process and its children dummy keys, and no way to any server but `endpoint`."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=endpoint,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        FSSPEC_CONFIG_DIR=os.devnull,
    )
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [bypassed, HOST]))


class Request(NamedTuple):
    method: str
    path: str
    """With the bucket and the query, as in `/bucket/key?uploads`."""
    headers: dict[str, str]
    """With names in lower case. A rule may change them."""


class Proxy(ThreadingHTTPServer):
    """Passes requests to the server at `upstream`, a port. Set its attributes at any time.

    `delay` is added to each request. `rates` gives each of `FAULTS` a probability. `rule` is called
    with each `Request` before that: it may wait, and may return a fault's name. `requests` lists
    what came, `faults` counts what was done, and `bytes_sent` adds up the replies' bodies.
    """

    request_queue_size = 512
    block_on_close = False

    def __init__(self, upstream, host=HOST, port=0):
        super().__init__((host, port), _Relay)
        self.upstream, self.url = upstream, f"http://{host}:{self.server_port}"
        self.counting = threading.Lock()
        self.reset()

    def reset(self):
        self.delay, self.rates, self.rule = 0.0, {}, lambda request: None
        self.requests, self.faults, self.bytes_sent = [], Counter(), 0
        self.random = random.Random(0)

    def fail(self, fault, times=1, when=lambda request: True):
        """Give `fault` to the next `times` requests that satisfy `when`."""
        assert fault in FAULTS
        left = iter(range(times))
        self.rule = lambda request: fault if when(request) and next(left, -1) >= 0 else None

    def directly(self, method, path, body=b"", headers=None):
        """Ask the server itself, with no fault or delay. Gives the status, headers and body."""
        # moto checks no signature, but takes a request without any for the public's.
        scope = f"{KEY}/20200101/us-east-1/s3/aws4_request"
        headers = headers or {
            "authorization": f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=, Signature=0",
            "content-type": "application/octet-stream",
        }
        with closing(http.client.HTTPConnection(HOST, self.upstream)) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        assert self.directly("PUT", f"/{name}")[0] == 200
        return f"s3://{name}"

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients get killed.
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, length = self.server, int(self.headers.get("content-length", 0))
        if len(body := self.rfile.read(length)) < length:
            return self.hang_up()
        headers = {name.lower(): value for name, value in self.headers.items()}
        headers.pop("expect", None)
        proxy.requests.append(request := Request(self.command, self.path, headers))
        drawn = (name for name, rate in proxy.rates.items() if proxy.random.random() < rate)
        if fault := proxy.rule(request) or next(drawn, None):
            with proxy.counting:
                proxy.faults[fault] += 1
        time.sleep(proxy.delay)
        if fault == "cut_request":
            return self.hang_up()
        if fault == "busy":
            status, fields, content = 503, [], _error("SlowDown")
        else:
            body = self.flipped(body) if fault == "flip_request" else body
            status, fields, content = proxy.directly(self.command, self.path, body, headers)
        if fault == "lose_reply" or (fault == "cut_reply" and not content):
            return self.hang_up()
        fields = {name.lower(): value for name, value in fields}
        fields.setdefault("content-length", len(content))
        self.send_response_only(status)
        for name in fields.keys() - {"connection", "transfer-encoding"}:
            self.send_header(name, fields[name])
        self.end_headers()
        if fault == "cut_reply":
            self.wfile.write(content[: len(content) // 2])
            return self.hang_up()
        with proxy.counting:
            proxy.bytes_sent += len(content)
        if self.command != "HEAD":
            self.wfile.write(self.flipped(content) if fault == "flip_reply" else content)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def flipped(self, content):
        changed = bytearray(content)
        if changed:
            changed[self.server.random.randrange(len(changed))] ^= (
                1 << self.server.random.randrange(8)
            )
        return changed

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


def _error(code):
    return f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


def _as_strict_as_s3(moto):
    """Mend three ways in which moto differs from S3.

    It ignores Content-MD5, tests a write's condition and writes in two separate steps, and answers
    500 where an upload has been aborted.
    """
    one_at_a_time = threading.Lock()

    def application(environ, start_response):
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        md5 = environ.get("HTTP_CONTENT_MD5")
        if md5 and base64.b64decode(md5) != hashlib.md5(body).digest():
            start_response("400 Bad Request", [])
            return [_error("BadDigest")]
        answers = []
        with one_at_a_time:
            content = list(moto(environ, lambda *answer: answers.append(answer)))
        if answers[0][0].startswith("500") and "uploadId=" in environ["QUERY_STRING"]:
            start_response("404 Not Found", [])
            return [_error("NoSuchUpload")]
        start_response(*answers[0])
        return content

    return application


@contextmanager
def _child(*arguments):
    """Run this file, and yield the words of its first line. It ends when this process does."""
    command = [sys.executable, "-m", "tests.buckets", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, cwd=Path(__file__).parents[1], **pipes) as process:
        try:
            yield process.stdout.readline().split()
        finally:
            process.terminate()


@contextmanager
def server():
    """Yield the port of moto's S3 server, which runs in a process of its own."""
    with _child("--server-only") as (port,):
        yield int(port)


@contextmanager
def in_background(*options):
    """Point this process at a server and a proxy in others, and yield a new bucket's URL."""
    with _child(*options) as (endpoint, bucket):
        isolate(endpoint)
        yield bucket


def _serve_moto():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    application = create_backend_app("s3")
    application.debug = False
    application.logger.disabled = True
    moto = make_server(HOST, 0, _as_strict_as_s3(application), threaded=True)
    moto.socket.listen(Proxy.request_queue_size)
    threading.Thread(target=moto.serve_forever, daemon=True).start()
    return moto.server_port


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.0, help="seconds added to each request")
    parser.add_argument("--fault-rate", type=float, default=0.0, help="the chance of each fault")
    parser.add_argument("--host", default=HOST, help="this machine's address to listen at")
    parser.add_argument("--upstream", type=int, help="the port of a server that is running already")
    parser.add_argument("--server-only", action="store_true", help="run moto, and print its port")
    options = parser.parse_args()
    isolate()
    with ExitStack() as stack:
        if options.server_only:
            print(_serve_moto(), flush=True)
        else:
            upstream = options.upstream or stack.enter_context(server())
            proxy = stack.enter_context(Proxy(upstream, options.host))
            proxy.delay, proxy.rates = options.delay, dict.fromkeys(FAULTS, options.fault_rate)
            # Another server checks signatures, so its user creates the bucket.
            print(proxy.url, "s3://bucket" if options.upstream else proxy.new_bucket(), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()

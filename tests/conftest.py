import os
from typing import NamedTuple

# JAX reads this once, when it starts.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")

import pytest
import torch
from hypothesis import settings

from hookline._tensors import pickles_are_safe
from tests import buckets

# No test, and no process that one starts, may find real credentials or a real server.
buckets.isolate()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Without a GPU, Triton's kernels run in its interpreter. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """An old PyTorch may not open `.pt` files, so a test that is stopped by that is skipped."""
    report = yield
    if report.failed and not pickles_are_safe() and "cannot load safely" in report.longreprtext:
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "needs PyTorch 2.10")
    return report


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def s3_server():
    with buckets.server() as port, buckets.Proxy(port) as proxy:
        yield proxy


@pytest.fixture
def proxy(s3_server, monkeypatch):
    """What stands between Hookline and the S3 server. It adds no fault until it is told to."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    monkeypatch.setenv("HOOKLINE_RETRY_SECONDS", "10")
    s3_server.reset()
    yield s3_server
    s3_server.reset()


@pytest.fixture
def bucket(proxy):
    """The URL of a new, empty bucket behind the proxy."""
    return proxy.new_bucket()


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run a `hookline` command in this process."""
    from hookline.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run

"""Rerun, in real `torchrun` jobs, the tests that hold on any number of ranks."""

import pytest

from tests.processes import ROOT, torchrun

ON_ANY_RANKS = [
    "tests/parallel/test_communicator.py",
    "tests/memory/test_tensor.py",
    "tests/memory/test_parts.py",
    "tests/memory/test_creation.py",
    "tests/parallel/only_on_several_ranks.py",
]
ON_TWO_RANKS = ["tests/parallel/test_wrappers.py", "tests/compat/test_wholegraph.py"]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_on_several_ranks(ranks):
    files = ON_ANY_RANKS + (ON_TWO_RANKS if ranks == 2 else [])
    options = ["-x", "-q", "-p", "no:cacheprovider", "--capture=no"]
    settings = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HOOKLINE_TIMEOUT": "120"}
    job = torchrun(ranks, "-m", "pytest", *options, *files, env=settings, cwd=ROOT)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count(" passed") == ranks
    assert job.stderr == ""

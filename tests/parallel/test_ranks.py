"""Rerun, in real `torchrun` jobs, the tests that hold on any number of ranks."""

import pytest

from tests.processes import ROOT, torchrun

FILES = [
    "tests/parallel/test_communicator.py",
    "tests/parallel/test_wrappers.py",
    "tests/parallel/only_on_several_ranks.py",
    "tests/memory/test_tensor.py",
    "tests/memory/test_parts.py",
    "tests/memory/test_creation.py",
    "tests/analysis/divided_between_ranks.py",
    "tests/compat/test_wholegraph.py",  # Last, since it leaves the job.
]
# Two ranks run nearly everything. More add bystanders to an error, uneven or empty shares, and
# groups. The analyses need a model, which is slow to load, so they run only once.
CHOSEN = {
    2: "not divided_between",
    3: "nested or by_the_formula or own_elements or raise_on_all or disagree or far_more"
    " or divided_between",
    4: "nested or by_the_formula or groups or views or uneven",
}


@pytest.mark.parametrize("ranks", CHOSEN)
def test_on_several_ranks(ranks, tmp_path):
    options = ["-x", "-q", "-p", "no:cacheprovider", "--capture=no", "-k", CHOSEN[ranks]]
    settings = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HOOKLINE_TIMEOUT": "120"}
    # On leaving, pytest deletes its older temporary folders. Ranks would race each other for those.
    options += ["-o", f"tmp_path_retention_count={ranks}"]
    settings["PYTEST_DEBUG_TEMPROOT"] = str(tmp_path)
    job = torchrun(ranks, "-m", "pytest", *options, *FILES, env=settings, cwd=ROOT)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count(" passed") == ranks
    assert job.stderr == ""

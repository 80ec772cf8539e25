"""Real processes and real kills, against one unbroken process."""

import json
import shutil

import pytest
import torch

import hookline as hl
from tests.processes import torchrun
from tests.training import job, planted
from tests.training.planted import interrupt_at


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two ranks train once unbroken, and once more until one is killed at step 7 of 20."""
    root = tmp_path_factory.mktemp("ranks")
    job.make_store(root / "store")
    job.train(root / "store", root / "one")
    for name in ("mlps", "mlps-twin"):
        job.make_other_store(root / name)
    killed = launch(
        2,
        root,
        {"out": "others-two", "other_kinds": True},
        {"out": "two", "memory": "shared"},
        {"out": "killed", "checkpoint_every": 1, "die_after": 7},
    )
    assert killed.returncode != 0
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert newest_steps(root / "killed") == [7, 7, 6, 6]
    return root


def launch(ranks, root, *runs):
    return torchrun(ranks, "-m", "tests.training.job", "store", json.dumps(runs), cwd=root)


def newest_steps(folder):
    return [int(max((folder / n).glob("checkpoints/step-*[0-9]")).name[5:]) for n in job.CONFIGS]


def assert_same_runs(first, second, tolerance):
    planted.assert_same(
        *(hl.SparseAutoencoder.load(f / "more") for f in (first, second)), tolerance
    )
    for name in job.CONFIGS:
        saes = [hl.SparseAutoencoder.load(folder / name) for folder in (first, second)]
        planted.assert_same(*saes, tolerance)
        logs = [
            [
                json.loads(line)
                for line in (folder / name / "metrics.jsonl").read_text().splitlines()
            ]
            for folder in (first, second)
        ]
        torch.testing.assert_close(*logs, rtol=tolerance, atol=tolerance)
        assert len(logs[0]) == 20
        assert max(line["dead_fraction"] for line in logs[0]) > 0.04


def test_two_ranks_give_the_autoencoders_of_one(root):
    assert_same_runs(root / "one", root / "two", 1e-4)


def test_two_ranks_give_the_transcoders_and_the_crosscoder_of_one(root):
    for name, coder in job.train_other_kinds(root / "mlps", root / "others-one").items():
        planted.assert_same(coder, hl.load_coder(root / "others-two" / name), 2e-4)


def test_restarts_are_part_of_what_is_compared(root):
    plans = {name: ("x", config) for name, config in job.CONFIGS.items()}
    tuning = job.HASTY.model_copy(update={"restarts": False})
    for name, sae in hl.train_saes(root / "store", plans, tuning=tuning, **job.SETTINGS).items():
        restarted = hl.SparseAutoencoder.load(root / "one" / name)
        assert (sae.directions * restarted.directions).sum(1).min() < 0.5, name


def test_the_same_ranks_resume_bit_for_bit(root):
    shutil.copytree(root / "killed", root / "resumed")
    done = launch(2, root, {"out": "resumed", "seed": 1}, {"out": "resumed"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("seed was 0 and is now 1") == 2
    assert done.stderr.count("Resuming resumed/topk after step 7 of 20") == 1
    assert_same_runs(root / "two", root / "resumed", 0)


def test_three_ranks_train_and_resume_the_run_of_two(root):
    shutil.copytree(root / "killed", root / "on-three")
    # Only the ranks that need this part notice, and all must fall back together.
    (root / "on-three/topk/checkpoints/step-00000007/part-1.safetensors").unlink()
    done = launch(3, root, {"out": "three", "memory": "distributed"}, {"out": "on-three"})
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert done.stderr.count("Falling back") == 1
    assert_same_runs(root / "one", root / "three", 1e-4)
    assert_same_runs(root / "one", root / "on-three", 1e-4)


def test_the_parts_of_two_ranks_load_as_one_sae(root):
    with pytest.raises(KeyboardInterrupt):
        job.train(root / "store", root / "stopped", checkpoint_every=7, log_to=interrupt_at(8))
    step = "batchtopk/checkpoints/step-00000007"
    saes = [hl.SparseAutoencoder.load(root / run / step) for run in ("stopped", "killed")]
    planted.assert_same(*saes, 1e-4)


def test_one_process_resumes_the_run_of_two(root):
    shutil.copytree(root / "killed", root / "on-one")
    job.train(root / "store", root / "on-one")
    assert_same_runs(root / "one", root / "on-one", 1e-4)

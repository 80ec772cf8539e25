import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

import hookline as hl
from hookline.errors import DamagedFileError, HooklineWarning, InputError, StateError, WriteError
from hookline.training import checkpoints, run
from tests.stores import flip_a_bit, reseal
from tests.training import planted
from tests.training.planted import interrupt_at

SAMPLE = Path(__file__).parent.parent / "samples" / "training-v1"
LAST = "checkpoints/step-00000006"


def train(store, out, **options):
    settings = {"rows": 1280, "batch_size": 64, "checkpoint_every": 2, **options}
    return hl.train_sae(store, "x", settings.pop("config", planted.config()), out=out, **settings)


def steps_logged(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step"] for line in lines]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return planted.store(tmp_path_factory.mktemp("rows") / "store", x=planted.rows(674))


@pytest.fixture(scope="module")
def unbroken(store):
    return train(store, None, checkpoint_every=None)


@pytest.fixture
def stopped(store, tmp_path):
    """A run that was interrupted at step 7, with checkpoints from steps 4 and 6."""
    with pytest.raises(KeyboardInterrupt):
        train(store, tmp_path / "sae", log_to=interrupt_at(7))
    return tmp_path / "sae"


def test_a_run_resumes_bit_for_bit_and_is_then_skipped(store, stopped, unbroken):
    assert len(list(stopped.glob("checkpoints/*"))) == 2
    with (stopped / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "ro')
    seen = []
    for _ in range(2):
        planted.assert_same(train(store, stopped, log_to=seen.append), unbroken)
    assert [line["step"] for line in seen] == list(range(7, 21))
    assert steps_logged(stopped) == list(range(1, 21))
    assert not (stopped / "checkpoints").exists()


def test_a_finished_run_whose_autoencoder_was_replaced_or_lost_says_so(store, tmp_path):
    train(store, tmp_path, rows=64)
    hl.SparseAutoencoder(planted.config()).save(tmp_path, overwrite=True)
    with pytest.raises(DamagedFileError, match="not the one trained there"):
        train(store, tmp_path, rows=64)
    (tmp_path / "sae.json").unlink()
    with pytest.raises(DamagedFileError, match=r"is gone.*delete"):
        train(store, tmp_path, rows=64)


def test_checkpoints_go_by_time_unless_told_otherwise(store, tmp_path, monkeypatch):
    monkeypatch.setattr("hookline.training.run._SECONDS_BETWEEN_CHECKPOINTS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(store, tmp_path, rows=2560, checkpoint_every=None, log_to=interrupt_at(21))
    assert (tmp_path / "checkpoints/step-00000020").exists()


@pytest.mark.parametrize("name", ["checkpoint.json", "part-0.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [Path.unlink, flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-9])],
    ids=["missing", "altered", "cut short"],
)
def test_a_damaged_last_checkpoint_falls_back_and_says_so(store, stopped, unbroken, name, damage):
    damage(stopped / LAST / name)
    with pytest.warns(HooklineWarning, match=f"{LAST}/{name}.*Falling back.*step 4"):
        planted.assert_same(train(store, stopped), unbroken)


def test_with_no_sound_checkpoint_nothing_restarts_unasked(store, stopped, unbroken):
    for part in stopped.glob("checkpoints/*/part-0.safetensors"):
        flip_a_bit(part)
    with pytest.raises(DamagedFileError, match=r"No checkpoint is sound.*delete"):
        train(store, stopped)
    shutil.rmtree(stopped / "checkpoints")
    planted.assert_same(train(store, stopped), unbroken)


def test_another_runs_checkpoint_is_not_taken(store, stopped, unbroken, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(store, tmp_path / "other", learning_rate=0.001, log_to=interrupt_at(7))
    shutil.copytree(tmp_path / "other" / LAST, stopped / LAST, dirs_exist_ok=True)
    with pytest.warns(HooklineWarning, match="belongs to another run"):
        planted.assert_same(train(store, stopped), unbroken)


@pytest.mark.parametrize("name", ["training.json", f"{LAST}/checkpoint.json"])
def test_a_future_version_asks_for_an_upgrade(store, stopped, name):
    (stopped / name).write_text(
        json.dumps(json.loads((stopped / name).read_text()) | {"version": 3})
    )
    with pytest.raises(InputError, match=r"version 3.*Upgrade"):
        train(store, stopped)


def test_a_full_disk_names_the_file_and_loses_nothing(store, stopped, unbroken, monkeypatch):
    def fill(path, tensors):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_tensors", fill)
        with pytest.raises(WriteError, match=r"part-0\.safetensors.*Free some disk space"):
            train(store, stopped)
    planted.assert_same(train(store, stopped), unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"rows": 640}, "rows was 1280 and is now 640"),
        ({"batch_size": 32}, "batch_size was 64 and is now 32"),
        ({"learning_rate": 0.5}, "learning_rate was"),
        ({"tuning": hl.Tuning(whiten=False)}, "tuning.whiten was True and is now False"),
        ({"tuning": hl.Tuning(order="blocked")}, "order was 'exact' and is now 'blocked'"),
        ({"subset": range(600)}, "subset_checksum was None"),
        ({"config": planted.config(k=4)}, "k was 3 and is now 4"),
    ],
)
def test_changed_settings_are_refused_by_name(store, stopped, change, message):
    with pytest.raises(InputError, match=message):
        train(store, stopped, **change)


def test_other_rows_are_refused(stopped, tmp_path):
    other = planted.store(tmp_path / "other", x=planted.rows(400, seed=1))
    with pytest.raises(InputError, match="store_fingerprint was"):
        train(other, stopped)


def test_a_second_trainer_is_refused(store, tmp_path, unbroken):
    refused = []

    def intrude(figures):
        with pytest.raises(StateError, match="Another writer"):
            train(store, tmp_path)
        refused.append(figures["step"])

    planted.assert_same(train(store, tmp_path, log_to=intrude), unbroken)
    assert refused == list(range(1, 21))


def test_a_folder_that_holds_something_else_is_left_alone(store, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(InputError, match=r"thesis.tex"):
        train(store, tmp_path)
    with pytest.raises(InputError, match=r"thesis.tex"):
        hl.train_saes(store, {"a": (None, None)}, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def train_sample(sample, out, **options):
    config = hl.SparseAutoencoderConfig(6, 8, architecture="batchtopk", k=2)
    options |= {"rows": 96, "batch_size": 8, "learning_rate": 0.01, "holdout": 0, "device": "cpu"}
    return hl.train_sae(sample / "store", "x", config, out=out, **options)


def test_a_version_1_checkpoint_still_resumes(tmp_path):
    """The sample was stopped after step 6 of 12. `finished` is where it went on to, that day."""
    shutil.copytree(SAMPLE / "run", tmp_path, dirs_exist_ok=True)
    with pytest.raises(KeyboardInterrupt):  # It then goes on from a checkpoint of this version.
        train_sample(SAMPLE, tmp_path, checkpoint_every=2, log_to=interrupt_at(9))
    seen = []
    for _ in range(2):
        sae = train_sample(SAMPLE, tmp_path, log_to=seen.append)
        planted.assert_same(sae, hl.SparseAutoencoder.load(SAMPLE / "finished"), 1e-4)
    assert [line["step"] for line in seen] == [9, 10, 11, 12]


@pytest.mark.parametrize(
    "change", [{"step": 999}, {"rows": 64}, {"loader": None}, {"loader": {}}], ids=str
)
def test_an_inconsistent_checkpoint_falls_back_even_with_a_valid_checksum(
    store, stopped, unbroken, change
):
    reseal(stopped / LAST / "checkpoint.json", lambda fields: fields["position"].update(change))
    with pytest.warns(HooklineWarning, match=r"checkpoint\.json is inconsistent.*step 4"):
        planted.assert_same(train(store, stopped), unbroken)


def test_a_checkpoint_under_another_steps_name_is_not_taken(store, stopped, unbroken):
    (stopped / LAST).rename(stopped / "checkpoints/step-00000008")
    with pytest.warns(HooklineWarning, match="another step"):
        planted.assert_same(train(store, stopped), unbroken)


def test_a_finished_runs_damaged_weights_get_a_remedy_that_works(store, tmp_path):
    train(store, tmp_path, rows=64)
    flip_a_bit(tmp_path / "weights.safetensors")
    with pytest.raises(DamagedFileError, match=rf"weights\.safetensors.*delete {tmp_path}"):
        train(store, tmp_path, rows=64)


def test_more_latents_than_memory_holds_are_refused_before_the_folder_is_made(store, tmp_path):
    with pytest.raises(InputError, match="fewer latents"):
        train(store, tmp_path / "sae", config=planted.config("topk", 10**11))
    assert not (tmp_path / "sae").exists()


def test_a_run_that_saved_no_weights_makes_way_for_other_settings(store, tmp_path, unbroken):
    with pytest.raises(KeyboardInterrupt):
        train(store, tmp_path, seed=5, checkpoint_every=None, log_to=interrupt_at(3))
    assert steps_logged(tmp_path) == [1, 2, 3]
    planted.assert_same(train(store, tmp_path), unbroken)
    assert steps_logged(tmp_path) == list(range(1, 21))


@pytest.mark.parametrize("architecture", ["topk", "jumprelu"])
@pytest.mark.parametrize("components", [None, 2])
def test_a_checkpoint_loads_as_the_sae_of_its_step(tmp_path, architecture, components):
    x, seen = planted.rows(128).view(-1, *[2] * bool(components), 32) + 5, []
    config = planted.config(architecture, 20, n_components=components)
    options = {"rows": 7 * len(x), "batch_size": len(x), "checkpoint_every": 3}
    with pytest.raises(KeyboardInterrupt):
        hl.train_sae(
            x, None, config, out=tmp_path / "run", log_to=[seen.append, interrupt_at(7)], **options
        )
    with pytest.raises(InputError, match=f"or load the checkpoint .*{LAST}"):
        hl.SparseAutoencoder.load(tmp_path / "run")
    sae = hl.SparseAutoencoder.load(shutil.move(tmp_path / "run" / LAST, tmp_path / "kept"))
    assert sae.config == config
    assert planted.fvu(sae, x) == pytest.approx(seen[6]["fvu"], rel=0.01)
    assert seen[6]["fvu"] < 0.95 * seen[0]["fvu"]


def test_a_version_1_checkpoint_loads_as_an_sae():
    sae, x = (
        hl.SparseAutoencoder.load(SAMPLE / "run" / LAST),
        hl.open_store(SAMPLE / "store")["x"][:],
    )
    finished = hl.SparseAutoencoder.load(SAMPLE / "finished")
    assert (sae.config, sae.provenance) == (finished.config, finished.provenance)
    assert (sae.directions * finished.directions).sum(1).min() > 0.99
    assert planted.fvu(sae, x) == pytest.approx(planted.fvu(finished, x), abs=0.1)


def test_a_finished_version_1_run_is_recognised(tmp_path):
    shutil.copytree(SAMPLE / "finished", tmp_path, dirs_exist_ok=True)
    shutil.copy(SAMPLE / "run/training.json", tmp_path)
    reseal(tmp_path / "training.json", lambda fields: fields.update(finished=True))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    planted.assert_same(
        train_sample(SAMPLE, tmp_path), hl.SparseAutoencoder.load(SAMPLE / "finished")
    )
    with pytest.raises(InputError, match="whiten was True"):
        train_sample(SAMPLE, tmp_path, tuning=hl.Tuning(whiten=False))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_resumed_run_draws_no_first_directions(store, stopped, unbroken, monkeypatch):
    monkeypatch.delattr(run, "start")
    planted.assert_same(train(store, stopped), unbroken)


def test_running_out_of_memory_names_the_options_and_keeps_the_checkpoint(store, stopped, unbroken):
    def exhaust(figures):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")

    with pytest.raises(hl.HooklineError, match="--batch-size"):
        train(store, stopped, log_to=exhaust)
    assert (stopped / LAST).exists()
    planted.assert_same(train(store, stopped), unbroken)


def test_a_resumed_run_keeps_its_back_end(store, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(store, tmp_path, kernels="torch", log_to=interrupt_at(7))
    expected = train(store, None, kernels="torch", checkpoint_every=None)
    planted.assert_same(train(store, tmp_path), expected)


def test_a_version_2_checkpoint_still_resumes_and_loads(tmp_path):
    """Made as the sample of version 1 was, from its store, with latents restarting."""
    sample, seen = SAMPLE.with_name("training-v2"), []
    shutil.copytree(sample / "run", tmp_path, dirs_exist_ok=True)
    finished = hl.SparseAutoencoder.load(sample / "finished")
    assert hl.SparseAutoencoder.load(tmp_path / LAST).config == finished.config
    for folder in (tmp_path, sample / "finished"):
        sae = train_sample(SAMPLE, folder, tuning=hl.Tuning(restart_every=4), log_to=seen.append)
        planted.assert_same(sae, finished, 1e-4)
    assert [line["step"] for line in seen] == list(range(7, 13))

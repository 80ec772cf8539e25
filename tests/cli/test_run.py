"""The whole job from the command line, on a tiny model."""

import json

import pytest

import hookline as hl
from tests import tiny
from tests.processes import torchrun
from tests.stores import flip_a_bit, reseal

FIGURES = ("fvu", "l0", "dead_fraction", "loss_recovered")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    data = tiny.corpus(folder, 100)
    model = tiny.gpt2(folder / "model")
    return "run", "--model", model, "--data", data, "--label-column", "label", "--rows", 20_000


def test_text_in_evaluated_sae_out_and_nothing_done_twice(job, tmp_path, cli):
    first = cli(*job, "--out", tmp_path, "--json")
    figures = json.loads(first.out)
    assert figures["held_out"]
    assert hl.open_store(figures["store"]).labels == ["animals", "weather"]
    assert 0 < figures["fvu"] < 0.6
    assert figures["l0"] == pytest.approx(
        hl.SparseAutoencoder.load(figures["sae"]).config.k, rel=0.1
    )
    alone = json.loads(cli("eval", figures["sae"], figures["store"], "--json").out)
    assert [alone[name] for name in FIGURES] == pytest.approx([figures[name] for name in FIGURES])

    def written():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    before = written()
    assert tmp_path / "report.html" in before
    again = cli(*job, "--out", tmp_path)
    assert written() == before
    assert f"{figures['fvu']:.3f}" in again.out
    highlight = figures["highlights"][0]
    assert f"Latent {highlight['latent']}," in again.out
    assert f"[{highlight['contexts'][0][1]}]" in again.out


def test_damage_to_a_finished_run_is_mended_or_named(job, tmp_path, cli):
    cli(*job, "--out", tmp_path)
    page, store = tmp_path / "report.html", tmp_path / "store"
    whole = page.read_bytes()
    page.write_bytes(whole[:1000])
    assert cli(*job, "--out", tmp_path).code == 0
    assert page.read_bytes() == whole

    flip_a_bit(tokens := next(store.glob("sequences/*")))
    code, _, err = cli("eval", tmp_path / "sae", store)
    assert (code, str(tokens) in err) == (1, True)

    manifest = (store / "manifest.json").read_text()
    for change in (
        lambda fields: fields["columns"][3].update(dtype="float32"),
        lambda fields: fields["provenance"]["options"].update(context="x"),
        lambda fields: fields["shards"][-1].update(stop=10**30),
    ):
        (store / "manifest.json").write_text(manifest)
        reseal(store / "manifest.json", change)
        assert "manifest.json is inconsistent" in cli("eval", tmp_path / "sae", store).err


def test_two_ranks_run_the_same_job_and_print_once(job, tmp_path, cli):
    arguments = (*job, "--rows", 2000, "--json", "--out")
    alone = json.loads(cli(*arguments, tmp_path / "one").out)
    done = torchrun(2, "-m", "hookline", *arguments, tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["fvu"] == pytest.approx(alone["fvu"], rel=0.01)
    assert done.stderr.count("disk space") == 1


def test_images_have_no_loss_to_recover(tmp_path, cli):
    model, images = tiny.dinov2(tmp_path / "model"), tiny.images(tmp_path / "images")
    out = cli("run", "--model", model, "--data", images, "--out", tmp_path / "run", "--json").out
    assert json.loads(out)["loss_recovered"] is None
    assert (tmp_path / "run/report.html").exists()


def test_someone_elses_folder_is_left_alone(job, tmp_path, cli):
    (tmp_path / "report.html").write_text("mine")
    code, _, err = cli(*job, "--out", tmp_path)
    assert (code, [path.name for path in tmp_path.iterdir()]) == (1, ["report.html"])
    assert "Choose a new or empty folder" in err

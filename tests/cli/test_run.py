"""The whole job from the command line, on a tiny model."""

import json

import pytest
import torch

import hookline as hl
from tests import tiny
from tests.processes import torchrun
from tests.stores import flip_a_bit, reseal

FIGURES = ("fvu", "l0", "dead_fraction", "loss_recovered", "kl", "fvu_typical")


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

    def as_first_released(fields):
        fields["evaluation"] = dict(list(fields["evaluation"].items())[:10])

    reseal(tmp_path / "findings.json", as_first_released)
    before = written()
    older = cli(*job, "--out", tmp_path)
    assert (written(), "Loss recovered" in older.out, "KL" in older.out) == (before, True, False)


def test_a_loaded_model_whose_sinks_are_named_and_then_dropped(tmp_path):
    model, data = hl.load_model(tiny.gpt2(tmp_path / "model")), tiny.corpus(tmp_path, 40)
    sink = model.tokenizer.encode("c")[0]
    model.module.transformer.wte.weight.data[sink] *= 1000
    options = {"rows": 4000, "architecture": "batchtopk", "kernels": "torch"}
    for _ in ("measured", "remembered"):
        with pytest.warns(hl.HooklineWarning, match="--max-norm") as caught:
            first = hl.run(tmp_path / "all", model, data, **options)
        assert sum("decide the FVU" in str(one.message) for one in caught) == 1
    assert hl.SparseAutoencoder.load(first.sae).config.architecture == "batchtopk"
    limit = first.evaluation.outlier_norm
    second = hl.run(tmp_path / "typical", model, data, max_norm=limit, **options)
    assert second.evaluation.outlier_rows == 0
    assert sink not in hl.open_store(second.store)["token"][:]


@pytest.mark.parametrize(
    "options",
    [
        ("--architecture", "top"),
        ("--kernels", "fast"),
        ("--model-dtype", "int8"),
        ("--latents", 4, "--k", 5),
    ],
)
def test_bad_settings_are_refused_before_collecting(job, tmp_path, cli, options):
    code, _, err = cli(*job, *options, "--out", tmp_path / "run")
    assert (code, str(options[-1]) in err, (tmp_path / "run").exists()) == (1, True, False)


@pytest.mark.gpu
@pytest.mark.parametrize("model_dtype", ["fp32", "bf16"])
def test_the_whole_job_on_a_gpu_agrees_with_an_evaluation_on_the_cpu(tmp_path, model_dtype):
    model, data = tiny.gpt2(tmp_path / "model"), tiny.corpus(tmp_path, 100)
    loaded = hl.load_model(model, device="cuda", dtype=model_dtype)
    result = hl.run(tmp_path / "run", loaded, data, rows=20_000)
    assert 0 < result.evaluation.fvu < 0.6
    assert result.highlights
    on_cpu = hl.evaluate(result.sae, result.store, device="cpu")
    tolerance = 0.05 if loaded.module.dtype == torch.bfloat16 else 0.002
    for name in ("fvu", "fvu_typical", "l0", "kl", "loss_spliced", "loss_mean_ablated"):
        assert getattr(result.evaluation, name) == pytest.approx(getattr(on_cpu, name), tolerance)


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

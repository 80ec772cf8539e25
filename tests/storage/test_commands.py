"""Every command and every format, in a bucket as on a disk."""

import json

import numpy as np
import pytest
import torch

import hookline as hl
from hookline._files import as_path
from hookline._replacing import files_under
from hookline.errors import InputError
from tests import made_coders, tiny
from tests.buckets import KEY, SECRET
from tests.stores import write
from tests.training import planted


def contents(folder):
    """Without the white space that ends a record in a bucket, and the lock that a disk keeps."""
    folder = as_path(folder)
    files = (file for file in files_under(folder) if file.name != ".hookline-lock")
    return {str(file.relative_to(folder)): file.read_bytes().rstrip(b" \t") for file in files}


@pytest.fixture(autouse=True)
def _nothing_lands_on_the_disk(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(here := tmp_path_factory.mktemp("working"))
    yield
    assert not list(here.iterdir())


def test_a_run_in_a_bucket_is_the_run_on_a_disk_and_serves_every_command(bucket, tmp_path, cli):
    model, data = tiny.gpt2(tmp_path / "model", layers=2), tiny.corpus(tmp_path, 60)
    job = "run", "--model", model, "--data", data, "--label-column", "label", "--rows", 2000
    shown = []

    def succeeds(*arguments):
        code, out, err = cli(*arguments)
        assert code == 0, err
        shown.append((out + err).encode())
        return out

    here, there = (
        json.loads(succeeds(*job, "--out", f"{root}/run", "--json")) for root in (tmp_path, bucket)
    )
    store, sae = there["store"], there["sae"]
    assert (store, there["fvu"]) == (f"{bucket}/run/store", here["fvu"])
    assert contents(store) == contents(here["store"])
    assert contents(sae).keys() == contents(here["sae"]).keys()
    planted.assert_same(hl.load_coder(sae), hl.load_coder(here["sae"]))
    assert "already written" in cli(*job, "--out", f"{bucket}/run").err

    assert f"{len(hl.open_store(here['store'])):,}" in succeeds("info", store)
    succeeds("verify", store)
    assert json.loads(succeeds("eval", sae, store, "--json"))["fvu"] == pytest.approx(here["fvu"])
    succeeds("report", sae, store, "--out", f"{bucket}/report.html")
    succeeds("inspect", sae, "--prompt", "cat", "--store", store, "--out", f"{bucket}/cat.html")
    succeeds("steer", sae, "--prompt", "cat", "--ablate", 0, "--tokens", 1)
    succeeds("probe", store, "--out", f"{bucket}/probes")
    succeeds("convert", store, "--dtype", "int8", "--out", f"{bucket}/int8")
    succeeds("convert", sae, "--format", "saelens", "--out", f"{bucket}/saelens")
    succeeds(
        "train", f"{bucket}/int8", "--k", 2, "--k", 3, "--rows", 500, "--out", f"{bucket}/sweep"
    )
    written = contents(bucket)
    assert {"report.html", "cat.html", "saelens/cfg.json", "int8/manifest.json"} < written.keys()
    probe = next(name for name in written if name.endswith("probe.json"))
    assert hl.Probe.load(as_path(f"{bucket}/{probe}").parent).labels == ["animals", "weather"]
    for content in (*written.values(), *shown):
        assert KEY.encode() not in content
        assert SECRET.encode() not in content

    succeeds(*job, "--transcoders", "--overwrite", "--out", f"{bucket}/run")
    assert not as_path(sae).exists()
    succeeds("trace", f"{bucket}/run/transcoders", "--prompt", "cat", "--out", f"{bucket}/g.json")
    assert json.loads(as_path(f"{bucket}/g.json").read_bytes())["nodes"]


@pytest.mark.parametrize("format", ["hookline", "saelens", "sparsify", "circuit-tracer"])
def test_a_set_has_the_same_files_and_is_replaced_only_if_asked(bucket, tmp_path, format):
    sites = [f"model.layers.{n}.mlp{end}" for n in range(2) for end in (":input", "")]
    rule = {"architecture": "jumprelu", "k": None} if format == "circuit-tracer" else {}
    layers = [made_coders.transcoder(8, 8, sites[n], [sites[n + 1]], **rule) for n in (0, 2)]
    first, second = hl.Transcoders(layers), hl.Transcoders(layers[:1])
    for layer in layers if rule else ():
        layer.threshold.abs_()
    for root in (tmp_path, bucket):
        first.save(root, format=format)
    assert contents(bucket) == contents(tmp_path)
    planted.assert_same(hl.load_coder(bucket), hl.load_coder(tmp_path))
    with pytest.raises(InputError, match="overwrite"):
        second.save(bucket, format=format)
    for root in (tmp_path, bucket):
        second.save(root, format=format, overwrite=True)
    assert contents(bucket) == contents(tmp_path)


def test_arrays_single_files_labels_and_crosscoders(bucket, tmp_path, cli):
    np.save(tmp_path / "x.npy", planted.rows(200).numpy())
    as_path(f"{bucket}/x.npy").upload(tmp_path / "x.npy")
    code, _, err = cli("train", f"{bucket}/x.npy", "--rows", 400, "--out", f"{bucket}/sae")
    assert code == 0, err
    sae = hl.load_coder(f"{bucket}/sae")
    sae.labels[3] = "juries"
    sae.save(f"{bucket}/sae")
    assert hl.load_coder(f"{bucket}/sae").labels == {3: "juries"}

    x = torch.randn(100, 8)
    write(f"{bucket}/store", {"a": x, "b": -x})
    sites = [(f"{bucket}/store", name) for name in "ab"]
    cross = hl.train_crosscoder(sites, latents=16, k=2, rows=200, out=f"{bucket}/cross")
    planted.assert_same(cross, hl.load_coder(f"{bucket}/cross"))

"""`hookline convert`, on SAEs and on stores."""

import json

import pytest
import torch

import hookline as hl
from tests.coders.test_formats import assert_same, make


def test_an_sae_survives_every_format(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sae = make()
    sae.save("start")
    done = cli("convert", "start", "--out", "lens", "--format", "saelens")
    assert "topk SAE (6 inputs, 12 latents, float32)" in done.out
    assert cli("convert", "lens", "--out", "coder", "--format", "sparsify").code == 0
    result = json.loads(cli("convert", "coder", "--out", "end", "--json").out)
    assert (result["format"], result["site"]) == ("hookline", "h.2")
    assert_same(hl.SparseAutoencoder.load("end"), sae)

    assert "--overwrite" in cli("convert", "start", "--out", "end", "--dtype", "bf16").err
    assert cli("convert", "start", "--out", "end", "--dtype", "bf16", "--overwrite").code == 0
    assert_same(hl.SparseAutoencoder.load("end"), sae.bfloat16())
    assert "cannot be int8" in cli("convert", "start", "--out", "new", "--dtype", "int8").err
    assert "Did you mean start?" in cli("convert", "strat", "--out", "new").err
    assert not (tmp_path / "new").exists()


def test_a_store_reports_the_error_that_its_new_dtype_adds(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = torch.randn(300, 32) + 5
    with hl.StoreWriter("store") as writer:
        writer.append({"x": rows})
    result = json.loads(cli("convert", "store", "--out", "small", "--dtype", "int8", "--json").out)
    error = (hl.open_store("small")["x"][:] - rows).square().sum()
    fvu = float(error / (rows - rows.mean(0)).square().sum())
    assert result["sites"] == {"x": {"dtype": "int8", "added_fvu": pytest.approx(fvu, rel=1e-2)}}
    assert result["bytes"] < result["source_bytes"] / 3
    assert "bfloat16" in cli("convert", "store", "--out", "half", "--dtype", "bf16").out
    assert "is for SAEs" in cli("convert", "store", "--out", "new", "--format", "saelens").err


def test_a_pt_folder_becomes_a_store(cli, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 4)), torch.randn(5, 3)
    source = hl.collect(model, ["0"], [(x, torch.arange(5))], str(tmp_path), "old", format="pt")
    assert "Wrote 5 rows" in cli("convert", source, "--out", tmp_path / "new").out
    torch.testing.assert_close(hl.open_store(tmp_path / "new")["0"][:], model(x))

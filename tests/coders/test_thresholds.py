"""From TopK to JumpReLU, in Python and with `hookline convert`."""

import json

import pytest
import torch

import hookline as hl
from hookline.coders import thresholds
from hookline.errors import InputError
from tests.coders.test_formats import make
from tests.coders.test_formats_kinds import assert_alike, crosscoder, transcoder, transcoders


def store_for(coders, path):
    with hl.StoreWriter(path) as writer:
        writer.append({site: torch.randn(400, 6) for site in coders.sites})
    return hl.open_store(path)


@pytest.mark.parametrize("build", [make, transcoder, lambda: transcoder(k=10)])
def test_as_many_latents_fire_and_they_are_the_largest(monkeypatch, build):
    monkeypatch.setattr(thresholds, "_NUMBERS_AT_ONCE", 100)
    coder, x = build(), torch.randn(300, 6)
    jump = hl.to_jumprelu(coder, x)
    before, after = coder.encode(x), jump.encode(x)
    assert (coder.config.architecture, jump.config.architecture) == ("topk", "jumprelu")
    assert after.count_nonzero() == before.count_nonzero()
    both = (before > 0) & (after > 0)
    assert both.sum() > 0.7 * before.count_nonzero()
    torch.testing.assert_close(after[both], before[both])
    assert jump.tied_bias.data_ptr() != coder.tied_bias.data_ptr()


def test_thresholds_come_from_the_rows_that_training_held_out(tmp_path):
    coders = transcoders(cross_layer=True)
    store = store_for(coders, tmp_path)
    trained = {"store_fingerprint": store.fingerprint, "holdout": 0.25}
    for layer in coders:
        layer.provenance = layer.provenance.model_copy(update=trained)
    rows = store.split(0.25, seed=3)[1]
    for before, after in zip(coders, hl.to_jumprelu(coders, store), strict=True):
        x = store[before.reads[0]][rows.take(torch.arange(len(rows)))]
        assert after.encode(x).count_nonzero() == before.encode(x).count_nonzero()


def test_what_needs_no_thresholds_or_cannot_get_them():
    with pytest.raises(InputError, match="this SAE is batchtopk"):
        hl.to_jumprelu(make("batchtopk"), torch.randn(9, 6))
    with pytest.raises(InputError, match="NaN"):
        hl.to_jumprelu(make(), torch.full((9, 6), torch.nan))


def test_convert_prints_what_the_thresholds_cost(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    coders = transcoders()
    store = store_for(coders, "store")
    coders.save("set")
    command = ["convert", "set", "--out", "tracer", "--format", "circuit-tracer"]
    assert "--store" in cli(*command).err
    result = json.loads(cli(*command, "--store", "store", "--json").out)
    after = hl.evaluate(hl.load_coder("tracer"), store)
    assert (result["kind"], result["layers"], result["latents"]) == ("transcoders", 3, 36)
    assert result["before"]["fvu"] == pytest.approx(hl.evaluate(coders, store).fvu)
    assert result["after"]["fvu"] == pytest.approx(after.fvu)
    assert result["after"]["l0"] == pytest.approx(result["before"]["l0"])
    printed = cli(*command, "--store", "store").out
    assert "set of 3 jumprelu transcoders" in printed
    assert f"{after.fvu:.4g}" in printed
    assert "--store is for" in cli("convert", "store", "--out", "new", "--store", "store").err


@pytest.mark.parametrize("build", [transcoder, crosscoder, transcoders])
def test_convert_takes_any_coder(cli, tmp_path, build):
    coder = build()
    coder.save(tmp_path / "a")
    assert cli("convert", tmp_path / "a", "--out", tmp_path / "b", "--dtype", "bf16").code == 0
    assert_alike(hl.load_coder(tmp_path / "b"), coder.bfloat16())

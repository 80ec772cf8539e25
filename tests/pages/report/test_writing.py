import json
import shutil

import pytest
import torch

import hookline as hl
from hookline.analysis import Evaluation
from hookline.collection import collect_from
from hookline.errors import HooklineWarning, InputError, WriteError
from hookline.store import Column
from tests import tiny
from tests.pages.report.conftest import random_sae

MEASURED = Evaluation(fvu=0.125, l0=4, dead_fraction=0.5, rows=777, held_out=True)


def test_the_command(cli, text_run, tmp_path):
    page = tmp_path / "new" / "page.html"
    arguments = ("report", text_run.sae, text_run.store.path, "--out", page)
    code, out, _ = cli(*arguments)
    assert code == 0
    assert out.count("Latent ") == 5
    assert "96 latents" in out
    assert "Error in training" in page.read_text()
    assert str(text_run.model.parent) not in page.read_text()

    report = json.loads(cli(*arguments, "--latents", "7, 20-29,25", "--json").out)
    assert (report["latents"], report["size"], report["notes"]) == (11, page.stat().st_size, [])
    corpus = [record["text"] for record in tiny.records(30)]
    assert report["highlights"]
    for highlight in report["highlights"]:
        assert highlight["latent"] in [7, *range(20, 30)]
        assert all(any("".join(one) in text for text in corpus) for one in highlight["contexts"])
    for latents, message in [("3-1", "'3-1'"), ("x", "'x'"), ("0-99999999999", "no latent 96")]:
        code, _, error = cli(*arguments, "--latents", latents)
        assert (code, message in error) == (1, True)


def test_only_a_report_is_ever_replaced(plain_run, tmp_path):
    _, store, sae = plain_run
    page = tmp_path / "page.html"
    first = hl.write_report(sae, store, page)
    assert hl.write_report(sae, store, page, latents=[1]).size < first.size
    for content in ("<!doctype html><p>Hookline report</p>", ""):
        page.write_text(content)
        with pytest.raises(InputError, match="not a Hookline report"):
            hl.write_report(sae, store, page)
        assert page.read_text() == content
    with pytest.raises(InputError, match="is a folder"):
        hl.write_report(sae, store, tmp_path)
    with pytest.raises(WriteError, match="Cannot write"):
        hl.write_report(sae, store, page / "inside.html")
    with pytest.raises(InputError, match="16,385 were chosen"):
        hl.write_report(random_sae(store, 16_385), store, tmp_path / "x", latents=range(16_385))
    assert {path.name for path in tmp_path.iterdir()} == {"page.html", "store"}


def test_given_figures_leave_one_pass_over_the_store(plain_run, tmp_path, monkeypatch):
    decode, decoded = Column.decode, []
    monkeypatch.setattr(Column, "decode", lambda s, raw: decoded.append(len(raw)) or decode(s, raw))
    report = hl.write_report(plain_run.sae, plain_run.store, tmp_path / "a", evaluation=MEASURED)
    assert sum(decoded) == len(plain_run.store)
    assert "unexplained, on 777 held-out rows" in report.path.read_text()


@pytest.mark.parametrize("metrics", ['{"rows": 1, "fvu": 0.5}\n{"rows": 2, "f', "[1]\n3", None])
def test_unreadable_metrics_are_noted(plain_run, tmp_path, metrics):
    path = tmp_path / "metrics.jsonl"
    if metrics:
        path.write_text(metrics)
    with pytest.warns(HooklineWarning, match="curves are missing") as caught:
        report = hl.write_report(plain_run.sae, plain_run.store, tmp_path / "a", metrics=path)
    assert report.notes == [str(warning.message) for warning in caught]
    assert "curves are missing" in report.path.read_text()


def test_what_the_model_cannot_give_is_noted(tmp_path):
    model, data = tiny.gpt2(tmp_path / "model"), tiny.corpus(tmp_path, 4)
    path = collect_from(model, data, out=tmp_path / "store", sites="transformer.h.0.mlp.act")
    store = hl.open_store(path)
    with pytest.warns(HooklineWarning, match="not as wide"):
        hl.write_report(random_sae(store), store, tmp_path / "a", evaluation=MEASURED)
    (model / "model.safetensors").unlink()
    with pytest.warns(HooklineWarning, match="loss and the tokens that latents promote"):
        report = hl.write_report(random_sae(store), store, tmp_path / "a")
    assert "<" not in report.highlights[0].contexts[0][1]
    shutil.rmtree(model)
    with pytest.warns(HooklineWarning, match="was not found"):
        report = hl.write_report(random_sae(store), store, tmp_path / "a")
    assert len(report.notes) == 2
    assert "<" in report.highlights[0].contexts[0][1]


def test_the_smallest_cases(hostile_run, tmp_path):
    silent = random_sae(hostile_run.store)
    silent.encoder.bias.fill_(-1e4)
    assert hl.write_report(silent, hostile_run.store, tmp_path / "a").highlights == []

    with hl.StoreWriter(tmp_path / "store") as writer:
        writer.append({"one": torch.ones(1, 3), "two": torch.ones(1, 2, 3)})
    for site, components in (("one", None), ("two", 2)):
        sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(3, 1, components))
        with pytest.warns(HooklineWarning, match="figures are missing"):
            report = hl.write_report(sae, tmp_path / "store", tmp_path / "b", site)
        assert report.latents == (components or 1)

"""The pages of transcoders, sets and crosscoders, against their dense latents and their weights."""

import json

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import hookline as hl
from hookline.coders import Provenance
from hookline.coders.config import Source
from hookline.errors import HooklineWarning, InputError
from hookline.models import language
from hookline.pages.report import writing
from tests import tiny
from tests.analysis.test_diffing import planted
from tests.pages.report.test_page import attributes
from tests.pages.report.test_writing import MEASURED
from tests.stores import write

SIZES = (10, 14, 12)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two models, each with a store of its MLPs' sites on the same text."""
    folder = tmp_path_factory.mktemp("kinds")
    data, found = tiny.corpus(folder, 8), []
    for seed, name in enumerate(["base", "<i>tuned"]):
        model = hl.load_model(tiny.gpt2(folder / name, layers=3, seed=seed))
        store = hl.collect_from(model, data, sites=model.mlp_sites(), out=folder / f"store{seed}")
        found.append((model, hl.open_store(store)))
    return found


def random_set(cross_layer):
    layers = []
    for layer, size in enumerate(SIZES):
        writes = [f"transformer.h.{at}.mlp" for at in range(layer, 3 if cross_layer else layer + 1)]
        config = hl.TranscoderConfig(
            tiny.WIDTH,
            size,
            n_output_features=tiny.WIDTH,
            later_widths=(tiny.WIDTH,) * (len(writes) - 1),
            architecture="topk",
            k=3,
        )
        layers.append(hl.Transcoder(config).eval().requires_grad_(False))
        layers[-1].encoder.weight.normal_()  # It starts as a copy of the decoder.
        layers[-1].provenance = Provenance(site=f"{writes[0]}:input", writes=writes)
    return hl.Transcoders(layers)


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def numbers(page, selector):
    return [float(text.replace("\N{MINUS SIGN}", "-")) for text in texts(page, selector)]


def check_latent(page, values, model, direction):
    rows = [int(row) for row in attributes(page, ".top .example", "data-row")]
    assert values[rows].tolist() == pytest.approx(values.topk(10).values.tolist(), rel=1e-4)
    logits = language.unembedding(model) @ direction
    promoted = (logits - logits.mean()).topk(8)
    assert numbers(page, ".promotes .number") == pytest.approx(promoted.values.tolist(), abs=0.006)
    shown = map(json.loads, attributes(page, ".promotes .chip", "title"))
    for text, id in zip(shown, promoted.indices.tolist(), strict=True):
        assert text in (model.tokenizer.decode([id]), f"<{id}>")


@pytest.mark.parametrize("cross_layer", [False, True])
def test_a_set_has_one_page_over_all_layers(visit, runs, tmp_path, cross_layer):
    (model, store), coders = runs[0], random_set(cross_layer)
    evaluation = hl.evaluate(coders, store, model=model, loss_tokens=100)
    report = hl.write_report(coders, store, tmp_path / "a.html", evaluation=evaluation, model=model)
    assert (report.latents, report.notes) == (sum(SIZES), [])
    assert len({highlight.latent[0] for highlight in report.highlights}) > 1

    layer = coders[1]
    values = layer.encode(store[layer.reads[0]][:])
    latent = int((values > 0).sum(0).argmax())
    page = visit(report.path, f"#latent=1/{latent}")
    expect(page.locator("h2")).to_have_text(f"Latent 1/{latent}")
    written = layer.directions[latent].view(-1, tiny.WIDTH)
    check_latent(page, values[:, latent], model, written.sum(0))
    assert texts(page, ".writes .chip") == ["Layer 1", "Layer 2"] * cross_layer
    norms = written.norm(dim=1).tolist() * cross_layer
    assert numbers(page, ".writes .number") == pytest.approx(norms, rel=0.01)
    cosines = torch.cosine_similarity(layer.directions, layer.directions[latent][None])
    assert texts(page, ".nearest .id") == [f"1/{n}" for n in cosines.topk(7).indices[1:].tolist()]

    expect(page.locator("#figures")).to_contain_text(f"kept{evaluation.top_token_kept:.1%}")
    for number, (site, part) in enumerate(evaluation.parts.items()):
        cells = texts(page, f"#parts tbody tr:nth-child({number + 1}) td")
        assert cells[:3] == [str(number), site, f"{part.fvu:.3f}"]

    page.fill("#search", "11")
    assert texts(page, "#rows .id") == ["1/11", "2/11"]
    page.select_option("#choice", label="Layer 2 (12)")
    assert texts(page, "#rows .id") == ["2/11"]
    page.fill("#search", "")
    assert texts(page, "#rows .id") == [f"2/{n}" for n in range(12)]
    page.locator("#rows .row").first.click()
    expect(page.locator("h2")).to_have_text("Latent 2/0")
    for name in ("0/10", "3/0", "4"):
        visit(report.path, f"#latent={name}")
        expect(page.locator("#detail")).to_contain_text(
            f"no latent {name}: they go from 0/0 to 2/11"
        )


def test_choosing_a_sets_latents(cli, visit, runs, tmp_path, monkeypatch):
    (model, store), coders, path = runs[0], random_set(False), tmp_path / "a.html"
    coders.save(tmp_path / "set")
    for layer in range(3):
        (tmp_path / f"set/layer_{layer}/metrics.jsonl").write_text('{"rows": 1, "fvu": 0.5}')
    command = ("report", tmp_path / "set", store.path, "--out", path, "--latents")
    code, out, _ = cli(*command, "12-13,2/0-1")
    assert (code, "Latent 1/13," in out) == (0, True)
    page = visit(path, "#latent=0/3")
    assert texts(page, "#rows .id") == ["1/12", "1/13", "2/0", "2/1"]
    expect(page.locator("#detail")).to_contain_text("--latents 0/3")
    assert page.get_by_label("Error in training, by layer").locator("circle").count() == 3
    for latents, message in [("14", "no latent 14"), ("0/10", "no latent 10"), ("3/0", "layer 3")]:
        assert message in cli(*command, latents)[2]

    monkeypatch.setattr(writing, "REPORT_SET_LATENTS", 20)
    with pytest.warns(HooklineWarning, match="first 6 of 14 in each layer.*--latents 6-11"):
        assert hl.write_report(coders, store, path, evaluation=MEASURED, model=model).latents == 18
    with pytest.raises(InputError, match="Leave site and writes out"):
        hl.write_report(coders, store, path, store.sites[0])
    with pytest.raises(InputError, match="Only a crosscoder reads several"):
        hl.write_report(coders, [store, store], path)


def test_one_transcoder_between_two_widths(visit, tmp_path):
    store = write(tmp_path / "store", {"x": torch.randn(100, 6), "y": torch.randn(100, 4)})
    coder = hl.Transcoder(hl.TranscoderConfig(6, 8, n_output_features=4, skip=True))
    page = visit(hl.write_report(coder, store, tmp_path / "a.html", "x", writes="y").path)
    fvu = hl.evaluate(coder, store, "x", writes="y").fvu
    expect(page.locator("#figures")).to_contain_text(f"{fvu:.3f}")
    expect(page.locator(".facts")).to_contain_text("transcoder with a skip")
    assert page.locator("#choice, #parts, .writes").count() == 0
    with pytest.warns(HooklineWarning, match="figures are missing"):
        hl.write_report(coder, store, tmp_path / "a.html", "x")
    with pytest.raises(InputError, match="Only a set of transcoders has layers"):
        hl.write_report(coder, store, tmp_path / "a.html", "x", latents=[(0, 1)])


def test_a_crosscoders_page_sorts_and_filters_by_the_comparison(visit, tmp_path):
    cross, first, second = planted()
    stores = [write(tmp_path / "a", first), write(tmp_path / "b", second)]
    page = visit(hl.write_report(cross, stores, tmp_path / "a.html").path, "#latent=3")
    expect(page.locator(".comparison")).to_contain_text(
        "Unclear1.00 relative norm0.00 reconstruction ratio1.00 error ratio"
    )
    assert numbers(page, "#rows .relative") == [0.5, 0, 1, 1, 0, 1, 0.85, 1]
    assert texts(page, "#parts td:first-child") == ["a", "b"]

    for column, figure in [("Norm", "relative"), ("Recon.", "reconstruction"), ("Error", "error")]:
        for falling in (True, False):
            page.locator("#columns button", has_text=column).click()
            shown = texts(page, f"#rows .{figure}")
            assert figure == "relative" or shown.pop() == "\N{EN DASH}"
            assert shown == sorted(shown, key=float, reverse=falling)
    page.locator("#columns button", has_text="Latent").click()
    for label, latents in [("Only b (1)", [2]), ("Dead (1)", [7]), ("All kinds", range(8))]:
        page.select_option("#choice", label=label)
        assert numbers(page, "#rows .id") == list(latents)
    for bound, value, latents in [
        ("Relative norm from", "0.9", [2, 3, 5, 7]),
        ("Error ratio to", "0.2", [2, 5]),
        ("Reconstruction ratio from", "0.5", [5]),
    ]:
        page.get_by_label(bound).fill(value)
        assert numbers(page, "#rows .id") == latents
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380

    found = hl.compare_models(cross, stores, rows=123)
    page = visit(hl.write_report(cross, stores, tmp_path / "b.html", comparison=found).path)
    expect(page.locator(".comparison")).to_contain_text("on 123 rows")
    with pytest.raises(InputError, match="not of this coder"):
        hl.write_report(hl.Crosscoder(cross.config), stores, tmp_path / "b.html", comparison=found)
    with pytest.raises(InputError, match="not of tensors"):
        hl.write_report(cross, [stores[0], second], tmp_path / "b.html")


def crosscoder_of(*sources):
    widths = (tiny.WIDTH,) * len(sources)
    config = hl.CrosscoderConfig(sum(widths), 12, widths=widths, architecture="topk", k=4)
    cross = hl.Crosscoder(config).eval().requires_grad_(False)
    cross.provenance = Provenance(sources=sources)
    return cross


def test_each_latent_promotes_through_the_model_that_it_leans_to(cli, visit, runs, tmp_path):
    site, path = "transformer.h.1.mlp:input", tmp_path / "a.html"
    cross = crosscoder_of(Source(site=site), Source(site=site, store=1))
    cross.save(tmp_path / "cross")
    assert cli("report", tmp_path / "cross", *(s.path for _, s in runs), "--out", path).code == 0
    values = cross.encode([store[site][:] for _, store in runs])
    for side, latent in enumerate(cross.relative_norms.argsort()[[0, -1]].tolist()):
        page = visit(path, f"#latent={latent}")
        expect(page.locator("h2")).to_have_text(f"Latent {latent}")
        direction = cross.split(cross.directions[latent])[side]
        check_latent(page, values[:, latent], runs[side][0], direction)
    assert texts(page, ".writes .chip") == ["base", "<i>tuned"]
    assert page.locator("#choice option", has_text="Only <i>tuned").count() == 1
    assert page.locator("header i, #parts i, #plots i").count() == 0


def test_a_crosscoder_of_three_sites_shows_its_norm_in_each(visit, runs, tmp_path):
    (model, store), sites = runs[0], [f"transformer.h.{layer}.mlp" for layer in range(3)]
    cross = crosscoder_of(*(Source(site=site) for site in sites))
    report = hl.write_report(cross, store, tmp_path / "a.html", evaluation=MEASURED, model=model)
    page = visit(report.path, "#latent=2")
    assert texts(page, ".writes .chip") == sites
    norms = [part.norm() for part in cross.split(cross.directions[2])]
    assert numbers(page, ".writes .number") == pytest.approx(np.array(norms), rel=0.01)
    assert page.locator("#choice, .comparison").count() == 0


def test_labels_are_shown_as_text_and_searched(cli, visit, runs, tmp_path):
    store, coders, odd = runs[0][1], random_set(False), "Juries </script><img src onerror=f>"
    coders.labels = {(layer, n): f"plain {n}" for layer in range(3) for n in range(SIZES[layer])}
    coders.labels[1, 3] = odd
    coders.save(tmp_path / "set")
    command = ("report", tmp_path / "set", store.path, "--out", tmp_path / "a.html")
    assert '("plain ' in cli(*command, "--latents", "0-5").out
    page = visit(tmp_path / "a.html", "#latent=1/3")
    expect(page.locator("p.named")).to_have_text(odd)
    neighbours = zip(texts(page, ".neighbour .id"), texts(page, ".neighbour .named"), strict=True)
    assert all(label == f"plain {name[2:]}" for name, label in neighbours)
    page.fill("#search", "juries <")
    assert (texts(page, "#rows .id"), texts(page, "#rows .named")) == (["1/3"], [odd])
    assert texts(page, "#scopes button") == ["Label 1"]

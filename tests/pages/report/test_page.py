"""The page in a real browser, against figures computed here."""

import re
import shutil

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import hookline as hl
from hookline.collection import collect_from
from hookline.errors import HooklineWarning
from hookline.models import language, load_model
from hookline.pages.report import contents
from tests import tiny
from tests.pages.report.conftest import HOSTILE, LABEL, random_sae


def dense(sae, store):
    return sae.encode(store[store.sites[0]][:]).detach().numpy()


def listed(page):
    return [int(number) for number in page.locator("#rows .id").all_inner_texts()]


def attributes(page, selector, name):
    script = "(nodes, name) => nodes.map(node => node.getAttribute(name))"
    return page.locator(selector).evaluate_all(script, name)


def go_to(page, latent):
    page.evaluate("latent => { location.hash = `latent=${latent}` }", int(latent))
    expect(page.locator("h2")).to_have_text(f"Latent {latent}")


@pytest.fixture(scope="module")
def text_page(text_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    sae = hl.SparseAutoencoder.load(text_run.sae)
    return hl.write_report(text_run.sae, text_run.store, path).path, sae, dense(sae, text_run.store)


def test_a_link_shows_one_latent_as_the_model_has_it(visit, text_run, text_page):
    (path, sae, values), store = text_page, text_run.store
    latent = int((values > 0).sum(0).argmax())
    page = visit(path, f"#latent={latent}")
    expect(page.locator("h2")).to_have_text(f"Latent {latent}")
    expect(page.locator("h2")).to_be_in_viewport()
    assert page.locator(".row[aria-current] .id").inner_text() == str(latent)
    assert (page.locator("#plots svg").count(), page.locator("#figures dt").count()) == (4, 6)

    rows = [int(row) for row in attributes(page, ".top .example", "data-row")]
    assert values[rows, latent] == pytest.approx(np.sort(values[:, latent])[:-11:-1], rel=1e-4)
    model = load_model(text_run.model)
    sequences, positions = store["sequence"][:].numpy(), store["position"][:].numpy()
    for example in page.locator(".example").all():
        row = int(example.get_attribute("data-row"))
        [ids] = store.sequences([sequences[row]])
        places = range(max(positions[row] - 16, 0), min(positions[row] + 9, len(ids)))
        assert example.locator("p").text_content() == model.tokenizer.decode(ids[places])
        assert example.locator("mark").text_content() == model.tokenizer.decode(ids[positions[row]])
        same = sequences == sequences[row]
        known = dict(zip(positions[same], values[same, latent], strict=True))
        heat = example.locator("p > *").evaluate_all(
            "nodes => nodes.map(node => Number(node.style.getPropertyValue('--heat')))"
        )
        expected = [known.get(place, 0) / values[:, latent].max() for place in places]
        assert heat == pytest.approx(expected, abs=1e-4)

    bars = attributes(page, ".bars i", "title")
    assert sum(int(bar.split()[-2]) for bar in bars) == (values[:, latent] > 0).sum()
    logits = language.unembedding(model) @ sae.directions[latent].detach()
    for side, sign in (("promotes", 1), ("suppresses", -1)):
        shown = page.locator(f".{side} .number").all_inner_texts()
        expected = (sign * (logits - logits.mean())).topk(8).values.tolist()
        assert [float(number[1:]) for number in shown] == pytest.approx(expected, abs=0.006)
    cosines = torch.cosine_similarity(sae.directions, sae.directions[latent][None])
    nearest = cosines.topk(7).indices[1:].tolist()
    assert page.locator(".nearest .id").all_inner_texts() == [str(other) for other in nearest]

    page.locator(".neighbour").first.click()
    expect(page.locator("h2")).to_have_text(f"Latent {nearest[0]}")
    page.go_back()
    expect(page.locator("h2")).to_have_text(f"Latent {latent}")
    visit(path, "#latent=96")
    expect(page.locator("#detail")).to_contain_text("There is no latent 96")


def test_search_and_sort(visit, text_run, text_page):
    path, _, values = text_page
    page, counts = visit(path, "#latent=0"), (values > 0).sum(0)
    assert listed(page)[:10] == list(range(10))
    for column, key in (("Density", -counts), ("Density", counts), ("Peak", -values.max(0))):
        page.locator("#columns button", has_text=column).click()
        assert key[listed(page)[:10]] == pytest.approx(np.sort(key)[:10], rel=1e-4)
    page.locator("#columns button", has_text="Latent").click()

    page.fill("#search", "#17")
    assert listed(page) == [17]
    page.press("#search", "Enter")
    expect(page.locator("h2")).to_have_text("Latent 17")

    page.fill("#search", "W")
    is_w = text_run.store["token"][:].numpy() == tiny.byte_tokenizer().encode("w")[0]
    tops = np.argsort(-values, 0, kind="stable")[:10].T
    expected = [n for n, rows in enumerate(tops) if (is_w[rows] & (values[rows, n] > 0)).any()]
    assert listed(page) == expected != []
    page.locator("#scopes button", has_text="Promotes").click()
    page.locator("#rows .row").first.click()
    expect(page.locator(".promotes")).to_contain_text("w", ignore_case=True)

    page.fill("#search", "snow sun")
    expect(page.locator("#scopes [aria-pressed=true]")).to_contain_text("In text")
    page.locator("#rows .row").first.click()
    expect(page.locator("h2")).to_have_text(f"Latent {listed(page)[0]}")
    page.keyboard.press("ArrowDown")
    expect(page.locator("h2")).to_have_text(f"Latent {listed(page)[1]}")
    expect(page.locator(".examples")).to_contain_text("snow sun")
    page.fill("#search", "no such (text")
    assert listed(page) == []


def test_hostile_text_shows_as_that_text(visit, hostile_run, tmp_path):
    page = visit(hl.write_report(hostile_run.sae, hostile_run.store, tmp_path / "page.html").path)
    passages, marks = page.evaluate(
        """async () => {
          const found = [[], []];
          for (let latent = 0; latent < 16; latent++) {
            location.hash = `latent=${latent}`;
            await new Promise((done) => addEventListener("hashchange", done, { once: true }));
            [".passage p", "mark"].forEach((selector, kind) => {
              const nodes = [...document.querySelectorAll(selector)];
              found[kind].push(...nodes.map((node) => node.textContent));
            });
          }
          return found;
        }"""
    )
    expected = [*HOSTILE[:-1], "a\\u202eevil\\u0000↵next"]
    assert set(expected) <= set(passages)
    assert all(any(passage in text for text in expected) for passage in passages)
    assert {"🎉", "ש", "م"} <= set(marks)
    assert len(marks) == len(passages)
    assert page.locator("script").count() == 2
    assert page.locator("img, u, h1 i, .chip *").count() == 0
    expect(page.locator("h1")).to_contain_text("<i>model&")
    expect(page.locator(".facts")).to_contain_text("<u>data.jsonl")
    expect(page.locator(".examples")).to_contain_text(LABEL)

    page.fill("#search", "שלום עולם")
    page.press("#search", "Enter")
    hebrew = page.locator(".passage p", has_text="שלום עולם").first
    first, last = (hebrew.get_by_text(letter).first.bounding_box() for letter in "שע")
    assert first["x"] > last["x"]


def test_light_and_dark(visit, text_page):
    page, inks = visit(text_page[0]), []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        paper, card = (
            page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{name}")
            for selector, name in ((".paper", "fill"), (".card", "backgroundColor"))
        )
        assert paper == card
        inks.append(card)
    assert inks[0] != inks[1]
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_images_show_their_top_patches(visit, image_run, tmp_path, monkeypatch):
    _, store, sae = image_run
    values = dense(sae, store)
    row, latent = np.unravel_index(values.argmax(), values.shape)
    page = visit(hl.write_report(sae, store, tmp_path / "all.html").path, f"#latent={latent}")
    best = page.locator(".top .example").first
    assert best.get_attribute("data-row") == str(row)
    assert store.items[store["document"][row]].endswith("/" + best.locator("bdi").inner_text())
    expect(best.locator("img").first).to_have_js_property("naturalWidth", 32)
    frame, patch = (best.locator(part).bounding_box() for part in (".frame", ".patch"))
    place = [4 * (patch[axis] - frame[axis]) / frame["width"] for axis in "yx"]
    assert place == pytest.approx(divmod(int(store["position"][row]) - 1, 4), abs=0.05)
    page.fill("#search", "003.png")
    assert listed(page)

    monkeypatch.setattr(contents, "MOST_IMAGES", 4)
    shutil.rmtree(tmp_path / "images")
    with pytest.warns(HooklineWarning, match="holds 4 images|4 of the 4 images are missing"):
        page = visit(hl.write_report(sae, store, tmp_path / "some.html").path)
    assert page.locator("#notes li").count() == 2
    expect(page.locator(".top .example").first).to_contain_text("no image")
    shutil.rmtree(image_run.model)
    with pytest.warns(HooklineWarning, match="images are missing"):
        page = visit(hl.write_report(sae, store, tmp_path / "none.html").path)
    expect(page.locator(".top .example").first).to_contain_text(".png")


def test_pooled_text_and_a_lost_model(visit, tmp_path):
    model, data = tiny.bert(tmp_path / "model"), tiny.corpus(tmp_path, 12)
    path = collect_from(model, data, out=tmp_path / "store", pool="mean", label_column="label")
    store = hl.open_store(path)
    page = visit(hl.write_report(random_sae(store), store, tmp_path / "page.html").path)
    assert page.locator(".passage").first.inner_text().startswith("[CLS] ")
    assert page.locator("mark, .promotes, #notes").count() == 0
    assert set(page.locator("#rows .chip").all_inner_texts()) == set(tiny.TOPICS)

    shutil.rmtree(model)
    with pytest.warns(HooklineWarning, match="shown by their ids"):
        page = visit(hl.write_report(random_sae(store), store, tmp_path / "ids.html").path)
    assert page.locator(".passage").first.inner_text().startswith("<2><")


def test_a_plain_store_and_more_latents_than_a_page_holds(visit, plain_run, tmp_path):
    sae = random_sae(plain_run.store, latents=16_400, k=64)
    with pytest.warns(HooklineWarning, match="--latents 16384-16399"):
        report = hl.write_report(sae, plain_run.store, tmp_path / "page.html")
    page = visit(report.path, "#latent=16383")
    expect(page.locator("#notes")).to_contain_text("first 16,384 of 16,400")
    assert listed(page)[-1] == 16_383
    assert page.locator("body *").count() < 1000

    row, latent = divmod(dense(sae, plain_run.store)[:, :16_384].argmax(), 16_384)
    go_to(page, latent)
    assert page.locator(".top .origin").first.inner_text() == f"row {row}"
    go_to(page, 5)
    expect(page.locator("#detail")).to_contain_text("fires on no row")
    visit(report.path, "#latent=16390")
    expect(page.locator("#detail")).to_contain_text("--latents 16390")


def test_in_a_notebook_the_page_works_inside_a_frame_that_reaches_nothing(
    browser, hostile_run, tmp_path
):
    report = hl.write_report(hostile_run.sae, hostile_run.store, tmp_path / "page.html")
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{report._repr_html_()}", "utf-8")
    with browser.new_page(offline=True) as page:
        page.goto((tmp_path / "notebook.html").as_uri())
        frame = page.frame_locator("iframe")
        expect(frame.locator("#search")).to_be_in_viewport()
        frame.locator("#rows .row", has=frame.locator(".id", has_text=re.compile("^3$"))).click()
        expect(frame.locator("h2")).to_have_text("Latent 3")
        frame.locator("#search").fill("7")
        frame.locator("#search").press("Enter")
        expect(frame.locator("h2")).to_have_text("Latent 7")
        assert page.locator("body *").count() == 1
        reach = "() => { try { return parent.document.title } catch (error) { return error.name } }"
        assert page.frames[1].evaluate(reach) == "SecurityError"

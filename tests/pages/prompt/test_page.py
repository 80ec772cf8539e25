"""A prompt's page, in Chromium."""

import copy

import pytest
from playwright.sync_api import expect

import hookline as hl
from hookline.analysis.numbering import as_text

MARKUP = "</script><img src=x onerror=alert(1)>"


def heats(page):
    script = "nodes => nodes.map((node) => Number(node.style.getPropertyValue('--heat')))"
    return page.locator(".token").evaluate_all(script)


def test_the_page_shows_the_scores_and_is_walked_by_keyboard(made, visit, tmp_path):
    seen = hl.inspect(made.model, made.coders, "a cat", store=made.store, target="s")
    page = visit(seen.save(tmp_path / "page.html", top=3), ready="#detail h2")
    largest = seen.why.top(50)
    names = [as_text(one.latent) for one in largest]
    assert page.locator("#largest .id").all_inner_texts() == names
    expect(page.locator("#detail h2")).to_contain_text(f"Latent {names[0]}")
    layer, latent = largest[0].latent
    values = seen.code[layer].to_dense()[:, latent]
    assert heats(page) == pytest.approx((values / values.max()).tolist(), abs=1e-3)
    about = seen.about(largest[0].latent)
    rows = page.locator("#detail .example").evaluate_all("all => all.map((x) => +x.dataset.row)")
    assert rows == [one.row for one in about.examples]
    expect(page.locator(".promotes .number").first).to_have_text(f"+{about.promotes[0][1]:.2f}")

    page.locator("#largest .row").first.focus()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#detail h2")).to_contain_text(f"Latent {names[1]}")
    expect(page.locator("#firing h2")).to_contain_text(f"Position {largest[1].position}")
    page.keyboard.press("Escape")
    sums = [abs(sum(one.score for one in seen.why if one.position == at)) for at in range(5)]
    assert heats(page) == pytest.approx([one / max(sums) for one in sums])

    page.locator(".token[tabindex='0']").focus()
    page.keyboard.press("Home")
    expect(page.locator("#firing")).to_contain_text("left out")
    page.keyboard.press("ArrowRight")
    expected = [as_text(one.latent) for one in seen.at(1, 3)]
    assert page.locator("#firing .id").all_inner_texts() == expected


def test_prompts_and_labels_stay_text_on_the_page_and_in_a_notebook(made, visit, tmp_path):
    sae = copy.deepcopy(made.sae)
    sae.labels.update(dict.fromkeys(range(24), MARKUP))
    seen = hl.inspect(made.model, sae, MARKUP)
    (tmp_path / "notebook.html").write_text(seen._repr_html_())
    page = visit(seen.save(tmp_path / "page.html"), ready="#detail h2")
    assert "".join(page.locator(".token").all_text_contents()) == MARKUP
    expect(page.locator("#detail .label")).to_have_text(MARKUP)
    assert page.locator("img, #largest").count() == 0
    frame = visit(tmp_path / "notebook.html", ready="iframe").frame_locator("iframe")
    expect(frame.locator("#detail .label")).to_have_text(MARKUP)
    assert "<img" not in hl.attribute(made.model, sae, MARKUP)._repr_html_()

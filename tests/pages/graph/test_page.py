"""The graph's page, in Chromium, against the graph that it shows."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import torch
from playwright.sync_api import expect

import hookline as hl
from hookline.errors import InputError
from hookline.models import language
from hookline.pages.graph import graph_page, stops
from tests import made_coders, tiny

LAPTOP = {"width": 1280, "height": 720}
HOSTILE = "</script><img src=x onerror=f>&{{7}},:%"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    model = hl.load_model(tiny.gpt2(folder / "model", layers=3))
    sites = model.mlp_sites()
    store = hl.collect_from(model, tiny.corpus(folder, 6), sites=sites, out=folder / "store")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        coders = made_coders.transcoders(sites, tiny.WIDTH)
    graph = hl.trace(model, coders, "a <b>", store=store)
    graph.validate(5)
    return model, coders, store, graph, graph.save(folder / "graph.html")


@pytest.fixture
def graph(run):
    return run[3]


@pytest.fixture
def view(visit, run):
    def open_page(fragment="", path=run[4]):
        page = visit(path, fragment, ready=".node")
        page.set_viewport_size(LAPTOP)
        return page

    return open_page


def ids(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map((one) => one.dataset.id)")


def numbers(page, selector):
    texts = page.locator(selector).all_inner_texts()
    return [float(text.replace("\N{MINUS SIGN}", "-")) for text in texts]


def box(page, node):
    return page.locator(f'.node[data-id="{node.id}"]')


def strongest_features(graph, count, layer=None):
    places = [p for p in graph.places("feature") if layer in (None, graph.nodes[p].layer)]
    return sorted(places, key=lambda place: -graph.influence[place])[:count]


def test_every_stop_of_the_slider_is_the_graphs_own_pruning(view, graph, tmp_path):
    page = view(path=graph.save(tmp_path / "a.html", node_threshold=0.7, edge_threshold=0.9))
    assert page.get_attribute("#kept", "title") == "graph.prune(0.7, 0.9)"
    page.locator("#keep").press("Home")
    sizes = []
    for _ in range(int(page.get_attribute("#keep", "max")) + 1):
        pruned = graph.prune(
            *map(float, re.findall(r"\d[\d.]*", page.get_attribute("#kept", "title")))
        )
        assert sorted(ids(page, ".node")) == sorted(graph.nodes[p].id for p in pruned.nodes)
        assert f" {len(pruned.edges):,} edge" in page.inner_text("#kept")
        signs = {
            (graph.nodes[source].id, graph.nodes[target].id, "lowers" if weight < 0 else "raises")
            for source, target, weight in pruned.edges
        }
        drawn = page.eval_on_selector_all(
            "#edges path",
            "all => all.map(({ dataset: d, classList }) => [d.source, d.target, classList[0]])",
        )
        assert drawn
        assert set(map(tuple, drawn)) <= signs
        sizes.append(len(pruned.nodes))
        page.keyboard.press("ArrowRight")
    assert len(set(sizes)) > 5
    assert sizes[-1] == len(graph.prune(1, 0.9).nodes)


def test_tokens_run_along_the_bottom_and_layers_upward_on_a_laptop(view, graph):
    page = view()
    page.reload()
    page.wait_for_selector(".node")
    by_id = {node.id: node for node in graph.nodes}
    places = page.eval_on_selector_all(
        ".node", "all => all.map((one) => [one.dataset.id, one.getBoundingClientRect().toJSON()])"
    )
    for (first, a), (second, b) in itertools.permutations(places, 2):
        one, other = by_id[first], by_id[second]
        above, before = a["bottom"] <= b["top"], a["right"] <= b["left"]
        assert above or one.layer <= other.layer
        assert before or one.position >= other.position or other.kind == "logit"
        assert above or before or b["bottom"] <= a["top"] or b["right"] <= a["left"]
    for selector in ("html", "#scroller"):
        fits = "one => one.scrollWidth <= one.clientWidth && one.scrollHeight <= one.clientHeight"
        assert page.eval_on_selector(selector, fits)
    colours = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.eval_on_selector(".feature.node", "one => getComputedStyle(one).color"))
    assert colours[0] != colours[1]


def test_the_scores_and_the_validation_are_the_graphs(view, graph):
    page = view()
    scores = [graph.replacement, graph.completeness]
    assert numbers(page, "#scores dd") == pytest.approx(scores, abs=0.006)
    ablations = graph.validation.ablations
    assert ids(page, ".validation button") == [graph.nodes[one.node].id for one in ablations]
    effects = [effect for one in ablations for effect in (one.predicted, one.measured)]
    assert numbers(page, ".validation button .number") == pytest.approx(effects, rel=0.05)
    expect(page.locator("#scatter circle")).to_have_count(5)
    page.locator(".validation button").first.click()
    assert numbers(page, ".ablation b") == pytest.approx(
        [abs(effects[1]), abs(effects[0])], rel=0.05
    )
    assert ("rises" if effects[1] < 0 else "falls") in page.inner_text(".ablation").partition("(")[
        0
    ]


def test_a_click_shows_inputs_outputs_promoted_tokens_and_examples(view, run):
    model, coders, store, graph, _ = run
    page = view("#keep=1")
    [place] = strongest_features(graph, 1, layer=1)
    node = graph.nodes[place]
    box(page, node).click()
    expect(page.locator("h2")).to_contain_text(f"Feature 1/{node.number}")
    for side, weights in (("inputs", graph.weights[place]), ("outputs", graph.weights[:, place])):
        page.click(f".{side} .more")
        largest = weights.abs().topk(min(30, int(weights.count_nonzero()))).indices
        assert ids(page, f".{side} .line") == [graph.nodes[other].id for other in largest]
        assert numbers(page, f".{side} .number") == pytest.approx(
            weights[largest].tolist(), rel=0.05
        )
    logits = language.unembedding(model) @ coders[1].directions[node.number]
    promoted = (logits - logits.mean()).topk(8).values.tolist()
    assert numbers(page, ".promotes .number") == pytest.approx(promoted, abs=0.006)
    [examples] = hl.top_examples(coders, store, [(1, node.number)], 6).values()
    assert page.locator(".top .passage").all_text_contents() == [one.text for one in examples]
    assert page.locator(".top mark").all_text_contents() == [one.token for one in examples]

    # A node that pruning has dropped comes back while it is selected.
    page.locator("#keep").press("Home")
    page.click(".inputs .more")
    [dropped, *_] = ids(page, ".inputs .pruned")
    page.locator(".inputs .pruned").first.click()
    assert ids(page, ".node[aria-current]") == [dropped]
    page.keyboard.press("Escape")
    assert dropped not in ids(page, ".node")


def test_pins_groups_and_names_are_kept_in_the_link(view, graph):
    page = view("#keep=1")
    members = strongest_features(graph, 2, layer=2)
    first, second = (graph.nodes[place] for place in members)
    weak = graph.nodes[strongest_features(graph, 6, layer=0)[-1]]
    box(page, first).click()
    box(page, second).click(modifiers=["Shift"])
    page.fill("#name", HOSTILE)
    box(page, weak).click()
    page.fill("#name", "weak & named")
    page.click("#pin")
    page.click("#only")
    box(page, graph.nodes[0]).click()

    page.reload()
    expect(page.locator(".node.group bdi")).to_have_text(HOSTILE)
    expect(box(page, weak)).to_have_text("weak & named")
    assert set(ids(page, ".node:not(.token, .logit)")) == {first.id, weak.id}
    expect(page.locator("h2")).to_contain_text("Next token")
    while page.is_visible(".inputs .more"):
        page.click(".inputs .more")
    together = numbers(page, ".inputs .line:has(.group) .number")
    assert together == pytest.approx([float(graph.weights[0, members].sum())], rel=0.05)
    page.click(".node.group")
    assert ids(page, ".members .line") == [first.id, second.id]
    page.click("#ungroup")
    assert ids(page, ".node:not(.token, .logit)") == [weak.id]
    assert "group" not in page.url

    page = view("#node=gone&pin=gone,&group=gone:x&group=&name=%E0&keep=many&in=x")
    expect(page.locator(".validation")).to_be_visible()
    expect(page.locator("#only")).to_have_text("Only pinned (0)")


def test_the_keyboard_reaches_every_node_and_every_action(view, graph):
    page = view("#keep=0.01")
    keys, by_id = page.keyboard, {node.id: node for node in graph.nodes}
    keys.press("Tab")
    keys.press("Tab")
    keys.press("Enter")
    assert ids(page, ".node:focus[aria-current]") == [graph.nodes[0].id]
    reached = page.evaluate("""() => {
        const seen = new Set([document.activeElement]);
        for (const node of seen) for (const way of ["Left", "Right", "Up", "Down"]) {
            node.click();
            node.dispatchEvent(new KeyboardEvent("keydown", { key: `Arrow${way}`, bubbles: true }));
            seen.add(document.activeElement);
        }
        return [...seen].map((node) => node.dataset.id);
    }""")
    assert sorted(reached) == sorted(ids(page, ".node"))

    keys.press("]")
    expect(page.locator("#keep")).to_have_value("1")
    page.locator(".node.feature").first.press("Enter")
    node = by_id[ids(page, ".node:focus")[0]]
    for key, text in (("p", ""), ("n", "open"), ("g", "pong")):
        keys.press(key)
        if text:
            keys.type(f"{text}\n")
    keys.press("o")
    link = f"node={node.id}&only=pinned&pin={node.id}&name={node.id}:open&group={node.id}:pong"
    assert page.url.endswith(link)
    assert ids(page, ".node.group:focus") == [node.id]


def test_prompts_tokens_and_labels_stay_text(view, graph, tmp_path):
    nodes = [node._replace(label=HOSTILE) for node in graph.nodes]
    odd = replace(graph, prompt=HOSTILE + "\u202e", model="<i>m", nodes=nodes, validation=None)
    odd.tokens = [HOSTILE] * len(graph.tokens)
    # Without transcoders or a model there are no examples and no promoted tokens.
    (tmp_path / "a.html").write_bytes(graph_page(odd))
    page = view(path=tmp_path / "a.html")
    expect(page.locator("#prompt")).to_have_text(HOSTILE + "\\u202e")
    expect(page.locator(".validation")).to_contain_text("graph.validate()")
    page.locator(".node.feature").first.click()
    expect(page.locator("#detail .label")).to_have_text(HOSTILE)
    assert page.locator("img, .facts i, .top, .promotes").count() == 0
    assert "default-src 'none'" in page.get_attribute("[http-equiv]", "content")


def test_it_works_in_a_notebooks_frame(visit, graph, tmp_path):
    (tmp_path / "notebook.html").write_text(graph._repr_html_(), encoding="utf-8")
    frame = visit(tmp_path / "notebook.html", ready="iframe").frame_locator("iframe")
    frame.locator(".node.feature").first.click()
    frame.locator("#pin").click()
    expect(frame.locator("#only")).to_have_text("Only pinned (1)")


def test_a_page_holds_the_strongest_of_a_large_graph(view, graph, tmp_path, monkeypatch):
    monkeypatch.setattr(stops, "MOST_NODES", 20)
    with pytest.raises(InputError, match=r"Choose at most 0\.\d") as refusal:
        graph_page(graph, node_threshold=1)
    highest = json.loads(str(refusal.value).split()[-1].rstrip("."))
    page = view("#keep=1", graph.save(tmp_path / "a.html"))
    expect(page.locator("#notes")).to_contain_text("its slider ends early")
    assert sorted(ids(page, ".node")) == sorted(
        graph.nodes[p].id for p in graph.prune(highest).nodes
    )


def test_bad_arguments_are_refused(run):
    _, _, _, graph, _ = run
    for threshold in (0, 1.5):
        with pytest.raises(InputError, match="share of the influence"):
            graph_page(graph, node_threshold=threshold)

"""`hookline trace`, and the files that a graph is saved as."""

import json
import math

import pytest

import hookline as hl
from hookline.errors import InputError
from hookline.pages import catalogue
from hookline.pages.graph import GRAPH
from tests import made_coders, tiny

PROMPT = "a\n<b>c"
LABEL = "<i>\x1b[31mred"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, a store of its MLPs, and transcoders in which every latent has a label."""
    folder = tmp_path_factory.mktemp("trace")
    model = hl.load_model(tiny.gpt2(folder / "model", layers=2))
    hl.collect_from(model, ["a cat", "a dog"], sites=model.mlp_sites(), out=folder / "store")
    coders = made_coders.transcoders(model.mlp_sites(), tiny.WIDTH)
    for layer in coders:
        layer.provenance = layer.provenance.model_copy(update={"model": model.name})
        layer.labels = dict.fromkeys(range(24), LABEL)
    coders.save(folder / "coders")
    return folder


@pytest.fixture(scope="module")
def graph(folder):
    return hl.trace(folder / "model", folder / "coders", PROMPT)


def test_the_command_prints_and_saves(cli, folder, graph, tmp_path):
    page, data = tmp_path / "new" / "graph.html", tmp_path / "graph.json"
    command = ["trace", folder / "coders", "--prompt", PROMPT, "--validate", "--top", 3]
    code, out, _ = cli(*command, "--out", page, "--out", data, "--store", folder / "store")
    assert code == 0
    assert GRAPH.is_at(page)
    assert data.read_text() == graph.save(tmp_path / "again" / "graph.json").read_text()
    found = graph.validate(3)
    assert f"Replacement {graph.replacement:.2f}" in out
    assert f"Spearman {found.spearman:.2f}" in out
    assert "<i>\\x1b[31mred" in out

    summary = json.loads(cli(*command, "--json").out)
    ids = [graph.nodes[place].id for place in graph.top(3)]
    assert [one["node"] for one in summary["top"]] == ids
    assert summary["validation"]["ablations"][2] == found.ablations[2]._asdict() | {"node": ids[2]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "graph.png"], "End its name with .html"),
        (["--target", "cat", "--out", "graph.html"], "is 3 tokens: 'c'"),
        (["--prompt", ""], "prompt is empty"),
        (["--node-threshold", 2], "at most 1"),
        (["--index"], "Add --out graph.json"),
        (["--store", "store"], "Add --out graph.html"),
    ],
)
def test_bad_input_writes_nothing(cli, folder, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    code, _, error = cli("trace", folder / "coders", "--prompt", PROMPT, *options)
    assert (code, list(tmp_path.iterdir())) == (1, [])
    assert message in error


def test_the_json_is_the_pruned_graph_in_circuit_tracers_terms(graph, tmp_path):
    content = json.loads(graph.save(tmp_path / "one.json", node_threshold=0.9).read_text())
    places, edges = graph.prune(0.9)
    assert list(content) == ["metadata", "qParams", "nodes", "links"]
    assert content["metadata"]["prompt_tokens"] == ["a", "⏎", "<", "b", ">", "c"]
    nodes = {one["node_id"]: one for one in content["nodes"]}
    assert list(nodes) == [graph.nodes[place].id for place in places]
    assert [(one["source"], one["target"], one["weight"]) for one in content["links"]] == [
        (graph.nodes[source].id, graph.nodes[target].id, weight) for source, target, weight in edges
    ]
    first = {one["feature_type"]: one for one in reversed(content["nodes"])}
    logit, feature = first["logit"], first["cross layer transcoder"]
    assert [one for one in nodes.values() if one["is_target_logit"]] == [logit]
    assert (logit["layer"], logit["ctx_idx"], logit["influence"]) == ("3", 5, None)
    assert float(logit["clerp"].split("(p=")[1][:-1]) == round(logit["token_prob"], 3)
    assert (first["embedding"]["layer"], first["mlp reconstruction error"]["feature"]) == ("E", -1)
    assert (feature["clerp"], feature["activation"] > 0) == (LABEL, True)
    for one in nodes.values():
        if one["feature_type"] == feature["feature_type"]:
            diagonal = (math.isqrt(8 * one["feature"] + 1) - 1) // 2
            latent = one["feature"] - diagonal * (diagonal + 1) // 2
            assert one["node_id"] == f"{diagonal - latent}_{latent}_{one['ctx_idx']}"


def test_the_index_lists_each_graph_once(graph, tmp_path):
    for name in ("one", "two", "one"):
        graph.save(tmp_path / f"{name}.json", index=True)
    listed = json.loads((tmp_path / "graph-metadata.json").read_text())["graphs"]
    assert [one["slug"] for one in listed] == ["two", "one"]


@pytest.mark.parametrize("name", ["mine.json", "mine.html", "graph-metadata.json"])
def test_another_file_is_never_replaced(graph, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    is_index = name.startswith("graph")
    with pytest.raises(InputError, match="left as it is"):
        graph.save(tmp_path / ("new.json" if is_index else name), index=is_index)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}']


def test_a_notebook_shows_the_page(graph):
    assert graph._repr_html_().startswith("<iframe sandbox")
    assert "<b>" not in graph._repr_html_()
    assert repr(graph).startswith("Graph(6 tokens, ")


@pytest.mark.parametrize(
    "more", [{}, {"qParams": {"pinnedIds": ["0_1_1"]}}], ids=["networkx", "annotated"]
)
def test_a_graph_with_other_work_in_it_is_never_replaced(graph, tmp_path, more):
    text = json.dumps({"nodes": [{"id": 0}], "links": [], **more})
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(InputError, match="left as it is"):
        graph.save(tmp_path / "mine.json")
    assert (tmp_path / "mine.json").read_text() == text


def test_later_pages_reuse_the_examples_and_show_new_labels(folder, tmp_path, monkeypatch):
    # In bfloat16 the graph is traced with a copy of the transcoders.
    coders = hl.load_coder(folder / "coders").bfloat16()
    graph = hl.trace(folder / "model", coders, PROMPT, store=folder / "store")
    first = graph.save(tmp_path / "graph.html").read_bytes()
    monkeypatch.delattr(catalogue, "top_examples")
    assert graph.save(tmp_path / "graph.html").read_bytes() == first
    node = graph.nodes[graph.top(1)[0]]
    for name in ("graph.html", "graph.json"):
        coders.labels[node.layer, node.number] = f"for {name}"
        assert f"for {name}" in graph.save(tmp_path / name).read_text("utf-8")


def test_a_target_may_be_an_id_as_it_is_printed(cli, folder):
    command = ["trace", folder / "coders", "--prompt", PROMPT, "--target"]
    assert "as in '<66>'" in " ".join(cli(*command, "cat").err.split())
    assert cli(*command, "<66>").out.startswith("Target: 'c' ")
    assert cli(*command, "6").out.startswith("Target: '6' ")


@pytest.mark.parametrize("batch_size", [1, 16])
def test_a_steered_mlp_is_refused(folder, batch_size):
    model, coders = hl.load_model(folder / "model"), hl.load_coder(folder / "coders")
    with hl.steer(model, coders, ablate=[(0, 1)]), pytest.raises(InputError, match="has a hook"):
        hl.trace(model, coders, PROMPT, batch_size=batch_size)


def test_a_wrong_kind_or_threshold_is_refused(graph):
    with pytest.raises(InputError, match="'feature'"):
        graph.places("features")
    with pytest.raises(InputError, match="share of the influence"):
        graph.prune(None)

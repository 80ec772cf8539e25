"""The example notebook in a real kernel, and what results show of themselves."""

import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import hookline as hl
from hookline.pages.report import page
from tests import tiny
from tests.stores import write

NOTEBOOK = Path(__file__).parent.parent / "examples" / "tour.ipynb"
HOSTILE = '<img src=x onerror="f()">\x1b[2J'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = {}, ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] = dict(attributes)

    def handle_data(self, data):
        self.text += f"{data}\n"


def test_the_example_runs_in_a_kernel_and_its_cells_run_again(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    model = tiny.gpt2(tmp_path / "model")
    text = NOTEBOOK.read_text().replace("distilbert/distilgpt2", str(model))
    # Loading Numba's kernels would take longer than all the training.
    text = text.replace("rows=10_000", "rows=640, kernels='torch'")
    notebook = nbformat.reads(text, as_version=4)
    _, collect, train, evaluate, report, probe = (c for c in notebook.cells if "outputs" in c)
    # As a user would: change an argument, and run the cells again.
    changed = (
        collect.source.replace("records,", "records[::2],"),
        train.source.replace("=64", "=48"),
    )
    notebook.cells += map(nbformat.v4.new_code_cell, changed)
    notebook.cells.insert(
        0, nbformat.v4.new_code_cell("import sys; sys.modules['ipywidgets'] = None")
    )
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable
    client.execute()

    def shown(cell, kind="text/plain"):
        return [output.data[kind] for output in cell.outputs if "data" in output]

    printed = "".join(o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", ()))
    # Hugging Face's libraries import tqdm, which misses the widgets.
    assert "Warning" not in printed.replace("TqdmWarning", "")
    assert "'animals', 'weather'" in Parsed(shown(collect, "text/html")[-1]).text
    bar, sae = shown(train)
    name, done, _, total = bar.split()
    assert (name, done) == ("Training:", total)
    assert "64 latents" in sae
    assert "Loss recovered" in Parsed(shown(evaluate, "text/html")[-1]).text
    frame = Parsed(shown(report, "text/html")[-1]).tags["iframe"]
    assert frame["sandbox"] == "allow-scripts"
    assert frame["srcdoc"].endswith((tmp_path / "tour/report.html").read_text("utf-8")[-5000:])
    assert "accuracy=" in shown(probe)[-1]
    assert "48 latents" in shown(notebook.cells[-1])[-1]
    assert hl.open_store(tmp_path / "tour/store").documents == 80


def test_results_show_their_facts_and_users_text_stays_text(tmp_path, monkeypatch):
    columns = {HOSTILE: torch.randn(1200, 8), "target": torch.arange(1200) % 2}
    store = write(tmp_path / "store", columns, labels=[HOSTILE, "b"])
    sae = hl.train_sae(store, latents=16, k=2, rows=64, kernels="torch")
    evaluation, probe = hl.evaluate(sae, store), hl.train_probe(store, sae=sae, k=2, method="means")
    report = hl.write_report(sae, store, tmp_path / "<b>.html", evaluation=evaluation)
    facts = [
        (store, "rows=1,200"),
        (store[HOSTILE], "(1200, 8)"),
        (sae, "topk, 8 inputs, 16 latents"),
        (evaluation, f"fvu={evaluation.fvu:.3g}"),
        (probe, f"accuracy={probe.accuracy:.3f}"),
        (report, "latents=16"),
    ]
    for result, fact in facts:
        assert fact in repr(result)
        assert repr(result).isprintable()
    assert store.names("target") == [HOSTILE, "b"]
    with pytest.raises(KeyError, match="Choose from: target"):
        store.names(HOSTILE)
    table = Parsed(store._repr_html_())
    assert set(table.tags) == {"table", "caption", "tr", "th", "td"}
    assert '<img src=x onerror="f()">\\x1b[2J' in table.text
    assert list(Parsed(report._repr_html_()).tags) == ["iframe"]

    monkeypatch.setattr(page, "LARGEST_INLINE_BYTES", report.size - 1)
    assert f"{report.path}\nAt " in Parsed(report._repr_html_()).text
    report.path.write_text("<script>another file</script>")
    assert report._repr_html_() is None

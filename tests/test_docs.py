"""Every `python` block of the manual runs, in order, and every link in it leads somewhere."""

import re
from pathlib import Path

import pytest

import hookline as hl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], page, "exec"), namespace)


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]*)?\)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_manual_explains_every_field_of_the_tuning():
    page = (ROOT / "docs/training.md").read_text()
    listed = re.findall(
        r"^\| (`.*?) \|", page.partition("## Tuning")[2].partition("\n## ")[0], re.M
    )
    assert set(re.findall(r"\w+", " ".join(listed))) == set(hl.Tuning.model_fields)

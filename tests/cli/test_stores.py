import json
import subprocess
import sys

import pytest
import torch

from tests import tiny
from tests.stores import write


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.gpt2(tmp_path_factory.mktemp("model"))


def test_help_never_imports_torch():
    command = [sys.executable, "-X", "importtime", "-m", "hookline", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "collect" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "transformers"}


def test_info_finds_attention_sinks(tmp_path, cli):
    rows, position = torch.ones(400, 4), torch.arange(400) % 100
    rows[position == 0] *= 10_000
    write(tmp_path, {"x": rows, "position": position, "document": torch.arange(400) // 100})
    facts = json.loads(cli("info", tmp_path, "--json").out)
    assert (facts["rows"], facts["documents"], facts["complete"]) == (400, 4, True)
    health = facts["health"]["x"]
    assert (health["outlier_rows"], health["norm_by_position"][:2]) == (4, [20_000, 2])
    assert health["fp16_headroom"] == pytest.approx(6.5504)
    assert "--max-norm" in cli("info", tmp_path).out
    assert json.loads(cli("verify", tmp_path, "--json").out)["ok"]


def test_names_stay_text_in_the_terminal(tmp_path, cli):
    write(tmp_path, {"[bold]x\x1b[2J": torch.ones(2, 2)})
    out = cli("info", tmp_path).out
    assert "[bold]x\\x1b[2J" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--site", "transformer.h.9", "transformer.h.3"),
        ("--data", "absent.txt", "absent.txt"),
        ("--data", "empty.txt", "empty.txt"),
        ("--model", "./absent", "absent"),
        ("--dtype", "fp8", "bf16"),
        ("--pool", "max", "'mean', 'first', 'last'"),
        ("--device", "abacus", "cpu"),
        ("--out", ".", "already holds other files"),
    ],
)
def test_a_mistake_gets_one_message(model, tmp_path, monkeypatch, cli, option, value, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    options = {"--model": model, "--data": tiny.corpus(tmp_path), "--out": "store", option: value}
    code, out, err = cli("collect", *(word for pair in options.items() for word in pair))
    assert (code, out, err.count("Error:")) == (1, "", 1)
    assert message in err


def test_a_stray_rank_in_the_environment_changes_nothing(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("RANK", "3")
    store = write(tmp_path / "store", torch.ones(4, 2)).path
    converted = cli("convert", store, "--out", tmp_path / "half", "--dtype", "fp16")
    assert "disk space" in converted.err
    assert json.loads(cli("info", tmp_path / "half", "--json").out)["rows"] == 4
    assert "is not a store" in cli("info", tmp_path / "nothing").err

"""Who is shown progress, and text that the output cannot encode."""

import io
import sys
from types import SimpleNamespace

import pytest
import torch

from hookline._console import progress, say, verbose
from hookline.cli import main
from tests.stores import write


def work():
    say("Starting")
    with progress("Outer [bold]", 4) as advance, progress("Inner", None) as inner:
        inner(7)
        advance(4)


def test_a_piped_script_is_quiet_and_a_piped_command_logs_lines(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: None))
    work()
    assert capsys.readouterr() == ("", "")
    with verbose():
        work()
    assert capsys.readouterr() == ("", "Starting\nOuter [bold]: 4 of 4\n")


def test_a_terminal_gets_one_display_for_all_bars(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    work()
    shown, hide_cursor = terminal.getvalue(), "\x1b[?25l"
    assert all(part in shown for part in ("Starting", "Outer [bold]", "4/4", "Inner", "7/?"))
    assert shown.count(hide_cursor) == 1


@pytest.mark.parametrize("encoding", ["latin-1", "ascii"])
def test_what_the_output_cannot_encode_is_escaped(tmp_path, monkeypatch, encoding):
    columns = {"層": torch.randn(60, 4), "target": torch.arange(60) % 2}
    store = write(tmp_path / "店", columns, labels=["日本", "é"])
    for command, expected in {"info": "日本", "verify": "店", "probe": "層"}.items():
        output = io.TextIOWrapper(io.BytesIO(), encoding)
        monkeypatch.setattr(sys, "stdout", output)
        with pytest.raises(SystemExit, match="0"):
            main([command, str(store.path)])
        output.flush()
        assert expected.encode(encoding, "backslashreplace") in output.buffer.getvalue()

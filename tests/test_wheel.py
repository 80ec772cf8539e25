"""The built wheel runs the whole job, outside the checkout and without writing to itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests import tiny

ROOT = Path(__file__).parent.parent


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_runs_from_a_read_only_install(tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    install = ["install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel]
    call(sys.executable, "-m", "pip", *install)
    assert (site / "hookline/py.typed").exists()
    assert list(site.glob("*.dist-info/licenses/LICENSE"))
    # Permissions would not stop root. A file where each cache folder would go stops anyone.
    for package in site.rglob("__init__.py"):
        (package.parent / "__pycache__").touch()

    environment = {**os.environ, "PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.pop("NUMBA_CACHE_DIR", None)
    environment.pop("TRITON_INTERPRET", None)
    doctor = call(site / "bin/hookline", "doctor", "--json", cwd=tmp_path, env=environment)
    checks = json.loads(doctor)["devices"][0]["checks"]
    assert [check["name"] for check in checks if check["outcome"] == "agrees"] == ["torch", "numba"]

    job = [
        "--model",
        tiny.gpt2(tmp_path / "model"),
        "--data",
        tiny.corpus(tmp_path),
        "--rows",
        2000,
    ]
    command = [site / "bin/hookline", "run", *job, "--out", "run", "--json"]
    assert json.loads(call(*command, cwd=tmp_path, env=environment))["fvu"] < 1
    assert "<script" in (tmp_path / "run/report.html").read_text()
    assert list((tmp_path / "cache/numba").rglob("*.nbi"))

import resource

import psutil
import pytest

from hookline.memory import available, available_memory


def test_a_containers_limit_bounds_the_available_memory(tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/job/step\n")
    (tmp_path / "job" / "step").mkdir(parents=True)
    for group, limit in [("job", "5000"), ("job/step", "max")]:
        (tmp_path / group / "memory.max").write_text(limit)
        (tmp_path / group / "memory.current").write_text("3000")
        (tmp_path / group / "memory.stat").write_text("anon 9\nactive_file 100\ninactive_file 20\n")
    assert available_memory() > 5000
    monkeypatch.setattr(available, "_CGROUPS", tmp_path)
    monkeypatch.setattr(available, "_MEMBERSHIP", tmp_path / "membership")
    assert available_memory() == 5000 - 3000 + 120


@pytest.mark.parametrize(
    ("kind", "counted"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")]
)
def test_the_processs_own_limit_bounds_the_available_memory(kind, counted):
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), counted) + 2**28, hard))
    try:
        room = available_memory()
    finally:
        resource.setrlimit(kind, (soft, hard))
    assert room == pytest.approx(2**28, rel=0.05)

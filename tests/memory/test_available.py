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

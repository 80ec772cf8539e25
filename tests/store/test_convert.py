import pytest
import torch

import hookline as hl
from hookline.errors import DamagedFileError, InputError
from tests import tiny
from tests.stores import flip_a_bit, write


def test_conversion_changes_only_the_dtype(tmp_path):
    model, data = tiny.gpt2(tmp_path / "model"), tiny.corpus(tmp_path)
    path = hl.collect_from(model, data, out=tmp_path / "a", dtype="fp32", label_column="label")
    before, after = (
        hl.open_store(path),
        hl.open_store(hl.convert_store(path, tmp_path / "b", "int8")),
    )
    site = before.sites[0]
    assert after[site].stored_dtype == "int8"
    error = (after[site][:] - before[site][:]).square().sum()
    assert 0 < error / (before[site][:].var(0).sum() * len(before)) < 2e-4
    for name in ("document", "sequence", "position", "token", "target"):
        assert torch.equal(after[name][:], before[name][:])
    assert all(map(torch.equal, after.sequences([0, 5]), before.sequences([0, 5])))
    for fact in ("labels", "fingerprint", "documents"):
        assert getattr(after, fact) == getattr(before, fact)
    assert hl.describe(after)["left_out"] == hl.describe(before)["left_out"]


def test_a_pt_folder_becomes_a_store(tmp_path):
    model, x, y = torch.nn.Sequential(torch.nn.Linear(3, 2)), torch.randn(9, 3), torch.arange(9)
    batches = list(zip(x.split(4), y.split(4), strict=True))
    path = hl.collect(model, ["0"], batches, tmp_path, "pt", save_target=True, format="pt")
    samples = hl.CollectedDataset(hl.convert_store(path, tmp_path / "store"), get_target=True)
    torch.testing.assert_close(samples[8], ({"0": model(x[8:])[0]}, y[8]))


def test_conversion_overwrites_nothing_and_launders_no_damage(tmp_path):
    store = write(tmp_path / "a", torch.randn(10, 4))
    with pytest.raises(InputError, match="already holds"):
        hl.convert_store(store, store.path, "fp16")
    flip_a_bit(store["x"].files[0])
    with pytest.raises(DamagedFileError):
        hl.convert_store(store, tmp_path / "b", "fp16")

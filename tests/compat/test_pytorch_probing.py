"""The same programs on pytorch_probing and on Hookline, each reading the other's folders."""

import itertools
import json
from pathlib import Path

import pytest
import pytorch_probing as original
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hookline as hl
from hookline.compat import pytorch_probing as ours
from hookline.errors import DamagedFileError, InputError

EVERYTHING = {"save_input": True, "save_target": True, "save_prediction": True}


class Pair(nn.Module):
    def forward(self, x):
        return x + 1, x * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.pair = nn.Linear(3, 4), Pair()

    def forward(self, x):
        return {"sum": sum(self.pair(self.linear(x)))}


def loader(count, batch_size=4):
    x = torch.arange(count * 3.0).view(count, 3)
    return DataLoader(TensorDataset(x, torch.arange(count)), batch_size)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_each_reads_the_others_folder(tmp_path, flags):
    model, items, infos = Model(), [], []
    for writer in (original, ours):
        folder = str(tmp_path / writer.__name__)
        path = writer.collect(model, ["linear", "pair"], loader(12), folder, "demo", **EVERYTHING)
        assert path == f"{folder}/demo"
        assert sorted(p.name for p in Path(path).iterdir()) == ["0.pt", "1.pt", "2.pt", "info.json"]
        infos.append(json.loads(Path(path, "info.json").read_text()))
        for reader in (original, ours):
            samples = reader.CollectedDataset(path, *flags)
            assert (samples.name, len(samples)) == ("demo", 12)
            items.append([samples[i] for i in range(12)])
    assert infos[0] == infos[1]
    for other in items[1:]:
        assert type(other[0]) is type(items[0][0])
        torch.testing.assert_close(other, items[0], atol=0, rtol=0)


@pytest.mark.parametrize("collect", [original.collect, ours.collect, hl.collect])
def test_uneven_chunks_index_correctly_in_every_reader(tmp_path, collect):
    model = Model()
    path = collect(model, ["linear"], loader(9), str(tmp_path), "demo", save_target=True)
    samples = hl.CollectedDataset(path, get_target=True)
    assert [int(target) for _, target in samples] == list(range(9))
    assert samples[-1][1] == 8
    with pytest.raises(IndexError):
        samples[9]
    with pytest.raises(ValueError, match="save_input=True"):
        hl.CollectedDataset(path, get_input=True)
    expected = model.linear(loader(9).dataset.tensors[0])
    samples[0][0]["linear"].zero_()
    outputs, target = next(iter(DataLoader(samples, 9, shuffle=True)))
    torch.testing.assert_close(outputs["linear"], expected[target])
    store = hl.open_store(path)
    store.verify()
    torch.testing.assert_close(store["linear"][3:], expected[3:])
    (batch,) = hl.Loader(store, ["linear", "target"], batch_size=9)
    torch.testing.assert_close(batch["linear"], expected[batch["target"]])


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
@pytest.mark.parametrize("format", ["pt", "store"])
def test_workers_read_every_sample(tmp_path, format):
    path = hl.collect(Model(), "linear", loader(9), tmp_path, "a", save_target=True, format=format)
    samples = hl.CollectedDataset(path, get_target=True)
    samples[0]
    targets = [target for _, target in DataLoader(samples, 2, shuffle=True, num_workers=2)]
    assert sorted(torch.cat(targets).tolist()) == list(range(9))


def test_chunks_may_differ_in_shape(tmp_path):
    path = ours.collect(Model(), ["linear"], [torch.ones(2, n, 3) for n in (5, 6)], tmp_path, "a")
    assert [len(item["linear"]) for item in ours.CollectedDataset(path)] == [5, 5, 6, 6]
    with pytest.raises(InputError, match="CollectedDataset reads it"):
        hl.open_store(path)


def test_an_existing_folder_is_not_mixed_with_new_data(tmp_path):
    path = ours.collect(Model(), ["linear"], loader(12), tmp_path, "demo")
    with pytest.raises(InputError, match="already holds"):
        ours.collect(Model(), ["linear"], loader(4), tmp_path, "demo")
    assert len(ours.CollectedDataset(path)) == 12


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a chunk was unpickled",)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda p: p.write_bytes(b"PK"), lambda p: torch.save(Payload(), p)]
)
def test_a_bad_chunk_is_named(tmp_path, damage):
    path = ours.collect(Model(), ["linear"], loader(12), tmp_path, "demo")
    damage(Path(path, "1.pt"))
    with pytest.raises(DamagedFileError, match=r"1\.pt"):
        ours.CollectedDataset(path)

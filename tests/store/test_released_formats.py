"""Stores that a release wrote open in every later one. Never regenerate these samples."""

import shutil
from pathlib import Path

import pytest
import torch

import hookline as hl
from hookline.errors import DamagedFileError
from hookline.store.reader import content_digest
from tests.stores import flip_a_bit, reseal, upload

SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.fixture(params=["disk", "bucket"])
def opened(request):
    if request.param == "disk":
        return hl.open_store
    bucket, proxy = map(request.getfixturevalue, ["bucket", "proxy"])
    return lambda folder: hl.open_store(upload(folder, bucket, proxy))


@pytest.mark.parametrize(
    ("sample", "digest"),
    [
        ("store-v1/bf16", "722126714ff27f56"),
        ("store-v1/int8", "3e2d2aa4cf4acf27"),
        ("store-v2/text", "2b96280e9c2ea977"),
    ],
)
def test_a_store_of_text(opened, sample, digest):
    store = opened(SAMPLES / sample)
    assert (store.fingerprint, content_digest(store, "embed")) == ("21d36aa203b01a6b", digest)
    store.verify()
    tokens = [2, 3, 5, 7, 8, 9]
    assert store["token"][:].tolist() == tokens
    torch.testing.assert_close(store["embed"][:].float(), torch.arange(40.0).view(10, 4)[tokens])
    assert store["position"][:].tolist() == [1, 2, 1, 1, 2, 3]
    assert [store.labels[i] for i in store["target"][:]] == ["cat", "cat", "dog", *["cat"] * 3]
    assert [s.tolist() for s in store.sequences(range(3))] == [[1, 2, 3], [4, 5], [6, 7, 8, 9]]
    assert (store.documents, hl.describe(store)["left_out"]["first_position"]) == (3, 3)


def test_version_2s_blocks_and_index_of_documents(opened):
    store = opened(SAMPLES / "store-v2/blocks")
    store.verify()
    assert torch.equal(store["x"][:], torch.arange(350.0).view(70, 5))
    assert [(part.starts.tolist(), len(part)) for part in store.split(0.3)] == [
        ([0], 50),
        ([50], 20),
    ]


def test_version_1_is_checked_as_it_is_read(opened, tmp_path):
    shutil.copytree(SAMPLES / "store-v1/bf16", copy := tmp_path / "copy")
    flip_a_bit(copy / "columns/0-embed/0000000001.bin")
    with pytest.raises(DamagedFileError, match=r"0-embed/0000000001\.bin does not match"):
        list(hl.Loader(opened(copy)))


def test_version_1_is_continued_in_version_2(tmp_path):
    shutil.copytree(SAMPLES / "training-v1/store", copy := tmp_path / "copy")
    before, more = hl.open_store(copy)["x"][:], torch.randn(100, 6)
    reseal(copy / "manifest.json", lambda fields: fields.update(complete=False, shards=[], rows=0))
    with hl.StoreWriter(copy, resume=True) as writer:
        writer.append({"x": more})
    store = hl.open_store(copy)
    assert hl.describe(store)["version"] == 2
    assert torch.equal(store["x"][:], torch.cat([before, more]))
    for file in store["x"].files:
        flip_a_bit(file)
        with pytest.raises(DamagedFileError, match=file.name):
            hl.open_store(copy)["x"][:]
        flip_a_bit(file)

"""Stores that a release wrote open in every later one. Never regenerate these samples."""

from pathlib import Path

import pytest
import torch

import hookline as hl

SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_version_1(dtype):
    store = hl.open_store(SAMPLES / "store-v1" / dtype)
    store.verify()
    tokens = [2, 3, 5, 7, 8, 9]
    assert store["token"][:].tolist() == tokens
    torch.testing.assert_close(store["embed"][:].float(), torch.arange(40.0).view(10, 4)[tokens])
    assert store["position"][:].tolist() == [1, 2, 1, 1, 2, 3]
    assert [store.labels[i] for i in store["target"][:]] == ["cat", "cat", "dog", *["cat"] * 3]
    assert [s.tolist() for s in store.sequences(range(3))] == [[1, 2, 3], [4, 5], [6, 7, 8, 9]]
    assert (store.documents, hl.describe(store)["left_out"]["first_position"]) == (3, 3)

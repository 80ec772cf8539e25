"""An SAE knows whether its rows were pooled."""

import json

import pytest
import torch

import hookline as hl
from tests.stores import reseal


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("pooled"), torch.nn.Sequential(torch.nn.Linear(4, 8))
    batches = [torch.randn(60, 5, 4)]
    return {
        pool: hl.collect(model, "0", batches, folder, str(pool), rows="tokens", pool=pool)
        for pool in (None, "mean", "last")
    }


def train(store, out=None, **options):
    return hl.train_sae(store, latents=16, k=2, rows=64, out=out, kernels="torch", **options)


@pytest.mark.parametrize(("pool", "suits"), [(None, [None, "last"]), ("mean", ["mean"])])
def test_rows_that_were_pooled_another_way_are_warned_of(stores, tmp_path, pool, suits):
    train(stores[pool], tmp_path)
    assert json.loads((tmp_path / "sae.json").read_text())["provenance"].get("pool", 0) == (
        pool or 0
    )
    for used, store in stores.items():
        if used in suits:
            hl.evaluate(tmp_path, store)
            continue
        with pytest.warns(hl.HooklineWarning, match="pooled"):
            hl.evaluate(tmp_path, store)
    with pytest.warns(hl.HooklineWarning, match="pooled"):
        train(stores[None if pool else "mean"], start_from=tmp_path)


def test_a_run_from_before_pooling_was_recorded_is_still_the_same_run(stores, tmp_path):
    sae = train(stores["mean"], tmp_path)
    reseal(tmp_path / "sae.json", lambda fields: fields["provenance"].pop("pool"))
    reseal(tmp_path / "training.json", lambda fields: fields["recipe"]["provenance"].pop("pool"))
    again = train(stores["mean"], tmp_path)
    assert again.provenance.pool is None
    assert hl.evaluate(again, stores["mean"]) == hl.evaluate(sae, stores["mean"])

"""Tensors, arrays, several stores and subsets, and what a run's identity depends on."""

import json
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import hookline as hl
from hookline.errors import InputError
from hookline.feed import budget
from hookline.training import loader_rows
from hookline.training.run import Run
from tests.training import planted

SHORT = {"latents": 48, "k": 3, "rows": 640, "batch_size": 64, "device": "cpu"}


@pytest.fixture(scope="module")
def x():
    return planted.rows(400)


def test_tensors_and_arrays_train_as_a_store_of_them_does(x, tmp_path):
    expected = hl.train_sae(planted.store(tmp_path / "store", x=x), holdout=0, **SHORT)
    np.save(tmp_path / "x.npy", x.numpy())
    backwards = x.flip(0).numpy()[::-1]
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for given in (x, x.clone().requires_grad_(), x.double().numpy(), backwards, mapped):
        planted.assert_same(hl.train_sae(given, **SHORT), expected)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (torch.ones(10, 4, dtype=torch.int64), {}, "not activations"),
        (torch.randn(10), {}, "one vector per row"),
        (1e20 * torch.randn(10, 4), {}, "too large or too small"),
        (1e-25 * torch.randn(10, 4), {}, "too large or too small"),
        (torch.randn(10, 3, 4), {}, "flatten"),
        (torch.randn(1, 4), {}, "1 row"),
        (torch.randn(0, 4), {}, "0 row"),
        (torch.randn(10, 0), {}, "n_input_features"),
        (torch.full((10, 4), torch.nan), {}, "NaN"),
        ({"x": 1}, {}, "Cannot read a int"),
        ([], {}, "one vector per row"),
        (torch.randn(10, 4), {"holdout": 0.2}, "Nothing of a tensor is held out"),
        (torch.randn(10, 4), {"memory": "shared"}, "single store"),
        (torch.randn(10, 4), {"tuning": hl.Tuning(order="blocked")}, "rows on disk"),
    ],
)
def test_rows_that_cannot_be_trained_on_are_refused(given, options, message):
    with pytest.raises(InputError, match=message):
        hl.train_sae(given, **options)


def test_several_stores_train_as_one_and_each_keeps_its_held_out_rows(x, tmp_path):
    stores = [planted.store(tmp_path / str(n), x=part) for n, part in enumerate(x.split(250))]
    kept = [store["x"][store.split()[0].take(range(len(store.split()[0])))] for store in stores]
    sae = hl.train_sae([stores[0], stores[1].path], **SHORT)
    planted.assert_same(sae, hl.train_sae(torch.cat(kept), **SHORT))
    for store in stores:
        result = hl.evaluate(sae, store)
        assert (result.held_out, result.rows) == (True, len(store.split()[1]))


def test_a_subset_trains_on_its_rows_that_are_not_held_out(x, tmp_path):
    store, mask = planted.store(tmp_path, x=x), torch.arange(400) % 7 < 4
    used = mask.clone()
    used[store.split()[1].take(range(len(store.split()[1])))] = False
    assert used.sum() < mask.sum()
    expected = hl.train_sae(x[used], **SHORT)
    for subset in (mask, mask.nonzero()[:, 0].numpy()):
        planted.assert_same(hl.train_sae(store, subset=subset, **SHORT), expected)
    planted.assert_same(hl.train_sae(x, subset=used, **SHORT), expected)


def test_other_activations_of_the_same_data_are_another_run(x, tmp_path):
    stores = [
        hl.open_store(hl.collect(model, "0", x.split(100), tmp_path, name))
        for name in ("first", "second")
        for model in [torch.nn.Sequential(torch.nn.Linear(32, 32))]
    ]
    assert stores[0].fingerprint == stores[1].fingerprint
    for first, second, out in (*stores, "a"), (x, x + 1, "b"):
        hl.train_sae(first, out=tmp_path / out, **SHORT)
        with pytest.raises(InputError, match="rows_checksum was"):
            hl.train_sae(second, out=tmp_path / out, **SHORT)


def test_a_memory_budget_sets_the_window_of_the_blocked_order(tmp_path):
    store = planted.store(tmp_path, x=planted.rows(4000))
    tunings = [hl.Tuning(order="blocked", memory_budget=size) for size in (1.5e6, 4e6, 1e4)]
    train = partial(hl.train_sae, store, latents=16, k=2, rows=4000, batch_size=400)
    with mock.patch.object(Run, "advance", autospec=True, side_effect=Run.advance) as advance:
        train(tuning=tunings[0])
        narrow = advance.call_args.args[-1].loader["window_steps"]
        train(tuning=tunings[1])
    assert narrow < advance.call_args.args[-1].loader["window_steps"]
    with pytest.raises(InputError, match="memory budget of 10"):
        train(tuning=tunings[2])


@pytest.mark.parametrize("order", ["exact", "blocked"])
def test_the_order_depends_on_neither_free_memory_nor_the_rest_of_a_sweep(
    tmp_path, monkeypatch, order
):
    store = planted.store(tmp_path / "store", x=planted.rows(3000), wide=torch.randn(3000, 300))
    monkeypatch.setattr(loader_rows, "_EXACT_ORDER_BYTES", 500_000 if order == "exact" else 0)
    options = {"rows": 640, "batch_size": 64}
    alone = hl.train_sae(store, "x", planted.config(), out=tmp_path / "sae", **options)
    assert json.loads((tmp_path / "sae/training.json").read_text())["recipe"]["order"] == order
    monkeypatch.setattr(budget, "exact_limit", lambda *arguments: 0 if order == "exact" else 2**60)
    plans = {"wide": ("wide", None), "x": ("x", planted.config())}
    planted.assert_same(hl.train_saes(store, plans, **options)["x"], alone)


def test_the_command_takes_arrays_several_stores_subsets_tuning_and_a_start(x, tmp_path, cli):
    np.save(tmp_path / "x.npy", x.numpy())
    flags = ["--rows", 640, "--batch-size", 64, "--device", "cpu"]
    tuning = [
        "--tuning",
        "betas=9/10,0.99",
        "--tuning",
        "dead_after=1e7",
        "--tuning",
        "whiten=False",
        "--tuning",
        "start=random",
    ]
    first = ["train", tmp_path / "x.npy", "--out", tmp_path / "a", "--latents", 48, "--k", 3]
    assert cli(*first, *flags, *tuning, "--subset", "100:", "--kernels", "torch").code == 0
    same = hl.Tuning(betas=(0.9, 0.99), dead_after=10**7, whiten=False, start="random")
    expected = hl.train_sae(x[100:], tuning=same, kernels="torch", **SHORT)
    planted.assert_same(hl.SparseAutoencoder.load(tmp_path / "a"), expected)

    figures = json.loads(cli("eval", tmp_path / "a", tmp_path / "x.npy", "--json").out)
    assert figures["fvu"] == pytest.approx(planted.fvu(expected, x), rel=1e-4)

    stores = [planted.store(tmp_path / str(n), x=part).path for n, part in enumerate(x.split(200))]
    assert (
        cli("train", *stores, "--out", tmp_path / "b", "--start-from", tmp_path / "a", *flags).code
        == 0
    )
    tuned = hl.train_sae(stores, start_from=expected, **SHORT)
    planted.assert_same(hl.SparseAutoencoder.load(tmp_path / "b"), tuned)

    for bad, message in {"whitn=1": "Its fields are", "decay=2": "decay", "decay": "NAME="}.items():
        code, _, err = cli("train", *stores, "--out", tmp_path / "c", "--tuning", bad)
        assert (code, message in err, (tmp_path / "c").exists()) == (1, True, False)

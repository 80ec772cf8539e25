import json
import os
import sys

import numpy as np
import pytest
import torch

import hookline as hl
from hookline.coders import architectures
from hookline.errors import InputError, MissingExtraError
from hookline.training import loader_rows, sparsity
from tests.training import planted

SHORT = {"rows": 1280, "batch_size": 64}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    x = planted.rows(20_000)
    pair = torch.stack([x, 100 * planted.rows(20_000, seed=1)], 1)
    columns = {"x": x, "shifted": x + 50, "scaled": 100 * x, "pair": pair}
    return planted.store(tmp_path_factory.mktemp("planted") / "store", **columns)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "config",
    [
        planted.config("topk"),
        planted.config("batchtopk"),
        planted.config("jumprelu"),
        planted.config("relu"),
        planted.config("relu", k=None, l1_coefficient=0.1),
        planted.config("topk", prefixes=(16, 32)),
        planted.config("batchtopk", prefixes=(16, 32)),
    ],
    ids=lambda c: f"{c.architecture}-{c.k}-{len(c.prefixes)}",
)
def test_each_recovers_a_planted_dictionary_around_a_large_mean(store, config, tmp_path):
    hl.train_sae(store, "shifted", config, rows=100_000, out=tmp_path)
    sae, fresh = hl.SparseAutoencoder.load(tmp_path), planted.rows(2000, seed=5) + 50
    assert planted.recovery(sae.directions) > 0.9
    assert planted.fvu(sae, fresh) < (0.4 if config.architecture == "relu" else 0.25)
    torch.testing.assert_close(sae.directions.norm(dim=1), torch.ones(64))
    if config.k:
        assert sae.encode(fresh).count_nonzero() / 2000 == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_pytorch_back_end_recovers_it_too(store, device):
    config = planted.config("batchtopk")
    sae = hl.train_sae(store, "x", config, rows=100_000, device=device, kernels="torch")
    assert planted.recovery(sae.directions.cpu()) > 0.9


@pytest.mark.parametrize("target", [2, 8])
def test_jumprelu_reaches_its_target_alike_at_any_scale(store, target):
    config, x = planted.config("jumprelu", k=target), store["x"][:2000]
    plans = {site: (site, config) for site in ("x", "scaled")}
    small, large = hl.train_saes(store, plans, rows=40_000, batch_size=128).values()
    assert small.encode(x).count_nonzero() / 2000 == pytest.approx(target, rel=0.1)
    assert large.encode(100 * x).count_nonzero() / 2000 == pytest.approx(target, rel=0.1)
    assert planted.fvu(large, 100 * x) == pytest.approx(planted.fvu(small, x), rel=0.05)


def test_a_matryoshka_prefix_reconstructs_better_than_a_plain_one(store):
    plans = {"plain": ("x", planted.config()), "nested": ("x", planted.config(prefixes=[16]))}
    x, errors = store["x"][:2000], {}
    for name, sae in hl.train_saes(store, plans, rows=70_000).items():
        errors[name] = (sae.decode(sae.encode(x) * (torch.arange(64) < 16)) - x).square().sum()
    assert errors["nested"] < 0.97 * errors["plain"]


def test_components_train_as_independent_autoencoders(store):
    both = hl.train_sae(store, "pair", planted.config(n_components=2), rows=70_000)
    first = hl.train_sae(store, "x", planted.config(), rows=70_000)
    torch.testing.assert_close({n: w[0] for n, w in both.state_dict().items()}, first.state_dict())
    assert planted.recovery(both.directions[1]) > 0.9


def test_an_architecture_is_added_through_two_tables(store, monkeypatch):
    class Squared(sparsity.Relu):
        def backward(self, pre, slopes, weights):
            return {"bias": slopes + pre.values * weights}

    monkeypatch.setitem(architectures.ARCHITECTURES, "squared", architectures.Relu())
    monkeypatch.setitem(sparsity.SPARSITIES, "squared", Squared)
    ours, plain = (
        hl.train_sae(store, "x", planted.config(a), **SHORT) for a in ("squared", "relu")
    )
    assert ours.config.architecture == "squared"
    assert not torch.equal(ours.encoder.weight, plain.encoder.weight)


def test_the_seed_alone_decides_the_result(store):
    first = hl.train_sae(store, "x", seed=1, **SHORT)
    state = torch.manual_seed(7).get_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        again = hl.train_sae(store, "x", seed=1, **SHORT)
    assert torch.equal(torch.get_rng_state(), state)
    planted.assert_same(first, again)
    assert not torch.equal(hl.train_sae(store, "x", seed=2, **SHORT).tied_bias, first.tied_bias)


def test_held_out_rows_leave_no_trace(tmp_path):
    x, document = planted.rows(400), torch.arange(400) // 10
    first = planted.store(tmp_path / "first", x=x, document=document)
    held_out = first.split(0.25, seed=3)[1]
    x[held_out.take(np.arange(len(held_out)))] = 1e3
    second = planted.store(tmp_path / "second", x=x, document=document)
    saes = [hl.train_sae(store, holdout=0.25, seed=3, **SHORT) for store in (first, second)]
    planted.assert_same(*saes)
    assert saes[0].provenance.store_fingerprint == first.fingerprint


def test_exactly_the_rows_asked_for_are_trained_on(tmp_path):
    store = planted.store(tmp_path / "store", x=planted.rows(101))
    hl.train_sae(store, rows=250, batch_size=40, holdout=0, out=tmp_path / "sae")
    assert [line["rows"] for line in metrics(tmp_path / "sae")] == [
        40,
        80,
        101,
        141,
        181,
        202,
        242,
        250,
    ]


@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "jumprelu", "relu"])
@pytest.mark.parametrize(("count", "width"), [(3, 1), (10, 5), (40, 300)])
def test_the_defaults_suit_a_tiny_store(tmp_path, architecture, count, width):
    x = torch.randn(count, width).half()
    store = planted.store(tmp_path / "store", x=x)
    sae = hl.train_sae(store, "x", hl.choose_config(store, architecture=architecture), holdout=0)
    assert planted.fvu(sae, x.float()) < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"site": None}, "4 sites"),
        ({"config": hl.SparseAutoencoderConfig(31, 64)}, "n_input_features=32"),
        ({"config": planted.config(n_components=2)}, "no n_components"),
        ({"config": planted.config("gated", k=None)}, "does not train them"),
        ({"config": {"k": 3}}, "Pass a SparseAutoencoderConfig"),
        ({"site": "pair"}, "n_components=2"),
        ({"rows": 0}, "rows is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"holdout": 1}, "holdout is 1"),
        ({"memory": "lots"}, "'shared', 'distributed'"),
        ({"log_to": "csv"}, "tensorboard, wandb"),
        ({"config": planted.config(), "k": 2}, "Give it or them"),
        ({"site": planted.config()}, "as config="),
        ({"latents": 0}, "latents is 0"),
        ({"latents": 8, "k": 9}, "only 8 latents"),
        ({"architecture": "top"}, "Choose from"),
        ({"kernels": "cuda"}, "'torch', 'numba'"),
        ({"tuning": {"whiten": False}}, "Give a hookline.Tuning"),
        ({"architecture": "relu", "tuning": hl.Tuning(auxiliary_weight=1)}, "AuxK is for"),
        ({"architecture": "batchtopk", "k": 4, "tuning": hl.Tuning(slots=3)}, "cannot hold"),
        ({"subset": []}, "0 row"),
        ({"subset": [5, 5]}, "chosen twice"),
        ({"subset": range(20_001)}, "out of range"),
        ({"start_from": "no/such folder"}, "no file or folder"),
        ({"start_from": hl.SparseAutoencoder(planted.config()), "latents": 9}, "cannot make 9"),
        ({"start_from": hl.SparseAutoencoder(hl.SparseAutoencoderConfig(8, 9))}, "8 wide"),
        ({"latents": 65_536, "k": 65_536, "batch_size": 8192}, "smaller batches"),
        ({"checkpoint_every": 0}, "checkpoint_every is 0"),
        ({"checkpoint_every": 5, "out": None}, "Give out="),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(store, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        hl.train_sae(store, **{"site": "x", "out": tmp_path / "sae", **arguments})
    assert not (tmp_path / "sae").exists()


def test_rows_that_never_vary_are_refused(tmp_path):
    with pytest.raises(InputError, match="all the same"):
        hl.train_sae(planted.store(tmp_path / "store", x=torch.full((50, 8), 0.1)))


@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "relu"])
@pytest.mark.parametrize("rate", [1e3, 1e38])
def test_divergence_is_an_error_and_saves_no_autoencoder(store, tmp_path, architecture, rate):
    with pytest.raises(InputError, match=r"diverged.*learning rate below"):
        hl.train_sae(
            store, "x", planted.config(architecture), learning_rate=rate, out=tmp_path, **SHORT
        )
    assert not (tmp_path / "sae.json").exists()


@pytest.mark.parametrize("sample_rows", [8, 1000], ids=["in a batch", "in the sample"])
def test_a_nan_in_the_rows_is_an_error(sample_rows):
    rows = planted.rows(500)
    rows[0, 0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        hl.train_sae(rows, tuning=hl.Tuning(sample_rows=sample_rows), **SHORT)


def test_a_sweep_reads_each_site_once_and_equals_separate_runs(store, tmp_path, monkeypatch):
    loaders = []

    def counting(*arguments, **options):
        loaders.append(hl.Loader(*arguments, **options))
        return loaders[-1]

    monkeypatch.setattr(loader_rows, "Loader", counting)
    plans = hl.plan_sweep(store, ["x", "shifted"], latents=[48], ks=[2, 4])
    saes = hl.train_saes(store, plans, out=tmp_path, **SHORT)
    assert [loader.state_dict()["step"] for loader in loaders] == [20, 20]
    assert len(saes) == 4
    for name, plan in plans.items():
        planted.assert_same(
            hl.SparseAutoencoder.load(tmp_path / name), hl.train_sae(store, *plan, **SHORT)
        )
    with pytest.raises(InputError, match="cannot name a subfolder"):
        hl.train_saes(store, {"../up": ("x", None)}, out=tmp_path)


def test_a_sweep_takes_lone_values_and_globs(store):
    plans = hl.plan_sweep(store, "s*ed", "batchtopk", 48, 2)
    assert sorted(plans) == ["scaled-batchtopk-48-k2", "shifted-batchtopk-48-k2"]
    with pytest.raises(InputError, match="no column 'y"):
        hl.plan_sweep(store, "y*")


def test_a_batch_larger_than_the_store_is_the_whole_store(tmp_path):
    store, config = planted.store(tmp_path, x=planted.rows(50)), planted.config("batchtopk")
    planted.assert_same(
        *(hl.train_sae(store, "x", config, rows=500, batch_size=n, holdout=0) for n in (50, 4096))
    )


def test_the_command_trains_one_autoencoder(store, tmp_path, cli):
    command = "train", store.path, "--site", "x", "--out", tmp_path, "--k", 3, "--rows", 20_000
    code, out, _ = cli(*command, "--architecture", "batchtopk", "--prefix", 16, "--json")
    sae = hl.SparseAutoencoder.load(tmp_path)
    assert (code, sae.config.prefixes) == (0, (16,))
    assert json.loads(out)["fvu"] == pytest.approx(hl.evaluate(sae, store).fvu)
    code, _, err = cli(*command)
    assert code == 1
    assert "architecture was 'batchtopk' and is now 'topk'" in err


def test_the_command_ends_a_sweep_with_a_table_and_a_plot(store, tmp_path, cli):
    command = "train", store.path, "--site", "x", "--out", tmp_path, "--rows", 5000
    code, out, _ = cli(*command, "--k", 1, "--k", 4)
    sparse, dense = json.loads((tmp_path / "frontier.json").read_text())
    assert code == 0
    assert sparse["fvu"] > dense["fvu"]
    assert f"{dense['fvu']:.3f}" in out
    assert "<svg" in (tmp_path / "frontier.svg").read_text()

    _, out, err = cli(*command, "--k", 1, "--k", 4, "--k", 8, "--json")
    assert err.count("already trained") == 2
    assert [line["k"] for line in json.loads(out)["saes"]] == [1, 4, 8]


def test_figures_reach_every_log(store, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    seen, out = [], tmp_path / "sae"
    # Its system monitor would otherwise look for accelerators and cloud hosts.
    wandb.setup(
        wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
    )
    try:
        hl.train_sae(store, "x", out=out, log_to=["tensorboard", "wandb", seen.append], **SHORT)
    finally:
        wandb.teardown()
    assert metrics(out) == seen
    assert [line["step"] for line in seen] == list(range(1, 21))
    events = EventAccumulator(os.fspath(out / "tensorboard")).Reload().Scalars("fvu")
    assert [event.value for event in events] == pytest.approx([line["fvu"] for line in seen])
    (record,) = out.glob("wandb/offline-run-*/*.wandb")
    assert repr(seen[-1]["fvu"]).encode() in record.read_bytes()


def test_a_missing_logger_names_its_extra(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(MissingExtraError, match=r"\[wandb\]"):
        hl.train_sae(store, "x", log_to="wandb")


def test_rows_that_want_more_slots_than_a_step_has_are_reported(store):
    with pytest.warns(hl.HooklineWarning, match="filled all 3 slots"):
        hl.train_sae(store, "x", planted.config("batchtopk"), tuning=hl.Tuning(slots=3), **SHORT)

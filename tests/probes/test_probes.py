"""Probes, with scikit-learn on the same split as the oracle."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hookline as hl
from hookline.errors import DamagedFileError, InputError
from hookline.probes import features, solvers
from hookline.probes.targets import make_task
from hookline.store import Column

SAMPLE = Path(__file__).parent.parent / "samples" / "probe-v1"
NAMES = ["plain", "rare", "</svg>"]
ROWS, WIDTH = 3000, 24


def write(path, labels=None, **columns):
    with hl.StoreWriter(path, labels=labels, shard_rows=700) as writer:
        writer.append(columns)
    return hl.open_store(path)


def parts(store, seed=0):
    return [rows.take(np.arange(len(rows))) for rows in store.partition([0.7, 0.1, 0.2], seed)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Unbalanced labels by document. The signal grows with the layer; channels are uneven."""
    torch.manual_seed(0)
    document = torch.arange(ROWS) // 5
    target = torch.multinomial(torch.tensor([0.6, 0.1, 0.3]), ROWS // 5, True)[document]
    signal, mixing = torch.randn(3, WIDTH)[target], torch.randn(WIDTH, WIDTH)
    scale = torch.logspace(-1, 1, WIDTH)
    sites = {
        f"h.{layer}": (torch.randn(ROWS, WIDTH) + strength * signal) @ mixing * scale + 50
        for layer, strength in [(10, 1.5), (1, 0), (2, 0.3)]
    }
    path = tmp_path_factory.mktemp("probes") / "store"
    return write(path, NAMES, **sites, document=document, target=target)


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr(features, "_VALUES_PER_BLOCK", 500 * WIDTH)
    monkeypatch.setattr(solvers, "_PANEL", 10)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    ("method", "balanced"),
    [("logistic", False), ("logistic", True), ("ridge", False), ("ridge", True), ("means", False)],
)
def test_agrees_with_scikit_learn(store, monkeypatch, method, balanced, binary):
    monkeypatch.setattr(solvers, "_LEADING_AXES", 16)
    x, y = store["h.2"][:].double().numpy(), store["target"][:].numpy()
    y = y == 1 if binary else y
    train, _, test = parts(store)
    probe = hl.train_probe(store, "h.2", y, method=method, balanced=balanced)
    total, weights = (probe.penalty or 1) * len(train), "balanced" if balanced else None
    oracle = {
        "logistic": make_pipeline(
            StandardScaler(),
            LogisticRegression(C=1 / total, class_weight=weights, tol=1e-8, max_iter=5000),
        ),
        "ridge": make_pipeline(StandardScaler(), RidgeClassifier(total, class_weight=weights)),
        "means": NearestCentroid(),
    }[method].fit(x[train], y[train])

    rows = torch.from_numpy(x[test])
    predicted = np.array(probe.predict(rows))
    assert (predicted == oracle.predict(x[test])).mean() > 0.995
    assert probe.accuracy == pytest.approx((predicted == y[test]).mean())
    assert probe.accuracy == pytest.approx(oracle.score(x[test], y[test]), abs=0.005)
    assert probe.balanced_accuracy == pytest.approx(balanced_accuracy_score(y[test], predicted))
    assert probe.baseline == pytest.approx((y[test] == np.bincount(y[train]).argmax()).mean())
    if method == "logistic":
        chances = probe(rows).softmax(1).detach()
        np.testing.assert_allclose(chances, oracle.predict_proba(x[test]), atol=0.02)


@pytest.mark.parametrize("widest_exact", [WIDTH, 0])
@pytest.mark.parametrize("outputs", [1, 2])
def test_ridge_predicts_values_in_their_own_units(store, monkeypatch, widest_exact, outputs):
    monkeypatch.setattr(solvers, "_WIDEST_EXACT", widest_exact)
    x = store["h.2"][:].double()
    y = (
        (x @ torch.randn(WIDTH, outputs).double()) + 30 * torch.randn(ROWS, outputs) + 1e4
    ).squeeze()
    train, _, test = parts(store)
    probe = hl.train_probe(store, "h.2", y)
    oracle = make_pipeline(StandardScaler(), Ridge(probe.penalty * len(train)))
    oracle.fit(x[train].numpy(), y[train].numpy())
    np.testing.assert_allclose(probe.predict(x[test]), oracle.predict(x[test].numpy()), atol=1)
    assert probe.r2 == pytest.approx(oracle.score(x[test].numpy(), y[test].numpy()), abs=0.01)
    assert (probe.method, probe.accuracy, probe.labels) == ("ridge", None, None)
    assert max(probe.control, probe.baseline) < 0.02 < 0.8 < probe.r2
    assert hl.train_probe(store, "h.2", y.long(), continuous=True).r2 > 0.8


def test_the_penalty_suits_the_data(tmp_path):
    """Few wide rows need a strong penalty; a signal under a large shared noise needs a weak one."""
    y = torch.arange(400) % 2
    wide = torch.randn(400, 20, 30) + 0.12 * y[:, None, None]
    hidden = torch.randn(400, 1) * 100 + torch.randn(400, 2) * 0.1 + torch.stack([y, 0 * y], 1)
    store = write(
        tmp_path / "s", wide=wide, hidden=hidden, scalar=y + 0.1 * torch.randn(400), target=y
    )
    probes = hl.train_probes(store)
    assert probes["wide"].penalty >= 0.1
    assert probes["wide"].accuracy > 0.6
    assert probes["wide"](wide[:6].reshape(2, 3, 20, 30)).shape == (2, 3, 2)
    assert probes["wide"].direction().shape == (20, 30)
    assert probes["hidden"].penalty <= 1e-4
    assert probes["hidden"].accuracy == probes["scalar"].accuracy == 1
    assert probes["scalar"].predict(torch.tensor([0.0, 1.0])) == [0, 1]
    assert hl.train_probe(store, "hidden", penalty=1.0).accuracy < 0.7


@pytest.mark.parametrize("options", [{"penalty": 0.01}, {"method": "ridge"}])
def test_streaming_gives_the_same_probe_from_small_reads(store, monkeypatch, options):
    reads, decode = [], Column.decode

    def counting(column, raw):
        reads.extend([len(raw)] * (column.name == "h.2"))
        return decode(column, raw)

    monkeypatch.setattr(Column, "decode", counting)
    cached = hl.train_probe(store, "h.2", **options)
    assert sum(reads) < 2 * ROWS
    for budget in (0, 60_000):
        reads.clear()
        streamed = hl.train_probe(store, "h.2", memory_budget=budget, **options)
        assert max(reads) <= 500
        assert sum(reads) > 2 * ROWS
        assert streamed.as_dict() == cached.as_dict()
        torch.testing.assert_close(streamed.state_dict(), cached.state_dict(), rtol=0, atol=0)


def test_documents_do_not_leak_into_the_test_rows_or_the_control(tmp_path):
    """Rows give away their document, and documents have arbitrary labels."""
    document = torch.arange(3000) // 30
    x = torch.randn(100, 128)[document] + 0.01 * torch.randn(3000, 128)
    y = (torch.arange(100) % 2)[document]
    store = write(tmp_path / "documents", x=x, document=document, target=y)
    assert hl.train_probe(store).accuracy < 0.8
    assert hl.train_probe(write(tmp_path / "rows", x=x, target=y)).accuracy == 1

    task = make_task(store, "target", None, (0.7, 0.1, 0.2), None, 0)
    real, shuffled = task.train.answers, task.shuffled(0).train.answers
    assert shuffled.view(-1, 30).float().var(1).max() == 0
    assert shuffled.sum() == real.sum()
    assert 0.3 < (shuffled == real).float().mean() < 0.7


@pytest.mark.parametrize("seed", range(3))
def test_two_documents_give_a_warning_and_a_control_at_chance(tmp_path, seed):
    document = torch.arange(1000) // 500
    store = write(tmp_path, x=torch.randn(1000, 4) + 9 * document[:, None], document=document)
    with pytest.warns(hl.HooklineWarning, match="only 2 documents"):
        probe = hl.train_probe(store, "x", "document", method="ridge", seed=seed)
    assert probe.accuracy == 1
    assert probe.control == pytest.approx(0.5, abs=0.12)


def test_unlabelled_rows_may_hold_anything_and_arrays_are_predicted(store):
    x, y = store["h.10"][:], store["target"][:]
    labels = [["a", None, "c"][number] for number in y]
    probe = hl.train_probe(store, "h.10", labels, subset=y != 1, method="ridge")
    assert probe.labels == ["a", "c"]
    assert probe.predict(x[y != 1].numpy()) == [label for label in labels if label]


def test_a_probe_and_an_sae_never_replace_each_other(tmp_path):
    probe, sae = hl.Probe.load(SAMPLE), hl.SparseAutoencoder(hl.SparseAutoencoderConfig(2, 4))
    for name, mine, other in [("probe", probe, sae), ("sae", sae, probe)]:
        mine.save(tmp_path / name)
        with pytest.raises(InputError, match="other files"):
            other.save(tmp_path / name, overwrite=True)
        with pytest.raises(InputError, match=r"not (a probe|an SAE)"):
            other.load(tmp_path / name)
        torch.testing.assert_close(mine.load(tmp_path / name).state_dict(), mine.state_dict())


def test_rare_labels_that_miss_a_split_are_named(store):
    train, validation, test = parts(store)
    y = np.array(NAMES, object)[store["target"][:]]
    y[test[:60]], y[validation[0]], y[train[0]] = "late", "late", "early"
    with pytest.warns(hl.HooklineWarning) as caught:
        probe = hl.train_probe(store, "h.10", list(y))
    assert "No training row has 1 of the labels ('late')" in str(caught[0].message)
    assert "No test row has 1 of the labels ('early')" in str(caught[1].message)
    assert probe.labels == sorted([*NAMES, "early"])
    assert probe.accuracy == pytest.approx(1 - 60 / len(test), abs=0.005)


def test_a_subset_a_constant_channel_and_a_small_dtype(store, tmp_path):
    x, y = store["h.10"][:].clone(), store["target"][:]
    x[:, 3] = 0.1
    small = write(tmp_path / "s", x=x.bfloat16(), label=(y == 2).float()[:, None])
    probe = hl.train_probe(small, target="label", subset=y != 1)
    assert (probe.method, probe.labels) == ("logistic", [0, 1])
    assert sum(probe.as_dict()["rows"].values()) == (y != 1).sum()
    assert probe.accuracy > 0.99
    assert probe.weight[:, 3].tolist() == [0, 0]


def test_directions(store):
    x, y = store["h.10"][:], store["target"][:]
    train = parts(store)[0]
    means = [x[train][y[train] == label].mean(0) for label in range(3)]
    expected = torch.nn.functional.normalize(means[1] - (means[0] + means[2]) / 2, dim=0)
    probe = hl.train_probe(store, "h.10", method="means")
    torch.testing.assert_close(probe.direction("rare"), expected, rtol=0, atol=1e-4)
    for label in (None, "other"):
        with pytest.raises(InputError, match="Choose from: 'plain', 'rare'"):
            probe.direction(label)
    binary = hl.train_probe(store, "h.10", y == 2)
    torch.testing.assert_close(binary.direction(), -binary.direction("0"))
    assert set(binary.predict(x + 1e3 * binary.direction())) == {1}


def test_a_probe_on_latents_finds_the_planted_ones(tmp_path, monkeypatch):
    directions = torch.linalg.qr(torch.randn(32, 32)).Q
    config = hl.SparseAutoencoderConfig(32, 32, architecture="topk", k=8)
    weights = {"encoder.weight": directions, "decoder.weight": directions.T}
    zeros = {"tied_bias": torch.zeros(32), "encoder.bias": torch.zeros(32)}
    sae = hl.SparseAutoencoder.from_weights(config, weights | zeros).train()
    y = torch.multinomial(torch.tensor([0.6, 0.35, 0.05]), 1500, True)
    latents = (torch.rand(1500, 32) < 0.1) * 20.0
    latents[:, [5, 17, 30]] = torch.eye(3)[y] + 0.0
    store = write(tmp_path / "s", x=latents @ directions, target=y)

    probe = hl.train_probe(store, sae=sae, k=3)
    assert probe.latents == [5, 17, 30]
    assert probe.accuracy > 0.99
    assert sae.training
    assert not probe.train().sae.training
    assert probe.direction(2) @ directions[30] > 0.7
    probe.save(tmp_path / "probe")
    loaded, rows = hl.Probe.load(tmp_path / "probe"), store["x"][:]
    torch.testing.assert_close(loaded(rows), probe(rows), rtol=0, atol=0)
    assert (loaded(rows).argmax(1) == y).float().mean() > 0.99
    whole, heights = probe(rows.view(3, 500, 32)), []
    monkeypatch.setattr("hookline.probes.probe._LATENTS_AT_ONCE", 32 * 400)
    probe.sae.encoder.register_forward_hook(lambda _, x, out: heights.append(len(out)))
    torch.testing.assert_close(probe(rows.view(3, 500, 32)), whole)
    assert heights == [400, 400, 400, 300]
    assert probe(rows[:0]).shape == (0, 3)
    with pytest.raises(InputError, match="only 32 latents"):
        hl.train_probe(store, sae=sae, k=33)
    sae.encoder.bias.data[4:] = -1e3
    wrapped = hl.DataParallelWithModelAttributes(sae)
    assert sorted(hl.train_probe(store, sae=wrapped, method="means").latents) == [0, 1, 2, 3]
    with pytest.raises(InputError, match="32 wide"):
        hl.train_probe(write(tmp_path / "t", x=rows[:, :8], target=y), sae=sae)


def test_a_saved_probe_plugs_into_prober(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.GRU(4, 8)), torch.randn(400, 4)
    with torch.no_grad():
        hidden = model(x)[0]
    y = np.where(hidden[:, 0] > hidden[:, 0].median(), "high", "low")
    probe = hl.train_probe(write(tmp_path / "s", **{"0": hidden}), target=y)
    probe.save(tmp_path / "probe")
    loaded = hl.Probe.load(tmp_path / "probe")
    assert loaded.as_dict() == probe.as_dict()
    with hl.Prober(model, {loaded.site: loaded}) as prober:
        scores = prober(x)[1]["0"]
    assert (np.array(loaded.labels)[scores.argmax(1)] == y).mean() > 0.95
    with pytest.raises(InputError, match=r"shape \(\.\.\., 8\)"):
        loaded(x)
    loaded.bias.data += 1
    with pytest.raises(InputError, match="overwrite=True"):
        loaded.save(tmp_path / "probe")


def test_version_1_still_opens():
    probe = hl.Probe.load(SAMPLE)
    assert probe(torch.tensor([3.0, 1])).tolist() == [-2.5, 2.5]
    assert probe.predict(torch.tensor([[3.0, 1], [0, 9]])) == ["yes", "no"]
    assert (probe.site, probe.accuracy, probe.control) == ("h.0", 0.9, 0.5)


@pytest.mark.parametrize("name", ["probe.json", "weights.safetensors"])
def test_a_damaged_probe_names_its_file(tmp_path, name):
    path = shutil.copytree(SAMPLE, tmp_path / "probe") / name
    content = path.read_bytes()
    for damaged in (content[:-3], content.replace(b"2", b"3")):
        path.write_bytes(damaged)
        with pytest.raises(DamagedFileError, match=f"{name}.*Restore"):
            hl.Probe.load(path.parent)
    path.unlink()
    with pytest.raises(DamagedFileError, match=f"{name}.*Restore"):
        hl.Probe.load(path.parent)
    with pytest.raises(InputError, match="is not a probe"):
        hl.Probe.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": None}, "3 sites.*h.1, h.2, h.10"),
        ({"site": "h.22"}, "Did you mean 'h.2'"),
        ({"site": "target"}, "cannot also be the site"),
        ({"target": ["a", "b", np.nan] * (ROWS // 3)}, r"\(float, str\).*subset="),
        ({"target": [[1], [2, 3]] * (ROWS // 2)}, "as many numbers"),
        ({"target": "label"}, "no column 'label'"),
        ({"target": [0, 1]}, "3,000 rows"),
        ({"target": [None] * ROWS}, "dtype object"),
        ({"target": ["same"] * ROWS}, "Every training row has the label 'same'"),
        ({"target": np.full(ROWS, 0.5)}, "constant"),
        ({"target": np.full(ROWS, np.nan)}, "NaN"),
        ({"target": np.linspace(0, 1, ROWS), "method": "logistic"}, "fractions"),
        ({"target": np.linspace(0, 1, ROWS), "balanced": True}, "no classes"),
        ({"target": np.arange(ROWS)}, "continuous"),
        ({"method": "svm"}, "'logistic', 'ridge', 'means'"),
        ({"method": "means", "penalty": 1}, "no penalty"),
        ({"method": "means", "continuous": True}, "needs classes"),
        ({"penalty": 0}, "positive"),
        ({"k": 4}, "Give an SAE"),
        ({"split": (0.8, 0.2)}, "three positive fractions"),
        ({"subset": [0]}, "subset leaves no"),
    ],
)
def test_mistakes_are_explained(store, options, message):
    with pytest.raises(InputError, match=message):
        hl.train_probe(store, **{"site": "h.2", **options})


def test_the_command_prints_a_table_and_writes_probes_and_a_plot(cli, store, tmp_path):
    out = tmp_path / "out"
    lines = cli("probe", store.path, "--out", out).out.splitlines()
    assert lines[2].split() == ["Site", "Accuracy", "Balanced", "Shuffled", "Majority", "Penalty"]
    assert [line.split()[0] for line in lines[3:6]] == ["h.1", "h.2", "h.10"]
    texts = {element.text for element in ElementTree.parse(out / "probes.svg").iter()}
    assert {"Shuffled labels", "Majority baseline", "Site: h.*", "10"} <= texts

    assert "--overwrite" in cli("probe", store.path, "--out", out).err
    assert "other files" in cli("probe", store.path, "--out", store.path, "--overwrite").err
    done = cli("probe", store.path, "--site", "h.1*", "--out", out, "--overwrite", "--json")
    empty, full = json.loads(done.out)["probes"]
    assert empty["accuracy"] == pytest.approx(empty["baseline"], abs=0.02)
    assert full["accuracy"] > 0.99 > full["baseline"] + 0.05 > full["control"]
    assert hl.Probe.load(full["path"]).labels == NAMES
    assert "R²" in cli("probe", store.path, "--target", "document", "--continuous").out
    unlabelled = write(tmp_path / "plain", x=torch.randn(9, 2))
    assert "--label-column" in cli("probe", unlabelled.path).err


def test_site_names_stay_inside_the_folder(store, tmp_path):
    probe = hl.train_probe(store, "h.10", method="means")
    folders = hl.save_probes(dict.fromkeys(["..", "../a", "a/b", "a:b", "<b>"], probe), tmp_path)
    assert len(set(folders.values())) == 5
    assert {folder.resolve().parent for folder in folders.values()} == {tmp_path}
    assert ElementTree.parse(tmp_path / "probes.svg").getroot().tag.endswith("svg")


def test_running_out_of_memory_names_the_budget(store, cli, monkeypatch):
    monkeypatch.setattr(features.Features, "_keep", lambda *_: torch.empty(2**50))
    failed = cli("probe", store.path, "--memory-budget", 10**6)
    assert failed.code == 1
    assert "Lower memory_budget (--memory-budget)" in failed.err


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["logistic", "ridge", "means"])
def test_cuda_gives_the_same_accuracy_also_in_deterministic_mode(store, method, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        on_cpu, on_gpu = (
            hl.train_probe(store, "h.2", method=method, device=d) for d in ("cpu", "cuda")
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert on_gpu.accuracy == pytest.approx(on_cpu.accuracy, abs=0.005)
    assert on_gpu(store["h.2"][:5].cuda()).is_cuda


@pytest.mark.parametrize("kind", ["ids", "floats", "strings", "mixed"])
def test_rows_labelled_minus_100_are_left_out_and_counted(store, kind):
    target, known = store["target"][:] == 0, torch.arange(ROWS) % 3 > 0
    ids = torch.where(known, target, -100)
    given = {
        "ids": ids,
        "floats": ids.float(),
        "strings": ids.numpy().astype(str),
        "mixed": [-100 if label < 0 else "ab"[label] for label in ids.tolist()],
    }[kind]
    probe = hl.train_probe(store, "h.2", given, penalty=0.1)
    expected = hl.train_probe(store, "h.2", target, penalty=0.1, subset=known)
    assert (len(probe.labels), probe.unlabelled, expected.unlabelled) == (2, ROWS // 3, 0)
    assert torch.equal(probe.weight, expected.weight)
    assert (probe.accuracy, probe.baseline) == (expected.accuracy, expected.baseline)


def test_minus_100_is_no_label_among_named_ones_and_a_value_among_values(tmp_path, cli):
    x, target = torch.randn(300, 4), torch.tensor([0, 1, -100]).repeat(100)
    named = write(tmp_path / "named", ["a", "b"], x=x, target=target)
    assert "100 labelled -100 are left out" in cli("probe", named.path, "--out", tmp_path / "p").out
    assert hl.Probe.load(tmp_path / "p/x").unlabelled == 100
    assert hl.train_probe(named, "x", target, continuous=True).unlabelled == 0
    assert hl.train_probe(named, "x", target * torch.where(target > 0, 0.5, 1)).unlabelled == 0
    with pytest.raises(InputError, match="Every train row has the label -100"):
        hl.train_probe(named, "x", [-100] * 300)

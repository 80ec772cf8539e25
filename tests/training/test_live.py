"""Training from a running model."""

import json
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from unittest import mock

import pytest
import torch

import hookline as hl
from hookline.errors import InputError
from hookline.training.run import Run
from tests import tiny
from tests.processes import torchrun
from tests.stores import assert_same_rows
from tests.training import live_job, planted
from tests.training.live_job import STREAM, TRAINING

TEXTS = [one["text"] for one in tiny.records(200)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.gpt2(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture(scope="module")
def model(folder):
    return hl.load_model(folder)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("data"), 200)


@pytest.fixture(autouse=True)
def _large_corpus(monkeypatch):
    tiny.read_little_ahead(monkeypatch.setattr)


def stream(model, data, **options):
    return hl.stream(model, data, **STREAM | options)


def train(model, data, out=None, training=(), **options):
    options_of_run = TRAINING | ({"out": out, "checkpoint_every": 3} if out else {})
    return hl.train_sae(stream(model, data, **options), **options_of_run | dict(training))


@contextmanager
def watching():
    """Yields a list of each step's rows and learning rate."""
    advance, steps = Run.advance, []

    def note(run, graphs, rows, lengths, position):
        steps.append((rows.inputs.clone(), position.rate(run.recipe)))
        advance(run, graphs, rows, lengths, position)

    with mock.patch.object(Run, "advance", note):
        yield steps


@contextmanager
def positions_run(model):
    counts = []
    embedding = model.module.transformer.wte
    with embedding.register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel())):
        yield counts


def test_every_row_comes_once_shuffled_and_no_held_out_document_comes(model, tmp_path):
    # Random ids make every row unlike any other.
    ids = torch.randint(256, (200, 50))
    ids[:, 0] = torch.arange(200)
    ids = [one for whole in ids for one in (whole[:32], whole[:32].flip(0)[: 5 + whole[0] % 20])]
    source = stream(model, ids)
    with watching() as steps:
        hl.train_sae(source, **TRAINING)
    store = hl.open_store(hl.collect_from(model, ids, out=tmp_path, dtype="fp32", context=32))
    order = (store["sequence"][:] * 100 + store["position"][:]).argsort()
    rows, documents = store[store.sites[0]][:][order], store["document"][:][order]
    distances, found = torch.cdist(torch.cat([x for x, _ in steps]), rows).min(1)
    held = source.held_out()
    assert distances.max() < 0.02
    assert 500 <= len(held) < 532
    assert sorted(found.tolist()) == list(range(len(held), len(held) + 6000))
    assert set(held["document"][:].tolist()).isdisjoint(documents[found].tolist())
    assert ((found - len(held)) // 1000).tolist() == [n // 1000 for n in range(6000)]
    assert len(documents[found[:150]].unique()) > 30


@pytest.mark.parametrize("step", [4, 21, 40])
def test_a_stopped_run_computes_one_buffer_again_and_ends_the_same(model, data, tmp_path, step):
    with planted.stopping_after(step):
        train(model, data, tmp_path)
    with positions_run(model) as counts, watching() as steps:
        resumed = train(model, data, tmp_path)
    planted.assert_same(resumed, train(model, data))
    assert len(steps) == 42 - step // 3 * 3
    # A buffer has seven steps. The first rows are run twice: for their shapes, and to compare them.
    buffers = len(steps) // 7 + 1
    assert 1000 * buffers < sum(counts) < 1.2 * (1000 * buffers + 2 * 512)


def test_other_data_options_or_steering_are_refused(model, data, tmp_path):
    with planted.stopping_after(31):
        train(model, TEXTS, tmp_path)
    with pytest.raises(InputError, match="the stream's buffer was 1000"):
        train(model, TEXTS, tmp_path, buffer=2000)
    with pytest.raises(InputError, match="the stream's data"):
        train(model, TEXTS[1:], tmp_path)
    late = [*TEXTS[:25], *(one.upper() for one in TEXTS[25:])]
    with pytest.raises(
        InputError, match="has changed since this run began, at or before row 4,000"
    ):
        train(model, late, tmp_path)
    with (
        hl.edit(model.module, {"transformer.h.0": lambda x: 2 * x}),
        pytest.raises(InputError, match="steered or edited"),
    ):
        train(model, TEXTS, tmp_path)
    planted.assert_same(train(model, TEXTS, tmp_path), train(model, TEXTS))


@pytest.mark.parametrize("tokens", [10_000, 10**8])
def test_data_that_ends_early_gives_as_good_a_coder_and_resumes(model, tmp_path, tokens):
    short = partial(train, model, TEXTS[:70], tokens=tokens)
    warns = partial(pytest.warns, hl.HooklineWarning, match=rf"ends after \d,\d+ of the {tokens:,}")
    with warns(), watching() as steps:
        unbroken = short()
    rates = [rate for _, rate in steps]
    assert 40 < len(steps) < 110
    assert rates[-1] < 0.15 * max(rates)
    whole = stream(model, TEXTS[:70], tokens=None)
    rows = whole.held_out()[whole.sites[0]][:]
    assert planted.fvu(unbroken, rows) < 1.1 * planted.fvu(hl.train_sae(whole, **TRAINING), rows)
    with warns(), planted.stopping_after(len(steps) - 2):
        short(tmp_path)
    planted.assert_same(short(tmp_path), unbroken)


def test_a_file_that_was_edited_before_the_saved_place_is_not_called_invalid(model, tmp_path):
    data = tiny.corpus(tmp_path, 200)
    with planted.stopping_after(66):
        train(model, data, tmp_path / "sae", tokens=12_000)
    lines = data.read_text().splitlines(keepends=True)
    data.write_text("".join(lines[:50] + lines[51:]))
    with pytest.raises(InputError, match=r"^The data has changed since this run began"):
        train(model, data, tmp_path / "sae", tokens=12_000)


def test_small_data_is_planned_for_and_can_be_counted(model):
    with pytest.warns(hl.HooklineWarning, match="Training is planned for those"):
        small = stream(model, TEXTS[:12])
    whole = stream(model, TEXTS, tokens=None)
    for source, texts in ((small, TEXTS[:12]), (whole, TEXTS)):
        rows = sum(len(one) - -(-len(one) // 32) for one in texts)
        assert len(source) + len(source.held_out()) == rows


def test_rows_that_fit_in_the_buffer_are_computed_once_for_many_epochs(model, data):
    source = stream(model, data, tokens=600)
    with positions_run(model) as counts, watching() as steps:
        hl.train_sae(source, **TRAINING)
    assert sum(len(rows) for rows, _ in steps) == 30 * 600
    assert sum(counts) < 1500


def test_an_endless_generator_is_read_once(model, tmp_path):
    planted.assert_same(train(model, cycle(TEXTS)), expected := train(model, TEXTS))
    with planted.stopping_after(31):
        train(model, cycle(TEXTS), tmp_path)
    planted.assert_same(train(model, cycle(TEXTS), tmp_path), expected)
    with pytest.raises(InputError, match="Give tokens="):
        stream(model, cycle(TEXTS), tokens=None)
    with pytest.raises(InputError, match="can be read only once"):
        train(model, cycle(TEXTS), training={"rows": 12_000})
    used = stream(model, cycle(TEXTS))
    hl.train_sae(used, **TRAINING)
    with pytest.raises(InputError, match="has been read already"):
        hl.train_sae(used, **TRAINING)


def test_every_kind_of_coder_trains_from_one_pass(model, data, tmp_path):
    other = hl.load_model(tiny.gpt2(tmp_path / "other", layers=2, seed=1))
    mlps, twin = (stream(one, data, sites=model.mlp_sites()) for one in (model, other))
    reads, writes = mlps.sites[:2]
    plans = hl.plan_sweep(mlps, [reads, writes], latents=64, ks=[4, 8])
    calls = {
        "transcoder": partial(hl.train_transcoder, mlps, reads, writes, **TRAINING),
        "set": partial(hl.train_transcoders, mlps, skip=True, **TRAINING),
        "cross-layer": partial(hl.train_transcoders, mlps, cross_layer=True, **TRAINING),
        "crosscoder": partial(hl.train_crosscoder, [(mlps, reads), (twin, reads)], **TRAINING),
        "sweep": partial(hl.train_saes, mlps, plans, batch_size=150),
    }
    held = [one.held_out() for one in (mlps, twin)]
    for name, call in calls.items():
        with positions_run(model) as counts:
            coder = call(out=tmp_path / name)
        assert 6000 < sum(counts) < 9000, name
        coder = next(iter(coder.values())) if name == "sweep" else coder
        result = hl.evaluate(coder, held if name == "crosscoder" else held[0], loss_tokens=0)
        assert result.held_out, name
        assert result.fvu < 0.8, name


def test_what_a_stream_cannot_do_is_refused_with_the_remedy(model, data, tmp_path):
    source = stream(model, data)
    sae = hl.train_sae(source, **TRAINING)
    for call in (
        partial(hl.evaluate, sae, source),
        partial(hl.write_report, sae, source, tmp_path / "page.html"),
        partial(hl.top_examples, sae, source, [0]),
        partial(hl.Loader, source),
        partial(hl.train_probe, source),
    ):
        with pytest.raises(InputError, match=r"stream\.held_out\(\)"):
            call()
    for message, call in {
        "Give held_out=": partial(hl.train_sae, source, holdout=0.5),
        "has only its buffer": partial(hl.train_sae, source, memory="shared"),
        "cannot fill a batch": partial(hl.train_sae, source, batch_size=2000),
        "one stream, not a list": partial(hl.train_sae, [source, source]),
        "cannot be int8": partial(stream, model, data, dtype="int8"),
        "holds nothing out": stream(model, data, held_out=0).held_out,
        "Give a smaller buffer": partial(stream, model, data, tokens=10**13, buffer=10**12),
        "Give more data": partial(stream, model, TEXTS[:1]),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_the_command_trains_live_and_skips_what_is_done(folder, data, tmp_path, cli):
    job = "run", "--model", folder, "--data", data, "--tokens", 6000, "--out", tmp_path, "--json"
    code, out, err = cli(*job, "--live", "--buffer", 2048, "--held-out", 1000)
    assert code == 0, err
    result = json.loads(out)
    assert result["held_out"]
    assert 1000 <= result["rows"] == len(hl.open_store(result["store"])) < 1400
    assert result["fvu"] < 0.5
    again = cli(*job, "--live", "--buffer", 2048, "--held-out", 1000)
    assert json.loads(again.out) == result
    assert "already trained" in again.err
    assert "--live" in cli(*job, "--buffer", 2048).err
    assert "live_held_out was" in cli(*job).err
    small = cli(*job, "--live", "--buffer", 100, "--batch-size", 256, "--overwrite")
    assert "cannot fill a batch" in small.err
    assert len(hl.open_store(result["store"])) == result["rows"]


def test_ranks_share_the_work_and_give_the_result_of_one(model, folder, data, tmp_path):
    with planted.stopping_after(11):
        train(model, data, tmp_path / "resumed")
    job = torchrun(2, live_job.__file__, folder, data, tmp_path)
    assert job.returncode == 0, job.stderr
    with positions_run(model) as counts:
        alone = train(model, data)
    planted.assert_same(hl.load_coder(tmp_path / "unbroken"), alone, 2e-3)
    planted.assert_same(train(model, data, tmp_path / "resumed"), alone, 2e-3)
    one_batch = train(model, data, training={"rows": 300}, **live_job.ONE_BATCH)
    planted.assert_same(hl.load_coder(tmp_path / "one batch"), one_batch, 2e-3)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert 0.7 < first["characters"] / second["characters"] < 1.4
    assert first["characters"] + second["characters"] < 12_000
    assert max(first["positions"], second["positions"]) < 0.7 * sum(counts)

    assert_same_rows(tmp_path / "held-out", stream(model, data).held_out(tmp_path / "own").path)
    assert_same_rows(
        tmp_path / "store", hl.collect_from(model, data, out=tmp_path / "s", context=32)
    )

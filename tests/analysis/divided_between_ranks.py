"""Evaluation and reports on several ranks, against one. `parallel/test_ranks.py` runs this."""

import json
import shutil
from collections import Counter

import pytest
import torch

import hookline as hl
from hookline.analysis import encoding, losses, reconstruction
from hookline.analysis.examples import find_examples
from hookline.coders import Coder
from hookline.errors import HooklineWarning, InputError
from hookline.store.trees import leaves
from tests import made_coders, tiny
from tests.analysis.test_evaluation import linear_sae
from tests.analysis.test_examples import exact_sae, growing_rows, write
from tests.parallel.fixtures import is_last


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """A model that all ranks see, and a copy of its store that only this rank knows of."""
    world, own = hl.get_global_communicator(), tmp_path_factory.mktemp("own")
    shared = world.broadcast_object(own / "shared")
    world.on_first_rank(lambda: (tiny.gpt2(shared / "model", layers=2), tiny.corpus(shared, 12)))
    model = hl.load_model(shared / "model")
    options = {"sites": model.mlp_sites(), "context": 32, "out": shared / "store"}
    collected = hl.collect_from(model, shared / "corpus.jsonl", **options)
    return model, hl.open_store(shutil.copytree(collected, own / "store"))


@pytest.fixture
def small_batches(monkeypatch):
    """So that the ranks take several turns, the last of them uneven."""
    monkeypatch.setattr(encoding, "_BATCH_ROWS", 29)
    monkeypatch.setattr(reconstruction, "_NUMBERS_AT_ONCE", 29 * tiny.WIDTH)
    monkeypatch.setattr("hookline.analysis.diffing._NUMBERS_AT_ONCE", 58 * tiny.WIDTH)
    monkeypatch.setattr(losses, "_TOKENS_AT_ONCE", 256)


def coder_of(kind, sites):
    if kind == "set":
        return made_coders.transcoders(sites, tiny.WIDTH, cross_layer=True)
    if kind == "transcoder":
        return made_coders.transcoder(tiny.WIDTH, tiny.WIDTH, sites[0], sites[1:2])
    if kind == "crosscoder":
        return made_coders.crosscoder([tiny.WIDTH] * 2, [{"site": site} for site in sites[::2]])
    sae = linear_sae(tiny.WIDTH, 0.7)
    sae.provenance = hl.coders.Provenance(site=sites[1])
    return sae


def count_work(monkeypatch):
    """The rows that this rank encodes from stores, and the sequences that it takes losses of."""
    done, encode, summed = Counter(), Coder.encode_sparse, losses._Passes.summed_losses

    def encoding_rows(coder, x, **options):
        done["rows"] += len(x)
        return encode(coder, x, **options)

    def summing(passes):
        done["sequences"] += len(passes.ids)
        rows, sums = done["rows"], summed(passes)
        done["rows"] = rows
        return sums

    monkeypatch.setattr(Coder, "encode_sparse", encoding_rows)
    monkeypatch.setattr(losses._Passes, "summed_losses", summing)
    return done


@pytest.mark.parametrize("kind", ["sae", "transcoder", "set", "crosscoder"])
def test_shares_give_the_figures_and_the_page_of_one_process(
    comm, text, small_batches, tmp_path, monkeypatch, kind
):
    model, store = text
    coder, done = coder_of(kind, model.mlp_sites()), count_work(monkeypatch)

    def analyse(page, **ranks):
        done.clear()
        figures = hl.evaluate(coder, store, model=model, loss_tokens=600, **ranks)
        report = hl.write_report(coder, store, page, evaluation=figures, model=model, **ranks)
        return figures, report, Counter(done)

    figures, report, work = analyse(tmp_path / "together.html", comm=comm)
    assert report.path.exists() == (comm.get_rank() == 0)
    results, shares = comm.all_gather_object((figures, report[1:])), comm.all_gather_object(work)
    if comm.get_rank() == 0:  # The others wait, so a call without comm that is collective hangs.
        figures, alone, whole = analyse(tmp_path / "alone.html")
        spliced = figures.parts.values() if kind == "crosscoder" else [figures]
        assert all(one.kl > 0 for one in spliced)
        assert results == [(figures, alone[1:])] * comm.get_size()
        assert report.path.read_bytes() == alone.path.read_bytes()
        assert sum(shares, Counter()) == whole
        assert max(share["rows"] for share in shares) < 1.3 * whole["rows"] / comm.get_size()
        assert max(share["sequences"] for share in shares) < whole["sequences"]


@pytest.mark.parametrize("batch", [7, 500, 4096])
def test_ties_and_bins_that_widen_on_one_rank(comm, tmp_path, monkeypatch, batch):
    """With the larger batches, some ranks get no rows."""
    monkeypatch.setattr(encoding, "_BATCH_ROWS", batch)
    sae, x = exact_sae("topk", k=4), growing_rows()
    store = write(tmp_path / "store", x=x, token=torch.arange(len(x)))
    together, alone = (find_examples(sae, store, top=12, comm=ranks) for ranks in (comm, None))
    for name in ("density", "histogram", "bin_width", "top", "spread"):
        ours, theirs = (leaves(getattr(found, name)).values() for found in (together, alone))
        assert [one.tolist() for one in ours] == [one.tolist() for one in theirs]
    assert (alone.top.values[:, 0] == alone.top.values[:, 1])[alone.density > 0].any()


def test_more_ranks_than_batches(comm):
    sae, rows = linear_sae(4, 0.5), torch.randn(50, 4)
    assert hl.evaluate(sae, rows, comm=comm) == hl.evaluate(sae, rows)


def test_one_ranks_trouble_reaches_all(comm, text, tmp_path):
    model, store = text
    last, sae, rows = is_last(comm), linear_sae(4, 0.5), torch.randn(90, 4)
    for coder, data, options, message in [
        (linear_sae(4, 0.5 + last), rows, {}, "different coders"),
        (sae, rows + last, {}, "different rows"),
        (sae, rows, {"subset": range(last, 80 + last)}, "different arguments"),
        (sae, tmp_path / "missing" if last else rows, {}, "is not a store"),
    ]:
        with pytest.raises(InputError, match=message):
            hl.evaluate(coder, data, comm=comm, **options)

    rows[-1] = torch.nan  # Only the last rank reads it.
    transcoder = made_coders.transcoder(4, 4, "a", ["b"])
    with pytest.raises(InputError, match="NaN"):
        hl.evaluate(transcoder, {"a": rows, "b": torch.randn(90, 4)}, batch_size=9, comm=comm)
    pair = made_coders.crosscoder([4, 4])
    with pytest.raises(InputError, match="NaN"):
        hl.compare_models(pair, [rows, rows], batch_size=9, comm=comm)

    sae, page = coder_of("sae", model.mlp_sites()), tmp_path / "page.html"
    with pytest.warns(HooklineWarning, match="loss was not measured"):
        assert hl.evaluate(sae, store, model=tmp_path if last else model, comm=comm).kl is None
    if comm.get_rank() == 0:
        page.write_text("mine")
    with pytest.raises(InputError, match="is not a Hookline report"):
        hl.write_report(sae, store, page, comm=comm)


def test_commands_divide_the_rows_and_print_once(
    comm, text, small_batches, folder, tmp_path, monkeypatch, cli
):
    store, coder, page = text[1], folder / "sae", tmp_path / "page.html"
    done = count_work(monkeypatch)
    shape = ["--site", store.sites[0], "--latents", 12, "--k", 2, "--kernels", "torch"]
    for command in [
        ["train", store.path, "--out", coder, "--rows", 512, "--holdout", 0.5, *shape],
        ["eval", coder, store.path, "--loss-tokens", 0],
        ["report", coder, store.path, "--out", page],
    ]:
        done.clear()
        code, out, err = cli(*command, "--json")
        assert code == 0, err
        assert done["rows"] > 0
        assert json.loads(out) if comm.get_rank() == 0 else out + err == ""
    assert page.exists() == (comm.get_rank() == 0)

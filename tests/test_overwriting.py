"""`overwrite=True` replaces what Hookline wrote, and can cost a user nothing else."""

import json
import pickle
from functools import partial

import pytest
import torch

import hookline as hl
from hookline._locking import locked
from hookline.errors import InputError, StateError
from tests import tiny
from tests.stores import write
from tests.training import planted

ROWS = torch.arange(400.0).view(100, 4).sin()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "-lock" not in path.name)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def writer(out, size, **options):
    return write(out, {f"x{size}": ROWS[:size]}, shard_rows=8, **options)[f"x{size}"][:]


def converter(out, size, **options):
    source = write(out.with_name("source"), ROWS[:size], overwrite=True)
    return hl.open_store(hl.convert_store(source, out, "fp16", **options))["x"][:]


def trainer(out, size, **options):
    return hl.train_sae(
        ROWS, latents=size, k=2, rows=64, out=out, kernels="torch", **options
    ).encoder.weight


def collector(out, size, batches=None, **options):
    model, batches = torch.nn.Sequential(torch.nn.Tanh()), batches or ROWS[:size].split(8)
    return hl.open_store(hl.collect(model, "0", batches, out.parent, out.name, **options))["0"][:]


chunker = partial(collector, format="pt")
WRITERS = pytest.mark.parametrize(
    "call", [writer, converter, trainer, collector, pytest.param(chunker, id="chunker")]
)


@WRITERS
def test_an_overwritten_folder_is_like_a_new_one(call, tmp_path):
    call(tmp_path / "out", 40)
    with pytest.raises(InputError, match="overwrite=True"):
        call(tmp_path / "out", 20)
    again = call(tmp_path / "out", 20, overwrite=True)
    assert torch.equal(again, call(tmp_path / "new", 20, overwrite=True))
    names = ({p.relative_to(f) for p in f.rglob("[!.]*")} for f in tmp_path.glob("[no]??"))
    assert next(names) == next(names)


@WRITERS
def test_nothing_else_is_ever_removed(call, tmp_path):
    out = tmp_path / "out"
    call(out, 40)
    before = contents(out)
    with locked(out), pytest.raises(StateError, match="Another writer"):
        call(out, 20, overwrite=True)
    for name in ("notes.txt", "columns/1.bin", "checkpoints/step-1/mine.pt", "items.json"):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
        with pytest.raises(InputError, match=f"holds '{name}', which Hookline did not write"):
            call(out, 20, overwrite=True)
        (out / name).unlink()
    (out / "linked").symlink_to(tmp_path)
    with pytest.raises(InputError, match="'linked'"):
        call(out, 20, overwrite=True)
    (out / "linked").unlink()
    assert contents(out) == before


@WRITERS
@pytest.mark.parametrize("name", ["manifest.json", "training.json", "sae.json"])
def test_a_familiar_name_does_not_make_a_folder_ours(call, name, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / name).write_text(json.dumps({"mine": 1}))
    with pytest.raises(hl.HooklineError, match=name):
        call(out, 20, overwrite=True)
    assert [path.name for path in out.iterdir()] == [name]


def test_bad_arguments_and_the_calls_own_input_cost_nothing(tmp_path):
    store, sae = write(tmp_path / "store", ROWS), tmp_path / "sae"
    trainer(sae, 8)
    (tmp_path / "alias").symlink_to(store.path)
    before = contents(store.path), contents(sae)
    for options in ({"k": 9, "latents": 8}, {"kernels": "none"}, {"latents": 10**12}):
        with pytest.raises(InputError):
            hl.train_sae(store, out=sae, overwrite=True, **options)
    with pytest.raises(InputError, match="This call reads"):
        hl.train_sae(store, start_from=sae / "sae.json", out=sae, overwrite=True)
    with pytest.raises(InputError, match="part of a training run"):
        hl.train_sae(store, out=store.path, overwrite=True)
    with pytest.raises(InputError, match="This call reads"):
        hl.convert_store(store, tmp_path / "alias", "fp16", overwrite=True)
    with pytest.raises(InputError, match="same number of rows"):
        write(store.path, {"x": ROWS, "y": ROWS[:3]}, overwrite=True)
    with (
        pytest.raises(InputError, match="read by the call that would overwrite it"),
        hl.StoreWriter(store.path, overwrite=True) as again,
    ):
        again.append({"x": store["x"][:10]})
    assert (contents(store.path), contents(sae)) == before
    assert torch.equal(store["x"][:], ROWS)


def test_an_open_store_never_gives_the_rows_that_replaced_its_own(tmp_path):
    old = write(tmp_path, ROWS, shard_rows=8)
    old["x"].gather([0])  # Now one shard is mapped, and the others are not.
    write(tmp_path, ROWS, shard_rows=8, overwrite=True)
    assert torch.equal(old["x"].gather([0, 50]), ROWS[[0, 50]])

    sent, loader = pickle.dumps(old), hl.Loader(old, batch_size=10)
    write(tmp_path, -ROWS, shard_rows=8, overwrite=True)
    for read in (
        lambda: old["x"].gather([0, 99]),
        lambda: old["x"][:],
        lambda: pickle.loads(sent)["x"][0],
        lambda: next(iter(loader)),
        lambda: hl.train_sae(old, latents=8, k=2),
        old.verify,
    ):
        with pytest.raises(StateError, match="overwritten since it was opened"):
            read()
    assert torch.equal(hl.open_store(tmp_path)["x"][:], -ROWS)


def test_chunks_are_replaced_if_interrupted_but_not_if_another_library_wrote_them(tmp_path):
    def interrupted():
        yield ROWS
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        chunker(tmp_path, 0, interrupted())
    chunker(tmp_path, 40, overwrite=True)
    old = hl.CollectedDataset(tmp_path)
    with pytest.raises(InputError, match="read by the call"):
        chunker(tmp_path, 0, (old[row]["0"][None] for row in range(3)), overwrite=True)
    chunker(tmp_path, 20, overwrite=True)
    with pytest.raises(StateError, match="overwritten"):
        old[0]
    (tmp_path / "info.json").write_text(
        json.dumps(json.loads((tmp_path / "info.json").read_text()))
    )
    with pytest.raises(InputError, match="Hookline did not write"):
        chunker(tmp_path, 20, overwrite=True)


def test_a_whole_run_is_replaced_once_its_arguments_are_sound(tmp_path):
    model, out = hl.load_model(tiny.gpt2(tmp_path / "model", layers=1)), tmp_path / "run"
    texts = [record["text"] for record in tiny.records(12)]
    run = partial(hl.run, out, model, rows=64, kernels="torch", overwrite=True)
    run(texts, latents=16, k=2)
    before = contents(out)
    for data, options in [([], {}), (texts, {"site": "none"}), (texts, {"latents": 4, "k": 5})]:
        with pytest.raises(InputError):
            run(data, **options)
    (out / "sae/notes.txt").touch()
    with pytest.raises(InputError, match=r"sae/notes\.txt"):
        run(texts[:8])
    (out / "sae/notes.txt").unlink()
    assert contents(out) == before
    result = run(texts[:8], latents=24, k=2)
    assert hl.open_store(result.store).documents == 8
    assert "24 latents" in result._repr_html_()
    assert f"fvu={result.evaluation.fvu:.3g}" in repr(result)


def test_a_sweep_replaces_its_own_runs_and_leaves_the_others(tmp_path, cli):
    store, out = planted.store(tmp_path / "store", x=planted.rows(200)), tmp_path / "sweep"
    plans = hl.plan_sweep(store, latents=[8, 16, 24], ks=2)
    stop = planted.interrupt_at(3)
    with pytest.raises(KeyboardInterrupt):
        hl.train_saes(store, plans, out=out, rows=256, checkpoint_every=2, log_to=stop)
    other = contents(out / "x-topk-24-k2")
    command = ["train", store.path, "--out", out, "--latents", 8, "--latents", 16, "--k", 2]
    assert "--overwrite" in cli(*command, "--rows", 64).err
    assert cli(*command, "--rows", 64, "--overwrite").code == 0
    assert not (out / "x-topk-8-k2/checkpoints").exists()
    assert contents(out / "x-topk-24-k2") == other

"""Transcoders and crosscoders from the command line, on a tiny model."""

import json

import pytest

import hookline as hl
from tests import tiny
from tests.training.planted import assert_same

SHAPE = "--latents", 32, "--k", 4, "--rows", 3000


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return "--model", tiny.gpt2(folder / "model", layers=2), "--data", tiny.corpus(folder, 40)


def test_a_run_ends_with_a_replacement_model_and_equals_its_separate_steps(inputs, tmp_path, cli):
    run = "run", *inputs, *SHAPE, "--out", tmp_path / "run"
    first = cli(*run, "--transcoders", "--skip", "--json")
    assert first.code == 0, first.err
    figures = json.loads(first.out)
    assert list(figures["parts"]) == ["transformer.h.0.mlp", "transformer.h.1.mlp"]
    assert 0 < figures["top_token_kept"] <= 1
    coders = hl.load_coder(figures["transcoders"])

    again = cli(*run, "--transcoders", "--skip")
    assert again.err.count("already trained") == 2
    assert f"{figures['kl']:.3f}" in again.out

    cli("collect", *inputs, "--mlps", "--out", tmp_path / "store")
    train = "train", tmp_path / "store", *SHAPE, "--skip", "--out"
    assert "transformer.h.1.mlp" in cli(*train, tmp_path / "all", "--transcoders").out
    assert_same(coders, hl.load_coder(tmp_path / "all"))
    cli(*train, tmp_path / "one", "--reads", coders.sites[2], "--writes", coders.sites[3])
    assert_same(coders[1], hl.load_coder(tmp_path / "one"))

    cli(*run, "--cross-layer", "--overwrite")
    assert hl.load_coder(figures["transcoders"]).cross_layer
    cli(*run, "--overwrite")
    assert (tmp_path / "run" / "sae").exists()
    assert not (tmp_path / "run" / "transcoders").exists()


def test_a_crosscoder_takes_each_named_site_of_each_store(inputs, tmp_path, cli):
    other = tiny.gpt2(tmp_path / "other", layers=2, seed=1)
    cli("collect", *inputs, "--mlps", "--out", tmp_path / "a")
    cli("collect", *inputs, "--model", other, "--mlps", "--out", tmp_path / "b")
    train = "train", tmp_path / "a", tmp_path / "b", *SHAPE, "--crosscoder", "--json"
    figures = json.loads(cli(*train, "--site", "*.mlp", "--out", tmp_path / "cross").out)
    sources = hl.load_coder(figures["path"]).provenance.sources
    assert [(one.store, one.site[-5:]) for one in sources] == [
        (store, site) for store in (0, 1) for site in ("0.mlp", "1.mlp")
    ]
    assert sources[0].model != sources[2].model
    assert len(figures["parts"]) == 4
    assert figures["held_out"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("run", "--skip"), "--transcoders"),
        (("run", "--transcoders", "--site", "x"), "leave site out"),
        (("train", "store", "--transcoders", "--k", 2, "--k", 3), "at most once"),
        (("train", "store", "--crosscoder", "--skip"), "a crosscoder takes --site"),
        (("train", "store", "--reads", "a", "--reads", "b"), "one --writes for each --reads"),
    ],
)
def test_options_that_do_not_go_together_are_refused(tmp_path, cli, options, message):
    assert message in cli(*options, "--out", tmp_path / "out").err
    assert not (tmp_path / "out").exists()

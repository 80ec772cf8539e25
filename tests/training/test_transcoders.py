"""`train_transcoder` and `train_transcoders`."""

import pytest
import torch
from torch.nn.functional import normalize

import hookline as hl
from hookline.errors import InputError
from tests.training import planted
from tests.training.planted import assert_same, interrupt_at

QUICK = {"latents": 24, "k": 3, "rows": 2000, "batch_size": 50}
SITES = [f"h.{layer}.mlp{side}" for layer in range(3) for side in (":input", "")]


def features(count=20_000, latents=64):
    chosen = torch.zeros(count, latents).scatter_(1, torch.rand(count, latents).topk(2).indices, 1)
    return chosen * (torch.rand_like(chosen) + 0.5)


@torch.no_grad()
def fvu(predicted, y):
    return float((predicted - y).square().sum() / (y - y.mean(0)).square().sum())


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    x = planted.rows(600)
    columns = [x + 3, x[:, :20].relu(), x[:, 8:], 9 * x.abs(), -x, x[:, 5:].square()]
    return planted.store(tmp_path_factory.mktemp("mlps"), **dict(zip(SITES, columns, strict=True)))


@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "jumprelu"])
def test_a_transcoder_finds_features_that_are_read_in_one_width_and_written_in_another(
    architecture,
):
    true, written = features(), normalize(torch.randn(64, 48))
    x, y = true @ planted.dictionary() + 5, 30 * true @ written - 7
    shape = {"latents": 96, "k": 2, "architecture": architecture}
    coder = hl.train_transcoder({"x": x, "y": y}, "x", "y", rows=150_000, **shape)
    assert isinstance(coder, hl.Transcoder)
    assert (coder.reads, coder.writes) == (("x",), ("y",))
    assert fvu(coder(x).decoded_activations, y) < 0.2
    assert (written @ coder.directions.T).amax(1).mean() > 0.95


def test_a_skip_takes_the_linear_part():
    x = torch.randn(4000, 12) * torch.arange(1, 13) + 4
    y = x @ torch.randn(12, 5) - 2
    options = {"latents": 8, "k": 1, "rows": 60_000, "tuning": hl.Tuning(skip_gain=1)}
    plain, skipping = (
        hl.train_transcoder({"x": x, "y": y}, "x", "y", skip=skip, **options)(x)
        for skip in (False, True)
    )
    assert fvu(skipping.decoded_activations, y) < 0.01 < 0.1 < fvu(plain.decoded_activations, y)


def test_cross_layer_latents_explain_what_a_later_input_no_longer_shows():
    early, late, directions = features(8000, 16), features(8000, 16), torch.randn(5, 16, 24)
    rows = {
        "a": early @ directions[0],
        "b": early @ directions[1],
        "c": late @ directions[2],
        "d": 50 * (late @ directions[3] + early @ directions[4]),
    }
    options = {"pairs": [("a", "b"), ("c", "d")], "latents": 24, "k": 2, "rows": 60_000}
    errors = {}
    for cross_layer in (False, True):
        coders = hl.train_transcoders(rows, cross_layer=cross_layer, **options)
        assert coders.cross_layer == cross_layer
        errors[cross_layer] = fvu(coders([rows["a"], rows["c"]])[1].decoded_activations, rows["d"])
    assert errors[True] < 0.1
    assert errors[False] > 0.4


def test_a_set_has_each_mlp_s_own_transcoder(store):
    coders = hl.train_transcoders(store, skip=True, **QUICK)
    assert coders.sites == SITES
    assert_same(coders[1], hl.train_transcoder(store, SITES[2], skip=True, **QUICK))


@pytest.mark.parametrize("cross_layer", [False, True])
def test_a_set_resumes_to_the_same_weights_and_then_loads(store, tmp_path, cross_layer):
    options = QUICK | {"cross_layer": cross_layer, "skip": True, "checkpoint_every": 10}
    unbroken, steps = hl.train_transcoders(store, out=tmp_path / "a", **options), []
    stop_in = 1 if cross_layer else 2

    def stop(figures):
        steps.append(figures["step"])
        if steps.count(25) == stop_in:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hl.train_transcoders(store, out=tmp_path / "b", log_to=stop, **options)
    with pytest.raises(InputError, match="began it again"):
        hl.load_coder(tmp_path / "b")
    steps.clear()
    log = lambda figures: steps.append(figures["step"])  # noqa: E731
    assert_same(unbroken, hl.train_transcoders(store, out=tmp_path / "b", log_to=log, **options))
    assert steps[0] == 21
    assert_same(unbroken, hl.load_coder(tmp_path / "b"))
    again = hl.train_transcoders(store, out=tmp_path / "b", log_to=interrupt_at(1), **options)
    assert_same(unbroken, again)


def test_a_cross_layer_checkpoint_loads_as_a_set(store, tmp_path):
    options = QUICK | {"checkpoint_every": 10, "log_to": interrupt_at(35)}
    with pytest.raises(KeyboardInterrupt):
        hl.train_transcoders(store, cross_layer=True, out=tmp_path, **options)
    coders = hl.load_coder(tmp_path / "checkpoints" / "step-00000030")
    assert coders.cross_layer
    assert coders.sites == SITES
    last = coders([store[site][:] for site in SITES[::2]])[2].decoded_activations
    assert fvu(last, store[SITES[5]][:]) < 1


@pytest.mark.parametrize("cross_layer", [False, True])
def test_fine_tuning_starts_from_the_set_as_it_is(store, cross_layer):
    coders = hl.train_transcoders(store, cross_layer=cross_layer, skip=True, **QUICK)
    tuned = hl.train_transcoders(store, start_from=coders, rows=50, learning_rate=1e-9)
    inputs = [store[site][:] for site in SITES[::2]]
    for before, after in zip(coders(inputs), tuned(inputs), strict=True):
        torch.testing.assert_close(after, before, atol=2e-3, rtol=1e-3)
    with pytest.raises(InputError, match="cannot make False"):
        hl.train_transcoders(store, start_from=coders, skip=False)
    with pytest.raises(InputError, match="fine-tuned whole"):
        hl.train_transcoders(store, start_from=coders, cross_layer=not cross_layer)
    with pytest.raises(InputError, match="Fine-tune that with train_transcoder"):
        hl.train_sae(store, SITES[0], start_from=coders[0])


def test_fine_tuning_toward_another_site_is_warned_of():
    rows = dict(zip("xyz", torch.randn(3, 100, 8), strict=True))
    coder = hl.train_transcoder(rows, "x", "y", rows=100)
    with pytest.warns(hl.HooklineWarning, match="'y' and is being used on 'z'"):
        hl.train_transcoder(rows, "x", "z", start_from=coder, rows=100)


def test_a_transcoder_that_normalises_its_input_is_fine_tuned_on_normalised_rows(store):
    fields = {"architecture": "topk", "k": 3, "input_norm": "rms", "skip": True}
    coder = hl.Transcoder(hl.TranscoderConfig(32, 24, n_output_features=20, **fields)).eval()
    figures, x, y = [], store[SITES[0]][:], store[SITES[1]][:]
    options = {"rows": 600, "batch_size": 600, "holdout": 0, "log_to": figures.append}
    hl.train_transcoder(store, *SITES[:2], start_from=coder, **options)
    assert figures[0]["fvu"] == pytest.approx(fvu(coder(x).decoded_activations, y), rel=1e-3)


def test_another_run_in_a_set_s_folder_is_refused_unless_it_overwrites(store, tmp_path):
    first = hl.train_transcoders(store, out=tmp_path, **QUICK)
    pairs = list(zip(SITES[::2], SITES[1::2], strict=True))
    others = {
        "seed was 0": {"seed": 1},
        "more than 1 layers": {"pairs": [SITES[:2]]},
        "each layer of a set.*overwrite": {"cross_layer": True},
    }
    refused = {
        "nunba": {"kernels": "nunba", "overwrite": True},
        "needs .* free": {"latents": 10**12, "overwrite": True},
        "seed was 0 and is now 2": {"seed": 2, "pairs": [*pairs, SITES[1:3]]},
    }
    for message, changes in (others | refused).items():
        with pytest.raises(InputError, match=message):
            hl.train_transcoders(store, out=tmp_path, **QUICK | changes)
        assert_same(first, hl.load_coder(tmp_path))
    for changes in [*reversed(others.values()), {"cross_layer": True}, {}]:
        coders = hl.train_transcoders(store, out=tmp_path, overwrite=True, **QUICK, **changes)
        assert_same(coders, hl.load_coder(tmp_path))
    (tmp_path / "layer_1" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        hl.train_transcoders(store, out=tmp_path, overwrite=True, **QUICK)
    assert_same(first, hl.load_coder(tmp_path))


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (hl.train_transcoder, {}, "Name the two sites"),
        (hl.train_transcoder, {"reads": 0, "writes": 1}, "sites' names"),
        (hl.train_transcoder, {"reads": SITES[1], "writes": SITES[1] + ":output"}, "train_sae"),
        (hl.train_transcoder, {"reads": SITES[0], "writes": "h.9.mlp"}, "h.9.mlp"),
        (hl.train_transcoder, {"reads": SITES[0], "config": planted.config()}, "TranscoderConfig"),
        (hl.train_transcoder, {"reads": SITES[0], "epochs": 2}, "no option 'epochs'"),
        (hl.train_transcoders, {"pairs": SITES[:2]}, r"list of \(reads, writes\)"),
        (hl.train_transcoders, {"pairs": [SITES[:2], SITES[2:0:-1]]}, "Two of the pairs"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(
    store, tmp_path, call, arguments, message
):
    with pytest.raises(InputError, match=message):
        call(store, out=tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


def test_rows_without_two_fitting_sites_are_refused():
    x = torch.randn(50, 8)
    with pytest.raises(InputError, match="dict of tensors"):
        hl.train_transcoder(x, "x", "y")
    with pytest.raises(InputError, match="equal length"):
        hl.train_transcoder({"x": x, "y": x[1:]}, "x", "y")
    with pytest.raises(InputError, match=r"mlp_sites\(\)"):
        hl.train_transcoders({"x": x, "y": -x})

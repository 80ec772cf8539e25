"""SAEs that normalise each row: their files, and every call that uses one."""

import json
from pathlib import Path

import pytest
import sae_lens
import torch
from torch import nn

import hookline as hl
from hookline.coders import Provenance, SparseAutoencoder
from hookline.coders.normalising import normalised
from hookline.errors import HooklineWarning, InputError
from tests.coders.test_formats import assert_same, make
from tests.coders.test_formats_foreign import X, assert_computes, edit, lens

SAMPLE = Path(__file__).parent.parent / "samples" / "sae-v2"
WAYS = ["centre", "rescale", "standardise"]
MEAN = X.mean(1, keepdim=True)


def old_file(folder, model="gpt2-small", hook="blocks.8.hook_resid_pre", **fields):
    """As SAELens wrote them before version 6."""
    theirs = lens(folder)
    edit(folder, "metadata", model_name=model, hook_point=hook, **fields)
    return theirs


def assert_centres(ours, theirs):
    assert_computes(ours, theirs.encode(X - MEAN), theirs(X - MEAN) + MEAN)


@pytest.mark.parametrize("how", ["layer_norm", "constant_norm_rescale"])
def test_saelens_and_hookline_normalise_alike(tmp_path, how):
    theirs = lens(tmp_path / "theirs", normalize_activations=how)
    ours = SparseAutoencoder.load(tmp_path / "theirs")
    assert_computes(ours, theirs.encode(X), theirs(X))
    torch.testing.assert_close(ours.decode_sparse(ours.encode_sparse(X), like=X), ours(X)[1])
    zeros = torch.zeros(2, 6)
    torch.testing.assert_close(ours(zeros)[1], theirs(zeros))
    for like in (None, X[:1]):
        with pytest.raises(InputError, match=r"like=, of shape \(50, 6\)"):
            ours.decode(ours.encode(X), like=like)
    ours.save(tmp_path / "ours", "saelens")
    torch.testing.assert_close(sae_lens.SAE.load_from_disk(tmp_path / "ours")(X), theirs(X))


def test_the_registrys_corrections_are_applied(tmp_path):
    folder = tmp_path / "models--jbloom--GPT2-Small-SAEs-Reformatted/snapshots/a/blocks.8"
    theirs = old_file(folder)
    ours = SparseAutoencoder.load(folder)
    assert_centres(ours, theirs)
    # A program that centres the rows itself gets what it always did.
    torch.testing.assert_close(ours.decode(ours.encode(X - MEAN)), theirs(X - MEAN))

    folder = tmp_path / "Mistral-7B-Residual-Stream-SAEs/mistral_7b_layer_8"
    old_file(folder, "mistral-7b", normalize_activations=False)
    ours = SparseAutoencoder.load(folder)
    edit(folder, normalize_activations="constant_norm_rescale")
    theirs = sae_lens.SAE.load_from_disk(folder)
    assert_computes(ours, theirs.encode(X), theirs(X))


@pytest.mark.parametrize(
    ("model", "hook", "expected"),
    [
        ("gpt2-small", "hook_mlp_out", "centre"),
        ("pythia-70m", "hook_resid_post", "centre"),
        ("gpt2-small", "attn.hook_z", None),
        ("gemma-2-2b", "hook_resid_post", None),
    ],
)
def test_only_what_transformer_lens_centres_is_centred(tmp_path, model, hook, expected):
    options = {"center_writing_weights": True}
    old_file(tmp_path, model, f"blocks.1.{hook}", model_from_pretrained_kwargs=options)
    assert SparseAutoencoder.load(tmp_path).config.normalise == expected


def test_unknown_centring_is_a_warning_that_an_option_settles(tmp_path, cli):
    theirs = old_file(tmp_path / "copy")
    with pytest.warns(HooklineWarning, match="--normalise"):
        assert_computes(SparseAutoencoder.load(tmp_path / "copy"), theirs.encode(X), theirs(X))
    assert SparseAutoencoder.load(tmp_path / "copy", normalise="none").config.normalise is None
    out = tmp_path / "out"
    assert cli("convert", tmp_path / "copy", "--normalise", "centre", "--out", out).code == 0
    assert_centres(SparseAutoencoder.load(out), theirs)
    with pytest.raises(InputError, match="Choose from: 'none', 'centre'"):
        SparseAutoencoder.load(out, normalise="center")


@pytest.mark.parametrize("how", WAYS)
def test_files_keep_the_normalisation_or_refuse_it(tmp_path, how):
    sae = make(normalise=how)
    sae.provenance = Provenance(model="openai-community/gpt2", site="transformer.h.3")
    for name, format in [("own", "hookline"), ("own.pt", "hookline"), ("lens", "saelens")]:
        sae.save(tmp_path / name, format)
        assert_same(SparseAutoencoder.load(tmp_path / name), sae)
    with pytest.raises(InputError, match="normalises each row"):
        sae.save(tmp_path / "refused", "sparsify")


def test_version_2_is_written_only_where_it_is_needed(tmp_path):
    for number, sae in enumerate([make(), make(normalise="centre")], 1):
        sae.save(tmp_path / str(number))
        fields = json.loads((tmp_path / str(number) / "sae.json").read_text())
        assert (fields["version"], "normalise" in fields["config"]) == (number, number == 2)
    with pytest.raises(InputError, match="centres each row"):
        sae.save(tmp_path / "refused", "saelens")


def test_the_sample_of_version_2_opens():
    sae = SparseAutoencoder.load(SAMPLE)
    assert (sae.config.normalise, sae.provenance.pool) == ("rescale", "mean")
    latents, decoded = sae(torch.tensor([[2.0, -14.0]]))
    torch.testing.assert_close(latents, torch.tensor([[0.2, 0.0, 1.4]]))
    torch.testing.assert_close(decoded, torch.tensor([[2.0, -14.0]]))


@pytest.mark.parametrize("how", WAYS)
def test_evaluating_and_steering_work_in_the_rows_own_units(how):
    sae = make(normalise=how)
    latents, decoded = sae(X)
    fvu = (decoded - X).square().sum() / (X - X.mean(0)).square().sum()
    assert hl.evaluate(sae, X).fvu == pytest.approx(fvu.item(), rel=1e-4)

    model, busiest = nn.Sequential(nn.Identity()), int(latents.count_nonzero(0).argmax())
    sae.provenance = Provenance(site="0")
    with hl.steer(model, sae, ablate=[busiest], error_term=False):
        steered = model(X)
    without = latents.index_fill(1, torch.tensor(busiest), 0)
    torch.testing.assert_close(steered, sae.decode(without, like=X), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", WAYS)
def test_fine_tuning_learns_from_normalised_rows(tmp_path, how):
    sae, rows = make(normalise=how), torch.randn(2000, 6) * torch.rand(2000, 1) * 50 + 30
    still = hl.train_sae(rows, start_from=sae, rows=64, learning_rate=1e-12)
    torch.testing.assert_close(still(X)[1], sae(X)[1], rtol=1e-3, atol=1e-3)

    plain = SparseAutoencoder.from_weights(make().config, sae.state_dict())
    expected = hl.train_sae(normalised(rows, how), start_from=plain, rows=2000)
    tuned = hl.train_sae(rows, start_from=sae, rows=2000, out=tmp_path / "run")
    assert tuned.config.normalise == how
    torch.testing.assert_close(tuned.state_dict(), expected.state_dict())
    assert hl.evaluate(tuned, rows).fvu < hl.evaluate(sae, rows).fvu


@pytest.mark.parametrize(
    ("model", "site", "name", "hook"),
    [
        ("EleutherAI/pythia-70m", "gpt_neox.layers.2", None, "blocks.2.hook_resid_post"),
        ("distilbert/distilgpt2", "transformer.h.0:input", "distilgpt2", "blocks.0.hook_resid_pre"),
        (
            "openai-community/gpt2",
            "transformer.h.1.attn.c_proj:input",
            "gpt2",
            "blocks.1.attn.hook_z",
        ),
        ("openai-community/gpt2", "transformer.h.1.ln_1", None, "transformer.h.1.ln_1"),
    ],
)
def test_saelens_gets_transformer_lens_names(tmp_path, model, site, name, hook):
    sae = make()
    sae.provenance = Provenance(model=model, site=site)
    sae.save(tmp_path / "ours", "saelens")
    theirs = sae_lens.SAE.load_from_disk(tmp_path / "ours")
    assert (theirs.cfg.metadata.model_name, theirs.cfg.metadata.hook_name) == (name or model, hook)
    assert theirs.hook_z_reshaping_mode == hook.endswith("hook_z")
    theirs.save_model(tmp_path / "again")
    assert_same(SparseAutoencoder.load(tmp_path / "again"), sae)


def test_fine_tuning_with_a_config_keeps_the_normalisation():
    sae, config = make(normalise="standardise"), make(k=2).config
    tuned = hl.train_sae(X, config=config, start_from=sae, rows=64)
    assert (tuned.config.k, tuned.config.normalise) == (2, "standardise")
    with pytest.raises(InputError, match="cannot make 'centre'"):
        hl.train_sae(X, config=make(normalise="centre").config, start_from=sae)


@pytest.mark.parametrize("options", [{}, {"n_devices": 2}])
def test_other_options_of_the_model_do_not_settle_normalisation(tmp_path, options):
    for name, model, expected in [
        ("gpt2-small-mlp-out-saes", "gpt2-small", "centre"),
        ("Mistral-7B-Residual-Stream-SAEs", "mistral-7b", "rescale"),
    ]:
        old_file(tmp_path / name, model, model_from_pretrained_kwargs=options)
        assert SparseAutoencoder.load(tmp_path / name).config.normalise == expected
    old_file(tmp_path / "copy", model_from_pretrained_kwargs=options)
    with pytest.warns(HooklineWarning, match="centred rows"):
        SparseAutoencoder.load(tmp_path / "copy")
    edit(tmp_path / "copy", model_from_pretrained_kwargs={"center_writing_weights": False})
    assert SparseAutoencoder.load(tmp_path / "copy").config.normalise is None


@pytest.mark.parametrize("how", [None, *WAYS])
def test_evaluating_names_an_overflow_of_float16(how):
    with pytest.raises(InputError, match="overflow this SAE's float16"):
        hl.evaluate(make(normalise=how).half(), X * 1e5)

import pytest
import torch
from torch.nn.functional import normalize

import hookline as hl
from hookline.errors import InputError
from tests.training import planted


def test_rare_kinds_of_row_get_a_latent_beside_a_common_one():
    kinds = torch.randn(200, 256)
    # Half of all rows are of one kind, which a plain draw would give half of the latents.
    which = torch.cat([torch.zeros(2000, dtype=torch.int64), torch.randint(200, (2000,))])
    config = hl.SparseAutoencoderConfig(256, 128, architecture="topk", k=2)
    step = planted.started(config, kinds[which] + 0.05 * torch.randn(4000, 256))
    seen = step.blocks[0].state.whitening.apply(
        step.blocks[0].state.inputs.scaled(kinds), step.kernels
    )
    nearest = (step.blocks[0].state.decoder.value @ normalize(seen).T).argmax(1)
    assert (nearest == 0).sum() < 16
    assert len(nearest.unique()) > 100


@pytest.mark.parametrize("latents", [1, 7, 40, 500])
def test_any_number_of_latents_start_apart_at_unit_norm(latents):
    step = planted.started(planted.config("topk", latents, k=1), torch.randn(50, 32))
    torch.testing.assert_close(step.blocks[0].state.decoder.value.norm(dim=1), torch.ones(latents))
    assert len(step.blocks[0].state.decoder.value.unique(dim=0)) == latents


def foreign(architecture, **options):
    """As another library might leave it: no unit norms, and latents that are switched off."""
    k = 3 if "topk" in architecture else None
    sae = hl.SparseAutoencoder(planted.config(architecture, k=k, **options)).eval()
    weights = sae.state_dict()
    weights["decoder.weight"] *= 0.5 + torch.rand(64)
    weights["decoder.weight"][..., 5] = 0
    weights["tied_bias"].normal_(std=0.1)
    for name in weights.keys() - {"tied_bias", "encoder.weight", "decoder.weight"}:
        weights[name].uniform_(*(-0.8, -0.4) if name == "encoder.bias" else (-0.1, 0.3))
    if "threshold" in weights:
        weights["threshold"][..., 0] = torch.inf
    return sae


@pytest.mark.parametrize("options", [{}, {"subtract_bias": False}, {"n_components": 2}], ids=str)
@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "relu", "jumprelu", "gated"])
def test_fine_tuning_starts_at_the_reconstruction_of_any_sae(architecture, options):
    sae, x = foreign(architecture, **options), planted.rows(600)
    x = x.view(300, 2, 32) if "n_components" in options else x
    before = {name: weight.clone() for name, weight in sae.state_dict().items()}
    tuned = hl.train_sae(x, start_from=sae, rows=128, learning_rate=1e-12, device="cpu")
    torch.testing.assert_close(tuned(x)[1], sae(x)[1], rtol=0, atol=2e-3)
    torch.testing.assert_close(sae.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "relu", "jumprelu", "gated"])
def test_fine_tuning_lowers_the_error_and_keeps_the_sparsity(architecture):
    sae, x = foreign(architecture), planted.rows(4000)
    tuned = hl.train_sae(x, start_from=sae, rows=16_000, learning_rate=3e-3, device="cpu")
    assert planted.fvu(tuned, x) < 0.9 * planted.fvu(sae, x)
    assert tuned.encode(x).count_nonzero() / len(x) == pytest.approx(tuned.config.k, rel=0.15)


def with_huge_rows(x):
    x[::500] *= 1000
    return x


def with_log_normal_norms(x):
    return x * (2 * torch.randn(len(x), 1)).exp()


@pytest.mark.parametrize("architecture", ["topk", "batchtopk"])
@pytest.mark.parametrize("spoil", [with_huge_rows, with_log_normal_norms])
def test_huge_rows_do_not_ruin_training(spoil, architecture):
    clean = planted.rows(8000, width=128, latents=128)
    spoilt = spoil(clean.clone())
    options = {"latents": 256, "k": 3, "rows": 60_000, "architecture": architecture}
    plain, robust = (hl.train_sae(x[:6000], device="cpu", **options) for x in (clean, spoilt))
    assert planted.fvu(robust, clean[6000:]) < planted.fvu(plain, clean[6000:]) + 0.05
    if architecture == "topk":
        assert planted.fvu(robust, spoilt[6000:]) < 0.2


def test_a_short_fine_tuning_keeps_a_trained_relu_sae_as_sparse():
    x = planted.rows(10_000, width=64, latents=256, k=8)
    sae = hl.train_sae(x, latents=256, k=8, architecture="relu", rows=100_000, device="cpu")
    tuned = hl.train_sae(x, start_from=sae, rows=5000, device="cpu")
    assert hl.evaluate(tuned, x).l0 == pytest.approx(8, rel=0.1)


def test_fine_tuning_holds_out_what_the_first_run_did_and_keeps_its_origin(tmp_path):
    store, short = planted.store(tmp_path, x=planted.rows(500)), {"rows": 256, "device": "cpu"}
    sae = hl.train_sae(store, seed=7, holdout=0.2, **short)
    first, second = (hl.train_sae(store, start_from=sae, seed=seed, **short) for seed in (0, 1))
    assert first.provenance == second.provenance == sae.provenance
    assert not torch.equal(first.tied_bias, second.tied_bias)
    with pytest.raises(InputError, match=r"with holdout 0\.2"):
        hl.train_sae(store, start_from=sae, holdout=0.5, **short)

    sae.provenance = sae.provenance.model_copy(update={"model": "owner/model"})
    origin = hl.train_sae(store["x"][:], start_from=sae, **short).provenance
    assert (origin.model, origin.site, origin.store_fingerprint) == ("owner/model", "x", None)

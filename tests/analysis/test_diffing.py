"""`compare_models`, against its formulas written densely and on features that were planted."""

import pytest
import torch

import hookline as hl
from hookline.coders import Provenance
from hookline.coders.config import Source
from hookline.errors import InputError
from tests.stores import write


def random_crosscoder(widths=(6, 6), **options):
    torch.manual_seed(0)
    config = hl.CrosscoderConfig(sum(widths), 20, widths=widths, **options)
    return hl.Crosscoder(config, torch.randn(sum(widths))).eval()


def slope(activations, target):
    design = torch.stack([activations, torch.ones_like(activations)], 1)
    return torch.linalg.lstsq(design, target[:, None]).solution[0, 0].item()


@pytest.mark.parametrize("options", [{}, {"architecture": "topk", "k": 4}])
def test_the_ratios_are_those_of_least_squares(options):
    cross = random_crosscoder(**options)
    x = torch.randn(300, 12)
    found = hl.compare_models(cross, list(cross.split(x)), batch_size=37)

    cross.double().requires_grad_(False)
    latents, decoded = cross(x.double())
    assert 3 < (found.relative_norm > 0.5).sum() < 17
    for j, direction in enumerate(cross.directions):
        first, second = cross.split(direction)
        relative = (1 + (second.norm() - first.norm()) / max(first.norm(), second.norm())) / 2
        own, a = int(relative > 0.5), latents[:, j]
        d = (first, second)[own]
        without = x - decoded + a[:, None] * direction
        for ratio, target in ((found.reconstruction_ratio, decoded), (found.error_ratio, without)):
            slopes = [slope(a, part @ d / d.square().sum()) for part in cross.split(target)]
            expected = slopes[1 - own] / slopes[own]
            assert ratio[j].item() == pytest.approx(expected, rel=2e-3, abs=1e-4)
        assert found.relative_norm[j].item() == pytest.approx(relative.item(), abs=1e-6)
        assert found.density[j].item() == pytest.approx((a > 0).float().mean().item())


def planted(offset=0.0):
    """Feature i lies along axis i, and the encoder reads it from a site that has it."""
    torch.manual_seed(0)
    features = torch.rand(2000, 8) * (torch.rand(2000, 8) < 0.2)
    first = features * torch.tensor([1, 1, 0, 1, 1, 0.3, 0, 0.7])
    second = features * torch.tensor([1, 0, 1, 1, 1, 1, 0, 0])
    latents = [  # The feature, and its latent's weight in the first and the second site.
        (0, 1, 1),
        (1, 1, 0),
        (2, 0, 1),
        (3, 0, 1),  # Complete shrinkage: the first site has the feature too.
        (4, 1, 0),  # Decoupling: two latents divide one shared feature.
        (4, 0, 1),
        (5, 0.3, 1),
        (6, 0, 1),
    ]
    encoder, decoder = torch.zeros(8, 16), torch.zeros(16, 8)
    for latent, (feature, in_first, in_second) in enumerate(latents):
        encoder[latent, feature + 8 * (in_second == 1)] = 1
        decoder[feature, latent], decoder[8 + feature, latent] = in_first, in_second
    weights = {
        "encoder.weight": encoder,
        "encoder.bias": torch.full((8,), -offset),
        "decoder.weight": decoder,
        "tied_bias": torch.full((16,), offset / 2),
    }
    cross = hl.Crosscoder.from_weights(hl.CrosscoderConfig(16, 8, widths=(8, 8)), weights)
    return cross, first + offset, second + offset


@pytest.mark.parametrize("offset", [0.0, 512.0])
def test_scaling_unmasks_shrinkage_and_decoupling_whatever_the_means(offset):
    cross, first, second = planted(offset)
    found = hl.compare_models(cross, [first, second])
    assert found.kinds == ["shared", "first", "second", *["unclear"] * 4, "dead"]
    assert found.relative_norm.tolist() == pytest.approx([0.5, 0, 1, 1, 0, 1, 0.85, 1])
    assert found.reconstruction_ratio[:6].tolist() == pytest.approx([1, 0, 0, 0, 1, 1], abs=1e-3)
    assert found.error_ratio[:6].tolist() == pytest.approx([1, 0, 0, 1, 0, 0], abs=1e-3)
    assert found.error_ratio[7].isnan()
    assert repr(found) == (
        "Comparison(first=1, second=1, shared=1, unclear=4, dead=1, rows=2000, held_out=False)"
    )
    assert "second site alone" in found._repr_html_()


def test_stores_are_compared_on_their_held_out_rows(tmp_path):
    cross, *rows = planted()
    stores = [write(tmp_path / str(number), x) for number, x in enumerate(rows)]
    cross.provenance = Provenance(
        sources=(Source(site="x"), Source(site="x", store=1)),
        store_fingerprint=",".join(store.fingerprint for store in stores),
        holdout=0.25,
        seed=3,
    )
    held_out = stores[0].split(0.25, 3)[1]
    found = hl.compare_models(cross, [store.path for store in stores])
    assert (found.rows, found.held_out) == (len(held_out), True)
    assert torch.equal(found.density, hl.compare_models(cross, rows, subset=held_out).density)
    assert hl.compare_models(cross, stores, rows=300).rows == 300


def test_sites_of_other_sizes_get_a_warning():
    x = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
    with pytest.warns(hl.HooklineWarning, match="leans to the second"):
        hl.compare_models(random_crosscoder(), [x + 100, 1.5 * x])
    with pytest.warns(hl.HooklineWarning, match="6 and 5 wide"):
        found = hl.compare_models(random_crosscoder((6, 5)), [x, x[:, :5]])
    assert found.error_ratio.isnan().all()
    assert set(found.kinds) == {"shared", "unclear"}


def test_what_cannot_be_compared_is_refused():
    x = torch.ones(10, 6)
    with pytest.raises(InputError, match="takes a crosscoder"):
        hl.compare_models(hl.SparseAutoencoder(hl.SparseAutoencoderConfig(6, 4)), x)
    with pytest.raises(InputError, match="this crosscoder has 3"):
        hl.compare_models(random_crosscoder((6, 6, 6)), [x, x, x])
    with pytest.raises(InputError, match="NaN or infinity"):
        hl.compare_models(random_crosscoder(), [x, x / 0])
    with pytest.raises(InputError, match="no rows"):
        hl.compare_models(random_crosscoder(), [x, x], subset=range(0))

import numpy as np
import pytest
import torch

from hookline import SparseAutoencoder, SparseAutoencoderConfig, StoreWriter
from hookline.analysis import encoding
from hookline.analysis.examples import find_examples
from hookline.analysis.picks import AFTER, BEFORE, BINS, tickets
from hookline.coders import Provenance
from hookline.errors import HooklineWarning, InputError

WIDTH, LATENTS, ROWS = 6, 24, 900


def exact_sae(architecture, **options):
    """Weights on which float32 makes no rounding error, so that equal rows really tie."""
    config = SparseAutoencoderConfig(WIDTH, LATENTS, architecture=architecture, **options)
    sae = SparseAutoencoder(config).eval().requires_grad_(False)
    sae.encoder.weight.copy_(torch.randint_like(sae.encoder.weight, -2, 3))
    sae.tied_bias.fill_(1)
    sae.encoder.bias.copy_(torch.arange(LATENTS) / 32)  # No two latents tie within a row.
    sae.encoder.bias[..., 3] = -1e6  # Never fires.
    sae.encoder.bias[..., 4] = -700  # Fires on a few rows.
    return sae


def growing_rows(*shape):
    """Many repeats, and a scale that rises, so that histograms have to widen again and again."""
    x = torch.randint(-2, 3, (60, *shape, WIDTH))[torch.randint(60, (ROWS,))]
    return (x.movedim(0, -1) * 2 ** (torch.arange(ROWS) // 120)).movedim(-1, 0).float()


def write(path, **columns):
    with StoreWriter(path, shard_rows=250) as writer:
        writer.append(columns)
    return path


def brute_force(values, top, bands):
    """The histogram, its bin width, and the top and spread rows of one latent."""
    active = np.flatnonzero(values > 0)
    best = sorted(active, key=lambda row: (-values[row], row))[:top]
    if not best:
        return np.zeros(BINS), None, [-1] * top, [-1] * bands
    width = next(2.0**power for power in range(-40, 40) if values.max() < BINS * 2.0**power)
    bins = (values[active] // width).astype(int)
    band_of = (bins - bins.min()) * bands // (bins.max() - bins.min() + 1)
    members = [active[band_of == band] for band in reversed(range(bands))]
    spread = [rows[tickets(rows).argmin()] if len(rows) else -1 for rows in members]
    return np.bincount(bins, minlength=BINS), width, best + [-1] * (top - len(best)), spread


@pytest.mark.parametrize("batch", [7, 128, 4096])
@pytest.mark.parametrize(
    ("architecture", "options", "latents"),
    [
        ("topk", {"k": 4}, None),
        ("topk", {"k": 4, "subtract_bias": False}, [20, 3, 4, 4, 11]),
        ("topk", {"k": 4, "n_components": 2}, None),
        ("relu", {}, None),
        ("jumprelu", {}, range(2, 9)),
    ],
)
def test_one_pass_equals_a_brute_force_search(
    tmp_path, monkeypatch, architecture, options, latents, batch
):
    monkeypatch.setattr(encoding, "_BATCH_ROWS", batch)
    sae = exact_sae(architecture, **options)
    x = growing_rows(*sae.tied_bias.shape[:-1])
    store = write(tmp_path / "store", x=x, token=torch.arange(ROWS))
    found = find_examples(sae, store, latents=latents, top=12, spread=5)

    dense = sae.encode(x).flatten(1).numpy()
    assert np.array_equal(found.density, (dense > 0).mean(0))
    assert found.latents.tolist() == sorted(set(latents or range(dense.shape[1])))
    for index, latent in enumerate(found.latents):
        histogram, width, top, spread = brute_force(dense[:, latent], 12, 5)
        assert np.array_equal(found.histogram[index], histogram)
        assert width in (None, found.bin_width[index])
        padded = np.pad(dense[:, latent], (BEFORE, AFTER))
        for picks, rows in ((found.top, top), (found.spread, spread)):
            assert picks.rows[index].tolist() == rows
            for row, window in zip(rows, picks.windows[index], strict=True):
                expected = padded[row : row + len(window)] if row >= 0 else 0
                assert (window == expected).all()
    assert (np.diff(found.top.values) == 0)[found.top.values[:, 1:] > 0].any(), "no ties were met"


def test_half_precision_and_the_saes_own_site(tmp_path):
    sae, x = exact_sae("relu").half(), growing_rows()
    sae.encoder.bias.zero_()
    sae.provenance = Provenance(site="b")
    found = find_examples(sae, write(tmp_path / "store", a=-x, b=x.half()))
    assert (found.site, sae.tied_bias.dtype) == ("b", torch.float16)
    assert np.array_equal(found.top.values[:, 0], sae.float().encode(x).amax(0))
    with pytest.warns(HooklineWarning, match="trained on site 'b'"):
        find_examples(sae, tmp_path / "store", "a")


def test_bad_input_is_refused(tmp_path):
    sae = exact_sae("topk", k=2)
    columns = {"x": torch.ones(5, WIDTH), "wide": torch.ones(5, 9), "deep": torch.ones(5, 2, WIDTH)}
    store = write(tmp_path / "store", huge=torch.eye(WIDTH)[:5] * 3e38, **columns)
    for site, options, message in [
        ("wide", {}, "6 wide"),
        ("deep", {}, "one row per token"),
        ("huge", {}, "overflows"),
        ("x", {"latents": [LATENTS]}, "no latent 24"),
        ("x", {"latents": [1.5]}, "no latent 1.5"),
        ("x", {"latents": []}, "No latents"),
        ("x", {"top": 0}, "top must"),
    ]:
        with pytest.raises(InputError, match=message):
            find_examples(sae, store, site, **options)
    sae.encoder.weight[0, 0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        find_examples(sae, store, "x")

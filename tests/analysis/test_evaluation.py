import json
import shutil

import numpy as np
import pytest
import torch

import hookline as hl
from hookline.coders import Provenance
from hookline.errors import InputError
from tests import tiny
from tests.stores import write


def linear_sae(width, gain, centre=0.0):
    """Decodes x as centre + gain * (x - centre), with two ReLU latents per channel."""
    both = torch.cat([torch.eye(width), -torch.eye(width)])
    weights = {
        "tied_bias": torch.zeros(width) + centre,
        "encoder.weight": both,
        "encoder.bias": torch.zeros(2 * width),
        "decoder.weight": gain * both.T,
    }
    config = hl.SparseAutoencoderConfig(n_input_features=width, n_learned_features=2 * width)
    return hl.SparseAutoencoder.from_weights(config, weights)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    model = tiny.gpt2(folder / "model")
    data = folder / "data"
    tiny.corpus(data, 20)
    (data / "special.txt").write_text(f"before{tiny.END_OF_TEXT}after")
    return hl.open_store(hl.collect_from(model, data, out=folder / "store", context=32))


def test_fvu_is_measured_from_the_mean_at_any_batch_size(tmp_path):
    rows = 1000 + torch.randn(300, 4) + torch.arange(300)[:, None] / 50
    store, mean = write(tmp_path, rows), rows.mean(0)
    for batch_size in (1, 7, 300):
        fvu = [
            hl.evaluate(linear_sae(4, g, mean), store, batch_size=batch_size).fvu
            for g in (0, 0.5, 1)
        ]
        assert fvu == pytest.approx([1, 0.25, 0], abs=1e-4)


def test_l0_and_dead_fraction(tmp_path):
    store = write(tmp_path, torch.tensor([[1.0, 0], [2, 3], [4, -1], [0, 0]]))
    result = hl.evaluate(linear_sae(2, 1), store, "x")
    assert (result.l0, result.dead_fraction, result.loss_recovered) == (5 / 4, 1 / 4, None)


def test_only_held_out_documents_count(tmp_path):
    rows = torch.randn(1000, 3)
    store = write(tmp_path / "a", {"x": rows, "document": torch.arange(1000) // 10})
    sae = linear_sae(3, 0)
    sae.provenance = Provenance(store_fingerprint=store.fingerprint, holdout=0.1, seed=4)
    held_out = store.split(0.1, 4)[1]
    held = rows[held_out.take(np.arange(len(held_out)))]
    result = hl.evaluate(sae, store)
    assert (result.rows, result.held_out) == (100, True)
    assert result.fvu == pytest.approx(
        float(held.square().sum() / (held - held.mean(0)).square().sum())
    )
    elsewhere = hl.evaluate(sae, write(tmp_path / "b", rows + 1))
    assert (elsewhere.rows, elsewhere.held_out) == (1000, False)
    sae.provenance = Provenance(store_fingerprint=store.fingerprint, holdout=0.0)
    with pytest.warns(hl.HooklineWarning, match="flatter"):
        hl.evaluate(sae, store)


def test_an_identity_recovers_all_and_zeros_recover_nothing(text):
    assert hl.evaluate(linear_sae(tiny.WIDTH, 1), text).loss_recovered == pytest.approx(1, abs=1e-4)
    assert hl.evaluate(linear_sae(tiny.WIDTH, 0), text).loss_recovered == pytest.approx(0, abs=1e-4)


@torch.no_grad()
def test_losses_equal_a_plain_loop_that_spares_excluded_positions(text):
    module = hl.load_model(text.provenance.model).module
    sequences = text.sequences(np.unique(text["sequence"][:]))

    def loss(gain):
        total = 0.0
        for tokens in sequences:
            scale = torch.where(tokens == 256, 1.0, gain)
            scale[0] = 1
            block = module.get_submodule(text.sites[0])
            with block.register_forward_hook(lambda *call, scale=scale: call[2] * scale[:, None]):
                total += float(module(tokens[None], labels=tokens[None]).loss) * (len(tokens) - 1)
        return total / sum(len(tokens) - 1 for tokens in sequences)

    result = hl.evaluate(linear_sae(tiny.WIDTH, 0.5), text, loss_tokens=10**6)
    measured = [result.loss_clean, result.loss_spliced, result.loss_ablated]
    assert measured == pytest.approx([loss(1.0), loss(0.5), loss(0.0)], rel=1e-5)


def test_another_model_gives_no_loss_and_says_why(text, tmp_path):
    other = hl.load_model(tiny.gpt2(tmp_path, seed=1))
    with pytest.warns(hl.HooklineWarning, match="no longer gives the activations"):
        assert hl.evaluate(linear_sae(tiny.WIDTH, 1), text, model=other).loss_recovered is None


def test_another_width_is_an_error_and_another_site_a_warning(text):
    with pytest.raises(InputError, match="5 wide"):
        hl.evaluate(linear_sae(5, 1), text)
    sae = linear_sae(tiny.WIDTH, 1)
    sae.provenance = Provenance(site="transformer.h.3")
    with pytest.warns(hl.HooklineWarning, match=r"transformer\.h\.3"):
        hl.evaluate(sae, text, loss_tokens=0)


def test_the_sae_and_the_model_may_be_folders(text, tmp_path):
    linear_sae(tiny.WIDTH, 1).save(tmp_path / "sae")
    moved = shutil.copytree(text.provenance.model, tmp_path / "moved")
    result = hl.evaluate(tmp_path / "sae", text, model=moved, loss_tokens=50)
    assert result.loss_recovered == pytest.approx(1, abs=1e-3)
    with pytest.raises(InputError, match="load_model"):
        hl.evaluate(tmp_path / "sae", text, model=torch.nn.Identity())


def test_components_must_be_the_rows_own(tmp_path):
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(3, 5, n_components=2))
    x = torch.randn(8, 4, 2, 3)
    store = write(tmp_path, {"flat": x[:, 0, 0], "four": x[:, :, 0], "fits": x})
    for site in ("flat", "four"):
        with pytest.raises(InputError, match=r"this SAE takes \(2, 3\)"):
            hl.evaluate(sae, store, site)
    fvu = (sae(x).decoded_activations.detach() - x).square().sum() / (
        x - x.mean((0, 1))
    ).square().sum()
    assert hl.evaluate(sae, store, "fits").fvu == pytest.approx(float(fvu))


def test_an_sae_that_is_not_finite_gets_no_figures(tmp_path):
    sae = linear_sae(2, 1)
    sae.decoder.weight.data[1, 2] = torch.nan
    with pytest.raises(InputError, match=r"decoder\.weight holds NaN"):
        hl.evaluate(sae, write(tmp_path, torch.randn(4, 2)))


def test_a_comparison_replaces_only_a_comparison(tmp_path):
    store, table = write(tmp_path / "store", torch.randn(9, 2)), tmp_path / "frontier.json"
    linear_sae(2, 1).save(tmp_path / "sae")
    for name in ("first", "second"):
        hl.compare_saes({name: tmp_path / "sae"}, store, out=tmp_path)
    assert [(line["name"], line["fvu"]) for line in json.loads(table.read_text())] == [
        ("second", 0)
    ]
    table.write_text("[1, 2]")
    with pytest.raises(InputError, match="other files"):
        hl.compare_saes({"third": tmp_path / "sae"}, store, out=tmp_path)
    assert table.read_text() == "[1, 2]"


def test_a_report_takes_a_model_that_has_moved(text, tmp_path, cli):
    linear_sae(tiny.WIDTH, 1).save(tmp_path / "sae")
    moved, page = shutil.copytree(text.provenance.model, tmp_path / "moved"), tmp_path / "page.html"
    done = cli("report", tmp_path / "sae", text.path, "--out", page, "--model", moved, "--json")
    assert json.loads(done.out)["notes"] == []
    assert "Loss recovered" in page.read_text()
    for options, message in [
        ({"model": torch.nn.Identity()}, "load_model"),
        ({"latents": 5}, "list"),
    ]:
        with pytest.raises(InputError, match=message):
            hl.write_report(tmp_path / "sae", text, page, **options)

import json
import re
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


def with_sinks():
    """Rows of which 3 are huge in one channel, and an SAE that reconstructs only that channel."""
    rows = 2 + torch.randn(300, 4)
    rows[::100, 0] = 500
    sae = linear_sae(4, 1, centre=2)
    sae.decoder.weight.data[1:] = 0
    return rows, sae


@pytest.mark.parametrize("batch_size", [7, None])
def test_typical_fvu_leaves_out_huge_rows_and_their_pull_on_the_mean(tmp_path, batch_size):
    rows, sae = with_sinks()
    limit = 5 * np.median(rows.norm(dim=1))
    with pytest.warns(hl.HooklineWarning, match=f"3 of the 300 .* --max-norm {limit:.4g} "):
        result = hl.evaluate(sae, write(tmp_path / "all", rows), batch_size=batch_size)
    typical = rows[rows[:, 0] < 500]
    fvu = [(x[:, 1:] - 2).square().sum() / (x - x.mean(0)).square().sum() for x in (typical, rows)]
    assert [result.fvu_typical, result.fvu] == pytest.approx(list(map(float, fvu)), rel=1e-5)
    without = hl.evaluate(sae, write(tmp_path / "typical", typical))
    assert [without.fvu_typical, without.fvu] == pytest.approx([result.fvu_typical] * 2)


def test_huge_rows_that_change_nothing_and_rows_of_zeros_give_no_warning(tmp_path):
    rows, _ = with_sinks()
    result = hl.evaluate(linear_sae(4, 0.5, centre=2), write(tmp_path / "a", rows))
    assert (result.outlier_rows, result.fvu_typical) == (3, pytest.approx(result.fvu, rel=0.02))
    rows[:200] = 0
    result = hl.evaluate(linear_sae(4, 0.5), write(tmp_path / "b", rows))
    assert (result.outlier_rows, result.fvu_typical) == (0, None)


def test_every_command_leads_with_the_typical_figure_where_huge_rows_decide(tmp_path, cli):
    rows, sae = with_sinks()
    store, folder, page = write(tmp_path / "store", rows).path, tmp_path / "sae", tmp_path / "page"
    sae.save(folder)
    evaluated = cli("eval", folder, store)
    assert evaluated.out.startswith("Typical FVU")
    reported = cli("report", folder, store, "--out", page)
    assert page.read_text().index("<dt>Typical FVU") < page.read_text().index("<dt>FVU")
    assert page.read_text().count("--max-norm") == 1
    rows[::10, 0] = 500  # So that some are held out.
    options = ("--latents", 8, "--k", 1, "--rows", 2000, "--holdout", 0.3)
    trained = cli("train", write(tmp_path / "more", rows).path, "--out", tmp_path / "new", *options)
    assert re.search("Typical FVU +FVU", trained.out)
    assert [done.err.count("Huge rows decide") for done in (evaluated, reported, trained)] == [
        1
    ] * 3

    with pytest.warns(hl.HooklineWarning, match="--max-norm") as caught:
        given = hl.evaluate(sae, store)
    assert hl.write_report(sae, store, page, evaluation=given).notes == [str(caught[0].message)]


def test_l0_and_dead_fraction(tmp_path):
    store = write(tmp_path, torch.tensor([[1.0, 0], [2, 3], [4, -1], [0, 0]]))
    result = hl.evaluate(linear_sae(2, 1), store, "x")
    assert (result.l0, result.dead_fraction, result.loss_recovered) == (5 / 4, 1 / 4, None)


def test_a_holdout_of_one_holds_out_the_whole_store(tmp_path):
    store, sae = write(tmp_path / "store", torch.randn(200, 3)), linear_sae(3, 0.5)
    sae.provenance = Provenance(store_fingerprint=store.fingerprint, holdout=1, seed=3)
    sae.save(tmp_path / "sae")
    result = hl.evaluate(tmp_path / "sae", store)
    assert (result.rows, result.held_out) == (200, True)
    report = hl.write_report(tmp_path / "sae", store, tmp_path / "page.html")
    assert (report.notes, "200 held-out rows" in report.path.read_text()) == ([], True)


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
    mean = text[text.sites[0]][:].float().mean(0)

    def predictions(change):
        found = []
        for tokens in sequences:
            kept = ((tokens != 256) & (torch.arange(len(tokens)) > 0))[:, None]

            def hook(block, inputs, output, kept=kept):
                if isinstance(output, tuple):  # as in transformers 4
                    return (hook(block, inputs, output[0]), *output[1:])
                return torch.where(kept, change(output), output)

            with module.get_submodule(text.sites[0]).register_forward_hook(hook):
                found.append(module(tokens[None]).logits[0, :-1].double())
        return torch.distributions.Categorical(logits=torch.cat(found))

    changes = (lambda x: x, lambda x: x / 2, lambda x: 0, lambda x: mean)
    clean, spliced, *ablated = map(predictions, changes)
    following = torch.cat([tokens[1:] for tokens in sequences]).long()
    losses = [-float(one.log_prob(following).mean()) for one in (clean, spliced, *ablated)]
    result = hl.evaluate(linear_sae(tiny.WIDTH, 0.5), text, loss_tokens=10**6)
    names = ("loss_clean", "loss_spliced", "loss_ablated", "loss_mean_ablated")
    assert [getattr(result, name) for name in names] == pytest.approx(losses, rel=1e-5)
    kl = torch.distributions.kl_divergence(clean, spliced).mean()
    assert (result.kl, result.loss_tokens) == (pytest.approx(float(kl), rel=1e-4), len(following))


def test_steering_without_the_error_term_gives_the_spliced_loss(text):
    model, sae = hl.load_model(text.provenance.model), linear_sae(tiny.WIDTH, 0.5)
    sequences = [ids.long()[None] for ids in text.sequences(np.unique(text["sequence"][:]))]
    with hl.steer(model, sae, text.sites[0], error_term=False), torch.no_grad():
        losses = [float(model.module(ids, labels=ids).loss) for ids in sequences]
    loss = np.average(losses, weights=[ids.numel() - 1 for ids in sequences])
    assert hl.evaluate(sae, text, loss_tokens=10**6).loss_spliced == pytest.approx(loss, rel=1e-5)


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
    with pytest.raises(InputError, match="Identity has no"):
        hl.evaluate(tmp_path / "sae", text, model=torch.nn.Identity())


def test_components_must_be_the_rows_own(tmp_path):
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(3, 5, n_components=2))
    x = torch.randn(8, 4, 2, 3)
    store = write(tmp_path, {"flat": x[:, 0, 0], "four": x[:, :, 0], "fits": x})
    for site in ("flat", "four"):
        with pytest.raises(InputError, match=r"this SAE takes \(2, 3\)"):
            hl.evaluate(sae, store, site)
    sae.encoder.bias.data[1, 3] = -100
    latents, decoded = (one.detach() for one in sae(x))
    fvu = (decoded - x).square().sum() / (x - x.mean((0, 1))).square().sum()
    expected = [float(fvu), float(latents.count_nonzero(-1).float().mean()), 0.1]
    result = hl.evaluate(sae, store, "fits")
    assert [result.fvu, result.l0, result.dead_fraction] == pytest.approx(expected)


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
        ({"model": torch.nn.Identity()}, "Identity has no"),
        ({"latents": 5}, "list"),
    ]:
        with pytest.raises(InputError, match=message):
            hl.write_report(tmp_path / "sae", text, page, **options)


@pytest.mark.parametrize(("spliced", "is_said"), [(6.9, True), (6.4, False)])
def test_a_loss_above_that_of_the_mean_is_called_worse_than_a_constant(spliced, is_said):
    losses = {"loss_clean": 3, "loss_ablated": 14, "loss_mean_ablated": 6.5, "loss_recovered": 0.6}
    result = hl.Evaluation(0.5, 4, 0, 100, True, loss_spliced=spliced, **losses)
    assert ("worse than a constant" in result._repr_html_()) == is_said

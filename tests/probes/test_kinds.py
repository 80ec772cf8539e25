"""Probes on the latents of transcoders, sets and crosscoders."""

import json
from pathlib import Path

import pytest
import torch

import hookline as hl
from hookline.coders import Provenance
from hookline.coders.config import Source
from hookline.errors import InputError
from tests.stores import write

SAMPLE = Path(__file__).parent.parent / "samples" / "probe-v2"


def telling(y, axis, width=6):
    """Rows of which only `axis` says anything about the labels."""
    rows = torch.rand(len(y), width)
    rows[:, axis] += 2 * y
    return rows


def reading_axes(coder, **provenance):
    """Make latent i the ReLU of the input's axis i."""
    coder.encoder.weight.data.copy_(torch.eye(*coder.encoder.weight.shape))
    coder.provenance = Provenance(**provenance)
    return coder


def layer(number, **options):
    config = hl.TranscoderConfig(6, 8, n_output_features=4, **options)
    return reading_axes(hl.Transcoder(config), site=f"in.{number}", writes=[f"out.{number}"])


def reloaded(probe, folder):
    probe.save(folder)
    assert json.loads((folder / "probe.json").read_text())["version"] == 2
    loaded = hl.Probe.load(folder)
    assert (type(loaded.sae), loaded.sae.config) == (type(probe.sae), probe.sae.config)
    return loaded


@pytest.fixture
def y():
    return torch.randint(2, (300,))


def test_a_transcoders_probe_reads_and_points_in_its_input(tmp_path, y):
    x = telling(y, 5)
    store = write(tmp_path / "store", {"other": torch.rand(300, 6), "in.0": x, "target": y})
    probe = reloaded(hl.train_probe(store, sae=layer(0, skip=True), k=1), tmp_path / "probe")
    assert (probe.site, probe.latents, probe.accuracy) == ("in.0", [5], 1)
    assert probe.predict(x) == y.tolist()
    assert probe.direction(1).tolist() == [0, 0, 0, 0, 0, 1]
    with pytest.raises(InputError, match="transcoder has only 8"):
        hl.train_probe(store, sae=layer(0), k=9)


def test_a_set_has_a_probe_for_each_layer(tmp_path, y):
    coders = hl.Transcoders([layer(0, later_widths=(4,)), layer(1)])
    sites = {"in.0": telling(y, 2), "in.1": telling(y, 4), "out.0": torch.rand(300, 4)}
    store = write(tmp_path / "store", {**sites, "target": y})
    for wanted in (None, "*"):
        probes = hl.train_probes(store, wanted, sae=coders, k=1)
        assert {site: one.latents for site, one in probes.items()} == {"in.0": [2], "in.1": [4]}
    last = reloaded(hl.train_probe(store, "in.1", sae=coders, k=1), tmp_path / "probe")
    assert last.predict(sites["in.1"]) == y.tolist()
    assert all(parameter.requires_grad for parameter in coders.parameters())
    for data, site, message in [
        (store, None, "2 sites"),
        (store, "out.0", "No transcoder of this set reads 'out.0'"),
        ([store, store], None, "several stores"),
        (write(tmp_path / "other", {"x": sites["in.0"], "target": y}), None, "no site that this"),
    ]:
        with pytest.raises(InputError, match=message):
            hl.train_probe(data, site, sae=coders)


def test_a_crosscoder_has_one_probe_over_its_stores(cli, tmp_path, y):
    first, second = torch.rand(300, 3), telling(y, 1)
    stores = [write(tmp_path / "a", {"x": first, "target": y}), write(tmp_path / "b", second)]
    cross = hl.Crosscoder(hl.CrosscoderConfig(9, 10, widths=(3, 6)))
    reading_axes(cross, sources=[Source(site="x"), Source(site="x", store=1)]).save(tmp_path / "c")
    paths = [store.path for store in stores]
    [found] = json.loads(cli("probe", *paths, "--sae", tmp_path / "c", "--k", 1, "--json").out)[
        "probes"
    ]
    assert (found["site"], found["latents"], found["accuracy"]) == ("x + x", [4], 1)

    probe = reloaded(hl.train_probe(stores, sae=cross, k=1), tmp_path / "probe")
    assert probe.predict([first, second]) == probe.predict(torch.cat([first, second], 1))
    assert probe.predict([first, second]) == y.tolist()
    torch.testing.assert_close(probe.direction(1), cross.directions[4].detach())
    with pytest.raises(InputError, match="in order"):
        probe([second, first])
    for data, site, message in [
        (stores, "x", "has one probe"),
        (stores[0], None, "2 sites of 2 store"),
        ([stores[0], second], None, "not on tensors"),
    ]:
        with pytest.raises(InputError, match=message):
            hl.train_probe(data, site, sae=cross)


def test_version_2_still_opens():
    probe = hl.Probe.load(SAMPLE)
    assert (type(probe.sae), probe.sae.writes, probe.latents) == (hl.Transcoder, ("out",), [2])
    assert probe(torch.tensor([[3.0, 1], [0, 9]])).tolist() == [[-1.5, 1.5], [0.5, -0.5]]

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

import hookline as hl
from hookline.coders.formats.label_files import NAME
from hookline.errors import DamagedFileError, HooklineWarning, InputError
from tests import made_coders, tiny
from tests.stores import write

SAMPLES = Path(__file__).parent.parent / "samples"
SITES = ["h.0.mlp:input", "h.0.mlp", "h.1.mlp:input", "h.1.mlp"]
ODD = 'שלום "</script>"\n\ud83d'
TRAINING = {"rows": 128, "batch_size": 64, "kernels": "torch"}


def sae_of(**options):
    config = hl.SparseAutoencoderConfig(8, 24, architecture="topk", k=4, **options)
    return made_coders.made(hl.SparseAutoencoder, config)


KINDS = {
    "sae": (sae_of, 7),
    "transcoder": (lambda: made_coders.transcoder(8, 8), 7),
    "crosscoder": (lambda: made_coders.crosscoder([8, 8]), 7),
    "set": (lambda: made_coders.transcoders(SITES, 8, cross_layer=True), (1, 24)),
}


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def test_a_set_and_its_layers_share_their_labels():
    coders = made_coders.transcoders(SITES, 8)
    coders.labels[1, 24] = "last"
    coders[0].labels[torch.tensor(3)] = "first"
    assert list(coders.labels.items()) == [((0, 3), "first"), ((1, 24), "last")]
    assert (coders[1].labels, coders.labels.get((0, 4))) == ({24: "last"}, None)
    del coders.labels[1, 24]
    assert not coders[1].labels
    for key, text, message in [
        ((0, 24), "a", "no latent 24"),
        ((2, 0), "a", "no layer 2"),
        ((0, -1), "a", "no latent -1"),
        ((0, "3"), "a", "no latent '3'"),
        (3, "a", "its layer and its number"),
        ((0, 3), 5, "Give some text"),
        ((0, 3), " ", "Give some text"),
    ]:
        with pytest.raises(InputError, match=message):
            coders.labels[key] = text
        with pytest.raises(InputError, match=message):
            coders.labels = {(1, 1): "fine", key: text}
    assert coders.labels == {(0, 3): "first"}


@pytest.mark.parametrize("kind", KINDS)
def test_labels_follow_copies_and_files_and_change_no_other_byte(kind, tmp_path):
    make, latent = KINDS[kind]
    coder = make()
    coder.save(tmp_path / "plain")
    coder.labels[latent] = ODD
    coder.save(tmp_path / "labelled")
    plain, labelled = files_in(tmp_path / "plain"), files_in(tmp_path / "labelled")
    (extra,) = labelled.keys() - plain.keys()
    assert Path(extra).name == NAME
    assert plain.items() <= labelled.items()

    rows = {site: torch.randn(50, 8) for site in SITES}
    rows = {"set": rows, "crosscoder": torch.randn(50, 16)}.get(kind, rows[SITES[0]])
    others = copy.deepcopy(coder), hl.to_jumprelu(coder, rows), hl.load_coder(tmp_path / "labelled")
    for other in others:
        assert other.to(torch.float16).labels == {latent: ODD}
        other.labels.clear()
    assert coder.labels == {latent: ODD}

    # Other weights take the place of the labels too.
    make().save(tmp_path / "labelled", overwrite=True)
    assert files_in(tmp_path / "labelled").keys() == plain.keys()


def test_other_formats_keep_labels_or_say_that_they_do_not(tmp_path):
    sae = sae_of(n_components=2)
    sae.labels = {3: "first", 24 + 5: "second"}
    sae.save(tmp_path / "sae.pt")
    assert hl.load_coder(tmp_path / "sae.pt").labels == sae.labels
    second = hl.SparseAutoencoder.load(tmp_path / "sae.pt", component_idx=1)
    assert second.labels == {5: "second"}
    with pytest.warns(HooklineWarning, match="no place for labels"):
        second.save(tmp_path / "other", "saelens")


@pytest.mark.parametrize("kind", ["sae", "per-layer", "cross-layer"])
def test_a_run_is_labelled_in_its_folder_and_fine_tuned(kind, tmp_path):
    store = write(tmp_path / "store", {site: torch.randn(200, 8) for site in SITES})
    run, latent = tmp_path / "run", 7 if kind == "sae" else (1, 7)

    def train(**options):
        options |= {**TRAINING, **({} if "start_from" in options else {"latents": 16, "k": 2})}
        if kind == "sae":
            return hl.train_sae(store, SITES[0], **options)
        pairs = list(zip(SITES[::2], SITES[1::2], strict=True))
        return hl.train_transcoders(store, pairs=pairs, cross_layer="cross" in kind, **options)

    coder = train(out=run)
    before = files_in(run)
    coder.labels[latent] = "juries"
    coder.save(run)
    assert before.items() < files_in(run).items()
    assert train(out=run).labels == hl.load_coder(run).labels == {latent: "juries"}

    coder.labels[latent] = "judges"
    with pytest.raises(InputError, match="such as 'juries' of latent 7"):
        coder.save(run)
    one, folder = (coder, run) if kind == "sae" else (coder[1], run / "layer_1")
    one.save(folder, overwrite=True)
    assert before.items() < files_in(run).items()

    assert train(start_from=run).labels == {latent: "judges"}
    train(start_from=run, out=tmp_path / "tuned")
    assert hl.load_coder(tmp_path / "tuned").labels == {latent: "judges"}
    assert not train(out=run, overwrite=True).labels
    if kind == "sae":
        with pytest.warns(HooklineWarning, match="Check the labels"):
            train(start_from=coder, tuning=hl.Tuning(restarts=True))


def test_version_1_opens_and_a_wrong_file_is_named(tmp_path):
    assert hl.load_coder(SAMPLES / "labels-v1").labels == {0: "juries", 2: "naïve «quotes»"}
    folder = shutil.copytree(SAMPLES / "labels-v1", tmp_path / "sae")
    good = json.loads((folder / NAME).read_text())
    for change, error, message in [
        ({"weights": "0"}, DamagedFileError, "other weights"),
        ({"labels": {"99": "a"}}, DamagedFileError, "no latent 99"),
        ({"labels": {"a": "a"}}, DamagedFileError, "inconsistent"),
        ({"version": 2}, InputError, "Upgrade"),
    ]:
        (folder / NAME).write_text(json.dumps(good | change))
        with pytest.raises(error, match=message):
            hl.load_coder(folder)
    (folder / NAME).write_text(json.dumps(good | {"labels": {"1": "by hand"}}))
    assert hl.load_coder(folder).labels == {1: "by hand"}


def test_a_probe_names_its_latents_and_keeps_their_labels(cli, tmp_path):
    x, sae = torch.randn(300, 8), sae_of()
    target = (sae.encode(x)[:, 5] > 0).long()
    store = write(tmp_path / "store", {"x": x, "target": target})
    sae.labels[5] = "the\x1btarget"
    sae.save(tmp_path / "sae")
    options = ("--sae", tmp_path / "sae", "--k", 2, "--method", "means", "--out", tmp_path / "p")
    assert 'best first: 5 ("the\\x1btarget"), ' in cli("probe", tmp_path / "store", *options).out
    probe = hl.Probe.load(tmp_path / "p" / "x")
    assert probe.as_dict()["latent_labels"] == {"5": sae.labels[5]}
    assert hl.train_probe(store, "x", sae=sae, k=2).latent_labels == sae.labels


def test_a_whole_run_writes_its_page_again_once_it_is_labelled(tmp_path):
    model, data = tiny.gpt2(tmp_path / "model", layers=2), tiny.corpus(tmp_path, 12)

    def run():
        return hl.run(tmp_path / "run", model, data, latents=16, k=2, rows=512, kernels="torch")

    sae = hl.load_coder(folder := run().coder)
    sae.labels = {latent: f"kind {latent}" for latent in range(16)}
    sae.save(folder)
    for result in (run(), run()):
        latent, _, _ = first = result.highlights[0]
        assert first.label == f"kind {latent}"
        assert "kind 15" in result.report.read_text()

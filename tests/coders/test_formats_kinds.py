"""Hookline's own files for transcoders, crosscoders and sets."""

import shutil
from pathlib import Path

import pytest
import torch

from hookline.coders import (
    Crosscoder,
    CrosscoderConfig,
    Provenance,
    SparseAutoencoder,
    Transcoder,
    TranscoderConfig,
    Transcoders,
    load_coder,
)
from hookline.coders.config import Source
from hookline.coders.kinds import blocks_of
from hookline.errors import DamagedFileError, InputError
from tests.coders.test_formats import KINDS, assert_same, make

SAMPLES = Path(__file__).parent.parent / "samples"
GPT2 = "openai-community/gpt2"


def filled(coder, provenance):
    for name, tensor in coder.state_dict().items():
        tensor.uniform_() if name == "threshold" else tensor.normal_()
    coder.provenance = provenance
    return coder.eval()


def transcoder(architecture="topk", layer=0, out=6, later=0, **options):
    """One for GPT-2's MLP in `layer`, with 6 inputs and 12 latents."""
    options = KINDS.get(architecture, {"k": 9}) | {"later_widths": (out,) * later} | options
    config = TranscoderConfig(6, 12, n_output_features=out, architecture=architecture, **options)
    writes = tuple(f"transformer.h.{layer + ahead}.mlp" for ahead in range(later + 1))
    origin = Provenance(model=GPT2, site=f"{writes[0]}:input", writes=writes, seed=3)
    return filled(Transcoder(config), origin)


def transcoders(architecture="topk", layers=3, cross_layer=False, **options):
    return Transcoders(
        transcoder(architecture, layer, later=cross_layer * (layers - 1 - layer), **options)
        for layer in range(layers)
    )


def crosscoder():
    config = CrosscoderConfig(10, 12, widths=(6, 4), architecture="batchtopk", k=3)
    sources = (Source(site="x", model="a/base"), Source(site="x", model="a/chat", store=1))
    return filled(Crosscoder(config), Provenance(sources=sources))


def assert_alike(found, expected):
    assert type(found) is type(expected)
    for pair in zip(blocks_of(found), blocks_of(expected), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    ("build", "called"),
    [
        (lambda: transcoder(out=4, skip=True, input_norm="rms"), "a transcoder"),
        (crosscoder, "a crosscoder"),
        (lambda: transcoders(layers=11), "a set of transcoders"),
        (lambda: transcoders(cross_layer=True, skip=True).bfloat16(), "a set of transcoders"),
    ],
)
def test_round_trip(tmp_path, build, called):
    coder = build()
    coder.save(tmp_path)
    coder.save(tmp_path)
    assert_alike(load_coder(tmp_path), coder)
    with pytest.raises(InputError, match=f"{called}, not an SAE.*load_coder"):
        SparseAutoencoder.load(tmp_path)
    with pytest.raises(InputError, match="normalise is for SAEs"):
        load_coder(tmp_path, normalise="centre")


def test_a_set_notices_a_layer_that_is_missing_or_replaced(tmp_path):
    coders = transcoders()
    coders.save(tmp_path)
    assert_alike(load_coder(tmp_path / "layer_1"), coders[1])
    transcoder(layer=1).save(tmp_path / "layer_1", overwrite=True)
    with pytest.raises(DamagedFileError, match="layer_1 was replaced"):
        load_coder(tmp_path)
    shutil.rmtree(tmp_path / "layer_1")
    with pytest.raises(DamagedFileError, match=r"layer_1/sae\.json"):
        load_coder(tmp_path)


FORMATS = [("hookline", "topk"), ("sparsify", "topk"), ("circuit-tracer", "jumprelu")]


@pytest.mark.parametrize(("format", "architecture"), FORMATS)
def test_a_set_is_replaced_whole_and_only_when_asked(tmp_path, format, architecture):
    first, second = transcoders(architecture), transcoders(architecture, layers=2)
    first.save(tmp_path / "set", format)
    (tmp_path / "set/README.md").write_text("mine")
    with pytest.raises(InputError, match="overwrite=True"):
        second.save(tmp_path / "set", format)
    assert_alike(load_coder(tmp_path / "set"), first)
    second.save(tmp_path / "set", format, overwrite=True)
    assert_alike(load_coder(tmp_path / "set"), second)
    assert len(list((tmp_path / "set").iterdir())) == 4


@pytest.mark.parametrize(("format", "architecture"), FORMATS)
def test_a_crash_never_leaves_a_mixed_set(tmp_path, monkeypatch, format, architecture):
    transcoders(architecture).save(tmp_path, format)
    replace, moved, coders = Path.replace, [], transcoders(architecture)

    def crashing(self, target):
        if "draft" not in str(target):
            moved.append(target)
        if len(moved) == 3:
            raise KeyboardInterrupt
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", crashing)
        with pytest.raises(KeyboardInterrupt):
            coders.save(tmp_path, format, overwrite=True)
    with pytest.raises((DamagedFileError, InputError), match=r"\.json|\.yaml|Choose from"):
        load_coder(tmp_path)
    coders.save(tmp_path, format, overwrite=True)
    assert_alike(load_coder(tmp_path), coders)


def test_a_set_removes_no_coder_that_is_not_a_sets(tmp_path):
    sae = make()
    sae.save(tmp_path / "layer_7")
    with pytest.raises(InputError, match=r"other files.*layer_7"):
        transcoders().save(tmp_path, overwrite=True)
    assert_alike(load_coder(tmp_path / "layer_7"), sae)


X = torch.tensor([2.0, 1])


def test_version_3_still_opens():
    skip = load_coder(SAMPLES / "transcoder-v3")
    assert [part.tolist() for part in skip(X)] == [[2, 0, 3], [6, 6, 5.5]]
    assert (skip.reads, skip.writes) == (("h.0.mlp:input",), ("h.0.mlp",))
    cross = load_coder(SAMPLES / "crosscoder-v3")
    assert [part.tolist() for part in cross([X, X[:1]])] == [[4, 0], [4.5, 8, -3]]
    assert [(one.model, one.store) for one in cross.provenance.sources] == [("a/b", 0), ("a/c", 1)]


@pytest.mark.parametrize(("name", "second"), [("per-layer", [-1, 2]), ("cross-layer", [5, 4])])
def test_version_1_sets_still_open(name, second):
    coders = load_coder(SAMPLES / "transcoders-v1" / name)
    assert [one.decoded_activations.tolist() for one in coders([X, -X])] == [[3, 5], second]
    assert coders.sites == ["h.0.mlp:input", "h.0.mlp", "h.1.mlp:input", "h.1.mlp"]

"""Latents as data: `top_examples`, `encode` and `match`, against dense arithmetic."""

import pytest
import torch

import hookline as hl
from hookline.errors import InputError
from tests import made_coders, tiny

SITES = [f"transformer.h.{layer}.mlp{end}" for layer in (0, 1) for end in (":input", "")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hl.load_model(tiny.gpt2(tmp_path_factory.mktemp("model"), layers=2))


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    texts = [record["text"] for record in tiny.records(12)]
    out = tmp_path_factory.mktemp("stores") / "store"
    return hl.open_store(hl.collect_from(model, texts, sites=SITES, out=out))


def sae_of(width=tiny.WIDTH, latents=24, site=SITES[1], **options):
    config = hl.SparseAutoencoderConfig(width, latents, **options)
    return made_coders.made(hl.SparseAutoencoder, config, hl.coders.Provenance(site=site))


def coder_of(kind):
    width = tiny.WIDTH
    if kind == "transcoder":
        return made_coders.transcoder(width, width, SITES[0], SITES[1:2])
    if kind == "crosscoder":
        return made_coders.crosscoder([width] * 2, [{"site": site} for site in SITES[1::2]])
    if kind in ("set", "cross-layer"):
        return made_coders.transcoders(SITES, width, kind == "cross-layer")
    return sae_of(architecture=kind, k=None if kind == "relu" else 4)


def dense(coder, store):
    """(rows, all latents)"""
    blocks = list(coder) if isinstance(coder, hl.Transcoders) else [coder]
    rows = [torch.cat([store[site][:].float() for site in one.reads], 1) for one in blocks]
    return torch.cat([one.encode(x) for one, x in zip(blocks, rows, strict=True)], 1)


KINDS = ["topk", "relu", "transcoder", "crosscoder", "set", "cross-layer"]


@pytest.mark.parametrize("kind", KINDS)
def test_top_examples_are_the_largest_rows_in_their_text(kind, model, store):
    coder = coder_of(kind)
    values = dense(coder, store)
    columns = {(1, 7): 31, (0, 2): 2} if isinstance(coder, hl.Transcoders) else {7: 7, 2: 2}
    found = hl.top_examples(coder, store, list(columns), n=5)
    assert list(found) == list(columns)
    for latent, column in columns.items():
        best = values[:, column].topk(5).values
        assert [one.activation for one in found[latent]] == pytest.approx(best.tolist(), rel=1e-4)
        for one in found[latent]:
            assert values[one.row, column] == pytest.approx(one.activation, rel=1e-4)
            assert one.token == model.tokenizer.decode(store["token"][one.row])
            assert one.document == store["document"][one.row]
            assert one.text == "".join(one.tokens)
            assert (one.tokens[one.focus], one.activations[one.focus]) == (
                one.token,
                one.activation,
            )
            assert len(one.tokens) == len(one.activations)


def test_top_examples_of_one_latent_a_silent_one_and_bad_input(store, tmp_path):
    coders, sae = coder_of("set"), coder_of("topk")
    assert list(hl.top_examples(coders, store, (1, 7))) == [(1, 7)]
    assert list(hl.top_examples(coders, store, 7)) == [(0, 7), (1, 7)]
    sae.encoder.bias[3] = -1e6
    assert hl.top_examples(sae, store, 3) == {3: []}
    fired = int((dense(sae, store)[:, 5] > 0).sum())
    assert len(hl.top_examples(sae, store, [5], n=10**12)[5]) == fired

    with hl.StoreWriter(tmp_path / "bare") as writer:
        writer.append({SITES[1]: store[SITES[1]][:]})
    (bare,) = hl.top_examples(sae, tmp_path / "bare", [5], n=1)[5]
    assert (bare.document, bare.text, bare.tokens) == (None, "", ())
    for latents, n, message in [([24], 1, "no latent 24"), ([], 1, "No latents"), (1, 0, "n is 0")]:
        with pytest.raises(InputError, match=message):
            hl.top_examples(sae, store, latents, n)

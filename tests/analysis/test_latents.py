"""Latents as data: `top_examples`, `encode` and `match`, against dense arithmetic."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch

import hookline as hl
from hookline.analysis import encoding, matching
from hookline.errors import InputError
from tests import made_coders, tiny
from tests.stores import write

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


def pooled(values, documents, pool):
    rows = [values[documents == number] for number in range(int(documents.max()) + 1)]
    reduce = torch.amax if pool == "max" else torch.mean
    return torch.stack([reduce(one, 0) if len(one) else 0 * values[0] for one in rows])


@pytest.mark.parametrize("kind", KINDS)
def test_encode_equals_the_dense_latents(kind, store, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH_ROWS", 200)
    coder = coder_of(kind)
    values = dense(coder, store)
    for pool in (None, "max", "mean"):
        found = hl.encode(coder, store, pool)
        expected = pooled(values, store["document"][:], pool) if pool else values
        assert (found.format, found.dtype, found.indices.dtype) == ("csr", np.float32, np.int32)
        assert (found.has_canonical_format, found.nnz) == (True, expected.count_nonzero())
        np.testing.assert_allclose(found.toarray(), expected, rtol=1e-4, atol=1e-5)


def test_negative_latents_scattered_documents_components_and_a_subset(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH_ROWS", 7)
    sae = sae_of(4, 6, None, architecture="linear_topk", k=5, n_components=2)
    sae.encoder.bias -= 1
    x, documents = torch.randn(60, 2, 4), torch.tensor([0, 1, 2, 4, 5]).repeat(12)
    store = write(tmp_path / "store", {"x": x, "document": documents})
    values, some = sae.encode(x).flatten(1), torch.arange(60) % 4 != 1
    assert (pooled(values, documents, "max") < 0).any()
    np.testing.assert_allclose(hl.encode(sae, x, subset=some).toarray(), values[some], atol=1e-6)
    assert hl.encode(sae, x, subset=range(0)).shape == (0, 12)
    for pool in ("max", "mean"):
        found = hl.encode(sae, store, pool, site="x", subset=some).toarray()
        np.testing.assert_allclose(found, pooled(values[some], documents[some], pool), atol=1e-6)

    x[9] = torch.nan
    unnumbered = write(tmp_path / "other", {"x": x[:5], "document": documents[:5] - 1})
    for data, pool, message in [
        (x, None, "Row 9 holds NaN"),
        (x, "max", "column 'document'"),
        (x, "sum", "Choose from"),
        (x[..., :3], None, "shape"),
        (unnumbered, "max", "go from -1"),
    ]:
        with pytest.raises(InputError, match=message):
            hl.encode(sae, data, pool, site="x")


def test_pooling_holds_no_more_for_more_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH_ROWS", 500)
    sae, peaks = sae_of(4, 64, None), []
    for rows in (2000, 2000, 20_000):  # The first call also imports.
        columns = {"x": torch.randn(rows, 4), "document": torch.arange(rows) % 50}
        store = write(tmp_path / str(len(peaks)), columns)
        tracemalloc.start()
        hl.encode(sae, store, "max", site="x")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("sizes", [(4, 6), (6, 4), (5, 5)])
def test_match_finds_the_best_of_all_pairings(sizes):
    first, second = (sae_of(3, size) for size in sizes)
    cosines = torch.cosine_similarity(first.directions[:, None], second.directions, dim=-1).numpy()
    found = hl.match(first, second)
    assert found.nearest.tolist() == cosines.argmax(1).tolist()
    np.testing.assert_allclose(found.nearest_cosine, cosines.max(1), atol=1e-6)
    wide = cosines if sizes[0] < sizes[1] else cosines.T
    choices = itertools.permutations(range(max(sizes)), min(sizes))
    best = max(wide[range(min(sizes)), choice].mean() for choice in choices)
    assert found.mean_cosine == pytest.approx(best, abs=1e-6)
    pairs = found.pairs()
    assert len({one.other for one in pairs}) == len(pairs) == min(sizes)
    expected = sorted((cosines[one.latent, one.other] for one in pairs), reverse=True)
    assert [one.cosine for one in pairs] == pytest.approx(expected, abs=1e-6)


def test_match_goes_layer_by_layer_and_keeps_its_limit(monkeypatch):
    monkeypatch.setattr(matching, "_TILE_NUMBERS", 1)
    coders, other = coder_of("set"), coder_of("cross-layer")
    for ours, theirs in zip(coders, other, strict=True):
        theirs.encoder.weight.copy_(3 * ours.encoder.weight.flip(0))
    coders.labels[1, 0], other.labels[1, 24] = "ours", "theirs"
    found = hl.match(coders, other, by="encoder")
    assert found.partner.tolist() == [*range(23, -1, -1), *range(48, 23, -1)]
    assert ((1, 0), (1, 24), pytest.approx(1), "ours", "theirs") in found.pairs()

    monkeypatch.setattr(matching, "MOST_PAIRS", 100)
    many = torch.randn(70, tiny.WIDTH)
    nearest = hl.match(many, many.flip(0).numpy(), one_to_one=False)
    assert (nearest.nearest.tolist(), nearest.partner) == (list(range(69, -1, -1)), None)
    for call, message in [
        (lambda: hl.match(many, many), "at most 100 pairs"),
        (nearest.pairs, "nearest=True"),
        (lambda: hl.match(coders, other), "32 and 64 wide"),
        (lambda: hl.match(coders, coders[0]), "one at a time"),
        (lambda: hl.match(many[0], many), r"shape \(32,\)"),
    ]:
        with pytest.raises(InputError, match=message):
            call()

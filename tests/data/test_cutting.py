"""Token ids, packing and mixing."""

import pytest
import torch

import hookline as hl
from hookline.errors import HooklineWarning, InputError
from tests import chats, tiny

SITE = "transformer.h.0"
TEXTS = [record["text"] for record in tiny.records(12)]


@pytest.fixture(scope="module")
def model():
    return hl.load_model(chats.model(), tokenizer=chats.tokenizer())


def collect(model, data, folder, **options):
    return hl.open_store(hl.collect_from(model, data, out=folder, dtype="fp32", **options))


def test_token_ids_are_read_as_they_are_and_give_the_rows_of_their_text(model, tmp_path):
    texts = [text[:200] for text in TEXTS]
    from_ids = collect(model, model.tokenizer(texts)["input_ids"], tmp_path / "ids")
    from_text = collect(model, texts, tmp_path / "text", context=256)
    assert all(torch.equal(from_ids[name][:], from_text[name][:]) for name in from_text)
    flat = collect(model, torch.arange(50), tmp_path / "flat", context=20)
    assert [one.tolist() for one in flat.sequences(range(3))] == [
        one.tolist() for one in torch.arange(50).split(20)
    ]


@pytest.mark.parametrize("wrong", [260, -100, 2**32 + 5])
def test_an_id_outside_the_vocabulary_is_refused(model, tmp_path, wrong):
    with pytest.raises(InputError, match=f"has id {wrong:,}, and .* only 260 embeddings"):
        collect(model, [[1, 2, 3], [4, wrong]], tmp_path)


def test_packing_fills_every_context_and_each_row_keeps_its_document(model, tmp_path):
    store, tokenizer = (
        collect(model, TEXTS, tmp_path / "text", pack=True, context=32),
        model.tokenizer,
    )
    sequences = store.sequences(store["sequence"][:].unique())
    assert {len(one) for one in sequences[:-1]} == {32}
    assert {int(one[0]) for one in sequences} == {tokenizer.bos_token_id}
    joined = tokenizer.decode(torch.cat([one[1:] for one in sequences]))
    assert joined == "".join(text + tiny.END_OF_TEXT for text in TEXTS)
    for number, text in enumerate(TEXTS):
        assert tokenizer.decode(store["token"][:][store["document"][:] == number]) == text
    ids = collect(model, tokenizer(TEXTS)["input_ids"], tmp_path / "ids", pack=True, context=32)
    assert torch.equal(ids[SITE][:], store[SITE][:])

    # The other documents in its sequences are no part of a held-out document's loss.
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(tiny.WIDTH, 64))
    own = (store["document"][:] == 3).nonzero()[:, 0]
    followed = int((store["position"][:][own] < 31).sum())
    assert hl.evaluate(sae, store, subset=own, model=model).loss_tokens == followed


def test_a_mix_keeps_its_shares_and_says_where_each_row_came_from(model, tmp_path):
    data = {"prose": TEXTS * 4, "chat": chats.chats(40)}
    store = collect(model, data, tmp_path / "mix", mix=[3, 1], tokens=3000)
    source, roles = store["source"][:], store.names("role")
    assert (len(store), store.names("source")) == (3000, ["prose", "chat"])
    assert abs(int((source == 1).sum()) - 750) < 128
    assert torch.equal(store["document"][:] % 2, source.long())
    assert torch.equal(store["role"][:] == roles.index("text"), source == 0)
    assert model.tokenizer.decode(store["token"][:][store["document"][:] == 2]) == TEXTS[1]
    with pytest.raises(InputError, match="mix was"):
        collect(model, data, tmp_path / "mix", mix=[1, 1], tokens=3000)

    with pytest.warns(HooklineWarning, match="where 'few' runs out"):
        pooled = collect(
            model,
            {"few": ["a cat"] * 3, "many": ["a dog"] * 20},
            tmp_path / "pooled",
            mix={"many": 2, "few": 1},
            pool="mean",
        )
    assert pooled["source"][:].bincount().tolist() == [3, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mix": [1]}, "one weight for each source"),
        ({"mix": [1, 0]}, "a weight above 0"),
        ({"mix": [1, 1], "roles": ["text"]}, "gives no rows"),
        ({"mix": [1, 1], "pack": True, "pool": "mean"}, "cannot be pooled"),
    ],
)
def test_a_mix_or_packing_that_cannot_be_had_is_refused(model, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        collect(model, [TEXTS, chats.chats(4)], tmp_path / "store", **options)

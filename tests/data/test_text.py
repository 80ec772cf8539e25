import json
import subprocess
import sys
import tracemalloc
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hookline.data import grouping, open_data, token_texts, tokens
from hookline.data.prose import python_prose
from hookline.data.records import Document
from hookline.errors import HooklineWarning, InputError
from hookline.models import inputs
from tests import tiny
from tests.data.batches import kept_in


def save(folder, texts, labels=None):
    records = [{"text": text, "y": labels and labels[n]} for n, text in enumerate(texts)]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "data.jsonl"


def in_reading_order(source):
    """(document, ids, kept) of each sequence."""
    found = {
        int(batch.sequences[row]): (
            int(batch.documents[row]),
            batch.tokens[row, mask].tolist(),
            kept_in(batch)[row, mask].tolist(),
        )
        for batch in source
        for row, mask in enumerate(batch.mask)
    }
    assert sorted(found) == list(range(source.samples))
    return [found[number] for number in sorted(found)]


@pytest.mark.parametrize(("name", "wrapped"), [("gpt2", 0), ("bert", 1)])
def test_sequences_hold_every_token_once(request, tmp_path, name, wrapped):
    model = request.getfixturevalue(name)
    source = open_data(model, tiny.corpus(tmp_path), context=16, label_column="label")
    bodies = {}
    for document, ids, kept in in_reading_order(source):
        assert len(ids) <= 16
        assert kept == [False] + [True] * (len(ids) - 1 - wrapped) + [False] * wrapped
        if wrapped:
            assert [ids[0], ids[-1]] == model.tokenizer.encode("")
        bodies.setdefault(document, []).extend(ids[wrapped : len(ids) - wrapped])
    records = tiny.records()
    assert bodies == {
        number: model.tokenizer.encode(record["text"], add_special_tokens=False)
        for number, record in enumerate(records)
    }
    assert source.rows == sum(int(kept_in(batch).sum()) for batch in source)
    for batch in source:
        named = [source.labels[target] for target in batch.targets]
        assert named == [records[document]["label"] for document in batch.documents]


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_padding_does_not_change_activations(request, tmp_path, name):
    model = request.getfixturevalue(name)
    batch = open_data(model, tiny.corpus(tmp_path, 6), batch_size=20)[0]
    assert not batch.mask.all()
    assert not batch.kwargs.get("use_cache")
    together = inputs.run(model, batch)[0]
    for row, mask in enumerate(batch.mask):
        alone = model.module(batch.tokens[row, mask][None])[0][0]
        torch.testing.assert_close(together[row, mask], alone, atol=1e-4, rtol=1e-4)


def test_special_tokens_are_left_out_anywhere_and_for_one_reason(gpt2, tmp_path):
    path = save(tmp_path, [f"{tiny.END_OF_TEXT}ab{tiny.END_OF_TEXT}c", "xy"])

    def excluded(**options):
        [batch] = open_data(gpt2, path, **options)
        return {why: where.nonzero().tolist() for why, where in batch.exclude.items()}

    assert excluded() == {"first_position": [[0, 0], [1, 0]], "special": [[0, 3]]}
    assert excluded(keep_first=True) == {"special": [[0, 0], [0, 3]]}
    assert excluded(keep_special=True) == {"first_position": [[0, 0], [1, 0]]}
    assert excluded(keep_first=True, keep_special=True) == {}


@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.parametrize("keep", [False, True])
def test_the_token_limit_is_exact(request, tmp_path, name, keep):
    model = request.getfixturevalue(name)
    path = save(tmp_path, ["a [SEP] b c d e f", f"g{tiny.END_OF_TEXT} h"])
    options = {"context": 6, "keep_first": keep, "keep_special": keep}
    total = open_data(model, path, **options).rows
    for limit in range(1, total + 2):
        source = open_data(model, path, tokens=limit, **options)
        assert (
            source.rows == sum(int(kept_in(batch).sum()) for batch in source) == min(limit, total)
        )
        assert source.exhausted == (limit > total)
        if name == "bert" and not keep:
            assert in_reading_order(source)[-1][1][-1] == model.tokenizer.sep_token_id


def test_whole_documents(gpt2, tmp_path):
    path = save(tmp_path, ["a" * 200, "b" * 9, "c" * 300])
    with pytest.warns(HooklineWarning, match="context of 256 tokens: 1"):
        source = open_data(gpt2, path, whole_documents=True)
    assert [len(ids) for _, ids, _ in in_reading_order(source)] == [200, 9, 256, 44]
    limited = open_data(gpt2, path, whole_documents=True, tokens=200)
    assert [len(ids) for _, ids, _ in in_reading_order(limited)] == [200, 9]


def test_batches_waste_little_and_any_one_can_be_built_alone(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "_WINDOW_TOKENS", 20_000)
    path = tiny.corpus(tmp_path, 500)
    source = open_data(gpt2, path)
    batches = list(source)
    assert max(batch.mask.numel() for batch in batches) <= source.options["batch_tokens"]
    assert torch.cat([batch.mask.flatten() for batch in batches]).float().mean() > 0.95
    assert len(batches) == len(source)
    assert torch.equal(source[3].tokens, batches[3].tokens)
    assert torch.equal(source[-1].tokens, batches[-1].tokens)
    with pytest.raises(IndexError):
        source[len(source)]
    sized = open_data(gpt2, path, batch_size=7)
    assert {len(batch.documents) for batch in list(sized)[:-1]} == {7}
    assert in_reading_order(sized) == in_reading_order(source)
    assert sized.fingerprint == source.fingerprint


def test_memory_does_not_grow_with_the_data(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "_WINDOW_TOKENS", 8192)
    monkeypatch.setattr(tokens, "_LARGEST_GROUP", 8192)
    peaks = []
    for words in (30_000, 120_000):
        (tmp_path / "a.txt").write_text("word " * words)
        tracemalloc.start()
        open_data(gpt2, tmp_path / "a.txt")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_the_fingerprint_follows_tokens_boundaries_and_labels(gpt2, tmp_path):
    def fingerprint(texts, labels):
        return open_data(gpt2, save(tmp_path, texts, labels), label_column="y").fingerprint

    first = fingerprint(["abc", "de"], [0, 1])
    assert first == fingerprint(["abc", "de"], ["0", "1"])
    assert first != fingerprint(["abc", "df"], [0, 1])
    assert first != fingerprint(["ab", "cde"], [0, 1])
    assert first != fingerprint(["abc", "de"], [1, 1])


def labelled(model, folder, labels):
    [batch] = source = open_data(
        model, save(folder, ["ab"] * len(labels), labels), label_column="y"
    )
    return batch.targets.tolist(), batch.targets.dtype, source.labels


def test_labels_keep_their_kind(gpt2, tmp_path):
    assert labelled(gpt2, tmp_path, [7, "-2", 2**40]) == ([7, -2, 2**40], torch.int64, None)
    assert labelled(gpt2, tmp_path, [1, 0.1, "1e3"]) == ([1, 0.1, 1000], torch.float64, None)
    assert labelled(gpt2, tmp_path, ["b", " a", "b"]) == ([1, 0, 1], torch.int64, ["a", "b"])
    assert labelled(gpt2, tmp_path, [True, False])[2] == ["false", "true"]
    assert labelled(gpt2, tmp_path, ["07", "7"])[2] == ["07", "7"]
    with pytest.warns(HooklineWarning, match="line 2: the label 'x' is not a number"):
        assert labelled(gpt2, tmp_path, [1, "x"]) == ([0, 1], torch.int64, ["1", "x"])
    with pytest.warns(HooklineWarning, match="look alike"):
        labelled(gpt2, tmp_path, ["Cat", "cat"])
    with pytest.raises(InputError, match="line 2: the label is 'NA'"):
        labelled(gpt2, tmp_path, [1, "NA"])
    with pytest.raises(InputError, match=r"line 1: the label '1,5' .*ambiguous"):
        labelled(gpt2, tmp_path, ["1,5", "2"])


def test_empty_documents_are_reported_and_keep_their_numbers(gpt2, tmp_path):
    with pytest.warns(HooklineWarning, match=r"passed over: 2, the first at .*line 2"):
        source = open_data(gpt2, save(tmp_path, ["ab", " \n", None, "cd"]))
    assert source[0].documents.tolist() == [0, 3]


def test_mistakes(gpt2, bert, tmp_path):
    (tmp_path / "blank.txt").write_text(" \n")
    for model, data, options, message in [
        (gpt2, tmp_path / "blank.txt", {}, "it is empty"),
        (gpt2, save(tmp_path, ["a", "b"]), {}, "--keep-first"),
        (gpt2, None, {"context": 257}, "longer than the 256"),
        (gpt2, None, {"context": 1}, "--context 2 or more"),
        (bert, None, {"context": 2}, "--context 3 or more"),
        (gpt2, None, {"tokens": 0}, "tokens is 0"),
        (gpt2, None, {"batch_size": 1.5}, "batch_size is 1.5"),
        (gpt2, None, {"label_column": "y"}, "has no columns"),
        (gpt2, [], {}, "data must be"),
    ]:
        with pytest.raises(InputError, match=message):
            open_data(model, data, **options)


def test_the_default_corpus(gpt2):
    before = set(sys.modules)
    documents = list(islice(python_prose(), 60))
    assert set(sys.modules) == before
    names = [document.where for document in documents]
    assert names != sorted(names)
    assert {name.endswith(".py") for name in names} == {True, False}
    assert not [
        name for name in names if "test/" in name.replace("unittest", "") or "site-" in name
    ]
    paragraphs = [part for document in documents for part in document.chunks[0].split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs)
    source = open_data(gpt2, tokens=1000)
    assert (source.rows, source.exhausted) == (1000, False)
    assert documents[0].chunks[0].startswith(gpt2.tokenizer.decode(in_reading_order(source)[0][1]))


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_pieces_give_the_tokens_of_the_whole(monkeypatch, style):
    import tokenizers
    import transformers

    text = "\n".join(document.chunks[0] for document in islice(python_prose(), 10))[:20_000]
    text += "中文\uff0c字符\u3002" * 100
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    splitters = tokenizers.pre_tokenizers
    trained.pre_tokenizer = splitters.ByteLevel() if style == "bytes" else splitters.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, show_progress=False)
    if style == "sentencepiece":  # It marks the start of a text, which a piece is not.
        text = " ".join(text[:-600].split()).replace("(", " ").replace("-" * 9, "")
        trained.normalizer = tokenizers.normalizers.Prepend("\u2581")
    trained.train_from_iterator([text], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained)
    monkeypatch.setattr(tokens, "_PIECE", 300)
    chunks = [text[start : start + 777] for start in range(0, len(text), 777)]
    pieces = tokens.tokenise(tokenizer, list(tokens.pieces_of(0, Document("", chunks))))
    assert len(pieces) > 10
    assert [one for ids in pieces for one in ids] == tokenizer.encode(text)


@given(ids=st.lists(st.integers(0, 256), max_size=30))
def test_token_texts_join_to_the_decoded_text(gpt2, ids):
    texts = token_texts(gpt2.tokenizer, ids)
    assert len(texts) == len(ids)
    assert "".join(texts) == gpt2.tokenizer.decode(ids)


def test_token_texts_keep_characters_whole(gpt2, bert):
    ids = torch.tensor(gpt2.tokenizer.encode("a😀 é"))
    assert token_texts(gpt2.tokenizer, ids) == ["a", "", "", "", "😀", " ", "", "é"]
    ids = bert.tokenizer.encode("cats sun")
    assert token_texts(bert.tokenizer, ids) == ["[CLS]", " cat", "s", " sun", " [SEP]"]


def test_importing_needs_neither_transformers_nor_pillow():
    program = (
        "import sys; from hookline.models import Batch, load_model; "
        "from hookline.data import open_data; "
        "assert not {'transformers', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

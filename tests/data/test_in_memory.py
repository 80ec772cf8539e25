"""Data in memory gives the documents that a file of it would, and is never mistaken for paths."""

import itertools
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from transformers import BatchEncoding

from hookline._console import verbose
from hookline.data.documents import describe, places_of, read_documents
from hookline.data.records import Reading
from hookline.errors import InputError
from tests.data.reading import CHAT, OBJECTS, RECORDS, contents, read, save

TEXTS = [text for text, _ in RECORDS]
IDS = [[5, 6, 7], [8, 9, 0]]
PADDED = {"input_ids": [[5, 6, 0], [0, 0, 7]], "attention_mask": [[1, 1, 0], [0, 1, 1]]}

HOLDERS = {
    "list": list,
    "generator": lambda records: (record for record in records),
    "columns": lambda records: {name: [record[name] for record in records] for name in records[0]},
    "Dataset": datasets.Dataset.from_list,
    "torch Dataset": lambda records: datasets.Dataset.from_list(records).with_format("torch"),
    "numpy Dataset": lambda records: datasets.Dataset.from_list(records).with_format("numpy"),
    "pandas Dataset": lambda records: datasets.Dataset.from_list(records).with_format("pandas"),
    "streaming": lambda records: datasets.Dataset.from_list(records).to_iterable_dataset(),
    "DataFrame": pd.DataFrame,
    "DataFrame of arrays": lambda records: datasets.Dataset.from_list(records).to_pandas(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_records_however_they_are_held(holder):
    hold = HOLDERS[holder]
    assert read(hold(OBJECTS), label="label") == RECORDS
    for column, values in [("messages", [CHAT, CHAT[:1]]), ("input_ids", [[5, 6], [7]])]:
        records = [{column: one, "source": "forum", "y": n} for n, one in enumerate(values)]
        assert read(hold(records), label="y") == list(zip(values, "01", strict=True))
    assert contents(hold([{"remark": "a"}, {"remark": None}])) == ["a", ""]


def test_bare_texts_conversations_and_ids():
    tensors = {name: torch.tensor(value) for name, value in PADDED.items()}
    for data, expected in [
        (TEXTS, TEXTS),
        (tuple(TEXTS), TEXTS),
        (iter(TEXTS), TEXTS),
        (np.array(TEXTS), TEXTS),
        (torch.utils.data.Subset(TEXTS, [2, 0]), [TEXTS[2], TEXTS[0]]),
        (pd.Series([*TEXTS, None], dtype="string"), [*TEXTS, ""]),
        (datasets.Dataset.from_list(OBJECTS)["text"], TEXTS),
        ({"text": iter(["cat", "a.txt"])}, ["cat", "a.txt"]),
        ({"text": "cat"}, ["cat"]),
        ([CHAT, CHAT[:1]], [CHAT, CHAT[:1]]),
        (CHAT, [CHAT]),
        ({"messages": CHAT}, [CHAT]),
        ([{**message, "id": 1} for message in CHAT], ["Hi", "Hello"]),
        (IDS, IDS),
        (IDS[0], IDS[:1]),
        (torch.tensor(IDS), IDS),
        (torch.tensor(IDS[0]), IDS[:1]),
        (list(torch.tensor(IDS)), IDS),
        (np.array(IDS, dtype="uint16"), IDS),
        (pd.Series(IDS), IDS),
        (torch.utils.data.DataLoader(torch.tensor(IDS * 2), batch_size=3), IDS * 2),
        (PADDED, [[5, 6], [0, 7]]),
        (BatchEncoding(tensors), [[5, 6], [0, 7]]),
        ([BatchEncoding(tensors)] * 2, [[5, 6], [0, 7]] * 2),
        (BatchEncoding({"input_ids": [5, 0], "attention_mask": [1, 0]}), [[5]]),
    ]:
        assert places_of(data) is None
        assert describe(data).endswith(" in memory")
        assert contents(data) == expected
    assert contents(CHAT, text="content") == ["Hi", "Hello"]


def test_an_endless_generator_is_read_only_as_far_as_needed():
    texts = (f"text {number}" for number in itertools.count())
    documents = read_documents(texts, Reading())
    assert next(documents).where == "item 0 of the generator"
    documents.close()
    assert next(texts) == "text 1"


def test_one_split_is_chosen_aloud(capsys):
    data = datasets.Dataset.from_list(OBJECTS)
    with verbose():
        assert contents(datasets.DatasetDict(test=data.select([0]), train=data)) == TEXTS
    assert "splits 'test', 'train'. Only 'train' is read." in capsys.readouterr().err
    assert contents(datasets.IterableDatasetDict(test=data.to_iterable_dataset())) == TEXTS
    with pytest.raises(InputError, match=r"data\['a'\]"):
        read(datasets.DatasetDict(a=data, b=data))


def test_strings_are_paths_or_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, "my notes/a.txt", "from a file")
    for paths in [["my notes"], ["my notes/a.txt"], ["my */*"], [Path("my notes"), "my notes"]]:
        assert contents(paths) == ["from a file"]
    sentences = [f"This is sentence {number}." for number in range(20)]
    for texts in [
        ["a text", "another"],
        ["Why?", "Hello.", "", "cat"],
        ["Either/or, as they say.", "1.5", "<b>x</b>"],
        ["今天天气很好。"],
        [*sentences, "N/A", "See README.md"],
    ]:
        assert contents(texts) == texts
    for mistyped in [
        ["corpsu"],
        ["a.jsnol"],
        ["my ntoes/a.txt"],
        ["my ntoes/train"],
        ["/data/my corpus"],
        ["~/my corpus"],
        ["*.csv"],
        ["my notes", "my ntoes"],
        ["my notes/a.txt", "corpsu"],
        ["someone/reviews", "my ntoes"],
        ["my notes/a.txt", "A sentence."],
        "A sentence.",
    ]:
        with pytest.raises(InputError, match=r"\{'text': "):
            read(mistyped)
    for lazy in [Path().glob("*/a.txt"), iter(["my notes/a.txt"])]:
        with pytest.raises(InputError, match=r"only a list can name files"):
            read(lazy)


def test_mistakes():
    transposed = torch.utils.data.DataLoader([{"input_ids": ids} for ids in IDS], batch_size=2)
    for data, message in [
        (7, "data must be"),
        (b"bytes", "data must be"),
        ([], "is empty"),
        ({"one text", "another"}, "sorted"),
        (torch.ones(2, 3, dtype=torch.bfloat16), "must be integers"),
        (torch.ones(2, 3, 4, dtype=torch.long), r"\(2, 3, 4\)"),
        ([("a text", 1)], "item 0 of the list: a record must be"),
        (["a text", CHAT], "item 1 of the list: the record must hold text"),
        ([CHAT[0], "a text"], "message 2"),
        ({"text": TEXTS, "label": [1]}, "lengths are"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "share a name"),
        (pd.DataFrame({"q": ["a"], "r": ["b"]}), "--text-column"),
        (transposed, "--text-column"),
    ]:
        with pytest.raises(InputError, match=message):
            read(data)
    with pytest.raises(InputError, match="item 1 of the DataFrame: the label is missing"):
        read(pd.DataFrame({"text": ["a", "b"], "y": [1, None]}), label="y")
    with pytest.raises(InputError, match="no column 'y'"):
        read(TEXTS, label="y")

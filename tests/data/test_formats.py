"""Conversations and token ids in files, and the formats that are not text."""

import csv
import json
import sys

import numpy as np
import pytest

import hookline as hl
from hookline.data import cells, decoding
from hookline.errors import InputError, MissingExtraError
from tests.data.reading import CHAT, JSONL, OBJECTS, RECORDS, contents, read, save, zstd

SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"role": "assistant", "tool_calls": [{"name": "add"}]}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("record", "document"),
    [
        ({"messages": CHAT, "source": "forum"}, CHAT),
        ({"conversation": CHAT, "prompt": "Hi"}, CHAT),
        ({"Conversations": SHAREGPT, "id": "x1"}, CHAT),
        ({"dialogue": CHAT, "id": "x1"}, CHAT),
        (CHAT, CHAT),
        ({"conversations": SHAREGPT, "system": "Be brief."}, [SYSTEM, *CHAT]),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}]}, CHAT[:1]),
        ({"messages": [{**CALL, "content": None, "name": None}]}, [{**CALL, "content": ""}]),
        ({"messages": json.dumps(CHAT), "source": "forum"}, CHAT),
        ({"input_ids": "[5, 0]", "attention_mask": "[1, 0]"}, [5]),
        ({"messages": CHAT, "text": "rendered"}, "rendered"),
        ({"input_ids": [5, 6, 70000], "split": "train"}, [5, 6, 70000]),
        ({"input_ids": [1], "tokens": [5, 6], "source": "forum"}, [5, 6]),
        ({"input_ids": [0, 5, 0], "attention_mask": [0, 1, 1]}, [5, 0]),
        ({"input_ids": [5], "tokens": ["five"]}, [5]),
        ([50256, 6], [50256, 6]),
    ],
)
def test_a_record_gives_its_conversation_or_ids(tmp_path, monkeypatch, record, document):
    monkeypatch.setattr(decoding, "_BLOCK", 3)  # Numbers span blocks.
    assert contents(save(tmp_path, "a.jsonl", lines(record, record))) == [document] * 2
    assert contents(save(tmp_path, "a.json", lines([record, record]))) == [document] * 2
    assert contents(save(tmp_path, "one.json", lines(record))) == [document]


def test_empty_records_keep_their_place_and_need_no_label(tmp_path):
    for name, value in [("messages", CHAT), ("input_ids", [5])]:
        records = [{name: None, "source": "forum"}, {name: value, "y": 1}, {name: []}]
        path = save(tmp_path, "a.jsonl", lines(*records))
        assert read(path, label="y") == [([], None), (value, "1"), ([], None)]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"chosen": CHAT, "rejected": CHAT}], "line 1: .*--text-column"),
        ([{"chat": CHAT, "source": "forum"}], "line 1: .*--text-column"),
        ([{"messages": ["Hello there", "Hi"], "source": "forum"}], "line 1: .*--text-column"),
        ([{"token_ids": [1] * 9, "source": "forum"}], "line 1: .*--text-column"),
        ([{"source": "forum"}, {"source": "forum", "messages": CHAT}], "line 1: .*later ones do"),
        ([{"messages": CHAT}, {"messages": "Hi"}], "line 2: .*must hold a conversation"),
        ([{"messages": [CHAT[0], {"role": "user", "text": "Hi"}]}], "message 2: .*'content'"),
        ([{"messages": [CHAT[0], "Hi"]}], "message 2: .*'role'"),
        ([{"messages": [{"role": "user", "content": [{"type": "image"}]}]}], "must be text"),
        ([{"messages": repr(CHAT)}], "line 1: .*not JSON"),
        ([{"input_ids": [1]}, {"input_ids": [1, 2.5]}], "line 2: .*list of integers"),
        ([{"input_ids": [1.0], "split": "train"}], r"must hold token ids, and holds \[1\.0\]"),
        ([{"input_ids": [1, [2]]}], "list of integers"),
        ([{"input_ids": [1, 2], "attention_mask": [1]}], "attention mask"),
    ],
)
def test_bad_conversations_and_ids_are_named(tmp_path, records, message):
    with pytest.raises(InputError, match=message):
        read(save(tmp_path, "a.jsonl", lines(*records)))


def test_a_csv_may_hold_conversations_and_ids_as_json(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [["messages", "input_ids", "source"], [json.dumps(CHAT), "[5, 6]", "forum"]]
        csv.writer(file).writerows(rows)
    assert contents(tmp_path / "a.csv") == [CHAT]
    assert contents(tmp_path / "a.csv", text="input_ids") == [[5, 6]]


def test_token_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "_IDS_AT_ONCE", 4)
    ids = np.arange(35615, 35621)  # As uint16, the first is also how a gzip file starts.
    for dtype in ["<u2", ">i4", "<i8"]:
        np.save(tmp_path / "flat.npy", ids.astype(dtype))
        np.save(tmp_path / "rows.npy", np.asfortranarray(ids.astype(dtype).reshape(2, 3)))
        assert contents(tmp_path / "flat.npy") == [ids.tolist()]
        assert contents(tmp_path / "rows.npy") == ids.reshape(2, 3).tolist()
    narrow = save(tmp_path, "narrow.bin", ids.astype("uint16").tobytes())
    wide = save(tmp_path, "wide.bin", ids.astype("uint32").tobytes())
    assert contents(narrow, vocabulary=65_536) == [ids.tolist()]
    assert contents(wide, vocabulary=65_537, token_dtype="uint32") == [ids.tolist()]
    assert contents(save(tmp_path, "empty.bin", b"")) == [[]]

    np.save(tmp_path / "floats.npy", ids / 2)
    np.save(tmp_path / "cube.npy", ids.reshape(1, 2, 3))
    np.save(tmp_path / "pickled.npy", np.array([[1], None], dtype=object))
    for path, options, message in [
        (narrow, {"vocabulary": 65_537}, "vocabulary of 65,537.*--token-dtype"),
        (wide, {"vocabulary": 50_257}, "every other id.*--token-dtype"),
        (narrow, {"token_dtype": "int64"}, "no whole number"),
        (narrow, {"token_dtype": "float16"}, "must be an integer type"),
        (narrow, {"token_dtype": "wide"}, "must be an integer type"),
        (narrow, {"label": "y"}, "has no columns"),
        (save(tmp_path, "a.bin.gz", b""), {}, "Decompress it"),
        (save(tmp_path, "cut.npy", (tmp_path / "flat.npy").read_bytes()[:-3]), {}, "complete"),
        (tmp_path / "floats.npy", {}, "holds float64"),
        (tmp_path / "cube.npy", {}, r"shape \(1, 2, 3\)"),
        (tmp_path / "pickled.npy", {}, "array of integers"),
    ]:
        with pytest.raises(InputError, match=message):
            read(path, **options)


def test_the_command_stores_the_same_tokens_from_every_format(tmp_path, cli, gpt2):
    text = RECORDS[0][0]
    ids = gpt2.tokenizer(text)["input_ids"]
    for name, content, options, said in [
        ("a.tsv", f"text\n{text}".encode("mac_roman"), ["--encoding", "mac_roman"], "TSV, column"),
        (
            "a.jsonl.zst",
            zstd(lines({"input_ids": ids, "split": "train"}).encode()),
            [],
            "'input_ids'",
        ),
        ("a.bin", np.array(ids, "int32").tobytes(), ["--token-dtype", "int32"], "raw token ids"),
    ]:
        data, out = save(tmp_path, name, content), tmp_path / f"from {name}"
        done = cli("collect", "--model", gpt2.name, "--data", data, "--out", out, *options)
        assert done.code == 0, done.err
        assert said in done.err
        assert f"Documents read from {data}: 1." in done.err
        assert hl.open_store(out)["token"][:].tolist() == ids[1:]


@pytest.mark.parametrize("name", ["a.parquet", "file.arrow", "stream.arrow"])
def test_parquet_and_arrow(tmp_path, name):
    import pyarrow
    import pyarrow.parquet

    def write(records):
        table = pyarrow.Table.from_pylist(records)
        if name == "a.parquet":
            pyarrow.parquet.write_table(table, tmp_path / name, row_group_size=2)
        else:
            start = pyarrow.ipc.new_file if name == "file.arrow" else pyarrow.ipc.new_stream
            with start(str(tmp_path / name), table.schema) as writer:
                writer.write_table(table, max_chunksize=2)
        return tmp_path / name

    assert read(write(OBJECTS), label="Label") == RECORDS
    assert contents(write([{"remark": None, "n": None}, {"remark": "a", "n": 1}])) == ["", "a"]
    chats = [CHAT, [{**CALL, "content": ""}]]
    assert contents(write([{"messages": chat, "source": "forum"} for chat in chats])) == chats
    assert contents(write([{"messages": [json.dumps(message) for message in CHAT]}])) == [CHAT]
    padded = {"input_ids": [5, 0], "attention_mask": [1, 0], "source": "forum"}
    assert contents(write([padded] * 300)) == [[5]] * 300
    with pytest.raises(InputError, match=r"Cannot read .*complete"):
        read(save(tmp_path, name, (tmp_path / name).read_bytes()[:-30]))


def test_parquet_without_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(MissingExtraError, match=r"\[datasets\]"):
        read(save(tmp_path, "a.parquet", ""))


def test_folders_from_save_to_disk(tmp_path):
    from datasets import Dataset, DatasetDict

    data = Dataset.from_list(OBJECTS)
    data.with_format("torch", columns=["id"]).save_to_disk(tmp_path / "all" / "one", num_shards=2)
    DatasetDict(test=data.select([0]), train=data).save_to_disk(tmp_path / "all" / "two")
    assert read(tmp_path / "all" / "one", label="label") == RECORDS
    assert read(tmp_path / "all" / "two" / "test", label="label") == RECORDS[:1]
    assert read(tmp_path / "all", label="label") == RECORDS * 2
    DatasetDict(a=data, b=data).save_to_disk(tmp_path / "neither")
    with pytest.raises(InputError, match=r"only 'a', 'b'\. Give the subfolder"):
        read(tmp_path / "neither")


def test_a_hub_data_set_is_streamed(tmp_path, monkeypatch):
    import datasets

    path, load, calls = save(tmp_path, "a.jsonl", JSONL), datasets.load_dataset, []

    def from_our_file(name, config, *, split, streaming, revision):
        calls.append((name, config, split, streaming, revision))
        if name == "someone/absent":
            raise FileNotFoundError("No such data set.")
        options = {"data_files": {split: str(path)}, "cache_dir": str(tmp_path)}
        return load("json", split=split, streaming=streaming, **options)

    monkeypatch.setattr(datasets, "load_dataset", from_our_file)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    names = ["someone/reviews", "someone/reviews:en:test", "someone/reviews@refs/pr/1:en"]
    assert read(names, label="label") == RECORDS * 3
    assert calls == [
        ("someone/reviews", None, "train", True, None),
        ("someone/reviews", "en", "test", True, None),
        ("someone/reviews", "en", "train", True, "refs/pr/1"),
    ]
    with pytest.raises(InputError, match=r"not a file or folder.*No such data set"):
        read("someone/absent")

"""Reading again from the middle of a corpus, as a resumed live run does."""

import gzip
import json
import warnings

import numpy as np
import pytest

import hookline as hl
from hookline.data import decoding, tokens
from hookline.data.columns import Columns
from hookline.data.data import open_corpus
from hookline.data.sharing import Sharing
from hookline.data.windows import Place
from hookline.parallel import Communicator
from tests import chats, tiny
from tests.data.reading import save

TEXTS = [f"{one['text']} Café {n} 猫" for n, one in enumerate(tiny.records(60))]
LINES = "".join(json.dumps({"text": one}, ensure_ascii=False) + "\n" for one in TEXTS)
WHOLE = "\n".join(TEXTS)
IDS = np.random.default_rng(0).integers(200, size=(60, 50))


@pytest.fixture(scope="module")
def model():
    return hl.load_model(chats.model(), tokenizer=chats.tokenizer())


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """So that a file has many blocks, and a document many pieces."""
    monkeypatch.setattr(decoding, "_BLOCK", 251)
    monkeypatch.setattr(tokens, "_PIECE", 300)


def table(folder, kind):
    import pyarrow
    import pyarrow.feather
    import pyarrow.parquet

    rows, path = pyarrow.table({"text": TEXTS}), folder / f"a.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(rows, path, row_group_size=7)
    else:
        pyarrow.feather.write_feather(rows, path, "uncompressed", chunksize=7)
    return path


def data_set(folder=None):
    from datasets import Dataset

    data = Dataset.from_dict({"text": TEXTS})
    return data if folder is None else data.save_to_disk(folder) or folder


def array(folder, ids):
    np.save(folder / "a.npy", ids)
    return folder / "a.npy"


def files(folder):
    for n, text in enumerate(TEXTS[:20]):
        save(folder, f"{n:02}.txt", text)
    return save(folder, "10.jsonl", LINES).parent


SEEKING = {
    "jsonl": lambda at: save(at, "a.jsonl", LINES),
    "jsonl from Windows": lambda at: save(
        at, "a.jsonl", LINES.replace("\n", "\r\n").encode("utf-16")
    ),
    "jsonl.gz": lambda at: save(at, "a.jsonl.gz", gzip.compress(LINES.encode())),
    "parquet": lambda at: table(at, "parquet"),
    "arrow": lambda at: table(at, "arrow"),
    "saved": data_set,
    "Dataset": lambda _: data_set(),
    "list": lambda _: TEXTS,
    "conversations": lambda _: [chats.chat(one[:40], one[-30:]) for one in TEXTS],
    "folder": files,
}
OTHERS = {
    "txt": lambda at: save(at, "a.txt", WHOLE),
    "txt from Windows": lambda at: save(at, "a.txt", WHOLE.replace("\n", "\r\n").encode("utf-16")),
    "columns": lambda _: {"text": TEXTS},
    "json": lambda at: save(at, "a.json", json.dumps(TEXTS)),
    "csv": lambda at: save(at, "a.csv", f"text\n{WHOLE}\n"),
    "npy": lambda at: array(at, IDS),
    "flat npy": lambda at: array(at, IDS.flatten()),
    "bin": lambda at: save(at, "a.bin", IDS.astype(np.uint16).tobytes()),
}


def as_values(entries):
    return [
        (one.number, one.ids.tolist(), one.documents.tolist(), one.roles.tolist(), rows)
        for one, rows, _ in entries
    ]


def opened(model, data, **options):
    return open_corpus(model, data, Sharing(Communicator.alone()), **{"context": 24} | options)


def through_json(progress):
    return Place.from_json(json.loads(json.dumps(Place(progress)))).after


def check_resumes(model, data, **options):
    entries = list(opened(model, data, **options).read())
    assert len(entries) >= 60
    for at in [*range(0, len(entries), len(entries) // 7), len(entries) - 1]:
        rest = opened(model, data, **options).read(through_json(entries[at].after))
        assert as_values(rest) == as_values(entries[at + 1 :])


@pytest.mark.parametrize("name", SEEKING | OTHERS)
def test_reading_goes_on_from_any_sequence(model, tmp_path, name):
    data = (SEEKING | OTHERS)[name](tmp_path)
    check_resumes(model, data, **{"context": 128} if name == "conversations" else {})
    if name in ("jsonl", "txt", "folder", "flat npy"):
        check_resumes(model, data, pack=True)


@pytest.mark.parametrize("pack", [False, True])
def test_a_mix_goes_on_in_the_same_turns(model, tmp_path, pack):
    sources = [SEEKING["jsonl"](tmp_path), OTHERS["txt"](tmp_path)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=hl.HooklineWarning)  # One of them runs out.
        check_resumes(model, sources, mix=[3, 1], pack=pack)


@pytest.mark.parametrize("name", SEEKING)
def test_earlier_records_are_not_parsed_again(model, tmp_path, monkeypatch, name):
    data = SEEKING[name](tmp_path)
    late = list(opened(model, data, context=128).read())[-3].after
    documents, parsed = Columns.documents, []

    def counting(columns, records):
        return documents(columns, (parsed.append(one) or one for one in records))

    monkeypatch.setattr(Columns, "documents", counting)
    assert len(list(opened(model, data, context=128).read(through_json(late)))) == 2
    # The first record, and a group of seven. The folder ends in plain text, which has no records.
    assert len(parsed) <= 8
    assert parsed or name == "folder"


@pytest.mark.parametrize("name", ["txt", "jsonl"])
def test_earlier_bytes_are_not_read_again(model, tmp_path, name):
    path = (SEEKING | OTHERS)[name](tmp_path)
    entries = list(opened(model, path).read())
    content = path.read_bytes()
    path.write_bytes(content[:1000] + bytes(3000) + content[4000:])
    assert as_values(opened(model, path).read(entries[-9].after)) == as_values(entries[-8:])

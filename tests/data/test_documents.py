"""Files as people save them give the same documents as clean ones, or a message with the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hookline._console import verbose
from hookline.data import decoding
from hookline.data.documents import read_documents
from hookline.data.records import RECORD_LIMIT, Reading
from hookline.errors import HooklineWarning, InputError
from tests.data.reading import JSONL, OBJECTS, RECORDS, read, save, zstd


def table(delimiter=",", header=("id", "text", "label"), rows=None, **dialect):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writerows([header, *(rows or [record.values() for record in OBJECTS])])
    return out.getvalue()


SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "lzma": lambda text: lzma.compress(text.encode(), lzma.FORMAT_ALONE),
    "zstd in two frames": lambda text: b"".join(
        zstd(part.encode()) for part in text.partition("C")
    ),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_encodings_line_ends_and_compression_change_nothing(tmp_path, monkeypatch, saving):
    monkeypatch.setattr(decoding, "_BLOCK", 14)  # Characters and line ends span blocks.
    encode = SAVINGS[saving]
    assert read(save(tmp_path, "a.csv", encode(table())), label="label") == RECORDS
    assert read(save(tmp_path, "a.jsonl", encode(JSONL)), label="label") == RECORDS
    assert read(save(tmp_path, "a.txt", encode(JSONL))) == [(JSONL, None)]


def test_windows_1252_is_read_with_a_warning_even_when_it_shows_late(tmp_path):
    text = "plain\n" * 20_000 + RECORDS[0][0]
    with pytest.warns(HooklineWarning, match="Windows-1252.*Café.*line 20001"):
        assert read(save(tmp_path, "a.txt", text.encode("cp1252"))) == [(text, None)]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1254", "Dün akşam çok güzel bir film izledik, ama sonu beğenilmedi. Işık iyiydi."),  # noqa: RUF001
        ("cp1254", "İstanbul çok güzel bir şehir"),
        ("cp1252", "A naïve film."),
        ("cp1251", "This is one of many lines in English.\n" * 99 + "Привет, мир"),
        ("cp1252", "Þetta er góður dagur"),
        ("cp1251", "Вчера вечером мы посмотрели очень хороший фильм."),
        ("cp1250", "Wczoraj wieczorem obejrzeliśmy świetny film, choć był za długi."),
        ("shift_jis", "昨日の夜、とても良い映画を見ました。"),
    ],
    ids=lambda value: value[:9],
)
def test_other_encodings_are_guessed_aloud_and_settled_by_the_option(tmp_path, encoding, text):
    path = save(tmp_path, "a.txt", text.encode(encoding))
    with pytest.warns(HooklineWarning, match="--encoding"):
        assert read(path) == [(text, None)]
    assert read(path, encoding=encoding) == [(text, None)]
    with pytest.raises(InputError, match=r"line \d+: .* not valid UTF-8.*--encoding"):
        read(path, encoding="utf-8")


def test_the_encoding_option_reaches_every_format(tmp_path):
    for name, content in [("a.csv", table()), ("a.jsonl", JSONL)]:
        for saved, named in [("mac_roman", "mac_roman"), ("utf-8-sig", "utf-8")]:
            path = save(tmp_path, name, content.encode(saved))
            assert read(path, label="label", encoding=named) == RECORDS
    with pytest.raises(InputError, match="--encoding"):
        read(save(tmp_path, "a.txt", "no mark".encode("utf-16-le")), encoding="utf-16")
    for wrong in ["klingon", "base64", ""]:
        with pytest.raises(InputError, match="Python does not know"):
            read(path, encoding=wrong)


LAYOUTS = {
    "wrapped-name.csv": table(header=["the\nid", "text", "label"]),
    "comma-in-a-name.csv": table(";", header=["id, old", "text", "label"]),
    "late-header.csv": ",,\n" * 50 + table(),
    "wrapped-with-a-name.json": json.dumps({"name": "reviews", "data": OBJECTS}),
    "wrapped-otherwise.json": json.dumps({"reviews": OBJECTS}),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "pipes.CSV": table("|"),
    "hint.csv": "sep=;\n" + table(";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Reviews, 2024\n\n" + table(),
    "padded-title.csv": "Reviews;;\n;;\n" + table(";"),
    "title-is-text.csv": "Text\n" + table(),
    "empty-rows.csv": table().replace(",a\n", ",a\n\n,,\n"),
    "joined.csv": table().replace("\n2,", "\n\ufeffid,text,label\n2,"),
    "capitals.csv": table(header=["", " TEXT ", "Label"]),
    "usual-name.csv": table(header=["id", "Review", "label"]),
    "only-text.csv": table(header=["id", "remark", "label"]),
    "spaced.csv": table().replace("id,text,label", "id, text, label").replace(',"', ', "'),
    "array.json": json.dumps(OBJECTS, indent=1),
    "array.jsonl": json.dumps(OBJECTS),
    "lines.json": JSONL,
    "blank-lines.ndjson": JSONL.replace("\n", "\n\n \n"),
    "capitals.jsonl": JSONL.replace('"text"', '"Text"', 1).replace('"label"', '"LABEL"'),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "columns.json": json.dumps({"text": [t for t, _ in RECORDS], "label": list("aba")}),
    "pandas.json": json.dumps(
        {key: {n: record[key] for n, record in enumerate(OBJECTS)} for key in OBJECTS[0]}
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_change_nothing(tmp_path, name):
    assert read(save(tmp_path, name, LAYOUTS[name]), label="label") == RECORDS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "a.tsv",
            'id\ttext\n1\t"Hi" she said\n2\t"open\n3\tend"\n',
            ['"Hi" she said', '"open', 'end"'],
        ),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n', ["two\nlines"]),
        ("a.csv", "text\none; two\nreview\n three\n", ["one; two", "review", " three"]),
        ("a.csv", "text\ntext\nword\n", ["text", "word"]),
        ("a.csv", "My notes\n\ntext\none\n", ["one"]),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.jsonl", '"one"\n"two"', ["one", "two"]),
        ("a.jsonl", '{"text": "one", "tags": [{"text": "no"}]}', ["one"]),
        ("a.jsonl", '{"text": null}\n{"text": "a\u2028b"}', ["", "a\u2028b"]),
        ("a.csv", 'text\na\nb, c\n"d, e"\n', ["a", "b, c", "d, e"]),
        ("a.csv", "text\nfood, content\nand, more\n", ["food, content", "and, more"]),
        ("a.csv", "remark|id\nfood, content, more|1\n", ["food, content, more"]),
        ("a.csv", "label|remark\na|food, content, more\n", ["food, content, more"]),
        ("a.csv", "Notes, 2024\nid;remark\n1;a\n", ["a"]),
        ("a.csv", "My notes\nText\na, b\n", ["a, b"]),
        ("a.csv", "by,Review\nme,42\n", ["42"]),
        ("a.csv", "id,remark\n1,text\n2,b\n", ["text", "b"]),
        ("a.csv", "Notes, 2024\nid,text\n1,a\n", ["a"]),
        ("a.jsonl", '{"q": "a question", "tags": [{"text": "x"}, {"text": "y"}]}', ["a question"]),
        ("a.jsonl", '{"remark": "fine", "tokens": 7, "split": "train"}', ["fine"]),
        ("a.jsonl", '{"conversation": "[Ann]: Hello"}', ["[Ann]: Hello"]),
        ("a.json", '[{"text": "a", "score": NaN}]', ["a"]),
        ("a.json", '{"sentences": ["a", "b"]}', ["a", "b"]),
        ("a.json", '{\n"text": "a"\n}\n{\n"text": "b"\n}', ["a", "b"]),
        ("a.txt", '<meta charset="latin-1"> é \x1b[0m', ['<meta charset="latin-1"> é \x1b[0m']),
        ("a.csv", "id,text\n", []),
        ("a.csv", "", []),
        ("a.json", "[]", []),
    ],
)
def test_odd_but_clear_files(tmp_path, name, content, texts):
    assert [text for text, _ in read(save(tmp_path, name, content))] == texts


texts = st.lists(st.text('ab ,;|\t\n"é😀', min_size=1, max_size=12).filter(str.strip), min_size=1)


@given(texts, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_any_table_that_python_writes_is_read_back(tmp_path_factory, texts, delimiter, quoting):
    # In TSV, a cell with both can make a file that reads in two ways, which is refused.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))
    content = table(delimiter, ["text", "y"], [(text, "1") for text in texts], quoting=quoting)
    path = save(tmp_path_factory.getbasetemp(), "any.csv", content)
    assert read(path, label="y") == [(text, "1") for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3: .*not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2: .*not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"other": "b"}\n', "line 2: there is no column 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n', "line 2: .*must hold text"),
        ("a.tsv", 'text\ty\n"a\tb\nc"\t1\n', "read in two ways"),
        ("a.jsonl", '{"text": "a"}\n7\n', "line 2: a record must be an object"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: .*half of a character"),
        ("a.jsonl", '["a", "b"]\n["c"]\n', "line 2: .*more follows"),
        ("a.jsonl", '{"q": "a", "r": "b"}\n', "line 1: .*'q', 'r'.*--text-column"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}\n', "several columns"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: .*end of the file"),
        ("a.json", "[" * 5000, "line 1: .*not valid JSON"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: this row has 3 cells"),
        ("a.csv", "id,text\n1,a\nTotal\n", "line 3: this row has 1 cells"),
        ("a.jsonl", '{"by": "me"}\n{"by": "me", "text": "a"}', "line 1: .*later ones do"),
        ("a.csv", "id,label\n1,pos\n", "not clear which holds the text"),
        ("a.csv", "remark,kind\nfine,review\ngood,tweet\n", "line 1: .*not clear which"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "first words,1\nmore words,0\n", "may not be a header"),
        ("a.csv", "text,text\na,b\n", "several columns"),
        ("a.txt", "é\n".encode() * 3 + b"\xff", "line 4: the byte 0xff is not valid UTF-8"),
        ("a.csv", "message,type\nhello,chat\nbye,text\n", "line 1: .*--text-column"),
        ("a.csv", "message,type\n\nbye,text\n\n", "line 1: .*--text-column"),
        ("a.csv", "remark\nWell, it was long\n", "line 1: .*--text-column"),
        ("a.tsv", 'text\n"One line.\nAnother."\n', "line 2 can be read in two ways"),
        ("a.csv", "0,1\nfine,review\ngood,tweet\n", "--text-column"),
        ("a.csv", "word\ncat\ntext\ndog\n", "line 1: .*--text-column"),
        ("a.csv", "Exported by,me\nRows,1\nid,text\n1,a\n", "line 1: .*--text-column"),
        ("a.json", '{"name": "set", "rows": [{"text": "x"}]}', "one record, or .*--text-column"),
        ("a.json", '{"text": ["a", "b"], "label": [0]}', "lengths are"),
        ("a.jsonl", '{"turns": ["Write a poem", "Again"], "category": "art"}', "--text-column"),
        ("a.jsonl", '{"meta": {"text": "The real text"}, "source": "web"}', "--text-column"),
        ("a.jsonl", '{"tokens": ["One", "word", "each"], "lang": "en"}', "--text-column"),
        ("a.pdf", b"%PDF-1.4\n1 0 obj", "not text but application/pdf"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:-9], "Cannot read .*complete"),
        ("a.txt", b"some text\nthen \0 more", "line 2: there is a NUL byte"),
        ("a.csv", b"PK\x03\x04\x14\0 zipped", "a workbook"),
        ("a.txt.gz", gzip.compress(b"words " * 99, mtime=0)[:-9], "Cannot read .*complete"),
        ("a.parquet", "not parquet", "as Parquet"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_named_with_their_line(tmp_path, name, content, message):
    path = save(tmp_path, name, content)
    with pytest.raises(InputError, match=message) as raised:
        read(path)
    assert str(path) in str(raised.value)


def test_the_text_column_settles_what_is_ambiguous(tmp_path):
    for name, content, column, texts in [
        ("a.csv", "message,type\nhello,chat\nbye,text\n", "message", ["hello", "bye"]),
        ("a.csv", "word\ncat\ntext\n", "word", ["cat", "text"]),
        ("a.csv", "Exported by,me\nid,text\n1,a\n", "text", ["a"]),
        ("a.json", '{"name": "set", "rows": [{"text": "x"}]}', "text", ["x"]),
        ("a.json", '{"name": "set", "rows": [{"text": "x"}]}', "name", ["set"]),
    ]:
        assert [text for text, _ in read(save(tmp_path, name, content), text=column)] == texts


def test_a_late_quote_in_a_tsv_never_merges_rows(tmp_path):
    def read_after_a_mebibyte(*texts, start="plain"):
        rows = [start, *["word " * 200] * 1100, *texts]
        content = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(rows))
        return [text for text, _ in read(save(tmp_path, "a.tsv", content))][1101:]

    assert read_after_a_mebibyte('"open', "more") == ['"open', "more"]
    for start in ["plain", '"a whole quotation"']:
        with pytest.raises(InputError, match="line 1103 can be read in two ways"):
            read_after_a_mebibyte('"open', "more", 'closed"', start=start)


@pytest.mark.parametrize("label", ["null", '""', "NaN"])
def test_a_missing_label_is_an_error(tmp_path, label):
    path = save(tmp_path, "a.jsonl", f'{{"text": "a", "y": 0}}\n{{"text": "b", "y": {label}}}')
    with pytest.raises(InputError, match="line 2: the label is missing"):
        read(path, label="y")


def test_a_record_past_the_limit_is_refused(tmp_path):
    long = "x" * (RECORD_LIMIT + 100_000)
    for name, content in [
        ("a.jsonl", f'{{"text": "a"}}\n{{"text": "{long}"}}\n'),
        ("a.csv", f"text\n{long}\n"),
        ("b.csv", 'text\n"' + f"{long[:9999]}\n" * 1700),
    ]:
        with pytest.raises(InputError, match=r"line 2: .*limit of 16,000,000"):
            read(save(tmp_path, name, content))


def test_large_files_stream(tmp_path):
    text = "word " * 2000
    for name, content in [
        ("a.json", json.dumps([{"text": text}] * 1000)),
        ("a.csv", "text\n" + f"{text}\n" * 1000),
        ("a.txt", text * 1000),
    ]:
        documents = read_documents([str(save(tmp_path, name, content))], Reading())
        tracemalloc.start()
        size = sum(len(chunk) for document in documents for chunk in document.chunks)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert size == 10_000_000
        assert peak < size / 2


def test_folders_and_globs(tmp_path):
    for name in ["b.txt", "a/c.md", "notes.log", ".hidden.txt", "odd[1].txt"]:
        save(tmp_path, name, name)
    save(tmp_path, "z.jsonl.gz", gzip.compress(b'{"text": "z"}'))
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    with pytest.warns(HooklineWarning, match=r"passed over: 1, such as .*notes\.log"):
        assert [text for text, _ in read(tmp_path)] == ["a/c.md", "b.txt", "odd[1].txt", "z"]
    found = read([tmp_path / "*.log", tmp_path / "odd[1].txt", tmp_path / "notes.*"])
    assert [text for text, _ in found] == ["notes.log", "odd[1].txt"]


def test_what_describes_a_folder_of_shards_is_not_data(tmp_path):
    for name in ["shards", "notes", "tokens"]:
        save(tmp_path, f"{name}/README.md", "about")
    for number in "01":
        save(tmp_path, f"shards/{number}.jsonl.zst", zstd(f'{{"text": "{number}"}}'.encode()))
    save(tmp_path, "shards/dataset_info.json", '{"description": "about"}')
    assert read(tmp_path / "shards") == [("0", None), ("1", None)]
    save(tmp_path, "tokens/a.bin", b"\1\0\2\0")
    assert read(tmp_path / "tokens") == [([1, 2], None)]
    save(tmp_path, "notes/a.md", "a")
    save(tmp_path, "notes/weights.bin", b"\1\0\2\0")
    with pytest.warns(HooklineWarning, match=r"such as .*weights\.bin"):
        assert read(tmp_path / "notes") == [("about", None), ("a", None)]


def test_what_was_read_is_said(tmp_path, capsys):
    first, second = save(tmp_path, "a.csv", table()), save(tmp_path, "b.csv", table())
    plain = save(tmp_path, "c.txt", "\x1b[31m" + "long " * 99)
    with verbose():
        assert read([first, second, plain])[-1][0] == plain.read_text()
        documents = read_documents([[5, 6], [7], [8]], Reading())
        next(documents)
        documents.close()
        read([{"messages": [{"role": "user", "content": "Hi"}], "input_ids": [1]}])
    assert capsys.readouterr().err.splitlines() == [
        "The data has a column 'label'. A store keeps it with --label-column label.",
        f"Reading {first} as CSV, column 'text'. It starts: {RECORDS[0][0]!r}",
        f"Reading {plain} as plain text. It starts: '\\x1b[31m{'long ' * 11}'",
        f"Documents read from {first}, {second}, {plain}: 7.",
        "Reading a list in memory. It starts: token ids [5, 6]",
        "Documents read from a list in memory before stopping: 1.",
        "The data also has a column 'input_ids'. --text-column can choose it.",
        "Reading a list in memory, column 'messages'. It starts: user: 'Hi'",
        "Documents read from a list in memory: 1.",
    ]


def test_wrong_places_and_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, "other/a.tar", "")
    save(tmp_path, "other/README.md", "About the shards.")
    (tmp_path / "empty").mkdir()
    for place, message in [
        ("absent.txt", "not found"),
        ("absent/a.jsonl", "not found"),
        ("other/absent", "not found"),
        ("a long text " * 99, "not found"),
        ("", "not found"),
        ("*.csv", "No file matches"),
        ("empty", "it is empty"),
        ("other", r"only other files, such as 'a\.tar'"),
    ]:
        with pytest.raises(InputError, match=message):
            read(place)
    with pytest.raises(InputError, match="plain text, which has no columns"):
        read(save(tmp_path, "a.txt", "a"), label="label")
    with pytest.raises(InputError, match="no column 'nope', only 'id', 'text', 'label'"):
        read(save(tmp_path, "a.csv", table()), text="nope")
    assert read("a.csv", text="LABEL", label="Id") == [("a", "0"), ("b", "1"), ("a", "2")]

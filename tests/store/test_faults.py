import json
import os
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hookline as hl
from hookline.errors import DamagedFileError, InputError
from hookline.store import reader
from hookline.store.column import gather_raw
from tests.stores import flip_a_bit, reseal, write

ROWS = torch.arange(120.0).view(40, 3)


@pytest.fixture
def store(tmp_path):
    return write(tmp_path, ROWS, shard_rows=10)


def test_every_bad_shard_is_reported_at_once(store, cli):
    files = store["x"].files
    files[0].unlink()
    os.truncate(files[1], 7)
    flip_a_bit(files[2])
    with pytest.raises(DamagedFileError) as opening:
        hl.open_store(store.path)
    assert [str(file) in str(opening.value) for file in files] == [True, True, False, False]
    code, _, err = cli("verify", store.path)
    assert code == 1
    assert [str(file) in err for file in files] == [True, True, True, False]
    assert "rebuilds just the damaged shards" in err


@pytest.mark.parametrize("column", ["x", "target"])
@pytest.mark.parametrize("use", ["train", "eval", "report", "probe"])
def test_an_altered_byte_never_becomes_a_result(tmp_path, cli, use, column):
    with hl.StoreWriter(tmp_path / "store", shard_rows=10) as writer:
        writer.append({"x": ROWS, "target": torch.arange(40) % 2})
    hl.SparseAutoencoder(hl.SparseAutoencoderConfig(3, 8)).save(tmp_path / "sae")
    flip_a_bit(altered := hl.open_store(writer.path)[column].files[2])
    sae = [tmp_path / "sae"] if use in ("eval", "report") else []
    out = [] if use == "eval" else ["--out", tmp_path / "result"]
    code, _, err = cli(use, *sae, writer.path, *out)
    assert code == 1
    assert f"{altered} does not match its checksum" in err
    assert not (tmp_path / "result").exists()


def test_only_what_is_used_is_verified_and_only_if_it_is_small(tmp_path, monkeypatch):
    with hl.StoreWriter(tmp_path) as writer:
        writer.append({"x": ROWS, "y": ROWS})
    store = hl.open_store(tmp_path)
    flip_a_bit(store["y"].files[0])
    reader.verify_before_use(store, ["x"])
    with pytest.raises(DamagedFileError):
        reader.verify_before_use(store, ["y"])
    monkeypatch.setattr(reader, "VERIFIED_BEFORE_USE_BYTES", ROWS.nbytes - 1)
    reader.verify_before_use(store, ["y"])


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 0)])
def test_damage_after_opening_is_an_error_and_never_a_crash(store, damage):
    column = store["x"]
    column.gather(range(40))
    damage(column.files[1])
    with pytest.raises(DamagedFileError, match=column.files[1].name):
        column[5:25]
    if damage is os.unlink:  # A file lives on for as long as it is mapped.
        assert torch.equal(column[15], ROWS[15])
    else:
        with pytest.raises(DamagedFileError, match=column.files[1].name):
            column[15]


@pytest.mark.parametrize(
    "content", ["", "{", "[]", "[" * 100_000, '{"name": "an extension"}'], ids=len
)
def test_a_broken_manifest_is_named(store, content):
    (store.path / "manifest.json").write_text(content)
    with pytest.raises(DamagedFileError, match=r"manifest\.json.*Restore"):
        hl.open_store(store.path)


def test_an_altered_manifest_cannot_give_other_rows(store):
    path = store.path / "manifest.json"
    path.write_text(path.read_text().replace("float32", "int32"))
    with pytest.raises(DamagedFileError, match="checksum"):
        hl.open_store(store.path)


def test_a_future_version_asks_for_an_upgrade(store):
    reseal(store.path / "manifest.json", lambda fields: fields.update(version=3, novelty=1))
    with pytest.raises(InputError, match=r"version 3.*Upgrade"):
        hl.open_store(store.path)


def claim_many_rows(fields):
    fields["shards"][0]["rows"] += 10**15
    fields["rows"] += 10**15


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["columns"][0].update(folder="../../elsewhere"),
        lambda fields: fields["columns"][0].update(folder="/etc"),
        lambda fields: fields["columns"][0].update(shape=[10**15]),
        lambda fields: fields["shards"].reverse(),
        lambda fields: fields["shards"].pop(1),
        lambda fields: fields["statistics"]["x"]["mean"].pop(),
        claim_many_rows,
    ],
)
def test_an_inconsistent_manifest_is_refused_even_with_a_valid_checksum(store, change):
    reseal(store.path / "manifest.json", change)
    with pytest.raises(DamagedFileError):
        hl.open_store(store.path)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


junk = st.sampled_from([None, -1, 0, 10**30, 0.5, "", "..", "\0", [], {}, [[]], True, {"a": 1}])


def test_any_one_changed_field_gives_the_right_rows_or_a_clear_error(store):
    path = store.path / "manifest.json"
    original = path.read_text()

    @given(st.integers(0, len(list(places(json.loads(original)))) - 2), junk)
    def check(number, value):
        def change(fields):
            container, key = list(places(fields))[number]
            container[key] = value

        path.write_text(original)
        reseal(path, change)
        with suppress(hl.HooklineError):
            opened = hl.open_store(store.path)
            hl.describe(opened)
            assert torch.equal(opened[opened.columns[0]][:], ROWS)

    settings(max_examples=400)(check)()


def test_what_is_not_a_store_is_said_to_be_none(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        hl.open_store(tmp_path / "absent")
    with pytest.raises(InputError, match=r"no manifest\.json"):
        hl.open_store(tmp_path)


def test_a_store_without_its_manifest_is_damaged(store):
    (store.path / "manifest.json").unlink()
    with pytest.raises(DamagedFileError, match=r"manifest\.json.*Restore"):
        hl.open_store(store.path)


def test_an_altered_chunk_is_not_trained_on(tmp_path):
    model = torch.nn.Sequential(torch.nn.Identity())
    path = hl.collect(model, "0", [torch.randn(500, 8)], tmp_path, "chunks", format="pt")
    flip_a_bit(tmp_path / "chunks/0.pt")
    with pytest.raises(DamagedFileError, match=r"0\.pt"):
        hl.train_sae(path, rows=100)


@pytest.mark.parametrize("fractions", [[], [1, float("nan")], ["1"], [0, 1], [2, -1]], ids=str)
def test_fractions_that_divide_nothing_are_refused(store, fractions):
    with pytest.raises(InputError, match="fractions"):
        store.partition(fractions)


def test_bytes_are_never_copied_into_a_buffer_that_does_not_fit(store):
    whole = torch.empty(2, 24, dtype=torch.uint8)
    for out in (whole[:1, :12], whole[:, :12], torch.empty(2, 12)):
        with pytest.raises(InputError, match="contiguous uint8"):
            gather_raw(store["x"], [0, 1], out)

"""Collecting from more text than is read ahead, and from a hub data set."""

import json
from types import SimpleNamespace

import pytest
import torch

import hookline as hl
from hookline.collection.resume import is_streamed
from hookline.errors import InputError
from hookline.store import shard
from tests import chats, tiny
from tests.stores import assert_same_rows

TEXTS = [one["text"] for one in tiny.records(300)]


@pytest.fixture(scope="module")
def model():
    return hl.load_model(chats.model(), tokenizer=chats.tokenizer())


def collect(model, data, out, **options):
    return hl.open_store(hl.collect_from(model, data, out=out, context=64, **options))


def by_place(store):
    order = (store["sequence"][:] * 1000 + store["position"][:]).argsort()
    return {name: store[name][:][order] for name in store.columns}


def stopping_after(model, passes):
    left = iter(range(passes))

    def count(*_):
        if next(left, None) is None:
            raise KeyboardInterrupt

    return model.module.register_forward_pre_hook(count)


@pytest.mark.parametrize("options", [{}, {"tokens": 9001}, {"pack": True}])
def test_the_rows_are_those_of_data_that_is_read_whole(model, tmp_path, monkeypatch, options):
    whole = collect(model, TEXTS, tmp_path / "whole", **options)
    tiny.read_little_ahead(monkeypatch.setattr)
    streamed = collect(model, TEXTS, tmp_path / "streamed", **options)
    assert (is_streamed(whole.provenance), is_streamed(streamed.provenance)) == (False, True)
    torch.testing.assert_close(by_place(streamed), by_place(whole), atol=2e-3, rtol=2e-3)


def test_the_model_starts_before_the_data_ends(model, tmp_path, monkeypatch):
    tiny.read_little_ahead(monkeypatch.setattr)
    read, at_each_pass = [], []
    with model.module.register_forward_pre_hook(lambda *_: at_each_pass.append(len(read))):
        store = collect(model, (read.append(one) or [65] * 60 for one in range(3000)), tmp_path)
    assert store.documents == len(read) == 3000
    assert at_each_pass[5] < 1500


def test_a_stopped_collection_resumes_unless_late_data_has_changed(model, tmp_path, monkeypatch):
    tiny.read_little_ahead(monkeypatch.setattr)
    monkeypatch.setattr(shard, "SHARD_SECONDS", 0)
    collect(model, TEXTS, tmp_path / "unbroken")
    with stopping_after(model, 45), pytest.raises(KeyboardInterrupt):
        collect(model, TEXTS, tmp_path / "broken")
    assert 0 < len(hl.open_store(tmp_path / "broken", unfinished=True)) < 25_000
    with pytest.raises(InputError, match="the data has changed, somewhere in batches"):
        collect(model, [*TEXTS[:100], "Another.", *TEXTS[101:]], tmp_path / "broken")
    collect(model, TEXTS, tmp_path / "broken")
    assert_same_rows(tmp_path / "broken", tmp_path / "unbroken")
    with pytest.raises(InputError, match=r"the data has (grown|changed)"):
        collect(model, TEXTS * 2, tmp_path / "broken")


def test_a_store_of_data_that_was_read_whole_is_still_recognised(model, tmp_path, monkeypatch):
    before = collect(model, TEXTS, tmp_path).fingerprint
    for name in ("text", "windows"):
        monkeypatch.setattr(f"hookline.data.{name}.READ_AHEAD_TOKENS", 2000)
    assert collect(model, TEXTS, tmp_path).fingerprint == before


def test_a_late_bad_record_is_named_and_keeps_what_came_before(model, tmp_path, monkeypatch):
    tiny.read_little_ahead(monkeypatch.setattr)
    monkeypatch.setattr(shard, "SHARD_SECONDS", 0)
    path, lines = tmp_path / "a.jsonl", [json.dumps({"text": one}) for one in TEXTS]
    path.write_text("\n".join([*lines, "{oops", *lines[:5]]))
    with pytest.raises(InputError, match=r"a\.jsonl, line 301"):
        collect(model, path, tmp_path / "store")
    assert len(hl.open_store(tmp_path / "store", unfinished=True))
    path.write_text("\n".join([*lines, *lines[:5]]))
    assert collect(model, path, tmp_path / "store").documents == 305


def test_a_finished_store_of_a_hub_data_set_streams_nothing(model, tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    hub, streamed = {"sha": "a" * 40, "texts": TEXTS[:20]}, []

    def load(*_, revision, **__):
        streamed.append(revision)
        return [{"text": one} for one in hub["texts"]]

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: SimpleNamespace(**hub))
    first = collect(model, "someone/words@v1", tmp_path)
    assert first.provenance.options["hub"]["commits"] == ["a" * 40]
    assert collect(model, "someone/words@v1", tmp_path).fingerprint == first.fingerprint
    assert streamed == ["v1"]

    with (
        hl.edit(model.module, {first.sites[0]: lambda x: 2 * x}),
        pytest.raises(InputError, match="steered or edited"),
    ):
        collect(model, "someone/words@v1", tmp_path)
    hub |= {"sha": "b" * 40}  # A commit that leaves the text alone.
    assert collect(model, "someone/words@v1", tmp_path).fingerprint == first.fingerprint
    hub |= {"sha": "c" * 40, "texts": TEXTS[1:21]}
    with pytest.raises(InputError, match="the data has changed"):
        collect(model, "someone/words@v1", tmp_path)

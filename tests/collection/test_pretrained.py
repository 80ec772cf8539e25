"""`collect_from`: each row is checked against the model run on that one sequence or image."""

import json

import pytest
import torch
from PIL import Image

import hookline as hl
from hookline.errors import InputError
from tests import tiny
from tests.stores import assert_same_rows


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return hl.load_model(tiny.gpt2(tmp_path_factory.mktemp("gpt2")))


@torch.no_grad()
def own_activations(model, site, **inputs):
    seen = []
    with model.module.get_submodule(site).register_forward_hook(lambda *call: seen.append(call[2])):
        model.module(**inputs)
    return (seen[0][0] if isinstance(seen[0], tuple) else seen[0])[0]


def assert_rows_are_the_models(model, store, tolerance=1e-4):
    sequence, position = store["sequence"][:], store["position"][:].long()
    numbers = sequence.unique().tolist()
    for number, tokens in zip(numbers, store.sequences(numbers), strict=True):
        rows = sequence == number
        assert store["token"][rows].tolist() == tokens[position[rows]].tolist()
        for site in store.sites:
            expected = own_activations(model, site, input_ids=tokens[None])[position[rows]]
            difference = (store[site][rows] - expected).norm(dim=1) / expected.norm(dim=1)
            assert difference.max() < tolerance


def test_text_rows_and_what_is_left_out(gpt2, tmp_path):
    data = tmp_path / "data.jsonl"
    texts = ["abcdefghijklmnopqrst", f"uv{tiny.END_OF_TEXT}wx", "y"]
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sites = ["transformer.h.1", "transformer.h.0.mlp.c_fc"]
    store = hl.open_store(
        hl.collect_from(gpt2, data, out=tmp_path / "store", sites=sites, context=8, dtype="fp32")
    )
    assert_rows_are_the_models(gpt2, store)
    kept = sorted(zip(store["document"][:].tolist(), store["token"][:].tolist(), strict=True))
    assert gpt2.tokenizer.decode([token for _, token in kept]) == "bcdefghjklmnoprstvwx"
    left_out = hl.describe(store)["left_out"]
    assert (left_out["first_position"], left_out["special"], store.documents) == (5, 1, 2)


def test_asking_for_too_much_takes_what_there_is_and_says_so(gpt2, tmp_path, cli):
    data = tmp_path / "short.txt"
    data.write_text("eleven byte")
    options = ["--model", gpt2.name, "--data", data, "--out", tmp_path / "store", "--json"]
    code, out, err = cli("collect", *options, "--tokens", 500)
    assert (code, json.loads(out)["rows"]) == (0, 10)
    assert "only 10 of the 500 tokens" in err
    assert "disk space" in err


def test_changed_text_is_refused_and_moved_text_is_not(gpt2, tmp_path):
    data, out = tiny.corpus(tmp_path), tmp_path / "store"
    hl.collect_from(gpt2, data, out=out, tokens=900)
    assert (
        len(
            hl.open_store(
                hl.collect_from(gpt2, tiny.corpus(tmp_path / "moved"), out=out, tokens=900)
            )
        )
        == 900
    )
    with pytest.raises(InputError, match="tokens was 900 and is now 800"):
        hl.collect_from(gpt2, data, out=out, tokens=800)
    with pytest.raises(InputError, match="the data has changed"):
        hl.collect_from(gpt2, tiny.corpus(tmp_path, seed=1), out=out, tokens=900)


def test_a_damaged_file_of_tokens_is_rebuilt(gpt2, tmp_path):
    data = tiny.corpus(tmp_path)
    for name in ("good", "bad"):
        hl.collect_from(gpt2, data, out=tmp_path / name)
    (tmp_path / "bad/sequences/0000000000.bin").write_bytes(b"")
    hl.collect_from(gpt2, data, out=tmp_path / "bad")
    assert_same_rows(tmp_path / "good", tmp_path / "bad")


def test_a_mean_is_over_the_kept_positions(gpt2, tmp_path):
    data, site = tmp_path / "data.json", "transformer.h.1"
    data.write_text(json.dumps([f"ab{tiny.END_OF_TEXT}cd", "e"]))
    inputs = gpt2.tokenizer(f"ab{tiny.END_OF_TEXT}cd", return_tensors="pt")
    states = own_activations(gpt2, site, **inputs)
    options = {"sites": site, "pool": "mean", "dtype": "fp32"}
    store = hl.open_store(hl.collect_from(gpt2, data, out=tmp_path / "kept", **options))
    torch.testing.assert_close(store[site][:], states[[1, 3, 4]].mean(0, keepdim=True))
    left_out = hl.describe(store)["left_out"]
    assert [left_out[why] for why in ("first_position", "special", "empty_sample")] == [2, 1, 1]
    options |= {"keep_first": True, "keep_special": True}
    store = hl.open_store(hl.collect_from(gpt2, data, out=tmp_path / "all", **options))
    torch.testing.assert_close(store[site][0], states.mean(0))


def test_an_encoder_pools_each_document_with_its_label(tmp_path):
    model, records = hl.load_model(tiny.bert(tmp_path / "bert")), tiny.records()
    options = {"pool": "first", "label_column": "label", "dtype": "fp32"}
    store = hl.open_store(
        hl.collect_from(model, tiny.corpus(tmp_path), out=tmp_path / "s", **options)
    )
    assert sorted(store["document"][:].tolist()) == list(range(len(records)))
    for row in range(0, len(store), 7):
        record = records[store["document"][row]]
        inputs = model.tokenizer(record["text"], return_tensors="pt")
        expected = own_activations(model, store.sites[0], **inputs)[0]
        torch.testing.assert_close(store[store.sites[0]][row], expected, atol=1e-4, rtol=1e-4)
        assert store.labels[store["target"][row]] == record["label"]


@pytest.mark.parametrize(
    "name", ["tiny", pytest.param("facebook/dinov2-small", marks=pytest.mark.hub)]
)
def test_patches_of_a_folder_of_images(tmp_path, name):
    model = hl.load_model(tiny.dinov2(tmp_path / "model") if name == "tiny" else name)
    images = tiny.images(tmp_path / "images", count=2)
    store = hl.open_store(hl.collect_from(model, images, out=tmp_path / "store", dtype="fp32"))
    for document, file in enumerate(store.items):
        rows = store["document"][:] == document
        with Image.open(file) as image:
            inputs = model.processor(images=image, return_tensors="pt")
        expected = own_activations(model, store.sites[0], **inputs)[1:]
        torch.testing.assert_close(store[store.sites[0]][rows], expected, atol=1e-3, rtol=1e-3)
        assert {store.labels[i] for i in store["target"][rows]} == {file.split("/")[-2]}
    assert store.documents == hl.describe(store)["left_out"]["special"] == 2


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "EleutherAI/pythia-70m",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-bert/bert-base-uncased",
    ],
)
def test_real_language_models(tmp_path, name):
    model = hl.load_model(name, device="cpu")
    path = hl.collect_from(model, tiny.corpus(tmp_path, 4), out=tmp_path / "store", context=24)
    assert_rows_are_the_models(model, hl.open_store(path), tolerance=2e-3)


@pytest.mark.hub
def test_whispers_encoder_through_the_python_call(tmp_path):
    model, site = hl.load_model("openai/whisper-tiny", device="cpu"), "encoder.layers.1"
    sound = torch.sin(torch.arange(16_000) / 10).numpy()
    features = model.processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    path = hl.collect(model.module, site, [features], tmp_path, "store", rows="tokens")
    with torch.no_grad():
        expected = model.module.encoder(features, output_hidden_states=True).hidden_states[2][0]
    torch.testing.assert_close(hl.open_store(path)[site][:], expected)


@pytest.mark.gpu
def test_cuda_gives_the_rows_of_the_cpu(gpt2, tmp_path):
    path = hl.collect_from(gpt2.name, tiny.corpus(tmp_path), out=tmp_path / "store", device="cuda")
    assert_rows_are_the_models(gpt2, hl.open_store(path), tolerance=3e-2)


def test_a_changed_config_or_preprocessor_is_refused(tmp_path):
    model, data, out = (
        tiny.dinov2(tmp_path / "model"),
        tiny.images(tmp_path / "data", 2),
        tmp_path / "store",
    )
    hl.collect_from(model, data, out=out)
    for name, change, message in [
        ("preprocessor_config.json", {"do_normalize": False}, "the data has changed"),
        ("config.json", {"attention_probs_dropout_prob": 0.5}, "the model's revision was"),
    ]:
        before = (model / name).read_text()
        (model / name).write_text(json.dumps(json.loads(before) | change))
        with pytest.raises(InputError, match=message):
            hl.collect_from(model, data, out=out)
        (model / name).write_text(before)


def test_a_language_models_prediction_is_saved_without_its_cache(gpt2, tmp_path):
    ids = torch.tensor([[5, 6, 7]])
    options = {"save_prediction": True, "rows": "tokens"}
    path = hl.collect(gpt2.module, "transformer.h.0", [{"input_ids": ids}], tmp_path, **options)
    torch.testing.assert_close(hl.open_store(path)["prediction.logits"][:], gpt2.module(ids)[0][0])


def test_wrong_places_are_explained(gpt2, tmp_path):
    data = tiny.corpus(tmp_path / "data", 2)
    with pytest.raises(InputError, match="inside the data's folder"):
        hl.collect_from(gpt2, data.parent, out=data.parent / "store")
    (tmp_path / "manifest.json").write_text('{"name": "an app", "version": 3}')
    with pytest.raises(InputError, match="some other program's"):
        hl.collect_from(gpt2, data, out=tmp_path)

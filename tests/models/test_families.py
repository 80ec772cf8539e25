"""For every family in the manual, the stored rows are those that a plain hook sees."""

import pytest
import soundfile
import torch
import transformers
from PIL import Image

import hookline as hl
from hookline.errors import InputError
from tests import tiny
from tests.models.families import build, hooked, save

TEXTS = ["cat", "The dog barks.", "Rain falls on it", "snow"]
LANGUAGE = "model.language_model.layers.1"

# The saved class, its input, the site in that class, and the site as Hookline loads it. That is the
# default site, unless the row has a fifth entry.
FAMILIES = [
    ("GPT2LMHeadModel", "text", "transformer.h.1", None),
    ("GPTNeoXForCausalLM", "text", "gpt_neox.layers.1", None),
    ("LlamaForCausalLM", "text", "model.layers.1", None),
    ("Qwen3ForCausalLM", "text", "model.layers.1", None),
    ("Gemma2ForCausalLM", "text", "model.layers.1", None),
    ("MambaForCausalLM", "text", "backbone.layers.1", None),
    ("OPTForCausalLM", "text", "model.decoder.layers.1.fc2", None, "chosen"),
    ("MixtralForCausalLM", "text", "model.layers.1.{moe}.gate", None, "chosen"),
    ("Qwen3MoeForCausalLM", "text", "model.layers.1.mlp.gate", None, "chosen"),
    ("Gemma3nForCausalLM", "text", "model.layers.1", None),
    ("Gemma3ForConditionalGeneration", "text", LANGUAGE, None),
    ("Mistral3ForConditionalGeneration", "text", LANGUAGE, None),
    ("Qwen3_5ForConditionalGeneration", "text", LANGUAGE, "model.layers.1"),
    ("BertForSequenceClassification", "text", "bert.encoder.layer.1", "encoder.layer.1"),
    ("ModernBertForMaskedLM", "text", "model.layers.1", "layers.1"),
    ("T5ForConditionalGeneration", "text", "encoder.block.1", None),
    ("T5EncoderModel", "text", "encoder.block.1", None),
    ("BartForConditionalGeneration", "text", "model.encoder.layers.1", "encoder.layers.1"),
    ("CLIPModel", "text", "text_model.encoder.layers.1", None),
    ("CLIPModel", "images", "vision_model.encoder.layers.1", None),
    ("SiglipModel", "text", "text_model.encoder.layers.1", None),
    ("SiglipModel", "images", "vision_model.encoder.layers.1", None),
    ("ViTForImageClassification", "images", "vit.{blocks}.1", "{blocks}.1"),
    ("WhisperForConditionalGeneration", "audio", "model.encoder.layers.1", "encoder.layers.1"),
    ("Wav2Vec2ForCTC", "audio", "wav2vec2.encoder.layers.1", "encoder.layers.1"),
]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.byte_tokenizer()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    images, audio = tiny.images(folder / "images", 3), tiny.recordings(folder / "audio")
    return {"text": TEXTS, "images": images, "audio": audio}


def spelled(site, model):
    """Two of these paths differ between versions of transformers."""
    paths = " ".join(dict(model.named_modules()))
    moe = "block_sparse_moe" if "block_sparse_moe" in paths else "mlp"
    return site.format(moe=moe, blocks="encoder.layer" if "encoder.layer." in paths else "layers")


def one_by_one(model, kind, prepare, items):
    """A call for each document, which runs it alone and with no padding but the processor's."""
    if kind == "text":
        inputs = [prepare(text, return_tensors="pt").input_ids for text in TEXTS]
        run = getattr(model, "text_model", model)
    elif kind == "images":
        inputs = []
        for file in items:
            with Image.open(file) as image:
                inputs.append(prepare(image, return_tensors="pt").pixel_values)
        run = getattr(model, "vision_model", model)
    else:
        sounds = (soundfile.read(file)[0] for file in items)
        prepared = (prepare(one, sampling_rate=16_000, return_tensors="pt") for one in sounds)
        inputs, run = [one[model.main_input_name] for one in prepared], model
    run = model.get_encoder() if model.config.is_encoder_decoder else run
    return [lambda one=one: run(one) for one in inputs]


@pytest.mark.parametrize("row", FAMILIES, ids=lambda row: f"{row[0]}-{row[1]}")
def test_stored_rows_are_a_plain_hooks(row, tokenizer, data, tmp_path):
    name, kind, site, loaded_site, *chosen = row
    model = build(name)
    site, loaded_site = spelled(site, model), spelled(loaded_site or site, model)
    prepare = {
        "text": lambda: tokenizer,
        "images": tiny.image_processor,
        "audio": tiny.whisper_processor
        if "Whisper" in name
        else transformers.Wav2Vec2FeatureExtractor,
    }[kind]()
    folder = save(tmp_path / "model", model, prepare)
    forms = [(folder, {}, loaded_site), (model, {"tokenizer": prepare}, site)]
    for number, (form, given, column) in enumerate(forms):
        options = {"sites": column if chosen else None, "dtype": "fp32", **given}
        path = hl.collect_from(form, data[kind], out=tmp_path / str(number), **options)
        store = hl.open_store(path)
        assert store.provenance.causal == (
            kind == "text" and ("Causal" in name or site == LANGUAGE or "LMHead" in name)
        )
        documents, positions = store["document"][:], store["position"][:].long()
        for document, call in enumerate(one_by_one(model, kind, prepare, store.items)):
            seen = hooked(model, site, call)
            seen = seen[(0,) * (seen.ndim - 2)]  # Past the batch, and Gemma 3n's streams.
            mine = documents == document
            first = int(kind == "text" or (kind == "images" and "Siglip" not in name))
            last = len(seen)
            if "Whisper" in name:
                last = round(50 * soundfile.info(store.items[document]).duration + 0.01)
            assert positions[mine].tolist() == list(range(first, last))
            torch.testing.assert_close(
                store[column][:][mine], seen[first:last], atol=2e-5, rtol=1e-4
            )


def test_towers_are_chosen_by_name_by_site_or_by_the_data(tokenizer, data, tmp_path, cli):
    clip = build("CLIPModel")
    folder = save(tmp_path / "clip", clip, tokenizer, tiny.image_processor())
    both = hl.load_model(folder)
    assert (both.kind, both.options) == ("text and images", {})
    with pytest.raises(InputError, match="--tower"):
        both.default_site()
    listing = cli("sites", folder).out
    assert "text_model.encoder.layers.2" in listing
    assert "visual_projection" in listing

    text = hl.load_model(folder, tower="text")
    assert (text.kind, text.causal, text.options) == ("text", False, {"tower": "text"})
    options = {"sites": "text_projection", "pool": "last", "dtype": "fp32", "batch_size": 1}
    store = hl.open_store(hl.collect_from(both, TEXTS[1:2], out=tmp_path / "s", **options))
    pooled = clip.text_model(torch.tensor([tokenizer.encode(TEXTS[1])])).pooler_output
    torch.testing.assert_close(store["text_projection"][:], clip.text_projection(pooled))
    with pytest.raises(InputError, match="in both towers"):
        hl.collect_from(both, TEXTS, sites=["text_model", "vision_model"], out=tmp_path / "t")
    with pytest.raises(InputError, match="no vision tower"):
        hl.load_model(text, tower="vision")


def test_siglip_is_given_its_padding_when_its_tokenizer_gives_no_mask(tmp_path):
    model, site = build("SiglipModel"), "text_model.encoder.layers.1"
    tokenizer = tiny.byte_tokenizer()
    tokenizer.model_input_names, tokenizer.pad_token = ["input_ids"], tiny.END_OF_TEXT
    path = hl.collect_from(model, ["a cat"], tokenizer=tokenizer, dtype="fp32", out=tmp_path)
    padded = tokenizer("a cat", padding="max_length", max_length=32, return_tensors="pt")
    seen = hooked(model, site, lambda: model.get_text_features(**padded))
    torch.testing.assert_close(hl.open_store(path)[site][:], seen[0, 1:5])


def test_a_decoder_gives_the_row_of_its_start_token(tokenizer, tmp_path):
    model, site = build("T5ForConditionalGeneration"), "decoder.block.2"
    options = {"tokenizer": tokenizer, "sites": site, "dtype": "fp32"}
    store = hl.open_store(hl.collect_from(model, TEXTS, pool="last", out=tmp_path / "a", **options))
    start = torch.tensor([[256]])
    for row, document in zip(store[site][:], store["document"][:], strict=True):
        ids = torch.tensor([tokenizer.encode(TEXTS[document])])
        seen = hooked(model, site, lambda ids=ids: model(ids, decoder_input_ids=start))
        torch.testing.assert_close(row, seen[0, 0], atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="--pool"):
        hl.collect_from(model, TEXTS, out=tmp_path / "b", **options)

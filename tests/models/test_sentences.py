"""A sentence-transformers model's own embedding, with that library as the oracle."""

import json

import pytest
import torch

import hookline as hl
from hookline.errors import HooklineWarning, InputError
from hookline.models.hub import quiet

library = pytest.importorskip("sentence_transformers")
try:
    from sentence_transformers.sentence_transformer import modules
except ImportError:  # Their place before version 5.4.
    from sentence_transformers import models as modules

TEXTS = ["cat", "the dog barks and the horse runs", "rain falls"]
SITE = "sentence_embedding"


def saved(bert, folder, pooling, *stages):
    with quiet():
        stages = [modules.Transformer(bert.name), modules.Pooling(32, pooling), *stages]
        model = library.SentenceTransformer(modules=stages, device="cpu")
        model.save(str(folder), create_model_card=False)
    return model


def rows_of(model, out, site=SITE, **options):
    store = hl.open_store(hl.collect_from(model, TEXTS, dtype="fp32", out=out, **options))
    return store[site][:][store["document"][:].argsort()]


@pytest.mark.parametrize(
    "pooling", ["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]
)
def test_the_embedding_is_the_librarys(bert, tmp_path, pooling):
    stages = [modules.Dense(32, 8), modules.Normalize()] if pooling in ("mean", "cls") else []
    model = saved(bert, tmp_path / "model", pooling, *stages)
    expected = model.encode(TEXTS, convert_to_tensor=True)
    for number, form in enumerate([tmp_path / "model", model]):
        rows = rows_of(form, tmp_path / str(number), pool="model")
        torch.testing.assert_close(rows, expected, atol=1e-5, rtol=1e-4)


def test_a_block_is_pooled_over_the_tokens_that_the_model_pools(bert, tmp_path):
    model, site = saved(bert, tmp_path / "model", "mean"), "encoder.layer.1"
    rows = rows_of(tmp_path / "model", tmp_path / "s", site, sites=site, pool="mean")
    torch.testing.assert_close(rows, model.encode(TEXTS, convert_to_tensor=True))


def test_a_store_of_means_without_special_tokens_is_still_recognised(bert, tmp_path):
    saved(bert, folder := tmp_path / "model", "mean")
    site, listing = "encoder.layer.1", folder / "modules.json"
    listing.rename(folder / "hidden")
    before = rows_of(folder, tmp_path / "s", site, sites=site, pool="mean")
    (folder / "hidden").rename(listing)
    with pytest.warns(HooklineWarning, match="leaves out special tokens"):
        assert torch.equal(rows_of(folder, tmp_path / "s", site, sites=site, pool="mean"), before)
    with pytest.raises(InputError, match="keep_special was False"):
        rows_of(folder, tmp_path / "s", site, sites=site, pool="model")


def test_what_cannot_be_matched_is_said(bert, tmp_path):
    with pytest.raises(InputError, match="no pooling of its own"):
        rows_of(bert, tmp_path / "s", pool="model")
    saved(bert, folder := tmp_path / "model", "max", modules.LayerNorm(32))
    with pytest.raises(InputError, match="cannot build the stage 2_LayerNorm"):
        rows_of(folder, tmp_path / "s", pool="model")
    saved(bert, folder, "max")
    with pytest.raises(InputError, match="pools by max"):
        rows_of(folder, tmp_path / "s", sites="encoder.layer.0", pool="model")
    prompted = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompted))
    with pytest.warns(HooklineWarning, match="default prompt"):
        hl.load_model(folder).embedder()


def test_a_config_in_the_older_form_that_joins_two_poolings(bert, tmp_path):
    saved(bert, folder := tmp_path / "model", "mean")
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    config = {"word_embedding_dimension": 32, "pooling_mode_max_tokens": False, **flags}
    (folder / "1_Pooling/config.json").write_text(json.dumps(config))
    with quiet():
        model = library.SentenceTransformer(str(folder), device="cpu")
    rows = rows_of(folder, tmp_path / "s", pool="model")
    torch.testing.assert_close(rows, model.encode(TEXTS, convert_to_tensor=True))

"""Stores of a model in memory: what makes them the same store, and what can be done with them."""

import warnings

import pytest
import torch
from torch import nn

import hookline as hl
from hookline.collection import comparing
from hookline.collection.batches import BatchReader
from hookline.errors import HooklineWarning, InputError
from tests import chats, tiny

SITE = "transformer.h.0"
TEXTS = [record["text"] for record in tiny.records(24)]


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "int8"])
def test_a_steered_model_is_not_taken_for_the_plain_one(tmp_path, dtype):
    model, tokenizer = chats.model(), chats.tokenizer()

    def collect(**options):
        out = hl.collect_from(
            model, TEXTS, tokenizer=tokenizer, out=tmp_path, dtype=dtype, **options
        )
        return hl.open_store(out)[SITE][:].float()

    plain = collect()
    assert torch.equal(collect(), plain)
    push = torch.ones(tiny.WIDTH) * plain.std() * (0.1 if dtype == "int8" else 0.01)
    with hl.steer(model, site="transformer.wte", add=[(push * torch.randn(tiny.WIDTH), 1)]):
        with pytest.raises(InputError, match=r"other rows at transformer.h.0.*overwrite=True"):
            collect()
        assert not torch.equal(collect(overwrite=True), plain)
    with pytest.raises(InputError, match="other rows"):
        collect()


def test_a_model_that_draws_random_numbers_is_still_recognised(tmp_path):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.randn(len(x), 8)

    model, batches = nn.Sequential(Noisy(4, 8)), [torch.randn(64, 4)]
    first = hl.open_store(hl.collect(model, "0", batches, tmp_path, "s"))["0"][:]
    assert torch.equal(hl.open_store(hl.collect(model, "0", batches, tmp_path, "s"))["0"][:], first)


def test_the_whole_job_runs_on_a_module_and_a_list(tmp_path, cli):
    model, tokenizer = chats.model().train(), chats.tokenizer()
    options = {"tokenizer": tokenizer, "latents": 32, "k": 4, "rows": 1000, "kernels": "torch"}
    result = hl.run(tmp_path, model, chats.chats(40), roles=["assistant"], **options)
    assert result.evaluation.loss_tokens > 0
    assert any(
        "<turn>assistant" in before for one in result.highlights for before, *_ in one.contexts
    )
    assert model.training
    with pytest.warns(HooklineWarning, match="in memory, which cannot be loaded.*model="):
        assert hl.evaluate(result.sae, result.store).loss_clean is None
    assert "a GPT2LMHeadModel in memory" in cli("steer", result.sae, "--add", "0=1").err
    again = hl.evaluate(result.sae, result.store, model=model, tokenizer=tokenizer)
    assert again.loss_clean == pytest.approx(result.evaluation.loss_clean)
    with pytest.warns(HooklineWarning, match="has only .* of the 1,000,000 tokens"):
        other = hl.run(tmp_path, model, TEXTS, tokens=10**6, overwrite=True, **options)
    assert "role" not in hl.open_store(other.store)
    assert other.evaluation != result.evaluation


@pytest.mark.parametrize(
    ("held", "form"), [("module", lambda ids: ids), ("name", lambda ids: {"input_ids": ids})]
)
def test_a_store_of_ones_own_token_batches_has_losses_and_readable_text(tmp_path, held, form):
    loaded = hl.load_model(tiny.gpt2(tmp_path / "model"))
    ids = torch.tensor(loaded.tokenizer.encode(" ".join(TEXTS))[:960]).view(-1, 24)
    batches = [form(part) for part in ids.split(8)]
    model = getattr(loaded, held)
    store = hl.collect(model, SITE, batches, tmp_path, "s", rows="tokens", keep_first=False)
    sae = hl.train_sae(store, latents=32, k=4, rows=500, kernels="torch")
    result = hl.evaluate(sae, store, subset=range(920))
    assert result.loss_clean == pytest.approx(loaded.module(ids, labels=ids).loss.item(), rel=1e-5)
    report = hl.write_report(sae, store, tmp_path / "report.html")
    assert not report.notes
    assert "".join(report.highlights[0].contexts[0]) in " ".join(TEXTS)
    with warnings.catch_warnings(action="error"), hl.steer(loaded, sae, ablate=[0]):
        loaded.module(ids)


def test_a_model_that_was_changed_after_the_site_is_not_taken_for_its_files(tmp_path):
    loaded = hl.load_model(tiny.gpt2(tmp_path / "model"))
    loaded.module.transformer.ln_f.weight.data *= 2
    store = hl.collect_from(loaded, TEXTS[:4], out=tmp_path / "store")
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(tiny.WIDTH, 8))
    with pytest.warns(HooklineWarning, match="differs from its files"):
        assert hl.evaluate(sae, store).loss_clean is None
    assert hl.evaluate(sae, store, model=loaded.module).loss_clean > 0


def test_a_model_that_was_loaded_in_half_precision_is_loaded_so_again(tmp_path):
    module = hl.load_model(tiny.gpt2(tmp_path / "model"), dtype="bf16").module
    store = hl.collect_from(module, TEXTS[:4], out=tmp_path / "store")
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(tiny.WIDTH, 8))
    assert hl.evaluate(sae, store).loss_clean == hl.evaluate(sae, store, model=module).loss_clean


def test_a_store_without_tokens_says_why_it_has_no_loss(tmp_path):
    with hl.StoreWriter(tmp_path) as writer:
        writer.append({SITE: torch.randn(50, tiny.WIDTH)})
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(tiny.WIDTH, 8))
    with pytest.warns(HooklineWarning, match="which token each row is"):
        hl.evaluate(sae, tmp_path, model=chats.model())


@pytest.mark.parametrize("padded", [False, True])
def test_a_mask_that_chooses_positions_leaves_them_their_places_and_context(tmp_path, padded):
    model, ids = chats.model(), torch.tensor([[5, 6, 7, 8, 9, 10]])
    batch = {"input_ids": ids, "chosen": torch.tensor([[0, 0, 0, 0, 1, 1]])}
    if padded:
        batch = {name: nn.functional.pad(value, (0, 2)) for name, value in batch.items()}
        batch["attention_mask"] = batch["input_ids"] > 0
    options = {"rows": "tokens", "mask_key": "chosen", "keep_first": False}
    store = hl.open_store(hl.collect(model, SITE, [batch], tmp_path, "s", **options))
    assert (store["position"][:].tolist(), store["token"][:].tolist()) == ([4, 5], [9, 10])
    assert store.sequences([0])[0].tolist() == ids[0].tolist()
    assert hl.describe(store.path)["left_out"]["masked"] == 4


def test_temperature_0_is_greedy_whatever_the_checkpoint_asks_for():
    module, tokenizer = chats.model(), chats.tokenizer()
    ids = tokenizer.encode("a cat")
    for _ in range(12):
        ids.append(int(module(torch.tensor([ids])).logits[0, -1].argmax()))
    module.generation_config.update(repetition_penalty=5.0, no_repeat_ngram_size=2, num_beams=2)
    written = hl.load_model(module, tokenizer=tokenizer).generate("a cat", max_new_tokens=12)
    assert len(set(ids[6:])) < 12
    assert written == tokenizer.decode(ids, skip_special_tokens=True)[5:]


def test_a_store_that_took_its_mask_for_padding_is_still_recognised(tmp_path, monkeypatch):
    model, options = chats.model(), {"rows": "tokens", "mask_key": "chosen"}
    batch = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "chosen": torch.tensor([[0, 0, 1, 1]])}
    with monkeypatch.context() as earlier:
        earlier.setattr(comparing, "with_circumstances", lambda origin, _: origin)
        earlier.setattr(BatchReader, "_masks", lambda _, named, __: (named["chosen"] > 0, {}))
        hl.collect(model, SITE, [batch], tmp_path, "s", **options)
    with pytest.warns(HooklineWarning, match="count only where 'chosen' is 1.*overwrite=True"):
        store = hl.collect(model, SITE, [batch], tmp_path, "s", **options)
    assert hl.open_store(store)["position"][:].tolist() == [0, 1]
    hl.collect(model, SITE, [batch], tmp_path, "s", overwrite=True, **options)
    assert hl.open_store(store)["position"][:].tolist() == [2, 3]


def test_labels_of_tokens_are_not_taken_for_one_label(tmp_path):
    data = [{"input_ids": [5, 6, 7], "labels": [-100, 1, 0]}]
    with pytest.raises(InputError, match="a label for each token"):
        hl.collect_from(chats.model(), data, label_column="labels", out=tmp_path)

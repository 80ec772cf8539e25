"""Models as their users hold them: in memory, in wrappers, with adapters, and offloaded."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import hookline as hl
from hookline.collection.runner import weights_fingerprint
from hookline.errors import InputError
from hookline.models import inputs, language, load_model
from hookline.models.hub import quiet
from tests import tiny
from tests.models.families import build, hooked, save

TEXTS = ["cat", "The dog barks.", "snow"]
IDS = torch.tensor([[5, 6, 7, 8]])


class Plain(nn.Module):
    """It has no config and takes no mask, and its table of positions is the larger."""

    def __init__(self, causal):
        super().__init__()
        self.places, self.words = nn.Embedding(300, 8), nn.Embedding(257, 8)
        self.blocks = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 8))
        self.head, self.causal = nn.Linear(8, 257), causal

    def forward(self, idx):
        x = self.places(torch.arange(idx.shape[1])) + self.words(idx)
        return self.head(self.blocks(x.cumsum(1) if self.causal else x + x.mean(1, True)))


def rows_of(model, site, out, **options):
    """The rows of `TEXTS`, in reading order."""
    store = hl.open_store(
        hl.collect_from(model, TEXTS, sites=site, dtype="fp32", out=out, **options)
    )
    return store[site][:][store["document"][:].argsort(stable=True)]


def plain_rows(model, site, call=None):
    texts = (torch.tensor([tiny.byte_tokenizer().encode(text)]) for text in TEXTS)
    return torch.cat([hooked(model, site, lambda i=i: (call or model)(i))[0, 1:] for i in texts])


def test_a_module_in_memory_knows_its_files_and_is_left_as_it_is(gpt2):
    with quiet():
        module = transformers.AutoModelForCausalLM.from_pretrained(gpt2.name).train()
    for form in (module, nn.DataParallel(module), torch.compile(module, backend="eager")):
        model = load_model(form)
        assert model.module is module
        assert (model.name, model.revision, model.reloadable) == (gpt2.name, gpt2.revision, True)
    assert (model.causal, model.default_site()) == (True, gpt2.default_site())
    assert model.tokenizer.encode("ab") == gpt2.tokenizer.encode("ab")
    batch = inputs.example(model)
    assert torch.equal(inputs.run(model, batch).logits, inputs.run(gpt2, batch).logits)
    assert all(part.training for part in module.modules())
    for wrong, message in [
        ({"dtype": "bf16"}, "already loaded in float32"),
        ({"device_map": "auto"}, "would do nothing"),
        ({"tokenizer": len}, "Give a Hugging Face tokenizer"),
    ]:
        with pytest.raises(InputError, match=message):
            load_model(module, **wrong)
    with pytest.raises(InputError, match="never moves"):
        load_model(nn.Linear(1, 1, device="meta"), device="cpu")


@pytest.mark.parametrize("causal", [True, False])
def test_a_plain_module_shows_what_it_is(causal):
    model = load_model(Plain(causal))
    assert (model.name, model.revision, model.reloadable) == ("Plain", None, False)
    assert (model.tokenizer, model.causal, model.takes_padding) == (None, causal, causal)
    assert (inputs.vocabulary(model), inputs.max_context(model)) == (257, 300)
    assert model.default_site() == "blocks.1"
    assert inputs.head_of(model) is (model.module.head if causal else None)
    assert ("head", "Linear", (1, 3, 257), 1) in model.sites()
    with pytest.raises(InputError, match="tokenizer="):
        model.need_tokenizer()
    with pytest.raises(InputError, match=r"failed on token ids.*hookline\.collect"):
        inputs.vocabulary(load_model(nn.Linear(3, 3)))
    with pytest.raises(InputError, match="also needs 'input2'"):
        load_model(nn.Bilinear(3, 3, 3)).sites()


@pytest.mark.parametrize("causal", [True, False])
def test_neither_padding_nor_dropout_reaches_a_plain_modules_rows(causal, tmp_path):
    module = Plain(causal)
    rows = rows_of(module, "blocks.2", tmp_path, tokenizer=tiny.byte_tokenizer())
    assert module.training
    torch.testing.assert_close(rows, plain_rows(module.eval(), "blocks.2"))


@pytest.mark.parametrize(
    ("saved", "trained", "site", "theirs"),
    [
        ("LlamaForCausalLM", "AutoModelForCausalLM", "model.layers.1", "model.layers.1"),
        ("LlamaForCausalLM", "AutoModel", "model.layers.1", "layers.1"),
        (
            "BertForSequenceClassification",
            "AutoModelForSequenceClassification",
            "encoder.layer.1",
            "bert.encoder.layer.1",
        ),
    ],
)
def test_an_adapter_from_its_folder_or_in_memory(saved, trained, site, theirs, tmp_path):
    base = save(tmp_path / "base", build(saved), tiny.byte_tokenizer())
    task = "SEQ_CLS" if "Classification" in trained else None
    targets = ["query", "value"] if task else ["q_proj", "v_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type=task)
    with quiet():
        wrapper = peft.get_peft_model(getattr(transformers, trained).from_pretrained(base), config)
    folder, long = save(tmp_path / "adapter", wrapper.eval()), f"base_model.model.{theirs}"
    expected = plain_rows(wrapper, long)
    assert (rows_of(base, site, tmp_path / "a") - expected).abs().max() > 1e-4
    torch.testing.assert_close(rows_of(folder, site, tmp_path / "b"), expected)
    for number, spelling in enumerate([theirs, long]):
        torch.testing.assert_close(rows_of(wrapper, spelling, tmp_path / str(number)), expected)
        with hl.capture(wrapper, spelling) as seen:
            wrapper(IDS)
        assert seen[spelling].shape == (1, 4, 16)

    revision = load_model(folder).revision
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if ".1." not in k}, file)
    with pytest.raises(InputError, match="has changed"):
        load_model(folder, revision=revision)
    with pytest.raises(InputError, match="lacks 4 of its adapter's weights"):
        load_model(folder)


def test_an_adapter_that_adds_tokens_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="changes the model's input"):
        load_model(peft.get_peft_model(build("LlamaForCausalLM"), config))


@pytest.mark.filterwarnings("ignore:You are calling .generate")  # transformers 4 sees only `meta`.
def test_offloaded_weights_count_by_their_values(tmp_path):
    where = {"model.layers.0": "cpu", "model.rotary_emb": "cpu"}
    offloaded = ["model.embed_tokens", "model.layers.1", "model.layers.2", "model.norm", "lm_head"]
    where |= dict.fromkeys(offloaded, "disk")
    module = build("LlamaForCausalLM")
    folder = save(tmp_path / "model", module, tiny.byte_tokenizer())
    whole, model = load_model(folder), load_model(folder, device_map=where)
    assert model.module.model.embed_tokens.weight.is_meta
    assert model.device == torch.device("cpu")
    assert weights_fingerprint(model.module) == weights_fingerprint(whole.module)
    site = "model.layers.1"
    torch.testing.assert_close(
        rows_of(model.module, site, tmp_path / "s"), plain_rows(module, site)
    )
    torch.testing.assert_close(language.unembedding(model), language.unembedding(whole))
    assert model.generate("cat", max_new_tokens=3) == whole.generate("cat", max_new_tokens=3)


@pytest.mark.parametrize("form", [lambda ids: ids, lambda ids: {"idx": ids}])
def test_a_plain_module_is_evaluated_on_its_own_batches(tmp_path, form):
    module, ids = Plain(causal=True).eval(), torch.arange(40).view(4, 10)
    store = hl.collect(module, "blocks.0", [form(ids)], tmp_path, "s", rows="tokens")
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(8, 16))
    loss = nn.functional.cross_entropy(module(ids)[:, :-1].transpose(1, 2), ids[:, 1:])
    assert hl.evaluate(sae, store, model=module).loss_clean == pytest.approx(loss.item())


def test_a_site_that_the_model_does_not_use_gets_no_perfect_loss(tmp_path):
    module = Plain(causal=True)
    module.unused = nn.Linear(8, 8)
    module.blocks.register_forward_pre_hook(lambda _, args: (module.unused(*args), args)[1])
    store = hl.collect_from(module, IDS, sites="unused", out=tmp_path)
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(8, 16))
    with pytest.warns(hl.HooklineWarning, match="change no prediction"):
        assert hl.evaluate(sae, store, model=module).kl is None

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hookline as hl
from hookline.data import open_data
from hookline.errors import InputError
from hookline.models import inputs, language, load_model, load_tokenizer
from tests import tiny

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}


def build(folder, name, **settings):
    model_class = getattr(transformers, name)
    config = model_class.config_class(**{**SMALL, "vocab_size": 257, **settings})
    return tiny.save_model(folder, model_class, config, tiny.byte_tokenizer())


def test_kinds_and_default_sites(gpt2, bert, dinov2):
    assert [
        (m.kind, m.causal, m.default_site(), type(m.module).__name__) for m in (gpt2, bert, dinov2)
    ] == [
        ("text", True, "transformer.h.1", "GPT2LMHeadModel"),
        ("text", False, "encoder.layer.0", "BertModel"),
        ("images", False, "encoder.layer.0", "Dinov2WithRegistersModel"),
    ]
    assert not gpt2.module.training
    assert bert.module.pooler is None  # The checkpoint has none, so it would be random.
    assert language.unembedding(bert) is None
    with pytest.raises(InputError, match="needs a causal language model"):
        bert.generate("cat")
    assert load_tokenizer(gpt2.name, gpt2.revision).encode("ab") == gpt2.tokenizer.encode("ab")


@pytest.mark.parametrize(
    "name", ["GPTNeoXForCausalLM", "LlamaForCausalLM", "GemmaForCausalLM", "GPT2LMHeadModel"]
)
def test_the_unembedding_gives_the_logits(tmp_path, capfd, name):
    model = load_model(build(tmp_path, name, num_key_value_heads=2), device="cpu")
    assert capfd.readouterr().err == ""
    norm = [part for part in model.module.modules() if "Norm" in type(part).__name__][-1]
    torch.nn.init.normal_(norm.weight)
    seen = []
    norm.register_forward_pre_hook(lambda _, args: (seen.append(args[0] * 100 + 1), seen[-1])[1])
    batch = inputs.example(model)
    logits, [states] = language.logits(model, batch.tokens, batch.mask), seen
    centred = states - states.mean(-1, True) * isinstance(norm, torch.nn.LayerNorm)
    expected = states @ language.unembedding(model).T / centred.square().mean(-1, True).sqrt()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-3)


def test_generate(gpt2):
    ids = gpt2.tokenizer.encode("hello")
    for _ in range(4):
        ids.append(int(gpt2.module(torch.tensor([ids])).logits[0, -1].argmax()))
    assert "hello" + gpt2.generate("hello", max_new_tokens=4) == gpt2.tokenizer.decode(ids)
    state = torch.get_rng_state()
    one, again, other = (
        gpt2.generate("", max_new_tokens=9, temperature=1, seed=s) for s in (1, 1, 2)
    )
    assert one == again != other
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(InputError, match="do not fit the 256 positions"):
        gpt2.generate("hello", max_new_tokens=252)


def test_other_families(tmp_path):
    roberta = load_model(build(tmp_path / "a", "RobertaForMaskedLM", max_position_embeddings=34))
    assert (roberta.causal, inputs.max_context(roberta)) == (False, 32)
    assert open_data(roberta, tokens=50).options["context"] == 32
    headless = load_model(build(tmp_path / "c", "LlamaModel"))
    assert (headless.causal, headless.default_site()) == (False, "layers.1")
    with pytest.raises(InputError, match="only 50 embeddings"):
        open_data(load_model(build(tmp_path / "d", "LlamaModel", vocab_size=50)), tokens=99)


def test_unusable_models(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        load_model(tmp_path / "absent")
    with pytest.raises(InputError, match=r"no config\.json"):
        load_model(tmp_path)
    with pytest.raises(InputError, match=r"torch\.nn\.Module, not a dict"):
        load_model({})


CUSTOM = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class Config(transformers.LlamaConfig):
    model_type = "custom"

class Writer(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_a_repositorys_code_runs_only_when_it_is_trusted(tmp_path, cli, monkeypatch):
    folder, marker = build(tmp_path / "model", "LlamaForCausalLM"), tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    monkeypatch.syspath_prepend(tmp_path / "c")
    (folder / "custom.py").write_text(CUSTOM.format(marker=str(marker)))
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Writer"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": classes, "architectures": ["Writer"]}
    (folder / "config.json").write_text(json.dumps(config))
    assert "add --trust-remote-code" in " ".join(cli("sites", folder).err.split())
    with pytest.raises(InputError, match="Give True or False"):
        load_model(folder, trust_remote_code="no")
    assert not marker.exists()

    assert "model.layers.1" in cli("sites", folder, "--trust-remote-code").out
    model = load_model(folder, trust_remote_code=True)
    assert (type(model.module).__name__, model.causal, marker.exists()) == ("Writer", True, True)
    store = hl.open_store(hl.collect_from(model, tokens=50, out=tmp_path / "store"))
    assert "trust" not in str(store.provenance.options)


def test_damaged_and_changed_folders(gpt2, tmp_path):
    folder = shutil.copytree(gpt2.name, tmp_path / "copy")
    assert load_model(folder, revision=gpt2.revision).revision == gpt2.revision
    for file in [*folder.glob("tokenizer*"), *folder.glob("vocab*"), *folder.glob("merges*")]:
        file.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        open_data(load_model(folder))

    file, name = folder / "model.safetensors", "transformer.h.1.mlp.c_fc.weight"
    weights = {key: value.clone() for key, value in load_file(file).items()}
    save_file({**weights, name: weights[name] + 1}, file)
    with pytest.raises(InputError, match="has changed"):
        load_model(folder, revision=gpt2.revision)
    for damaged in (
        {k: v for k, v in weights.items() if k != name},
        {**weights, name: torch.ones(3)},
    ):
        save_file(damaged, file)
        with pytest.raises(InputError, match=f"{name}.*would be random"):
            load_model(folder)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="Cannot load the weights"):
        load_model(folder)


def test_half_precision_weights_run_in_float32_on_the_cpu(tmp_path):
    load_model(tiny.gpt2(tmp_path), dtype=torch.bfloat16).module.save_pretrained(tmp_path / "half")
    assert load_model(tmp_path / "half", device="cpu").module.dtype == torch.float32


@pytest.mark.hub
def test_hub_names():
    model = load_model("distilbert/distilgpt2")
    assert model.revision == "2290a62682d06624634c1f46a6ad5be0f47f38aa"
    assert model.default_site() == "transformer.h.2"
    in_memory = load_model(model.module)
    assert (in_memory.name, in_memory.revision) == (model.name, model.revision)
    assert in_memory.tokenizer.encode("Hello") == [15496]
    with pytest.raises(InputError, match=r"not found.*Check the spelling"):
        load_model("distilbert/no-such-model")


def test_the_sites_command(cli, gpt2, dinov2, tmp_path):
    code, out, err = cli("sites", gpt2.name)
    assert (code, err) == (0, "")
    assert "transformer.h.2 GPT2Block [1, 16, 32]" in " ".join(out.split())
    listing = json.loads(cli("sites", dinov2.name, "--json").out)
    block = {"path": "encoder.layer.0", "kind": "Dinov2WithRegistersLayer", "shape": [1, 19, 32]}
    assert {**block, "calls": 1} in listing["sites"]
    assert listing["default_site"] == "encoder.layer.0"
    code, _, err = cli("sites", tmp_path / "absent")
    assert code == 1
    assert "not found" in err


def test_every_call_that_hooks_takes_a_loaded_model(gpt2, tmp_path):
    ids, site = torch.tensor([[1, 2, 3]]), "transformer.h.0"
    with hl.edit(gpt2, {site: torch.zeros_like}), hl.capture(gpt2, site) as seen:
        gpt2.module(ids)
    assert seen[site].shape == (1, 3, tiny.WIDTH)
    assert not seen[site].any()
    assert site in [found.path for found in hl.list_sites(gpt2, ids)]
    assert len(hl.open_store(hl.collect(gpt2, site, [ids], tmp_path))) == 1
    with hl.Prober(gpt2, {site: None}) as prober:
        assert list(prober(ids)[1]) == [site]
    with hl.HookingContextFactory().prepare(gpt2) as hooked:
        assert hooked.td_module.module is gpt2.module
    with pytest.raises(InputError, match="what load_model returns, not str"):
        hl.list_sites(gpt2.name)


def test_pickles_are_refused_where_pytorch_cannot_load_them_safely(gpt2, tmp_path, monkeypatch):
    rows = torch.ones(2, 3)
    chunks = hl.collect(torch.nn.Sequential(torch.nn.ReLU()), "0", [rows], tmp_path, format="pt")
    gpt2.module.config.save_pretrained(tmp_path / "model")
    torch.save(gpt2.module.state_dict(), pickled := tmp_path / "model/pytorch_model.bin")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("The file was opened."))
    for load, path in [
        (hl.open_store, chunks),
        (hl.SparseAutoencoder.load, pickled),
        (load_model, pickled.parent),
    ]:
        with pytest.raises(InputError, match=r"PyTorch 2\.10 or later"):
            load(path)
    assert load_model(gpt2.name).causal

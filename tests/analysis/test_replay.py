"""The loss's passes run the blocks before the site once, but only where that changes nothing."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import hookline as hl
from hookline.analysis.replay import Replay
from tests import tiny

SIZES = {
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
FAMILIES = {
    "GPT2": None,
    "GPTNeoX": {},
    "Llama": {},
    "Gemma2": {"num_key_value_heads": 1, "head_dim": 8},
    "Mamba": {},
}


def collected(folder, family, inside=""):
    """A tiny model, a store of its second block (or a site inside that) and an SAE."""
    if FAMILIES[family] is None:
        tiny.gpt2(folder / "model", width=16)
    else:
        config = getattr(transformers, f"{family}Config")(**SIZES, **FAMILIES[family])
        model_class = getattr(transformers, f"{family}ForCausalLM")
        tiny.save_model(folder / "model", model_class, config, tiny.byte_tokenizer())
    model = hl.load_model(folder / "model", device="cpu")
    data, site = tiny.corpus(folder, 3), model.default_site() + inside
    store = hl.collect_from(model, data, out=folder / "store", sites=site, context=8)
    sae = hl.SparseAutoencoder(hl.SparseAutoencoderConfig(16, 32, architecture="topk", k=4))
    return model, store, sae


def both_ways(model, store, sae, monkeypatch):
    """Check that replaying changes no figure. Gives the batches, and the first block's runs."""
    block = model.module.get_submodule(model.default_site()[:-1] + "0")
    forward, runs = type(block).forward, []

    def counted(self, *args, **kwargs):
        runs.append(self is block)
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(type(block), "forward", counted)
    monkeypatch.setattr("hookline.analysis.losses._TOKENS_AT_ONCE", 16)
    result, replayed = hl.evaluate(sae, store, model=model, loss_tokens=40), sum(runs)
    monkeypatch.setattr(Replay, "possible", False)
    assert hl.evaluate(sae, store, model=model, loss_tokens=40) == result
    assert result.kl > 0
    return (sum(runs) - replayed) // 4, replayed


@pytest.mark.parametrize(
    ("family", "inside"),
    [*((family, "") for family in FAMILIES), ("GPT2", ".mlp"), ("Llama", ":input")],
)
def test_each_batch_runs_the_early_blocks_once(family, inside, tmp_path, monkeypatch):
    batches, runs = both_ways(*collected(tmp_path, family, inside), monkeypatch)
    assert runs == batches + 1 > 2  # The one more is the check of the first replay.


def test_inference_mode_changes_nothing(tmp_path):
    model, store, sae = collected(tmp_path, "GPT2")
    with torch.inference_mode():
        inferred = hl.evaluate(sae, store, model=model, loss_tokens=20)
    assert inferred == hl.evaluate(sae, store, model=model, loss_tokens=20)


@pytest.mark.parametrize("taken", [False, True])
def test_blocks_that_talk_behind_the_models_back_all_run(tmp_path, monkeypatch, taken):
    model, store, sae = collected(tmp_path, "GPT2")
    blocks, notes = model.module.transformer.h, []
    forward = type(blocks[0]).forward

    def talking(self, x, *args, **kwargs):
        if self is blocks[0]:
            notes.append(x)
        elif self is blocks[3] and (taken or notes):
            x = x + notes.pop()
        return forward(self, x, *args, **kwargs)

    monkeypatch.setattr(type(blocks[0]), "forward", talking)
    batches, runs = both_ways(model, store, sae, monkeypatch)
    assert runs == 4 * batches


class Block(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.layer, self.effect = nn.Linear(2, 2), effect
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, extra):
        self.effect(self, x)
        return self.layer(x)


@pytest.mark.parametrize(
    "danger",
    [
        {},
        {"extra": {}},
        {"extra": (SimpleNamespace(),)},
        {"effect": lambda block, x: x.add_(1)},
        {"effect": lambda block, x: block.count.add_(1)},
        {"effect": lambda block, x: setattr(block.layer, "kept", x)},
        {"prepare": lambda block: block.layer.register_forward_hook(lambda *_: None)},
        {"prepare": lambda block: block.layer.train()},
        {"calls": 2},
    ],
)
@torch.no_grad()
def test_a_block_that_might_give_more_than_its_result_is_not_replayed(danger):
    block = Block(danger.get("effect", lambda *_: None)).eval()
    danger.get("prepare", id)(block)
    replay = Replay(nn.ModuleDict({"blocks": nn.ModuleList([block])}))
    with replay.recording():
        for _ in range(danger.get("calls", 1)):
            block(torch.ones(2), danger.get("extra", (torch.ones(1), None, 3)))
    assert replay.possible == (not danger)
    assert "forward" not in vars(block)

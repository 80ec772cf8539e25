import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from hookline.models import cpu

IDS = torch.arange(128).view(4, 32)


@pytest.fixture
def model(monkeypatch):
    """Large enough for oneDNN, which is taken here on any processor."""
    monkeypatch.setattr(cpu, "_onednn_is_faster", torch.backends.mkldnn.is_available)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=1024, n_embd=256, n_layer=1, n_head=2)).eval()
    torch.nn.init.normal_(model.transformer.h[0].mlp.c_fc.bias)
    return model


def operations(work):
    with torch.profiler.profile() as profile:
        work()
    return [event.name for event in profile.events()]


@torch.no_grad()
def test_a_tuned_pass_agrees_within_rounding_and_leaves_nothing_behind(model):
    plain = model(IDS).logits
    with cpu.tuned(model):
        torch.testing.assert_close(model(IDS).logits, plain)
        ran = operations(lambda: model(IDS))
    assert "aten::gelu" in ran
    assert ran.count("mkldnn::_linear_pointwise") == 3 * torch.backends.mkldnn.is_available()
    assert not any("forward" in vars(part) for part in model.modules())


def test_gradients_other_dtypes_and_autocast_run_as_usual(model):
    def passes():
        results = [torch.autograd.grad(model(IDS).logits.sum(), model.lm_head.weight)[0]]
        with torch.no_grad():
            with torch.autocast("cpu"):
                results.append(model(IDS).logits)
            results.append(model.double()(IDS).logits)
        model.float()
        return results

    plain = passes()
    with cpu.tuned(model):
        assert all(map(torch.equal, passes(), plain))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@torch.no_grad()
def test_batches_of_many_sizes_reach_onednn_in_few_shapes(model):
    layer, x = model.transformer.h[0].mlp.c_fc, torch.randn(2, 100, 256)
    expected = layer(x)
    with cpu.tuned(model), torch.profiler.profile(record_shapes=True) as profile:
        found = {length: layer(x[:, :length]) for length in range(64, 81)}
    for length, one in found.items():
        torch.testing.assert_close(one, expected[:, :length])
        assert one.is_contiguous()
    products = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    assert {event.input_shapes[0][0] for event in products} == {128, 144, 160}

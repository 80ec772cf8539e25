import pytest
import torch
import transformers
from torch import nn

import hookline as hl
from hookline.analysis.positions import MarkedPositions, OrdinaryPositions
from hookline.analysis.splice import splice
from hookline.coders import Coder
from hookline.coders.config import TranscoderConfig
from hookline.errors import InputError

IDS = torch.tensor([[5, 6, 7, 8], [11, 12, 13, 14]])
MARKS = torch.tensor([[False, True, False, True], [False, False, True, True]])


def transcoder(inputs, outputs):
    return Coder(TranscoderConfig(inputs, 24, n_output_features=outputs, architecture="topk", k=5))


@pytest.fixture
def model():
    """Its second layer writes into the first one's output."""
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 6), nn.Tanh())


def test_a_transcoder_reads_one_site_and_writes_another_of_another_width(model):
    coder, x, seen = transcoder(4, 6), torch.randn(2, 4, 3), []
    hidden = model[0](x)
    outputs, (latents, predicted) = model[2](hidden.relu()), coder(hidden)

    def run(rewrite):
        with splice(model, coder, rewrite, MarkedPositions(MARKS), reads="0", writes="2"):
            return model(x)

    replaced = run(lambda at: seen.append(at) or at.reconstruction)
    torch.testing.assert_close(replaced, torch.where(MARKS[..., None], predicted, outputs).tanh())
    torch.testing.assert_close(seen[0].writers[0][0].code.to_dense(), latents[MARKS])
    torch.testing.assert_close(seen[0].error, (outputs - predicted)[MARKS])

    busiest = int(latents[MARKS].sum(0).argmax())
    ablated = run(lambda at: at.shifted([busiest], -at.activations([busiest]), error_term=True))
    lost = MARKS[..., None] * latents[..., busiest, None] * coder.directions[busiest]
    expected = (outputs - lost).tanh()
    torch.testing.assert_close(ablated, expected)
    gradients = [torch.autograd.grad(y.sum(), model[0].weight) for y in (ablated, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("widths", "reads", "writes", "length", "message"),
    [
        ((6, 4), "2", "0", 4, "ran before '2'"),
        ((5, 6), "0", "2", 4, "takes activations 5 wide"),
        ((4, 5), "0", "2", 4, "gives activations 5 wide"),
        ((4, 6), "0", "*", 4, "matches 4 sites"),
        ((4, 6), "0", "2", 3, "one row for each token"),
    ],
)
def test_mistakes_are_named_and_leave_no_hooks(model, widths, reads, writes, length, message):
    arguments = (model, transcoder(*widths), lambda at: at.reconstruction, MarkedPositions(MARKS))
    with pytest.raises(InputError, match=message), splice(*arguments, reads=reads, writes=writes):
        model(torch.randn(2, length, 3))
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def test_positions_are_found_at_a_site_that_merges_them_with_the_batch():
    sizes = {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=20, **sizes)).eval()
    block = "model.decoder.layers.0"
    with hl.capture(model, [block]) as plain:
        model(IDS)
    ordinary = OrdinaryPositions(model, f"{block}.fc2", skip_first=True, skip_tokens=[7, 12])
    for positions in (ordinary, MarkedPositions(MARKS)):
        shifting = splice(model, None, lambda at: at.outputs + 1, positions, reads=f"{block}.fc2")
        with shifting, hl.capture(model, [block]) as edited:
            model(IDS)
        assert torch.equal((edited[block] != plain[block]).any(-1), MARKS)

"""Whatever is done by position is right at sites that are not (batch, positions, width)."""

import pytest
import torch
from torch import nn

import hookline as hl
from hookline.errors import HooklineWarning, InputError
from tests import tiny
from tests.models.families import build, hooked

# As many samples as positions and as Gemma 3n has streams, so that no shape tells them apart.
IDS = torch.tensor([[5, 6, 7, 8], [9, 256, 10, 11], [256, 256, 12, 13], [14, 15, 16, 256]])
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 1, 0]])
ORDINARY = torch.tensor([[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1], [0, 1, 1, 0]]).bool()
BATCH = {"input_ids": IDS, "attention_mask": MASK, "position_ids": (MASK.cumsum(1) - 1).clamp(0)}
FC2 = "model.decoder.layers.1.fc2"


class Merging(nn.Module):
    """Its layers see one sample after another or, with `by_time`, one position after another."""

    def __init__(self, by_time=False):
        super().__init__()
        self.words, self.mlp, self.by_time = nn.Embedding(257, 16), nn.Linear(16, 16), by_time
        self.experts = nn.ModuleList([nn.Linear(16, 16)])

    def forward(self, x):
        rows = self.mlp(self.words(x.T if self.by_time else x).flatten(0, 1))
        return self.experts[0](rows[rows[:, 0].argsort()])


def test_collect_finds_the_positions_of_a_merged_site(tmp_path):
    model = build("OPTForCausalLM")
    seen = hooked(model, FC2, lambda: model(**BATCH)).view(4, 4, 16)
    means = (seen * MASK[..., None]).sum(1) / MASK.sum(1, True)
    for options, expected in [
        ({}, seen),
        ({"rows": "tokens"}, seen[MASK.bool()]),
        ({"pool": "mean"}, means),
        ({"pool": "last"}, seen[range(4), [3, 3, 3, 2]]),
    ]:
        store = hl.open_store(hl.collect(model, FC2, [BATCH], tmp_path, **options))
        torch.testing.assert_close(store[FC2][:], expected)


def test_rows_in_another_order_are_refused(tmp_path):
    model = Merging()
    store = hl.open_store(hl.collect(model, "mlp", [IDS, IDS[:2, :1]], tmp_path, rows="tokens"))
    tokens = torch.cat([IDS.flatten(), IDS[:2, 0]])
    torch.testing.assert_close(store["mlp"][:], model.mlp(model.words(tokens)))
    with pytest.raises(InputError, match="not one sample's rows after another's"):
        hl.collect(Merging(by_time=True), "mlp", [IDS], tmp_path, rows="tokens")
    with pytest.raises(InputError, match="inside an expert"):
        hl.collect(model, "experts.0", [IDS[:1]], tmp_path, rows="tokens")
    with pytest.warns(HooklineWarning, match="inside an expert"):  # noqa: SIM117
        with hl.steer(model, site="experts.0", add=[(torch.ones(16), 1)]):
            model(IDS)


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("OPTForCausalLM", FC2),
        ("Qwen3MoeForCausalLM", "model.layers.1.mlp.gate:input"),
        ("Gemma3nForCausalLM", "model.layers.1"),
        ("Gemma3ForConditionalGeneration", "model.language_model.layers.1"),
        ("Mistral3ForConditionalGeneration", "model.language_model.layers.1"),
    ],
)
def test_steering_and_losses_change_only_ordinary_positions(name, site, tmp_path):
    model = build(name)

    def value():
        with hl.capture(model, site) as seen:
            model(**BATCH)
        return seen[site].reshape(-1, 4, 4, 16)

    plain = value()
    with hl.steer(model, site=site, add=[(torch.ones(16), 1)]):
        changed = (value() != plain).any(-1)
    assert torch.equal(changed[0], ORDINARY)
    assert not changed[1:].any()

    loaded = hl.load_model(model, tokenizer=tiny.byte_tokenizer())
    path = hl.collect_from(loaded, ["cat", "The dog barks."], sites=site, out=tmp_path)
    # With one latent for each sign of each channel, this SAE gives back what it is given.
    sae = hl.SparseAutoencoder(
        hl.SparseAutoencoderConfig(n_input_features=16, n_learned_features=32)
    )
    with torch.no_grad():
        sae.encoder.weight.copy_(torch.cat([torch.eye(16), -torch.eye(16)]))
        sae.decoder.weight.copy_(sae.encoder.weight.T)
        sae.encoder.bias.zero_()
        sae.tied_bias.zero_()
    result = hl.evaluate(sae, path, model=loaded)
    assert result.loss_spliced == pytest.approx(result.loss_clean, abs=1e-6)
    assert result.loss_ablated != result.loss_clean


def test_steering_spares_the_first_position_of_a_plain_module():
    model = Merging()
    plain = hooked(model, "mlp", lambda: model(IDS))
    with hl.steer(model, site="mlp", add=[(torch.ones(16), 1)], skip_tokens=[256]):
        changed = (hooked(model, "mlp", lambda: model(IDS)) != plain).any(-1)
    assert torch.equal(changed.view(4, 4), (torch.arange(4) > 0) & (IDS != 256))


def test_a_texts_mask_does_not_decide_where_an_image_is_steered():
    model, site = build("CLIPModel"), "vision_model.encoder.layers.1"
    ids = torch.full((1, 20), 256)
    batch = {"input_ids": ids, "attention_mask": ids * 0, "pixel_values": torch.ones(1, 3, 32, 32)}
    plain = hooked(model, site, lambda: model(**batch))
    with hl.steer(model, site=site, add=[(torch.ones(16), 1)]):
        changed = (hooked(model, site, lambda: model(**batch)) != plain).any(-1)
    assert changed.tolist() == [[False] + [True] * 16]


def test_hidden_states_show_an_edit_after_a_clean_run():
    model = build("GPT2LMHeadModel")
    clean = model(IDS, output_hidden_states=True).hidden_states[2]
    with (
        hl.capture(model, "transformer.h.1") as before,
        hl.edit(model, {"transformer.h.1": lambda x: x + 1}),
    ):
        edited = model(IDS, output_hidden_states=True).hidden_states[2]
    assert torch.equal(edited, clean + 1)
    assert torch.equal(before["transformer.h.1"], clean)

import copy
import pickle

import pytest
import torch

from hookline.compat.sparse_autoencoder import (
    DataParallelWithModelAttributes,
    SparseAutoencoder,
    SparseAutoencoderConfig,
)


def their_state_dict(*components):
    bias = torch.randn(*components, 4)
    return {
        "tied_bias": bias,
        "pre_encoder_bias._bias_reference": bias,
        "post_decoder_bias._bias_reference": bias,
        "encoder.weight": torch.randn(*components, 8, 4),
        "encoder.bias": torch.randn(*components, 8),
        "decoder.weight": torch.randn(*components, 4, 8),
    }


@pytest.mark.parametrize("components", [(), (1,), (3,)])
def test_their_state_dict_gives_their_outputs(components):
    state, x = their_state_dict(*components), torch.randn(5, *components, 4)
    sae = SparseAutoencoder(SparseAutoencoderConfig(4, 8, *components))
    sae.load_state_dict(state)
    assert len(state) == 6

    centred = (x - state["tied_bias"])[..., None]
    latents = ((state["encoder.weight"] @ centred)[..., 0] + state["encoder.bias"]).relu()
    decoded = (state["decoder.weight"] @ latents[..., None])[..., 0] + state["tied_bias"]
    torch.testing.assert_close(sae(x).learned_activations, latents)
    torch.testing.assert_close(sae(x).decoded_activations, decoded)
    sae.post_backwards_hook()
    torch.testing.assert_close(sae.decoder.weight.norm(dim=-2), torch.ones(*components, 8))


def test_biases_that_are_not_tied_are_refused():
    state = their_state_dict() | {"post_decoder_bias._bias_reference": torch.zeros(4)}
    with pytest.raises(ValueError, match="differs from its tied_bias"):
        SparseAutoencoder(SparseAutoencoderConfig(4, 8)).load_state_dict(state)


def test_the_geometric_median_is_copied_into_the_bias():
    median, config = torch.randn(4), SparseAutoencoderConfig(4, 8)
    sae = SparseAutoencoder(config, geometric_median_dataset=median)
    assert torch.equal(sae.tied_bias, median)
    assert sae.tied_bias.data_ptr() != median.data_ptr()
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        SparseAutoencoder(config, torch.zeros(5))


def test_a_wrapped_autoencoder_is_used_copied_and_saved_like_a_bare_one(tmp_path):
    sae = SparseAutoencoder(SparseAutoencoderConfig(n_input_features=4, n_learned_features=8))
    wrapped, x = DataParallelWithModelAttributes(sae), torch.randn(3, 4)
    assert wrapped.config.n_learned_features == 8
    assert wrapped.state_dict().keys() == sae.state_dict().keys()
    wrapped.load_state_dict(their_state_dict())
    wrapped.save(tmp_path)
    loaded = SparseAutoencoder.load(tmp_path)
    for twin in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)), loaded):
        torch.testing.assert_close(twin(x), sae(x))

import copy
import io
import pickle
import sys
from types import ModuleType

import pydantic
import pytest
import torch

from hookline.compat.sparse_autoencoder import (
    DataParallelWithModelAttributes,
    SparseAutoencoder,
    SparseAutoencoderConfig,
    SparseAutoencoderState,
)
from hookline.errors import DamagedFileError, InputError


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


@pytest.mark.parametrize("options", [{}, {"architecture": "batchtopk", "k": 2}])
def test_a_name_that_ends_in_pt_is_one_file(tmp_path, options):
    path, config = tmp_path / "new" / "x.pt", SparseAutoencoderConfig(4, 8, 3, **options)
    SparseAutoencoder(config).save(path)
    sae, x = SparseAutoencoder(config).eval(), torch.randn(5, 3, 4)
    sae.provenance = sae.provenance.model_copy(update={"site": "h.2"})
    sae.save(file_path=path)
    content = torch.load(path, weights_only=True)
    # The library loads strictly, so these names decide whether it takes the SAE for its own kind.
    assert (content["state_dict"].keys() == their_state_dict().keys()) == (not options)
    state = SparseAutoencoderState.model_validate(content)
    torch.testing.assert_close(state.state_dict, dict(sae.state_dict()))
    for source in (path, io.BytesIO(path.read_bytes())):
        loaded = SparseAutoencoder.load(source)
        assert (loaded.config, loaded.provenance) == (config, sae.provenance)
        torch.testing.assert_close(loaded(x), sae(x))
    torch.testing.assert_close(SparseAutoencoder.load(path, 2)(x[:, 2])[1], sae(x)[1][:, 2])
    with pytest.raises(InputError, match="from 0 to 2"):
        SparseAutoencoder.load(path, component_idx=3)
    content["state_dict"]["encoder.bias"][0, 0] += 1
    torch.save(content, path)
    with pytest.raises(DamagedFileError, match="checksum"):
        SparseAutoencoder.load(path)


def test_a_folder_named_pt_stays_one_and_no_other_file_is_replaced(tmp_path):
    sae, other = (SparseAutoencoder(SparseAutoencoderConfig(4, 8)) for _ in range(2))
    sae.save(tmp_path / "x")
    folder = (tmp_path / "x").rename(tmp_path / "x.pt")
    torch.testing.assert_close(SparseAutoencoder.load(folder).state_dict(), sae.state_dict())
    other.save(folder, overwrite=True)
    torch.testing.assert_close(SparseAutoencoder.load(folder).state_dict(), other.state_dict())
    with pytest.raises(InputError, match="no components"):
        SparseAutoencoder.load(folder, 0)

    torch.save({"state_dict": torch.nn.Linear(2, 2).state_dict()}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="not a saved SAE"):
        sae.save(tmp_path / "model.pt", overwrite=True)


def test_their_own_file_loads_without_their_classes(tmp_path, monkeypatch):
    module, weights = ModuleType("sparse_autoencoder.autoencoder.model"), their_state_dict(2)

    def theirs(name, **fields):
        kinds = dict.fromkeys(fields, (object, ...))
        setattr(module, name, pydantic.create_model(name, __module__=module.__name__, **kinds))
        return getattr(module, name)(**fields)

    with monkeypatch.context() as patch:
        for name in ("sparse_autoencoder", module.__name__):
            patch.setitem(sys.modules, name, module)
        sizes = {"n_input_features": 4, "n_learned_features": 8, "n_components": 2}
        config = theirs("SparseAutoencoderConfig", **sizes)
        torch.save(
            theirs("SparseAutoencoderState", config=config, state_dict=weights), tmp_path / "a.pt"
        )
        torch.save(theirs("Another", config=config, state_dict=weights), tmp_path / "b.pt")
    loaded = SparseAutoencoder.load(tmp_path / "a.pt", 1)
    assert torch.equal(loaded.decoder.weight, weights["decoder.weight"][1])
    with pytest.raises(InputError, match="could run code"):
        SparseAutoencoder.load(tmp_path / "b.pt")

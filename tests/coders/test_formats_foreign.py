"""Other libraries' SAE files, checked against the libraries themselves."""

import json
import os

import numpy as np
import pytest
import sae_lens
import safetensors.torch
import torch
import transformers

from hookline.coders import Provenance, SparseAutoencoder
from hookline.errors import DamagedFileError, InputError
from hookline.hooks import expand_sites
from hookline.models.names import site_of_hook
from tests.coders.test_formats import KINDS, ORIGIN, assert_same, make

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
import sparsify

X = torch.randn(50, 6, generator=torch.Generator().manual_seed(1)) * 2 + 1
LENS = {
    "standard": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig),
    "topk": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig),
    "jumprelu": (sae_lens.JumpReLUSAE, sae_lens.JumpReLUSAEConfig),
    "gated": (sae_lens.GatedSAE, sae_lens.GatedSAEConfig),
}


def randomised(module):
    for tensor in module.state_dict().values():
        tensor.normal_()
    return module


def lens(folder, architecture="standard", **options):
    kind, config = LENS[architecture]
    sae = randomised(kind(config(d_in=6, d_sae=12, **options)))
    sae.save_model(folder)
    return sae


def coder(folder, **options):
    sae = randomised(sparsify.SparseCoder(6, sparsify.SparseCoderConfig(k=3, **options)))
    sae.save_to_disk(folder)
    return sae


def edit(folder, *removed, **changed):
    fields = json.loads((folder / "cfg.json").read_text()) | changed
    (folder / "cfg.json").write_text(
        json.dumps({k: v for k, v in fields.items() if k not in removed})
    )


def assert_computes(sae, latents, decoded):
    assert 0 < latents.count_nonzero() < latents.numel()
    torch.testing.assert_close(tuple(sae(X)), (latents, decoded), rtol=1e-4, atol=1e-4)


def assert_like_sparsify(ours, theirs):
    out = theirs(X)
    dense = torch.zeros(len(X), theirs.num_latents).scatter(1, out.latent_indices, out.latent_acts)
    assert_computes(ours, dense, out.sae_out)


@pytest.mark.parametrize("subtract", [True, False])
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("standard", {}),
        ("jumprelu", {}),
        ("gated", {}),
        ("topk", {"k": 3}),
        ("topk", {"k": 3, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_reads_saelens(tmp_path, architecture, options, subtract):
    theirs = lens(tmp_path, architecture, apply_b_dec_to_input=subtract, **options)
    assert_computes(SparseAutoencoder.load(tmp_path), theirs.encode(X), theirs(X))


@pytest.mark.parametrize("subtract", [True, False])
@pytest.mark.parametrize("architecture", KINDS)
def test_saelens_reads_ours(tmp_path, architecture, subtract):
    ours = make(architecture, subtract_bias=subtract)
    ours.save(tmp_path, format="saelens")
    theirs = sae_lens.SAE.load_from_disk(tmp_path)
    assert_computes(ours, theirs.encode(X), theirs(X))
    assert (theirs.cfg.metadata.model_name, theirs.cfg.metadata.hook_name) == ("a/b", "h.2")
    assert SparseAutoencoder.load(tmp_path).provenance == ORIGIN
    theirs.save_model(tmp_path / "again")
    again = SparseAutoencoder.load(tmp_path / "again")
    assert again.provenance == Provenance(model="a/b", site="h.2")


def test_reads_the_batchtopk_that_saelens_saves_for_inference(tmp_path):
    config = sae_lens.BatchTopKTrainingSAEConfig(d_in=6, d_sae=12, k=3)
    training = randomised(sae_lens.BatchTopKTrainingSAE(config))
    training.save_inference_model(tmp_path / "inference")
    theirs = sae_lens.SAE.load_from_disk(tmp_path / "inference")
    assert_computes(SparseAutoencoder.load(tmp_path / "inference"), theirs.encode(X), theirs(X))
    training.save_model(tmp_path / "checkpoint")
    with pytest.raises(InputError, match=r"'batchtopk'.*save_inference_model"):
        SparseAutoencoder.load(tmp_path / "checkpoint")


def test_reads_topk_from_before_saelens_6(tmp_path):
    lens(tmp_path)
    old = {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 2}}
    old |= {"model_from_pretrained_kwargs": {}}
    edit(tmp_path, "metadata", **old, model_name="gpt2-small", hook_point="blocks.8.hook_resid_pre")
    theirs = sae_lens.SAE.load_from_disk(tmp_path)
    ours = SparseAutoencoder.load(tmp_path, normalise="none")
    assert (ours.config.architecture, ours.config.k) == ("topk", 2)
    assert_computes(ours, theirs.encode(X), theirs(X))
    assert ours.provenance == Provenance(model="openai-community/gpt2", site="transformer.h.7")

    path, scale = tmp_path / "sae_weights.safetensors", torch.rand(12) + 0.5
    tensors = safetensors.torch.load(path.read_bytes())
    path.unlink()
    safetensors.torch.save_file({**tensors, "scaling_factor": scale}, path)
    tuned = SparseAutoencoder.load(tmp_path, normalise="none")
    assert_computes(tuned, theirs.encode(X), theirs.decode(theirs.encode(X) * scale))


@pytest.mark.parametrize("architecture", ["gated", "jumprelu", "topk"])
def test_a_known_input_scale_is_folded_in(tmp_path, architecture):
    options = {"k": 3, "rescale_acts_by_decoder_norm": True} if architecture == "topk" else {}
    theirs = lens(
        tmp_path, architecture, normalize_activations="expected_average_only_in", **options
    )
    (tmp_path / "activation_scaler.json").write_text('{"scaling_factor": 0.3}')
    assert_computes(SparseAutoencoder.load(tmp_path), theirs.encode(X * 0.3), theirs(X * 0.3) / 0.3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normalize_activations": "covariance_whitening"}, "covariance_whitening"),
        ({"normalize_activations": "expected_average_only_in"}, "fold_activation_norm"),
        ({"architecture": "transcoder"}, "transcoder"),
        ({"architecture": "matching_pursuit"}, "matching_pursuit"),
        ({"activation_fn_str": "tanh-relu"}, "tanh-relu"),
        ({"architecture": "topk"}, "without its k"),
        ({"architecture": "gated"}, "lacks b_gate"),
        ({"d_sae": 10**12}, "W_dec has shape"),
        ({"d_in": 0}, r"cfg\.json is inconsistent"),
        ({"d_in": "wide"}, r"cfg\.json is inconsistent"),
    ],
)
def test_saelens_files_that_we_cannot_represent(tmp_path, change, message):
    lens(tmp_path)
    edit(tmp_path, **change)
    with pytest.raises((InputError, DamagedFileError), match=message):
        SparseAutoencoder.load(tmp_path)


@pytest.mark.parametrize("options", [{"num_latents": 10}, {"expansion_factor": 3}])
def test_reads_sparsify(tmp_path, options):
    theirs = coder(tmp_path / "layers.3.mlp", **options)
    ours = SparseAutoencoder.load(tmp_path / "layers.3.mlp")
    assert_like_sparsify(ours, theirs)
    assert ours.provenance == Provenance()
    (tmp_path / "config.json").write_text('{"model": "EleutherAI/pythia-70m"}')
    expected = Provenance(model="EleutherAI/pythia-70m", site="gpt_neox.layers.3.mlp")
    assert SparseAutoencoder.load(tmp_path / "layers.3.mlp").provenance == expected


@pytest.mark.parametrize("subtract", [True, False])
def test_sparsify_reads_ours(tmp_path, subtract):
    ours = make(subtract_bias=subtract)
    ours.save(tmp_path, format="sparsify")
    assert_like_sparsify(ours, sparsify.SparseCoder.load_from_disk(tmp_path))
    assert_computes(SparseAutoencoder.load(tmp_path), *ours(X))


@pytest.mark.parametrize(
    ("option", "value"),
    [("transcode", True), ("skip_connection", True), ("activation", "groupmax")],
)
def test_sparsify_files_that_we_cannot_represent(tmp_path, option, value):
    coder(tmp_path, **{option: value})
    with pytest.raises(InputError, match=option):
        SparseAutoencoder.load(tmp_path)


def test_what_another_library_cannot_represent_is_not_written(tmp_path):
    with pytest.raises(InputError, match=r"only topk.*jumprelu"):
        make("jumprelu").save(tmp_path, "sparsify")
    for format in ("saelens", "sparsify"):
        with pytest.raises(InputError, match="n_components=2"):
            make(n_components=2).save(tmp_path, format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("write", [lens, coder])
def test_damaged_foreign_files_are_named(tmp_path, write):
    write(tmp_path)
    for path in list(tmp_path.iterdir()):
        content = path.read_bytes()
        path.write_bytes(content[:-9])
        with pytest.raises(DamagedFileError, match=f"{path.name}.*Restore"):
            SparseAutoencoder.load(tmp_path)
        path.unlink()
        with pytest.raises(DamagedFileError, match=f"{path.name}.*Restore"):
            SparseAutoencoder.load(tmp_path)
        path.write_bytes(content)


def test_reads_gemma_scope(tmp_path):
    theirs = lens(tmp_path / "lens", "jumprelu", apply_b_dec_to_input=False)
    arrays = {name: tensor.numpy() for name, tensor in theirs.state_dict().items()}
    release = tmp_path / "gemma-scope-2b-pt-res"
    path = release / "layer_20" / "width_16k" / "average_l0_71" / "params.npz"
    path.parent.mkdir(parents=True)
    np.savez(path, **arrays)
    ours = SparseAutoencoder.load(path.parent)
    assert_computes(ours, theirs.encode(X), theirs(X))
    assert ours.provenance == Provenance(model="google/gemma-2-2b", site="model.layers.20")
    with pytest.raises(InputError, match=r"Choose from: .*average_l0_71"):
        SparseAutoencoder.load(release)
    with pytest.raises(InputError, match="a transcoder"):
        SparseAutoencoder.load(
            release.rename(tmp_path / "gemma-scope-2b-pt-transcoders") / path.relative_to(release)
        )

    path = tmp_path / "other.npz"
    for change, message in [
        ({"threshold": np.array([{}], object)}, "damaged"),
        ({"b_dec": np.full(6, np.nan, np.float32)}, "NaN"),
        ({"W_skip": np.eye(6)}, "W_skip"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(DamagedFileError, match=message):
            SparseAutoencoder.load(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DamagedFileError, match=r"other\.npz is cut short"):
        SparseAutoencoder.load(path)


@pytest.mark.parametrize(("components", "prefix"), [(None, ""), (2, "module.")])
def test_reads_a_sparse_autoencoder_state_dict(tmp_path, components, prefix):
    sae = make("relu", n_components=components)
    sae.provenance = Provenance()
    weights = sae.state_dict()
    for name in ("pre_encoder_bias", "post_decoder_bias"):
        weights[f"{name}._bias_reference"] = weights["tied_bias"].clone()
    weights = {prefix + name: tensor for name, tensor in weights.items()}
    torch.save(weights, tmp_path / "model.pt")
    assert_same(SparseAutoencoder.load(tmp_path), sae)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert_same(SparseAutoencoder.load(tmp_path / "model.safetensors"), sae)

    weights[prefix + "post_decoder_bias._bias_reference"] += 1
    for content, message in [
        (weights, "different biases"),
        (make("topk").state_dict(), "architecture is unknown"),
        (sae, "Python objects"),
    ]:
        torch.save(content, tmp_path / "model.pt")
        with pytest.raises(InputError, match=message):
            SparseAutoencoder.load(tmp_path / "model.pt")
    os.truncate(tmp_path / "model.pt", 100)
    with pytest.raises(DamagedFileError, match=r"model\.pt is cut short"):
        SparseAutoencoder.load(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gpt2", "gpt2"),
        ("pythia-70m", "gpt_neox"),
        ("gemma-2-2b", "gemma2"),
        ("a/Llama-3", "llama"),
    ],
)
def test_hook_names_become_sites_that_the_model_has(name, kind):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2)
        model = transformers.AutoModelForCausalLM.from_config(config)
    hooks = ["hook_resid_pre", "hook_resid_post", "hook_attn_out", "hook_mlp_out", "attn.hook_z"]
    sites = [site_of_hook(f"blocks.0.{hook}", name) for hook in [*hooks, "mlp.hook_post"]]
    assert expand_sites(model, sites) == sites
    assert site_of_hook("blocks.1.hook_resid_pre", name) == sites[1]
    assert site_of_hook("blocks.1.attn.hook_q", name) is None
    assert site_of_hook("blocks.1.hook_resid_post", "gelu-2l") is None

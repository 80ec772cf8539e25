"""Published SAEs, in files laid out as their makers lay them out.

SAELens's loaders are the oracle, reading the same files from a hub that is a folder.
"""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import sae_lens
import safetensors.torch
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from sae_lens.loading import pretrained_sae_loaders as loaders

from hookline.coders import Provenance, SparseAutoencoder
from hookline.coders.coder import BIAS_REPEATS
from hookline.errors import DamagedFileError, InputError
from hookline.hooks import expand_sites
from tests.coders.test_formats import assert_same, make
from tests.coders.test_formats_foreign import X, assert_computes, coder, lens

D, L = 6, 12
ROWS = {"W_enc": (D, L), "W_dec": (L, D), "b_enc": (L,), "b_dec": (D,)}
LINEAR = {"encoder.weight": (L, D), "encoder.bias": (L,), "decoder.weight": (D, L)}


def drawn(shapes, **more):
    return {name: torch.randn(shape) for name, shape in (shapes | more).items()}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        path.write_text(json.dumps(content))
    elif path.suffix == ".safetensors":
        safetensors.torch.save_file(content, path)
    elif path.suffix == ".npz":
        np.savez(path, **{name: tensor.numpy() for name, tensor in content.items()})
    else:
        torch.save(content, path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder of repositories. Hookline gets only the files that it asks for, as a cache would."""
    served = tmp_path / "hub"

    def list_repo_files(repository, revision):
        files = (served / repository).rglob("*")
        return [str(file.relative_to(served / repository)) for file in files if file.is_file()]

    def snapshot_download(repository, revision, allow_patterns):
        name = f"models--{repository.replace('/', '--')}"
        cache = tmp_path / "cache" / name / "snapshots" / (revision or "main")
        files = list_repo_files(repository, revision)
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            (cache / file).unlink(missing_ok=True)
            (cache / file).symlink_to(served / repository / file)
        return str(cache)

    def hf_hub_download(repo_id, filename, subfolder="", force_download=False, revision=None):
        return str(served / repo_id / subfolder / filename)

    def shapes(repository, file):
        tensors = safetensors.torch.load_file(served / repository / file)
        return {name: list(tensor.shape) for name, tensor in tensors.items()}

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(loaders, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", shapes)
    monkeypatch.chdir(tmp_path)
    return served


def oracle(loader, repository, inside, **overrides):
    sizes = {"d_in": D, "d_sae": L, "dtype": "float32"}
    config, weights, _ = loader(repository, inside, cfg_overrides=sizes | overrides)
    sae = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(config))
    sae.load_state_dict(weights)
    sae.turn_off_forward_pass_hook_z_reshaping()
    return sae


def check(name, theirs, model, site):
    ours = SparseAutoencoder.load(name)
    assert_computes(ours, theirs.encode(X), theirs(X))
    assert ours.provenance == Provenance(model=model, site=site)
    return ours


def test_gemma_scopes_embedding_sae_takes_the_scaled_embedding(hub):
    repository, inside = "google/gemma-scope-2b-pt-res", "embedding/width_4k/average_l0_6"
    put(hub / repository / inside / "params.npz", drawn(ROWS) | {"threshold": torch.rand(L)})
    theirs = oracle(loaders.gemma_2_sae_huggingface_loader, repository, inside)
    check(f"{repository}/{inside}", theirs, "google/gemma-2-2b", "model.layers.0:input")


def gemma_2(folder, hook, **changed):
    tensors = {name.lower(): tensor for name, tensor in drawn(ROWS).items()}
    put(folder / "params.safetensors", tensors | {"threshold": torch.rand(L)})
    put(folder / "examples.safetensors", {"tokens": torch.zeros(3)})
    hooks = dict.fromkeys(["hf_hook_point_in", "hf_hook_point_out"], f"model.layers.1.{hook}")
    put(folder / "config.json", hooks | {"architecture": "jump_relu", "type": "sae"} | changed)


@pytest.mark.parametrize(
    ("size", "model", "blocks"),
    [
        ("270m-pt", "270m", "model.layers"),
        ("1b-it", "1b-it", "model.layers"),
        ("4b-pt", "4b-pt", "model.language_model.layers"),
    ],
)
@pytest.mark.parametrize(
    ("kind", "hook", "ending"),
    [
        ("resid_post_all", "output", ""),
        ("mlp_out", "post_feedforward_layernorm.output", ".post_feedforward_layernorm"),
        ("attn_out", "self_attn.o_proj.input", ".self_attn.o_proj:input"),
    ],
)
def test_gemma_scope_2(hub, size, model, blocks, kind, hook, ending):
    repository, inside = f"google/gemma-scope-2-{size}", f"{kind}/layer_1_width_16k_l0_big"
    gemma_2(hub / repository / inside, hook, model_name=f"gemma-v3-{size}")
    theirs = oracle(loaders.gemma_3_sae_huggingface_loader, repository, inside)
    model, site = f"google/gemma-3-{model}", f"{blocks}.1{ending}"
    assert theirs.cfg.metadata.model_name == model
    check(f"{repository}/{inside}", theirs, model, site)
    assert not list(Path("cache").rglob("examples.*"))
    (hub / repository / inside / "config.json").unlink()
    check(hub / repository / inside, theirs, model, site)

    family = transformers.Gemma3Config if "4b" in size else transformers.Gemma3TextConfig
    layers = {"num_hidden_layers": 2}
    config = family(text_config=layers, vision_config=layers) if "4b" in size else family(**layers)
    with torch.device("meta"):
        assert expand_sites(transformers.AutoModelForCausalLM.from_config(config), [site]) == [site]


def test_gemma_scope_2s_transcoders_are_not_taken_for_saes(tmp_path):
    gemma_2(tmp_path, "pre_feedforward_layernorm.output", hf_hook_point_out="model.layers.1.mlp")
    with pytest.raises(InputError, match="a transcoder"):
        SparseAutoencoder.load(tmp_path)


def test_llama_scope(hub):
    repository, inside = "fnlp/Llama3_1-8B-Base-LXR-8x", "Llama3_1-8B-Base-L3R-8x"
    folder, hook = hub / repository / inside, "blocks.3.hook_resid_post"
    tensors = {n: t.bfloat16() for n, t in drawn(LINEAR | {"decoder.bias": (D,)}).items()}
    put(folder / "checkpoints/final.safetensors", tensors)
    config = {"d_model": D, "d_sae": L, "hook_point_in": hook, "hook_point_out": hook}
    config |= {"jump_relu_threshold": 4, "dataset_average_activation_norm": {"in": 5, "out": 5}}
    put(folder / "hyperparams.json", config | {"act_fn": "jumprelu", "top_k": 2})
    theirs = oracle(loaders.llama_scope_sae_huggingface_loader, repository, inside)
    theirs.fold_activation_norm_scaling_factor(D**0.5 / 5)
    for name in (f"{repository}/{inside}", f"{repository}/{inside}/checkpoints/final.safetensors"):
        check(name, theirs, "meta-llama/Llama-3.1-8B", "model.layers.3")
    for change, message in [
        ({"hook_point_out": "blocks.3.hook_mlp_out"}, "a transcoder"),
        ({"act_fn": "topk"}, "act_fn='topk'"),
        ({"norm_activation": "token-wise"}, "token-wise"),
    ]:
        put(folder / "hyperparams.json", config | change)
        with pytest.raises(InputError, match=message):
            SparseAutoencoder.load(folder)


def test_qwen_scope(hub, tmp_path):
    repository = "Qwen/SAE-Res-Qwen3-1.7B-Base-W32K-L0_3"
    put(hub / repository / "layer7.sae.pt", drawn(ROWS, W_enc=(L, D), W_dec=(D, L)))
    theirs = oracle(loaders.qwen_scope_sae_huggingface_loader, repository, "layer7.sae.pt")
    check(f"{repository}/layer7.sae.pt", theirs, "Qwen/Qwen3-1.7B-Base", "model.layers.7")
    with pytest.raises(InputError, match=r"Choose from: .*L0_3/layer7\.sae\.pt"):
        SparseAutoencoder.load(repository)
    with pytest.raises(InputError, match="k is only in its repository's name"):
        SparseAutoencoder.load((hub / repository).rename(tmp_path / "renamed"))


def test_goodfire(hub):
    name = "Llama-3.1-8B-Instruct-SAE-l19"
    shapes = LINEAR | {"decoder.bias": (D,)}
    tensors = {name.replace(".", "_linear."): tensor for name, tensor in drawn(shapes).items()}
    put(hub / "Goodfire" / name / f"{name}.pth", tensors)
    theirs = oracle(loaders.get_goodfire_huggingface_loader, f"Goodfire/{name}", f"{name}.pth")
    model = "meta-llama/Llama-3.1-8B-Instruct"
    check(f"Goodfire/{name}/{name}.pth", theirs, model, "model.layers.19")


@pytest.mark.parametrize("activation", ["TopK", "ReLU"])
def test_openai(tmp_path, activation):
    options = {"k": 3, "normalize_activations": "layer_norm"} if activation == "TopK" else {}
    theirs = lens(tmp_path / "lens", "topk" if options else "standard", **options)
    content = {
        "pre_bias": theirs.b_dec,
        "latent_bias": theirs.b_enc,
        "encoder.weight": theirs.W_enc.T,
        "decoder.weight": theirs.W_dec.T,
        "stats_last_nonzero": torch.zeros(L, dtype=torch.long),
        "activation": activation,
        "activation_state_dict": {"k": 3, "postact_fn": "ReLU"} if options else {},
    }
    path = tmp_path / "gpt2-small/resid_delta_mlp_v5_32k/autoencoders/6.pt"
    put(path, content)
    ours = check(path, theirs, "openai-community/gpt2", "transformer.h.6.mlp")
    assert_same(SparseAutoencoder.load(file_path=path), ours)
    with path.open("rb") as file:
        assert_same(SparseAutoencoder.load(file), ours)
    put(path, content | {"activation_state_dict": {"k": 3, "postact_fn": "Identity"}})
    with pytest.raises(InputError, match="followed by 'Identity'"):
        SparseAutoencoder.load(path)


BATCH = {"k": torch.tensor(3), "threshold": torch.tensor(0.7)}
GATES = dict.fromkeys(["gate_bias", "mag_bias", "r_mag"], (L,))
CLASSES = {
    "AutoEncoder": (LINEAR | {"bias": (D,)}, {}),
    "AutoEncoderTopK": (LINEAR | {"b_dec": (D,)}, BATCH),
    "BatchTopKSAE": (LINEAR | {"b_dec": (D,)}, BATCH),
    "MatryoshkaBatchTopKSAE": (ROWS, BATCH | {"group_sizes": torch.tensor([2, 3, 7])}),
    "JumpReluAutoEncoder": (ROWS | {"threshold": (L,)}, {}),
    "GatedAutoEncoder": (
        {"encoder.weight": (L, D), "decoder.weight": (D, L), "decoder_bias": (D,)} | GATES,
        {},
    ),
}


def dictionary(folder, kind, tensors, io="out", **changed):
    put(folder / "ae.pt", tensors)
    trainer = {"dict_class": kind, "activation_dim": D, "dict_size": L, "k": 3, "layer": 4}
    trainer |= {"lm_name": "EleutherAI/pythia-70m", **changed}
    put(folder / "config.json", {"trainer": trainer, "buffer": {"ctx_len": 8, "io": io}})


@pytest.mark.parametrize("kind", CLASSES)
def test_dictionary_learning(hub, kind):
    (shapes, settings), inside = CLASSES[kind], "resid_post_layer_4/trainer_0"
    dictionary(hub / "a/b" / inside, kind, drawn(shapes) | settings)
    theirs = oracle(loaders.dictionary_learning_sae_huggingface_loader_1, "a/b", inside)
    ours = check(f"a/b/{inside}", theirs, "EleutherAI/pythia-70m", "gpt_neox.layers.4")
    assert ours.config.prefixes == ((2, 5) if "group_sizes" in settings else ())
    put(hub / "a/b" / inside / "checkpoints/ae_10.pt", torch.load(hub / "a/b" / inside / "ae.pt"))
    assert_same(SparseAutoencoder.load(f"a/b@other/{inside}/checkpoints/ae_10.pt"), ours)


def test_dictionary_learnings_untied_class_and_other_sites(tmp_path):
    tensors = drawn(LINEAR | {"decoder.bias": (D,)})
    dictionary(tmp_path, "AutoEncoderNew", tensors, submodule_name="mlp_out_layer_4")
    latents = (X @ tensors["encoder.weight"].T + tensors["encoder.bias"]).relu()
    ours = SparseAutoencoder.load(tmp_path)
    assert_computes(ours, latents, latents @ tensors["decoder.weight"].T + tensors["decoder.bias"])
    assert ours.provenance.site is None


def test_dictionary_learning_files_that_would_give_wrong_values(tmp_path):
    tensors = drawn(LINEAR | {"b_dec": (D,)}) | BATCH
    for kind, content, io, message in [
        ("BatchTopKSAE", tensors | {"threshold": torch.tensor(-1.0)}, "out", "threshold was set"),
        ("BatchTopKSAE", {"ae": tensors, "norm_factor": 3.0}, "out", "backup"),
        ("BatchTopKSAE", tensors, "in_and_out", "a transcoder"),
        ("CrossCoder", tensors, "out", "the class 'CrossCoder'"),
        ("AutoEncoder", tensors, "out", "lacks bias"),
    ]:
        dictionary(tmp_path, kind, content, io)
        with pytest.raises((InputError, DamagedFileError), match=message):
            SparseAutoencoder.load(tmp_path)


def test_our_own_file_loads_under_a_name_that_others_use(tmp_path):
    sae = make()
    sae.save(tmp_path / "ae.pt")
    for name in ("config.json", "hyperparams.json"):
        put(tmp_path / name, {"note": "another program's"})
    assert_same(SparseAutoencoder.load(tmp_path), sae)
    sae.save(file_path=tmp_path / "params.npz")
    assert_same(SparseAutoencoder.load(file_path=tmp_path / "params.npz"), sae)


@pytest.mark.parametrize(
    ("written", "revision"), [("refs/pr/1", "refs/pr/1"), ("team%2Fwide", "team/wide")]
)
def test_a_seed_of_a_sparsify_run_at_a_revision_with_slashes(hub, written, revision):
    coder(hub / "a/b/layers.3/seed0")
    put(hub / "a/b/config.json", {"model": "EleutherAI/pythia-70m"})
    sae = SparseAutoencoder.load(f"a/b@{written}/layers.3/seed0")
    assert sae.provenance == Provenance(model="EleutherAI/pythia-70m", site="gpt_neox.layers.3")
    assert Path("cache/models--a--b/snapshots", revision, "layers.3").is_dir()


def test_the_folder_that_a_relative_path_leaves_says_nothing(tmp_path, monkeypatch):
    for k in (3, 5):
        path = tmp_path / f"SAE-Res-Qwen3-8B-Base-W64K-L0_{k}/layer7.sae.pt"
        put(path, drawn(ROWS, W_enc=(L, D), W_dec=(D, L)))
    monkeypatch.chdir(path.parent)
    assert SparseAutoencoder.load("../SAE-Res-Qwen3-8B-Base-W64K-L0_3").config.k == 3


def test_a_state_dict_loads_under_llama_scopes_name(tmp_path):
    sae, path = make("relu"), tmp_path / "checkpoints/final.safetensors"
    put(path, sae.state_dict() | {name: sae.tied_bias.detach().clone() for name in BIAS_REPEATS})
    torch.testing.assert_close(SparseAutoencoder.load(path).state_dict(), sae.state_dict())
    other = make()
    other.save(tmp_path / "best.pt")
    assert_same(SparseAutoencoder.load(tmp_path), other)

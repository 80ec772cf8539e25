"""The transcoders of sparsify, SAELens and Gemma Scope, checked against the first two."""

import json
from pathlib import Path

import pytest
import sae_lens
import torch
import transformers
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.registry import get_sae_class

from hookline.coders import Provenance, Transcoders, load_coder
from hookline.coders.formats.saelens import TRANSCODERS
from hookline.errors import DamagedFileError, HooklineWarning, InputError
from hookline.hooks import capture
from hookline.models.mlps import sites_of
from hookline.models.names import hooks_of_mlp, mlp_input_of_hook, site_of_hook
from tests import tiny
from tests.coders import test_formats_published
from tests.coders.test_formats_foreign import (
    X,
    assert_computes,
    assert_like_sparsify,
    coder,
    edit,
    randomised,
    sparsify,
)
from tests.coders.test_formats_kinds import GPT2, assert_alike, crosscoder, transcoder, transcoders
from tests.coders.test_formats_published import ROWS, D, L, drawn, put

hub = test_formats_published.hub
PYTHIA, GEMMA = "EleutherAI/pythia-70m", "google/gemma-3-1b-pt"


def at_mlp(model, block, writes=".mlp", reads=".mlp:input"):
    return Provenance(model=model, site=block + reads, writes=(block + writes,))


def lens(folder, architecture, **metadata):
    kind, config = get_sae_class(architecture)
    options = {"k": 3} if "topk" in architecture else {}
    sizes = {"d_in": D, "d_sae": L, "d_out": 4, "apply_b_dec_to_input": False}
    theirs = randomised(kind(config(**sizes, **options)))
    for name, value in metadata.items():
        theirs.cfg.metadata[name] = value
    theirs.save_model(folder)
    return theirs


def oracle(loader, repository, inside):
    sizes = {"d_in": D, "d_sae": L, "d_out": D, "model_from_pretrained_kwargs": {}}
    config, weights, _ = loader(repository, inside, cfg_overrides=sizes)
    theirs = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(config))
    theirs.load_state_dict(weights)
    return theirs


@pytest.mark.parametrize("architecture", TRANSCODERS)
def test_reads_saelens(tmp_path, architecture):
    hooks = {"hook_name": "blocks.2.mlp.hook_in", "hook_name_out": "blocks.2.hook_mlp_out"}
    theirs = lens(tmp_path, architecture, model_name="pythia-70m", **hooks)
    ours = load_coder(tmp_path)
    assert_computes(ours, theirs.encode(X), theirs(X))
    assert ours.provenance == at_mlp(PYTHIA, "gpt_neox.layers.2")
    if "topk" in architecture:
        edit(tmp_path, rescale_acts_by_decoder_norm=True)
        theirs = sae_lens.SAE.load_from_disk(tmp_path)
        assert_computes(load_coder(tmp_path), theirs.encode(X), theirs(X))


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("architecture", ["relu", "topk", "batchtopk", "jumprelu"])
def test_saelens_reads_ours(tmp_path, architecture, skip):
    ours = transcoder(architecture, layer=2, out=4, skip=skip)
    ours.save(tmp_path, "saelens")
    theirs = sae_lens.SAE.load_from_disk(tmp_path)
    assert_computes(ours, theirs.encode(X), theirs(X))
    names = [theirs.cfg.metadata[key] for key in ("model_name", "hook_name", "hook_name_out")]
    assert names == ["gpt2", "blocks.2.mlp.hook_in", "blocks.2.hook_mlp_out"]
    theirs.save_model(tmp_path / "again")
    assert load_coder(tmp_path / "again").provenance == at_mlp(GPT2, "transformer.h.2")


def test_saelens_transcoders_that_we_cannot_represent(tmp_path):
    lens(tmp_path, "transcoder")
    edit(tmp_path, normalize_activations="layer_norm")
    with pytest.raises(InputError, match="a transcoder with normalize_activations"):
        load_coder(tmp_path)
    centred = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    lens(
        tmp_path, "transcoder", model_name="gpt2", hook_name_out="blocks.0.hook_mlp_out", **centred
    )
    with pytest.raises(InputError, match="a transcoder with center_writing_weights"):
        load_coder(tmp_path)


@pytest.mark.parametrize("skip", [True, False])
def test_sparsify_both_ways(tmp_path, skip):
    theirs = coder(tmp_path / "a", num_latents=L, transcode=True, skip_connection=skip)
    assert_like_sparsify(load_coder(tmp_path / "a"), theirs)
    ours = transcoder(skip=skip)
    ours.save(tmp_path / "b", "sparsify")
    assert_like_sparsify(ours, sparsify.SparseCoder.load_from_disk(tmp_path / "b"))


def test_an_early_sparsify_transcoder_subtracts_its_bias(tmp_path):
    theirs = coder(tmp_path / "layers.0.mlp", skip_connection=True)
    edit(tmp_path / "layers.0.mlp", "transcode")
    put(tmp_path / "config.json", {"transcode": True})
    assert_like_sparsify(load_coder(tmp_path / "layers.0.mlp"), theirs)
    (tmp_path / "config.json").write_text('{"transcode": true,}')
    with pytest.raises(DamagedFileError, match=r"config\.json is not valid JSON"):
        load_coder(tmp_path / "layers.0.mlp")


def test_a_sparsify_run_is_a_set(hub):
    names = [f"layers.{layer}.mlp" for layer in (2, 10)]
    theirs = [coder(hub / "a/b/run" / name, transcode=True) for name in names]
    settings = sparsify.TrainConfig(theirs[0].cfg, hookpoints=names[::-1]).to_dict()
    put(hub / "a/b/run/config.json", settings | {"model": PYTHIA})
    put(hub / "a/b/run/optimizer_0.pt", {})
    ours = load_coder("a/b/run")
    for layer, one, name in zip(ours, theirs, (2, 10), strict=True):
        assert_like_sparsify(layer, one)
        assert layer.provenance == at_mlp(PYTHIA, f"gpt_neox.layers.{name}")
    assert not list(Path("cache").rglob("*.pt"))
    put(hub / "a/b/run/config.json", settings | {"hookpoints": ["layers.3.mlp"]})
    with pytest.raises(DamagedFileError, match=r"lists layers\.3\.mlp, which is missing"):
        load_coder("a/b/run")


def test_a_model_in_a_folder_is_known_by_its_config(tmp_path):
    model = str(tiny.gpt2(tmp_path / "mine"))
    coder(tmp_path / "run/h.1.mlp", transcode=True)
    put(tmp_path / "run/config.json", {"model": model})
    assert load_coder(tmp_path / "run/h.1.mlp").provenance == at_mlp(model, "transformer.h.1")


def test_sets_are_folders_that_the_libraries_open(hub):
    ours = transcoders(skip=True)
    for format in ("hookline", "sparsify", "saelens"):
        ours.save(hub / "a/b" / format, format)
        assert_alike(load_coder(f"a/b/{format}"), ours)
    theirs = sparsify.SparseCoder.load_many(str(hub / "a/b/sparsify"), local=True)
    assert list(theirs) == ["h.0.mlp", "h.1.mlp", "h.2.mlp"]
    assert_like_sparsify(ours[2], theirs["h.2.mlp"])
    last = sae_lens.SAE.load_from_disk(hub / "a/b/saelens/h.2.mlp")
    assert_computes(ours[2], last.encode(X), last(X))

    # sparsify would take a module's name to mean that module's own input and output.
    ours[0].provenance = at_mlp(GPT2, "transformer.h.0", reads=".ln_2:input")
    ours.save("other", "sparsify")
    hookpoints = json.loads(Path("other/config.json").read_text())["hookpoints"]
    assert hookpoints == ["layer_0", "layer_1", "layer_2"]


@pytest.mark.parametrize(
    ("build", "format", "message"),
    [
        (crosscoder, "saelens", "no crosscoders"),
        (lambda: transcoder(out=4), "sparsify", "reads 6 and writes 4"),
        (lambda: transcoder("jumprelu"), "sparsify", "only topk transcoders"),
        (lambda: transcoder(input_norm="rms"), "sparsify", "normalises each row"),
        (lambda: transcoder(input_norm="rms"), "saelens", "normalises its input"),
        (lambda: transcoder(input_norm="layer"), "saelens", "LayerNorm"),
        (lambda: transcoder("linear_topk"), "saelens", "architecture like 'linear_topk'"),
        (lambda: transcoders(cross_layer=True), "sparsify", "cross-layer"),
        (lambda: transcoders(cross_layer=True)[2], "saelens", "cross-layer"),
    ],
)
def test_what_a_library_cannot_hold_is_not_written(tmp_path, build, format, message):
    with pytest.raises(InputError, match=message):
        build().save(tmp_path, format)
    assert not list(tmp_path.iterdir())


def test_gemma_scope_reads_its_norm_before_the_gain(hub):
    repository, inside = "google/gemma-scope-2b-pt-transcoders", "layer_1/width_16k/average_l0_7"
    put(hub / repository / inside / "params.npz", drawn(ROWS) | {"threshold": torch.rand(L)})
    theirs = oracle(loaders.gemma_2_transcoder_huggingface_loader, repository, inside)
    ours = load_coder(f"{repository}/{inside}")
    sites = ".post_feedforward_layernorm", ".pre_feedforward_layernorm:input"
    assert ours.provenance == at_mlp("google/gemma-2-2b", "model.layers.1", *sites)
    # A new norm's gain is 1. Rows this small show a wrong epsilon.
    norm = transformers.models.gemma2.modeling_gemma2.Gemma2RMSNorm(D)
    torch.testing.assert_close(ours(X / 1000)[1], theirs(norm(X / 1000)), rtol=1e-4, atol=1e-4)

    ours.save("lens", "saelens")
    again = sae_lens.SAE.load_from_disk("lens")
    assert again.cfg.metadata.hook_name == theirs.cfg.metadata.hook_name
    again.save_model("again")
    assert_alike(load_coder("again"), ours)


def second(*decoder, skip=False):
    shapes = {name.lower(): shape for name, shape in ROWS.items()} | {"w_dec": (L, *decoder, D)}
    shapes |= {"affine_skip_connection": (D, D)} if skip else {}
    return drawn(shapes) | {"threshold": torch.rand(L)}


def described(layers, kind, reads="pre_feedforward_layernorm.", skip=False):
    writes = reads.replace("pre", "post")
    return {
        "hf_hook_point_in": f"model.layers.{layers}.{reads}output",
        "hf_hook_point_out": f"model.layers.{layers}.{writes}output",
        "architecture": "jump_relu",
        "model_name": GEMMA,
        "affine_connection": skip,
        "type": kind,
    }


@pytest.mark.parametrize("skip", [True, False])
def test_gemma_scope_2(hub, skip):
    repository, inside = "google/gemma-scope-2-1b-pt", "transcoder_all/layer_1_width_16k_l0_big"
    folder = hub / repository / inside
    put(folder / "params.safetensors", second(skip=skip))
    put(folder / "config.json", described(1, "transcoder", skip=skip))
    theirs = oracle(loaders.gemma_3_sae_huggingface_loader, repository, inside)
    ours = load_coder(f"{repository}/{inside}")
    assert_computes(ours, theirs.encode(X), theirs(X))
    assert ours.provenance == at_mlp(GEMMA, "model.layers.1", ".post_feedforward_layernorm")
    (folder / "config.json").unlink()
    assert_alike(load_coder(folder), ours)


def through_all_layers(layers, rows):
    """Gemma Scope 2's rule for a coder of many layers, each of which may write to every one."""
    stacked = {name: torch.stack([layer[name] for layer in layers]) for name in layers[0]}
    pre = rows @ stacked["w_enc"] + stacked["b_enc"][:, None]
    latents = pre * (pre > stacked["threshold"][:, None])
    decoded = torch.einsum("irl,ilod->ord", latents, stacked["w_dec"]) + stacked["b_dec"][:, None]
    return latents, decoded + rows @ stacked.get("affine_skip_connection", torch.zeros(D, D))


def test_gemma_scope_2s_cross_layer_transcoders(hub):
    name = "google/gemma-scope-2-1b-pt/clt/width_262k_l0_big_affine"
    layers, rows = [second(3, skip=True) for _ in range(3)], torch.randn(3, 20, D)
    for number, tensors in enumerate(layers):
        tensors["w_dec"][:, :number] = 0
        put(hub / name / f"params_layer_{number}.safetensors", tensors)
    put(hub / name / "config.json", described("{all}", "clt", skip=True))
    ours = load_coder(name)
    found = [torch.stack(part) for part in zip(*ours(rows), strict=True)]
    torch.testing.assert_close(found, list(through_all_layers(layers, rows)), rtol=1e-4, atol=1e-4)
    assert isinstance(ours, Transcoders)
    assert ours[1].writes == tuple(f"model.layers.{n}.post_feedforward_layernorm" for n in (1, 2))
    (hub / name / "config.json").unlink()
    assert_alike(load_coder(hub / name), ours)

    with pytest.raises(InputError, match="Give its folder"):
        load_coder(f"{name}/params_layer_1.safetensors")
    put(hub / name / "params_layer_2.safetensors", second(3, skip=True))
    with pytest.warns(HooklineWarning, match="for earlier layers"):
        load_coder(hub / name)
    (hub / name / "params_layer_2.safetensors").unlink()
    with pytest.raises(DamagedFileError, match="has 2 layers"):
        load_coder(hub / name)


def test_gemma_scope_2s_crosscoders(tmp_path):
    layers, rows = [second(2), second(2)], torch.randn(2, 20, D)
    for number, tensors in enumerate(layers):
        put(tmp_path / f"params_layer_{number}.safetensors", tensors)
    with pytest.raises(DamagedFileError, match="look alike"):
        load_coder(tmp_path)
    put(tmp_path / "config.json", described("{5,9}", "crosscoder", reads=""))
    ours = load_coder(tmp_path)
    expected = tuple(torch.cat(list(part), -1) for part in through_all_layers(layers, rows))
    torch.testing.assert_close(tuple(ours(list(rows))), expected, rtol=1e-4, atol=1e-4)
    assert ours.reads == ("model.layers.5", "model.layers.9")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gpt2", "gpt2"),
        ("pythia-70m", "gpt_neox"),
        ("a/Llama-3.2-1B", "llama"),
        ("Qwen/Qwen3-4B", "qwen3"),
        ("gemma-2-2b", "gemma2"),
        ("gemma-3-1b-pt", "gemma3_text"),
    ],
)
def test_hook_names_become_the_sites_of_a_real_models_mlp(name, kind):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 9, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **ids)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    reads, writes = sites_of(model, name)
    assert mlp_input_of_hook("blocks.0.mlp.hook_in", name) == (reads, None)
    assert site_of_hook("blocks.0.hook_mlp_out", name) == writes
    before = mlp_input_of_hook("blocks.0.hook_mlp_in", name)
    with torch.no_grad(), capture(model, [before.site, reads]) as seen:
        model(torch.tensor([[1, 2, 3]]))
    norm = model.get_submodule(before.site.removesuffix(":input"))
    torch.testing.assert_close(norm(seen[before.site]), seen[reads])
    stream = "hook_mlp_in" if kind == "gpt_neox" else "hook_resid_mid"
    assert hooks_of_mlp(before, writes, name) == (0, stream, "hook_mlp_out")

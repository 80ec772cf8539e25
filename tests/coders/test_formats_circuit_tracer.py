"""circuit-tracer's files. That library does not install beside ours, so SAELens reads them."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from sae_lens.loading import pretrained_sae_loaders as loaders

from hookline.coders import Provenance, Transcoders, load_coder
from hookline.errors import DamagedFileError, InputError
from tests.coders import test_formats_published
from tests.coders.test_formats import make
from tests.coders.test_formats_foreign import X, assert_computes
from tests.coders.test_formats_kinds import assert_alike, transcoder, transcoders
from tests.coders.test_formats_published import ROWS, D, L, drawn, put
from tests.coders.test_formats_transcoders import at_mlp, oracle, second, through_all_layers

hub = test_formats_published.hub
LLAMA, THRESHOLD = "meta-llama/Llama-3.2-1B", "activation_function.threshold"
LAYER = ROWS | {"W_enc": (L, D)}


def configure(folder, **changed):
    hooks = {"feature_input_hook": "hook_resid_mid", "feature_output_hook": "mlp.hook_out"}
    fields = {"model_name": LLAMA, "model_kind": "transcoder_set", **hooks, **changed}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(fields))


def computed(tensors, activate):
    latents = activate(X @ tensors["W_enc"].T + tensors["b_enc"])
    return latents, latents @ tensors["W_dec"] + tensors["b_dec"] + X @ tensors["W_skip"].T


def test_reads_a_set_and_one_of_its_layers(hub):
    layers = [drawn(LAYER, W_skip=(D, D)) | {THRESHOLD: torch.rand(L)} for _ in range(11)]
    for number, tensors in enumerate(layers):
        put(hub / f"a/b/layer_{number}.safetensors", tensors)
    put(hub / "a/b/features/layer_0.safetensors", {})
    configure(hub / "a/b")
    one = load_coder("a/b/layer_10.safetensors")
    assert len(list(Path("cache").rglob("*.safetensors"))) == 1
    assert_computes(one, *computed(layers[10], lambda pre: pre * (pre > layers[10][THRESHOLD])))
    reads = ".post_attention_layernorm:input"
    assert one.provenance == at_mlp(LLAMA, "model.layers.10", reads=reads)
    for name in ("a/b", "a/b/config.yaml"):
        assert_alike(load_coder(name)[10], one)
    assert not list(Path("cache").rglob("features"))
    (hub / "a/b/layer_4.safetensors").unlink()
    with pytest.raises(DamagedFileError, match=r"layer_4\.safetensors is missing"):
        load_coder(hub / "a/b")


def test_its_topk_keeps_negative_values(tmp_path):
    tensors = drawn(LAYER, W_skip=(D, D))
    put(tmp_path / "a/layer_0.safetensors", tensors)
    configure(tmp_path / "a", activation="topk", k=9)
    ours = load_coder(tmp_path / "a")
    latents, decoded = computed(tensors, lambda pre: pre * (pre >= pre.topk(9).values[:, -1:]))
    assert latents.min() < 0
    assert_computes(ours, latents, decoded)
    torch.testing.assert_close(ours.encode_sparse(X).to_dense(), latents)
    ours.save(tmp_path / "b", "circuit-tracer")
    assert_alike(load_coder(tmp_path / "b"), ours)
    configure(tmp_path / "a")
    put(tmp_path / "a/layer_0.safetensors", tensors | {"k": torch.tensor(9)})
    assert_alike(load_coder(tmp_path / "a"), ours)


def test_a_config_may_list_gemma_scopes_files(hub):
    first = "google/gemma-scope-2b-pt-transcoders/layer_0/width_16k/average_l0_7/params.npz"
    put(hub / first, drawn(ROWS) | {"threshold": torch.rand(L)})
    put(hub / "a/b/more/params.safetensors", second(skip=True))
    hooks = {"feature_input_hook": "ln2.hook_normalized", "feature_output_hook": "hook_mlp_out"}
    listed = [f"hf://{first}?revision=v1", "more/params.safetensors"]
    configure(hub / "a/b", model_name="google/gemma-2-2b", transcoders=listed, **hooks)
    ours = load_coder("a/b")
    assert list(Path("cache").glob("*transcoders/snapshots/v1"))
    assert_alike(ours[0], load_coder(first))
    assert (ours[1].config.skip, ours[1].config.input_norm) == (True, "rms")

    layers, rows = [second(2), second(2)], torch.randn(2, 20, D)
    layers[1]["w_dec"][:, 0] = 0
    for number, tensors in enumerate(layers):
        put(hub / f"g/s/params_layer_{number}.safetensors", tensors)
    listed = [f"hf://g/s/params_layer_{number}.safetensors" for number in range(2)]
    configure(hub / "a/c", model_kind="cross_layer_transcoder", transcoders=listed)
    decoded = torch.stack([one[1] for one in load_coder("a/c")(rows)])
    torch.testing.assert_close(decoded, through_all_layers(layers, rows)[1], rtol=1e-4, atol=1e-4)
    configure(hub / "a/c", transcoders=["hf://g/s/typo.npz"])
    with pytest.raises(InputError, match=r"no file hf://g/s/typo\.npz"):
        load_coder("a/c")


def test_qwens_repositories_without_a_config(hub):
    name = "a/qwen3-14b-transcoders-lowl0"
    for number in range(2):
        put(hub / name / f"layer_{number}.safetensors", drawn(LAYER))
    assert load_coder(name)[1].provenance == at_mlp("Qwen/Qwen3-14B", "model.layers.1")
    with pytest.raises(DamagedFileError, match=r"config\.yaml"):
        load_coder((hub / name).rename(hub / "other") / "layer_0.safetensors")


def test_saelens_reads_our_set(hub):
    ours = transcoders("relu")
    ours.save(hub / "a/b", "circuit-tracer")
    assert yaml.safe_load((hub / "a/b/config.yaml").read_text()) == {
        "model_name": "gpt2",
        "model_kind": "transcoder_set",
        "feature_input_hook": "mlp.hook_in",
        "feature_output_hook": "hook_mlp_out",
        "n_layers": 3,
    }
    sizes = {name: {"value": 1} for name in ("d_model", "d_feature", "batch_size")}
    (hub / "a/b/wandb-config.yaml").write_text(yaml.safe_dump(sizes))
    theirs = oracle(loaders.mwhanna_transcoder_huggingface_loader, "a/b", "layer_2.safetensors")
    assert_computes(ours[2], theirs.encode(X), theirs(X))
    (hub / "a/b/layer_2.safetensors").unlink()
    with pytest.raises(DamagedFileError, match=r"layer_2\.safetensors is missing"):
        load_coder(hub / "a/b")


def test_our_thresholds_and_skip_mean_the_same_there(tmp_path):
    ours = transcoder("batchtopk", layer=3, skip=True)
    ours.threshold[:6] = -1
    ours.save(tmp_path, "circuit-tracer")
    tensors = safetensors.torch.load_file(tmp_path / "layer_3.safetensors")
    assert set(tensors) == {*LAYER, "W_skip", THRESHOLD}
    assert_computes(ours, *computed(tensors, lambda pre: pre * (pre > tensors[THRESHOLD])))
    assert load_coder(tmp_path).provenance == ours.provenance


@pytest.mark.parametrize("architecture", ["relu", "jumprelu"])
def test_a_cross_layer_set_both_ways(hub, architecture):
    ours, rows = transcoders(architecture, cross_layer=True), torch.randn(3, 20, D)
    ours.save(hub / "a/b", "circuit-tracer")
    tensors = {}
    for path in (hub / "a/b").glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(path)
        put(path, {name: t.clone() for name, t in safetensors.torch.load_file(path).items()})
    layers = [
        {
            "w_enc": tensors[f"W_enc_{n}"].T,
            "w_dec": torch.cat([torch.zeros(L, n, D), tensors[f"W_dec_{n}"]], 1),
            "threshold": tensors.get(f"threshold_{n}", torch.zeros(L)),
            **{name: tensors[f"{name}_{n}"] for name in ("b_enc", "b_dec")},
        }
        for n in range(3)
    ]
    expected, again = list(through_all_layers(layers, rows)), load_coder("a/b")
    for coders in (ours, again):
        found = [torch.stack(part) for part in zip(*coders(rows), strict=True)]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert [layer.writes for layer in again] == [layer.writes for layer in ours]
    with pytest.warns(UserWarning, match="summing"):
        theirs = oracle(loaders.mntss_clt_layer_huggingface_loader, "a/b", "1")
    torch.testing.assert_close(theirs.W_enc.T, ours[1].encoder.weight)


def elsewhere(coder, **origin):
    coder.provenance = Provenance(**origin)
    return coder


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (transcoders, "no TopK with a ReLU.*to_jumprelu"),
        (make, "not an SAE"),
        (lambda: transcoder("gated"), "architecture like 'gated'"),
        (lambda: transcoder("relu", out=4), "reads 6 and writes 4"),
        (lambda: transcoders("relu", cross_layer=True, skip=True), "cannot hold a skip"),
        (lambda: transcoders("relu", cross_layer=True)[0], "Save the whole set"),
        (lambda: Transcoders([transcoder("relu", 1)]), r"every layer from 0.*\[1\]"),
        (lambda: Transcoders([transcoder("relu"), transcoder("jumprelu", 1)]), "in every layer"),
        (lambda: Transcoders([elsewhere(transcoder("relu")), transcoder("relu", 1)]), "one model"),
        (lambda: elsewhere(transcoder("relu"), model="gpt2", site="x"), "no names for 'x'"),
    ],
)
def test_what_it_cannot_hold_is_not_written(tmp_path, build, message):
    with pytest.raises(InputError, match=message):
        build().save(tmp_path, "circuit-tracer")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("more", "settings", "message"),
    [
        ({THRESHOLD: -torch.ones(L)}, {}, "negative thresholds"),
        ({"log_thresholds": torch.ones(L)}, {}, "log_thresholds"),
        ({"W_dec": torch.ones(D, L)}, {}, "has shape"),
        ({}, {"activation": "topk"}, "without its k"),
        ({}, {"activation": "gelu"}, "'gelu'"),
        ({}, {"model_kind": "molt"}, "model_kind"),
    ],
)
def test_what_we_cannot_represent_is_refused(tmp_path, more, settings, message):
    put(tmp_path / "layer_0.safetensors", drawn(LAYER) | more)
    configure(tmp_path, **settings)
    with pytest.raises((InputError, DamagedFileError), match=message):
        load_coder(tmp_path)


def test_a_config_builds_no_python_object(tmp_path):
    (tmp_path / "config.yaml").write_text("model_kind: !!python/object/apply:builtins.str [x]")
    with pytest.raises(DamagedFileError, match="not valid YAML"):
        load_coder(tmp_path)


def test_another_programs_config_is_not_taken_for_one(tmp_path):
    sae = make()
    sae.save(tmp_path / "best.pt")
    (tmp_path / "config.yaml").write_text("learning_rate: 0.1")
    assert_alike(load_coder(tmp_path), sae)


def test_hooks_that_were_filled_in_later_give_the_sites(tmp_path):
    elsewhere(transcoder("relu"), site="x", writes=("y",)).save(tmp_path, "circuit-tracer")
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["feature_input_hook"] is None
    assert load_coder(tmp_path).reads == ("x",)
    configure(tmp_path, feature_input_hook="mlp.hook_in")
    assert load_coder(tmp_path).provenance == at_mlp(LLAMA, "model.layers.0")


@pytest.mark.parametrize("format", ["circuit-tracer", "saelens"])
def test_a_norm_whose_model_is_gone_has_no_site(tmp_path, format):
    put(tmp_path / "mine/config.json", {"model_type": "qwen2", "rms_norm_eps": 1e-4})
    ours = transcoder("relu", input_norm="rms", norm_epsilon=1e-4)
    reads = ".post_attention_layernorm:input"
    ours.provenance = at_mlp(str(tmp_path / "mine"), "model.layers.0", reads=reads)
    ours.save(tmp_path / "out", format)
    assert_alike(load_coder(tmp_path / "out"), ours)
    (tmp_path / "mine/config.json").unlink()
    assert load_coder(tmp_path / "out").reads == (None,)

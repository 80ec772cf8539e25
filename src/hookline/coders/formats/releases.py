"""Published SAEs that are one pickled file each: OpenAI's, Goodfire's and Qwen Scope.

None has a config, so its tensors' names say whose it is, and its path says where it attaches.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from hookline.coders.coder import Coder
from hookline.coders.config import Provenance
from hookline.coders.formats import foreign, saelens
from hookline.coders.formats.contents import Content, tensors_in
from hookline.coders.formats.weights import assemble
from hookline.errors import InputError
from hookline.models.names import hub_model, site_of_hook

FILES = ("autoencoders/*.pt", "*-SAE-l*.pt*", "layer*.sae.pt")
"""How each of the three names its files."""

_OPENAI_NAMES = {
    "encoder.weight": "encoder.weight",
    "latent_bias": "encoder.bias",
    "decoder.weight": "decoder.weight",
    "pre_bias": "tied_bias",
}
_OPENAI_STATISTICS = ("stats_last_nonzero", "latents_activation_frequency", "latents_mean_square")
_OPENAI_HOOKS = {
    "resid_post_mlp": "hook_resid_post",
    "resid_post_attn": "hook_resid_mid",
    "resid_delta_mlp": "hook_mlp_out",
    "resid_delta_attn": "hook_attn_out",
    "mlp_post_act": "mlp.hook_post",
}
_GOODFIRE_NAMES = {
    "encoder_linear.weight": "encoder.weight",
    "encoder_linear.bias": "encoder.bias",
    "decoder_linear.weight": "decoder.weight",
    "decoder_linear.bias": "tied_bias",
}


def reader_of(content: Content, path: Path) -> Callable[[Content, Path], Coder] | None:
    if "pre_bias" in content and "latent_bias" in content:
        return _read_openai
    if "encoder_linear.weight" in content:
        return _read_goodfire
    return _read_qwen_scope if path.match("layer*.sae.pt") and "W_enc" in content else None


def _read_openai(content: Content, path: Path) -> Coder:
    activation, options = content.get("activation", "ReLU"), content.get("activation_state_dict")
    options = options if isinstance(options, Mapping) else {}
    after = options.get("postact_fn", "ReLU")
    if activation not in ("ReLU", "TopK") or after != "ReLU":
        what = f"the activation {activation!r} followed by {after!r}"
        raise foreign.unsupported(path, what, "Use it with OpenAI's sparse_autoencoder.")
    tensors = {n: t for n, t in tensors_in(content).items() if n not in _OPENAI_STATISTICS}
    latents, width = foreign.matrix_shape(tensors, "encoder.weight", path)
    topk = {"architecture": "topk", "k": options.get("k"), "normalise": "standardise"}
    config = foreign.make_config(path, width, latents, **(topk if activation == "TopK" else {}))
    origin = Provenance()
    if found := foreign.in_path(rf"/({'|'.join(_OPENAI_HOOKS)})\w*/autoencoders/(\d+)\.pt$", path):
        origin = _at("gpt2", found[2], _OPENAI_HOOKS[found[1]])
    return assemble(config, foreign.as_ours(tensors, _OPENAI_NAMES, config, path), path, origin)


def _read_goodfire(content: Content, path: Path) -> Coder:
    tensors = tensors_in(content)
    latents, width = foreign.matrix_shape(tensors, "encoder_linear.weight", path)
    config = foreign.make_config(path, width, latents, subtract_bias=False)
    found = foreign.in_path(r"/(Llama-[^/]+)-SAE-l(\d+)\.pth?$", path)
    origin = _at(f"meta-llama/{found[1]}", found[2]) if found else Provenance()
    return assemble(config, foreign.as_ours(tensors, _GOODFIRE_NAMES, config, path), path, origin)


def _read_qwen_scope(content: Content, path: Path) -> Coder:
    found = foreign.in_path(r"SAE-Res-([^/]+)-W\d+K-L0_(\d+)/(?:.*/)?layer(\d+)\.sae\.pt$", path)
    if not found:
        raise InputError(
            f"{path} is a Qwen Scope SAE, whose k is only in its repository's name. Give its hub "
            "name, or put it in a folder of that name, such as SAE-Res-Qwen3-8B-Base-W64K-L0_50."
        )
    tensors = tensors_in(content)
    latents, width = foreign.matrix_shape(tensors, "W_enc", path)
    config = foreign.make_config(
        path, width, latents, architecture="topk", k=int(found[2]), subtract_bias=False
    )
    weights = foreign.as_ours(tensors, saelens.NAMES["topk"], config, path, transposed=())
    return assemble(config, weights, path, _at(f"Qwen/{found[1]}", found[3]))


def _at(name: str, layer: str, hook: str = "hook_resid_post") -> Provenance:
    model = hub_model(name)
    return Provenance(model=model, site=site_of_hook(f"blocks.{layer}.{hook}", model))

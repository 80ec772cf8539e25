"""Writing the files of SAELens 6."""

from pathlib import Path
from typing import Any

from hookline.coders.coder import Coder
from hookline.coders.formats import foreign, transcoders
from hookline.coders.formats.saelens import BY_ROW, NAMES, TRANSCODERS, WEIGHTS, names_of
from hookline.errors import InputError
from hookline.models.names import (
    can_be_centred,
    hook_of_site,
    hooks_of_mlp,
    lens_model,
    mlp_input_of_hook,
)

# At inference a BatchTopK coder is a JumpReLU, and SAELens saves its own as that too.
_RENAMED = {"relu": "standard", "batchtopk": "jumprelu"}


def write(coder: Coder, folder: Path) -> None:
    config, is_transcoder = coder.config, coder.config.kind == "transcoder"
    transcoders.check_per_layer(coder, "SAELens")
    rule = _RENAMED.get(config.architecture, config.architecture)
    known = {kind: name for name, kind in TRANSCODERS.items()}
    architecture = known.get((rule, config.has_skip)) if is_transcoder else rule
    if architecture is None or rule not in NAMES:
        raise InputError(
            f"SAELens has no {config.kind} architecture like {rule!r}. Save it in the hookline "
            "format."
        )
    sites = _transcoder_sites(coder) if is_transcoder else _sae_sites(coder)
    by_row = next((name for name, how in BY_ROW.items() if how == config.normalise), "none")
    by_head = str(sites["hook_name"]).endswith("hook_z")
    theirs = {
        "d_in": config.n_input_features,
        "d_sae": config.n_learned_features,
        **({"d_out": config.output_width} if is_transcoder else {}),
        "dtype": str(coder.tied_bias.dtype).removeprefix("torch."),
        "device": "cpu",
        "architecture": architecture,
        **({"k": config.k} if rule == "topk" else {}),
        "apply_b_dec_to_input": config.subtract_bias,
        "normalize_activations": by_row,
        "reshape_activations": "hook_z" if by_head else "none",
        "metadata": {"sae_lens_version": "6.0.0", "sae_lens_training_version": None, **sites},
    }
    tensors = foreign.as_theirs(coder, names_of(rule, config), "SAELens")
    foreign.write_pair(folder / WEIGHTS, tensors, theirs, coder.provenance)


def _model(name: str | None, has_hooks: bool, **loaded_with: bool) -> dict[str, Any]:
    return {
        "model_name": lens_model(name) if has_hooks else name,
        # With the second class SAELens hooks Hugging Face's modules by their paths, as we do.
        "model_class_name": "TransformerBridge" if has_hooks else "AutoModelForCausalLM",
        "model_from_pretrained_kwargs": loaded_with,
    }


def _sae_sites(sae: Coder) -> dict[str, Any]:
    origin, centres = sae.provenance, sae.config.normalise == "centre"
    hook = hook_of_site(origin.site, origin.model)
    if centres and not can_be_centred(hook, origin.model):
        raise InputError(
            "This SAE centres each row, which SAELens's files can say only of the residual stream "
            "of GPT-2 or Pythia, and of what is added to it. Save it in the hookline format."
        )
    loaded_with = {"center_writing_weights": True} if centres else {}
    names = {"hook_name": hook or origin.site, "hf_hook_name": origin.site}
    return _model(origin.model, bool(hook), **loaded_with) | names


def _transcoder_sites(coder: Coder) -> dict[str, Any]:
    model, reads, writes = coder.provenance.model, transcoders.input_of(coder), coder.writes[0]
    hooks = [hook_of_site(site, model) for site in (reads.site, writes)]
    if found := hooks_of_mlp(reads, writes, model):
        hooks = [f"blocks.{found[0]}.{name}" for name in found[1:]]
    has_hooks = bool(model) and all(hooks)
    if reads.epsilon and not (has_hooks and mlp_input_of_hook(hooks[0], model) == reads):
        raise InputError(
            "This transcoder normalises its input, which SAELens's files can say only of an MLP's "
            "own RMSNorm. Save it in the hookline format."
        )
    return _model(model, has_hooks) | {
        "hook_name": hooks[0] if has_hooks else reads.site,
        "hook_name_out": hooks[1] if has_hooks else writes,
        # No module takes or gives the rows from inside a norm.
        "hf_hook_name": None if reads.epsilon else reads.site,
        "hf_hook_name_out": writes,
    }
